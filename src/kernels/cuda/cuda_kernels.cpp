// Turns tensors into the pointers that the CUDA kernels take.
#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.h"

namespace braise::cuda {
namespace {

Type type_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return Type::kFloat32;
    case at::kBFloat16:
      return Type::kBFloat16;
    case at::kFloat8_e4m3fn:
      return Type::kE4M3;
    case at::kFloat8_e5m2:
      return Type::kE5M2;
    default:
      fail("no CUDA kernel takes {} values", c10::toString(tensor.scalar_type()));
  }
}

// A kernel handed the wrong layout would give a wrong answer in silence, so each pointer is checked.
void* view_pointer(const Tensor& tensor, at::ScalarType type) {
  if (!tensor.is_cuda() || tensor.scalar_type() != type || (tensor.size(-1) > 1 && tensor.stride(-1) != 1)) {
    fail("a CUDA kernel wants {} values with a last stride of 1 on the GPU, not {} with strides {}",
         c10::toString(type), tensor.toString(), tensor.strides().vec());
  }
  return tensor.data_ptr();
}

// Null for an undefined tensor.
void* pointer(const Tensor& tensor, at::ScalarType type) {
  if (!tensor.defined()) return nullptr;
  if (!tensor.is_contiguous()) {
    fail("a CUDA kernel wants a contiguous tensor, not sizes {} with strides {}", tensor.sizes().vec(),
         tensor.strides().vec());
  }
  return view_pointer(tensor.dim() == 0 ? tensor.view(1) : tensor, type);
}

template <typename T>
T* pointer(const Tensor& tensor) {
  return static_cast<T*>(pointer(tensor, c10::CppTypeToScalarType<T>::value));
}

// An axis of size 1 may have any stride.
Matrix matrix(const Tensor& tensor, at::ScalarType type) {
  const bool transposed = tensor.size(1) > 1 && tensor.stride(1) != 1;
  const Tensor stored = transposed ? tensor.t() : tensor;
  const int64_t stride = stored.size(0) > 1 ? stored.stride(0) : stored.size(1);
  return {view_pointer(stored, type), type_of(tensor), tensor.size(0), tensor.size(1), stride, transposed};
}

cudaStream_t stream() {
  return c10::cuda::getCurrentCUDAStream();
}

// Whether LibTorch can multiply all groups in one launch, with the host never learning their sizes. Where the
// host knows them anyway, cuBLASLt does better group by group: it needs no temporary, and adds in fp32.
bool takes_one_launch(const Tensor& a, const Tensor& b, const RowGroups& groups) {
  constexpr int64_t kMaxGroups = 1023;
  constexpr int64_t kAlignedValues = 8;
  const auto suits = [](const Tensor& operand) {
    const auto is_aligned = [](int64_t values) { return values % kAlignedValues == 0; };
    return operand.scalar_type() == at::kBFloat16 && operand.numel() > 0 &&
           is_aligned(operand.storage_offset()) && is_aligned(operand.size(-1)) &&
           std::ranges::all_of(operand.strides(),
                               [&](int64_t stride) { return stride == 1 || is_aligned(stride); });
  };
  const int major = at::cuda::getCurrentDeviceProperties()->major;
  return (major == 9 || major == 10) && !groups.is_known_to_host() && groups.count() <= kMaxGroups &&
         suits(a) && suits(b);
}

// Few enough to be resident all at once, and enough to keep memory busy.
int resident_blocks(int64_t rows, int64_t blocks_per_processor) {
  const int64_t processors = at::cuda::getCurrentDeviceProperties()->multiProcessorCount;
  return static_cast<int>(std::min(rows, blocks_per_processor * processors));
}

