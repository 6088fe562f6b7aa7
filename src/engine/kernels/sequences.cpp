// The operations that are defined as sequences of others. Each step is a virtual call, so it runs on the
// device's own kernel.
#include <ATen/ATen.h>

#include "engine/kernels/kernels.h"
#include "engine/kernels/products.h"

namespace braise {
namespace {

// One adapter's part of a tensor that has all the adapters' ranks along `axis`.
Tensor ranks_of(const Tensor& tensor, int64_t axis, const Lora& lora, int64_t adapter) {
  const int64_t rank = lora.adapters.front().b.size(1);
  return tensor.narrow(axis, adapter * rank, rank);
}

Tensor dropped(const Kernels& kernels, const Tensor& x, const Lora& lora, int64_t adapter) {
  Tensor out = at::empty_like(x);
  kernels.dropout_(out, x, lora.token_numbers, lora.first_input, lora.adapters[adapter].dropout_key,
                   lora.dropout, /*accumulate=*/false);
  return out;
}

void cast_(const Kernels& kernels, const Fp8Target& target, const Tensor& values) {
  kernels.fp8_cast_(target.plain, target.transposed, values, target.scale, target.amax);
}

}  // namespace

Tensor Kernels::lora_down(const Tensor& x, const Lora& lora) const {
  const Products products{*this, lora.groups, lora.thin};
  const Tensor a = products.shaped(lora.a);
  Tensor low_rank = at::empty({x.size(0), a.size(-2)}, x.options());
  if (lora.dropout == 0) {
    products.multiply_(low_rank, x, a.mT(), /*accumulate=*/false, 1);
    return low_rank;
  }
  for (int64_t index = 0; index < std::ssize(lora.adapters); ++index) {
    products.multiply_(ranks_of(low_rank, 1, lora, index), dropped(*this, x, lora, index),
                       ranks_of(a, -2, lora, index).mT(), /*accumulate=*/false, 1);
  }
  return low_rank;
}

void Kernels::lora_up_(const Tensor& y, const Tensor& low_rank, const Lora& lora,
                       const BaseProduct& base) const {
  const Products products{*this, lora.groups, lora.thin};
  base(/*accumulate=*/false);
  for (int64_t index = 0; index < std::ssize(lora.adapters); ++index) {
    const Lora::Adapter& adapter = lora.adapters[index];
    const Tensor b = products.shaped(adapter.b);
    products.multiply_(y.narrow(1, adapter.first_output, b.size(-2)), ranks_of(low_rank, 1, lora, index),
                       b.mT(), /*accumulate=*/true, lora.scale);
  }
}

Tensor Kernels::lora_up_backward(const Tensor& gradient, const Tensor& low_rank, const Lora& lora) const {
  const Products products{*this, lora.groups};
  Tensor low_rank_gradient = at::empty_like(low_rank);
  for (int64_t index = 0; index < std::ssize(lora.adapters); ++index) {
    const Lora::Adapter& adapter = lora.adapters[index];
    const Tensor b = products.shaped(adapter.b);
    const Tensor own_gradient = gradient.narrow(1, adapter.first_output, b.size(-2));
    products.multiply_(ranks_of(low_rank_gradient, 1, lora, index), own_gradient, b, /*accumulate=*/false,
                       lora.scale);
    products.add_gradient_(products.shaped(adapter.b_gradient), own_gradient,
                           ranks_of(low_rank, 1, lora, index), lora.scale);
  }
  return low_rank_gradient;
}

void Kernels::lora_down_backward_input_(const Tensor& input_gradient, const Tensor& low_rank_gradient,
                                        const Lora& lora, const BaseProduct& base) const {
  const Products products{*this, lora.groups};
  const Tensor a = products.shaped(lora.a);
  base(/*accumulate=*/false);
  if (lora.dropout == 0)
    return products.multiply_(input_gradient, low_rank_gradient, a, /*accumulate=*/true, 1);
  const Tensor unmasked = at::empty_like(input_gradient);
  for (int64_t index = 0; index < std::ssize(lora.adapters); ++index) {
    products.multiply_(unmasked, ranks_of(low_rank_gradient, 1, lora, index), ranks_of(a, -2, lora, index),
                       /*accumulate=*/false, 1);
    dropout_(input_gradient, unmasked, lora.token_numbers, lora.first_input, lora.adapters[index].dropout_key,
             lora.dropout, /*accumulate=*/true);
  }
}

void Kernels::lora_down_backward_weight(const Tensor& x, const Tensor& low_rank_gradient,
                                        const Lora& lora) const {
  const Products products{*this, lora.groups};
  const Tensor a_gradient = products.shaped(lora.a_gradient);
  if (lora.dropout == 0) return products.add_gradient_(a_gradient, low_rank_gradient, x, 1);
  for (int64_t index = 0; index < std::ssize(lora.adapters); ++index) {
    products.add_gradient_(ranks_of(a_gradient, -2, lora, index), ranks_of(low_rank_gradient, 1, lora, index),
                           dropped(*this, x, lora, index), 1);
  }
}

Normed Kernels::rms_norm_to_fp8_(const Tensor& x, const Tensor& branch, const Tensor& weight, double epsilon,
                                 const Fp8Target& output) const {
  Normed normed = rms_norm_(x, branch, weight, epsilon);
  cast_(*this, output, std::exchange(normed.output, {}));
  return normed;
}

void Kernels::rms_norm_backward_to_fp8_(const Tensor& gradient, const Normed& normed, const Tensor& weight,
                                        const Tensor& residual_gradient, const Tensor& weight_gradient,
                                        const Fp8Target& output) const {
  cast_(*this, output, rms_norm_backward_(gradient, normed, weight, residual_gradient, weight_gradient));
}

void Kernels::swiglu_to_fp8_(const Tensor& gate_up, const Fp8Target& output) const {
  cast_(*this, output, swiglu(gate_up));
}

void Kernels::swiglu_backward_to_fp8_(const Tensor& gate_up, const Tensor& gradient,
                                      const Fp8Target& gate_up_gradient, const Fp8Target& output) const {
  swiglu_backward_(gate_up, gradient);
  cast_(*this, gate_up_gradient, gate_up);
  cast_(*this, output, gradient);
}

}  // namespace braise
