#include "model/parameters.h"

#include <ATen/ATen.h>

namespace braise {
namespace {

// Each weight starts on a boundary that suits the widest loads of any GEMM. The gaps hold zeros, which AdamW
// keeps.
constexpr int64_t kAlignment = 128;

int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

int64_t aligned(int64_t size) {
  return divide_up(size, kAlignment) * kAlignment;
}

// The parts of an Nf4Tensor lie end to end in one byte buffer.
struct Nf4Layout {
  explicit Nf4Layout(int64_t values)
      : codes(divide_up(values, 2)),
        scale_codes(divide_up(values, 64)),
        scale_scales(divide_up(scale_codes, 256)) {}

  int64_t scale_codes_start() const { return aligned(codes); }
  int64_t floats_start() const { return scale_codes_start() + aligned(scale_codes); }
  int64_t float_bytes() const { return 4 * (scale_scales + 1); }
  int64_t bytes() const { return aligned(floats_start() + float_bytes()); }

  int64_t codes, scale_codes, scale_scales;
};

Tensor slice(const Tensor& buffer, int64_t offset, const std::vector<int64_t>& shape) {
  return buffer.narrow(0, offset, c10::multiply_integers(shape)).view(shape);
}

}  // namespace

Tensor Weight::value() const {
  const auto& [storage, offset] = unit_->slot(info_->tensors.front());
  if (storage == Storage::kNf4) return unit_->dequantize(info_->tensors, info_->shape());
  if (storage == Storage::kFrozen) return slice(unit_->frozen_, offset, info_->shape());
  const AdamBuffers& trained = unit_->trained_;
  return slice(trained.weight.defined() ? trained.weight : trained.master, offset, info_->shape());
}

Tensor Weight::gradient() const {
  const auto& [storage, offset] = unit_->slot(info_->tensors.front());
  return storage == Storage::kTrainable ? slice(unit_->trained_.gradient, offset, info_->shape()) : Tensor();
}

Unit::Unit(UnitInfo info, const Placement& placement, bool training)
    : info_(std::move(info)), placement_(placement) {
  std::map<Storage, int64_t> sizes;
  for (const WeightInfo& weight : info_.weights) {
    const Storage storage =
        weight.storage == Storage::kTrainable && !training ? Storage::kFrozen : weight.storage;
    int64_t& size = sizes[storage];
    for (const TensorInfo& tensor : weight.tensors) {
      slots_[tensor.name] = {storage, size};
      size += storage == Storage::kNf4 ? Nf4Layout(tensor.size()).bytes() : tensor.size();
    }
    size = aligned(size);
  }
  if (const int64_t size = sizes[Storage::kTrainable]; size > 0) {
    for (Tensor* buffer : {&trained_.master, &trained_.gradient, &trained_.exp_avg, &trained_.exp_avg_sq}) {
      *buffer = at::zeros({size}, placement.options(at::kFloat));
    }
    if (placement.dtype != at::kFloat) trained_.weight = at::zeros({size}, placement.options());
  }
  if (const int64_t size = sizes[Storage::kFrozen]; size > 0)
    frozen_ = at::empty({size}, placement.options());
  if (const int64_t size = sizes[Storage::kNf4]; size > 0)
    nf4_ = at::empty({size}, placement.options(at::kByte));
}

std::optional<Weight> Unit::find(const std::string& role) const {
  for (const WeightInfo& weight : info_.weights) {
    if (weight.role == role) return Weight(*this, weight);
  }
  return std::nullopt;
}

Tensor Unit::view(const Tensor& buffer, const TensorInfo& tensor) const {
  return slice(buffer, slot(tensor).offset, tensor.shape);
}

void Unit::assign(const TensorInfo& tensor, const Tensor& values) {
  // Crossing to the device first moves the stored type, and converts where that is fast.
  const Tensor on_device = values.to(placement_.device);
  switch (slot(tensor).storage) {
    case Storage::kTrainable:
      view(trained_.master, tensor).copy_(on_device);
      if (trained_.weight.defined()) view(trained_.weight, tensor).copy_(view(trained_.master, tensor));
      break;
    case Storage::kFrozen:
      view(frozen_, tensor).copy_(on_device);
      break;
    case Storage::kNf4: {
      const Nf4Tensor source = nf4_quantize(on_device.to(at::kFloat));
      const Nf4Tensor stored = nf4(tensor);
      stored.codes.copy_(source.codes);
      stored.scale_codes.copy_(source.scale_codes);
      stored.scale_scales.copy_(source.scale_scales);
      stored.scale_offset.copy_(source.scale_offset);
    }
  }
}

Tensor Unit::read(const TensorInfo& tensor) const {
  const Storage storage = slot(tensor).storage;
  if (storage == Storage::kNf4) return dequantize({tensor}, tensor.shape);
  return view(storage == Storage::kTrainable ? trained_.master : frozen_, tensor);
}

Nf4Tensor Unit::nf4(const TensorInfo& tensor) const {
  const Nf4Layout layout(tensor.size());
  const int64_t start = slot(tensor).offset;
  const Tensor floats = nf4_.narrow(0, start + layout.floats_start(), layout.float_bytes()).view(at::kFloat);
  return {nf4_.narrow(0, start, layout.codes),
          nf4_.narrow(0, start + layout.scale_codes_start(), layout.scale_codes),
          floats.narrow(0, 0, layout.scale_scales), floats.narrow(0, layout.scale_scales, 1)};
}

// Each Hugging Face tensor is quantized alone, as bitsandbytes would, whatever it is stacked with.
Tensor Unit::dequantize(const std::vector<TensorInfo>& tensors, const std::vector<int64_t>& shape) const {
  Tensor values = at::empty(shape, placement_.options());
  int64_t row = 0;
  for (const TensorInfo& tensor : tensors) {
    placement_.kernels.nf4_dequantize_(values.narrow(0, row, tensor.shape[0]), nf4(tensor));
    row += tensor.shape[0];
  }
  return values;
}

}  // namespace braise