// LayerNorm if `bias` is defined, here and below; otherwise RMSNorm.
Normed norm_(const Tensor& x, const Tensor& branch, const Tensor& weight, const Tensor& bias,
             double epsilon) {
  const at::ScalarType type = x.scalar_type();
  Normed normed{.input = branch.defined() ? branch : x,
                .output = at::empty(x.sizes(), x.options()),
                .inverse_rms = at::empty({x.size(0)}, x.options().dtype(at::kFloat))};
  if (x.numel() == 0) return normed;
  const NormForward arguments{.x = pointer(x, type),
                              .branch = pointer(branch, type),
                              .weight = pointer(weight, type),
                              .output = pointer(normed.output, type),
                              .inverse_rms = pointer<float>(normed.inverse_rms),
                              .rows = x.size(0),
                              .width = x.size(1),
                              .epsilon = static_cast<float>(epsilon)};
  if (bias.defined()) {
    launch_layer_norm(arguments, pointer(bias, type), type_of(x), stream());
  } else {
    launch_rms_norm(arguments, type_of(x), stream());
  }
  return normed;
}

Tensor norm_backward_(const Tensor& gradient, const Normed& normed, const Tensor& weight, const Tensor& bias,
                      const Tensor& residual_gradient, const Tensor& weight_gradient,
                      const Tensor& bias_gradient) {
  constexpr int64_t kBlocksPerProcessor = 4;
  const at::ScalarType type = gradient.scalar_type();
  Tensor output = at::empty(gradient.sizes(), gradient.options());
  if (gradient.numel() == 0) return output;
  const int blocks = resident_blocks(gradient.size(0), kBlocksPerProcessor);
  const Tensor partial_sums =
      weight_gradient.defined()
          ? at::empty({bias.defined() ? 2 : 1, blocks, gradient.size(1)}, weight_gradient.options())
          : Tensor();
  const NormBackward arguments{.gradient = pointer(gradient, type),
                               .input = pointer(normed.input, type),
                               .inverse_rms = pointer<float>(normed.inverse_rms),
                               .weight = pointer(weight, type),
                               .residual_gradient = pointer(residual_gradient, type),
                               .output = pointer(output, type),
                               .weight_gradient = pointer<float>(weight_gradient),
                               .partial_sums = pointer<float>(partial_sums),
                               .rows = gradient.size(0),
                               .width = gradient.size(1),
                               .blocks = blocks};
  if (bias.defined()) {
    launch_layer_norm_backward(arguments, pointer(bias, type), pointer<float>(bias_gradient),
                               type_of(gradient), stream());
  } else {
    launch_rms_norm_backward(arguments, type_of(gradient), stream());
  }
  return output;
}

HeadNorm head_norm(const Tensor& x, const Tensor& other, const Tensor& weight, double epsilon) {
  constexpr int64_t kWarpsPerProcessor = 32;
  const at::ScalarType type = x.scalar_type();
  return {.x = view_pointer(x, type),
          .other = view_pointer(other, type),
          .weight = pointer(weight, type),
          .tokens = x.size(0),
          .heads = static_cast<int>(x.size(1)),
          .head_size = static_cast<int>(x.size(2)),
          .x_token_stride = x.stride(0),
          .x_head_stride = x.stride(1),
          .other_token_stride = other.stride(0),
          .other_head_stride = other.stride(1),
          .epsilon = static_cast<float>(epsilon),
          .blocks = resident_blocks(x.size(0) * x.size(1), kWarpsPerProcessor)};
}

class CudaKernels final : public Kernels {
 public:
  CudaKernels(at::Device device, bool deterministic)
      : deterministic_(deterministic),
        workspace_(at::empty({Blas::kWorkspaceBytes}, at::dtype(at::kByte).device(device))) {}

  void matmul_(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate,
               double alpha) const override {
    multiply(out, matrix(a, a.scalar_type()), matrix(b, a.scalar_type()), accumulate, alpha);
  }

  void grouped_matmul_(const Tensor& out, const Tensor& a, const Tensor& b, const RowGroups& groups,
                       bool accumulate, double alpha) const override {
    if (!takes_one_launch(a, b, groups))
      return Kernels::grouped_matmul_(out, a, b, groups, accumulate, alpha);
    const Tensor product = at::_grouped_mm(a, b, groups.ends());
    if (accumulate) {
      out.add_(product, alpha);
    } else {
      out.copy_(alpha == 1 ? product : product.mul_(alpha));
    }
  }

  // With these layouts LibTorch takes groups of any size. But only on Hopper is the product of an empty one
  // zero: on Blackwell it is reported to be garbage.
  void grouped_outer_(const Tensor& out, const Tensor& a, const Tensor& b, const RowGroups& groups,
                      double alpha) const override {
    if (!takes_one_launch(a, b, groups)) return Kernels::grouped_outer_(out, a, b, groups, alpha);
    const Tensor product = at::_grouped_mm(a.t(), b, groups.ends());
    if (at::cuda::getCurrentDeviceProperties()->major != 9) {
      const Tensor sizes = at::constant_pad_nd(groups.ends(), {1, 0}).diff();
      product.masked_fill_((sizes == 0).view({-1, 1, 1}), 0);
    }
    out.add_(product, alpha);
  }

  Normed rms_norm_(const Tensor& x, const Tensor& branch, const Tensor& weight,
                   double epsilon) const override {
    return norm_(x, branch, weight, {}, epsilon);
  }

  Tensor rms_norm_backward_(const Tensor& gradient, const Normed& normed, const Tensor& weight,
                            const Tensor& residual_gradient, const Tensor& weight_gradient) const override {
    return norm_backward_(gradient, normed, weight, {}, residual_gradient, weight_gradient, {});
  }

  Normed layer_norm_(const Tensor& x, const Tensor& branch, const Tensor& weight, const Tensor& bias,
                     double epsilon) const override {
    return norm_(x, branch, weight, bias, epsilon);
  }

  Tensor layer_norm_backward_(const Tensor& gradient, const Normed& normed, const Tensor& weight,
                              const Tensor& bias, const Tensor& residual_gradient,
                              const Tensor& weight_gradient, const Tensor& bias_gradient) const override {
    return norm_backward_(gradient, normed, weight, bias, residual_gradient, weight_gradient, bias_gradient);
  }

  void head_norm_(const Tensor& out, const Tensor& x, const Tensor& weight, double epsilon) const override {
    if (x.numel() > 0) launch_head_norm(head_norm(x, out, weight, epsilon), type_of(x), stream());
  }

  void head_norm_backward_(const Tensor& x, const Tensor& gradient, const Tensor& weight, double epsilon,
                           const Tensor& weight_gradient) const override {
    if (x.numel() == 0) return;
    const HeadNorm arguments = head_norm(x, gradient, weight, epsilon);
    const Tensor partial_sums = weight_gradient.defined()
                                    ? at::empty({arguments.blocks, x.size(2)}, weight_gradient.options())
                                    : Tensor();
    launch_head_norm_backward(arguments, pointer<float>(weight_gradient), pointer<float>(partial_sums),
                              type_of(x), stream());
  }

  void rope_(const Tensor& out, const Tensor& x, const Tensor& table, const Tensor& positions,
             bool inverse) const override {
    if (x.numel() == 0) return;
    launch_rope({.out = view_pointer(out, x.scalar_type()),
                 .x = view_pointer(x, x.scalar_type()),
                 .table = pointer<float>(table),
                 .positions = pointer<int32_t>(positions),
                 .tokens = x.size(0),
                 .heads = static_cast<int>(x.size(1)),
                 .head_size = static_cast<int>(x.size(2)),
                 .out_token_stride = out.stride(0),
                 .out_head_stride = out.stride(1),
                 .x_token_stride = x.stride(0),
                 .x_head_stride = x.stride(1),
                 .inverse = inverse},
                type_of(x), stream());
  }

  Tensor swiglu(const Tensor& gate_up) const override {
    const at::ScalarType type = gate_up.scalar_type();
    Tensor out = at::empty({gate_up.size(0), gate_up.size(1) / 2}, gate_up.options());
    if (out.numel() == 0) return out;
    launch_swiglu(pointer(out, type), pointer(gate_up, type), out.size(0), out.size(1), type_of(out),
                  stream());
    return out;
  }

  void swiglu_backward_(const Tensor& gate_up, const Tensor& gradient) const override {
    const at::ScalarType type = gate_up.scalar_type();
    if (gradient.numel() == 0) return;
    launch_swiglu_backward(pointer(gate_up, type), pointer(gradient, type), gradient.size(0),
                           gradient.size(1), type_of(gradient), stream());
  }

  Attended attention(const Tensor& query, const Tensor& key, const Tensor& value, const Documents& documents,
                     int64_t window) const override {
    if (query.numel() == 0) return Kernels::attention(query, key, value, documents, window);
    return cuda::attention({query, key, value, documents, window, deterministic_});
  }

  AttentionGradients attention_backward(const Tensor& gradient, const Tensor& query, const Tensor& key,
                                        const Tensor& value, const Attended& attended,
                                        const Documents& documents, int64_t window) const override {
    if (query.numel() == 0) {
      return Kernels::attention_backward(gradient, query, key, value, attended, documents, window);
    }
    return cuda::attention_backward({query, key, value, documents, window, deterministic_}, gradient,
                                    attended);
  }

  Tensor cross_entropy_(const Tensor& logits, const Tensor& targets, double gradient_scale) const override {
    Tensor losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
    if (logits.numel() == 0) return losses;
    launch_cross_entropy({.logits = view_pointer(logits, logits.scalar_type()),
                          .targets = pointer<int32_t>(targets),
                          .losses = pointer<float>(losses),
                          .rows = logits.size(0),
                          .width = logits.size(1),
                          .row_stride = logits.stride(0),
                          .gradient_scale = static_cast<float>(gradient_scale)},
                         type_of(logits), stream());
    return losses;
  }

  void embedding_backward_(const Tensor& weight_gradient, const Tensor& gradient,
                           const TokenGroups& groups) const override {
    if (gradient.numel() == 0) return;
    launch_embedding_backward({.weight_gradient = pointer<float>(weight_gradient),
                               .gradient = pointer(gradient, gradient.scalar_type()),
                               .ids = pointer<int32_t>(groups.ids),
                               .offsets = pointer<int32_t>(groups.offsets),
                               .tokens = pointer<int32_t>(groups.tokens),
                               .groups = groups.ids.numel(),
                               .width = gradient.size(1)},
                              type_of(gradient), stream());
  }

  void add_squares_(const Tensor& total, const Tensor& values) const override {
    if (values.numel() == 0) return;
    const Tensor partial_sums = at::empty({kSquareSumBlocks}, total.options());
    launch_add_squares(pointer<double>(total), pointer<float>(values), values.numel(),
                       pointer<double>(partial_sums), stream());
  }

  void adamw_(const AdamBuffers& buffers, const AdamStep& step, const Tensor& squared_norm) const override {
    if (buffers.master.numel() == 0) return;
    launch_adamw({.master = pointer<float>(buffers.master),
                  .gradient = pointer<float>(buffers.gradient),
                  .exp_avg = pointer<float>(buffers.exp_avg),
                  .exp_avg_sq = pointer<float>(buffers.exp_avg_sq),
                  .weight = pointer(buffers.weight, at::kBFloat16),
                  .squared_norm = pointer<double>(squared_norm),
                  .count = buffers.master.numel(),
                  .factors = adam_factors(step)},
                 stream());
  }

  void fill_normal_(const Tensor& values, uint64_t key, int64_t first, double stddev) const override {
    if (values.numel() == 0) return;
    launch_fill_normal(pointer<float>(values), values.numel(), key, first, static_cast<float>(stddev),
                       stream());
  }

  void dropout_(const Tensor& out, const Tensor& x, const Tensor& token_numbers, int64_t first_column,
                uint64_t key, double rate, bool accumulate) const override {
    if (x.numel() == 0) return;
    launch_dropout({.out = pointer(out, x.scalar_type()),
                    .x = pointer(x, x.scalar_type()),
                    .token_numbers = pointer<int64_t>(token_numbers),
                    .rows = x.size(0),
                    .width = x.size(1),
                    .first_column = first_column,
                    .key = key,
                    .threshold = dropout_threshold(rate),
                    .factor = static_cast<float>(1 / (1 - rate)),
                    .accumulate = accumulate},
                   type_of(x), stream());
  }

  void nf4_dequantize_(const Tensor& out, const Nf4Tensor& quantized) const override {
    if (out.numel() == 0) return;
    launch_nf4_dequantize({.out = pointer(out, out.scalar_type()),
                           .codes = pointer<uint8_t>(quantized.codes),
                           .scale_codes = pointer<uint8_t>(quantized.scale_codes),
                           .scale_scales = pointer<float>(quantized.scale_scales),
                           .scale_offset = pointer<float>(quantized.scale_offset),
                           .count = out.numel()},
                          type_of(out), stream());
  }

  void fp8_cast_(const Tensor& plain, const Tensor& transposed, const Tensor& x, const Tensor& scale,
                 const Tensor& amax) const override {
    if (x.numel() == 0) return;
    if (plain.defined() && transposed.defined() && plain.scalar_type() != transposed.scalar_type()) {
      fp8_cast_(plain, {}, x, scale, amax);
      fp8_cast_({}, transposed, x, scale, amax);
      return;
    }
    if (x.size(0) % 16 != 0 || x.size(1) % 16 != 0) {
      fail("FP8 matrices need sizes that are multiples of 16, not {}", x.sizes().vec());
    }
    const Tensor& either = plain.defined() ? plain : transposed;
    const at::ScalarType format = either.defined() ? either.scalar_type() : at::kFloat8_e4m3fn;
    launch_fp8_cast({.plain = pointer(plain, format),
                     .transposed = pointer(transposed, format),
                     .x = pointer(x, x.scalar_type()),
                     .scale = pointer<float>(scale),
                     .amax = pointer<float>(amax),
                     .rows = x.size(0),
                     .width = x.size(1)},
                    type_of(x), format == at::kFloat8_e5m2 ? Type::kE5M2 : Type::kE4M3, stream());
  }

  void fp8_matmul_(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& a_unscale,
                   const Tensor& b_unscale, bool accumulate) const override {
    Matrix left = matrix(a, a.scalar_type());
    Matrix right = matrix(b.t(), b.scalar_type());
    // cuBLASLt may refuse factors that are not aligned to 16 bytes.
    const auto aligned = [](const Tensor& factor) {
      return factor.storage_offset() % 4 == 0 ? factor : factor.clone();
    };
    const Tensor left_unscale = aligned(a_unscale);
    const Tensor right_unscale = aligned(b_unscale);
    left.unscale = pointer<float>(left_unscale);
    right.unscale = pointer<float>(right_unscale);
    multiply(out, left, right, accumulate, 1);
  }

 private:
  void multiply(const Tensor& out, const Matrix& a, const Matrix& b, bool accumulate, double alpha) const {
    const Matrix result = matrix(out, out.scalar_type());
    if (result.transposed || result.rows != a.rows || a.columns != b.rows || b.columns != result.columns) {
      fail("cannot multiply [{}, {}] by [{}, {}] into sizes {} with strides {}", a.rows, a.columns, b.rows,
           b.columns, out.sizes().vec(), out.strides().vec());
    }
    if (out.numel() == 0 || a.columns == 0) {
      if (!accumulate) out.zero_();
      return;
    }
    blas_.multiply(result, a, b, accumulate, static_cast<float>(alpha), workspace_.data_ptr(), stream());
  }

  bool deterministic_;
  Blas blas_;
  Tensor workspace_;  // All products run on one stream, so they can share it.
};

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) fail("CUDA failed in {}: {}", what, cudaGetErrorString(status));
}

std::unique_ptr<Kernels> make_kernels(at::Device device, bool deterministic, FastPaths /*paths*/) {
  return std::make_unique<CudaKernels>(device, deterministic);
}

}  // namespace braise::cuda
