#include "model/linear.h"

#include <ATen/ATen.h>

#include "base/random.h"

namespace braise {
namespace {

// Products with a weight [N, K], or with the experts' weights [E, N, K], each on its own group of rows.
struct Products {
  // A weight's value or gradient in that shape.
  Tensor shaped(const Tensor& stacked) const {
    return routed == nullptr ? stacked : stacked.view({routed->groups.count(), -1, stacked.size(1)});
  }

  void multiply_(const Tensor& out, const Tensor& x, const Tensor& weight, bool accumulate,
                 double alpha) const {
    if (routed == nullptr) return kernels.matmul_(out, x, weight, accumulate, alpha);
    kernels.grouped_matmul_(out, x, weight, routed->groups, accumulate, alpha);
  }

  void add_gradient_(const Tensor& weight_gradient, const Tensor& gradient, const Tensor& x,
                     double alpha) const {
    if (routed == nullptr)
      return kernels.matmul_(weight_gradient, gradient.t(), x, /*accumulate=*/true, alpha);
    kernels.grouped_outer_(weight_gradient, gradient, x, routed->groups, alpha);
  }

  const Kernels& kernels;
  const RoutedRows* routed;
};

const Tensor& dropout_numbers(const Pass& pass) {
  return pass.routed == nullptr ? pass.batch.token_numbers : pass.routed->numbers;
}

int64_t stacked_experts(const Weight& weight) {
  return std::max<int64_t>(1, weight.info().experts);
}

}  // namespace

Linear::Linear(const Unit& unit, std::string role, const ModelContext& context)
    : kernels_(context.placement.kernels),
      role_(std::move(role)),
      weight_(unit.weight(role_)),
      a_(unit.find(role_ + ".lora_A")) {
  if (weight_.info().tensors.front().split != Split::kColumns || context.placement.mesh.tensor.index() == 0) {
    bias_ = unit.find(role_ + ".bias");
  }
  if (context.fp8 != nullptr) fp8_ = &context.fp8->add_layer(weight_);
  if (!a_) return;
  const LoraSpec& lora = *context.job.lora;
  rank_ = lora.rank;
  adapter_scale_ = lora.alpha / static_cast<double>(lora.rank);
  dropout_ = lora.dropout;
  int64_t first_output = 0;
  std::vector<TensorInfo> of_one_expert = weight_.info().tensors;
  of_one_expert.resize(of_one_expert.size() / stacked_experts(weight_));
  for (const std::vector<TensorInfo>& parts : group_by_file_name(of_one_expert)) {
    const TensorInfo& first = parts.front();
    int64_t outputs = 0;
    for (const TensorInfo& part : parts) outputs += weight_.box(part).shape[0];
    first_input_ = weight_.box(first).offset[1];
    if (const auto b = unit.find(fmt::format("{}.{}.lora_B", role_, module_name(first.name)))) {
      // Which expert comes first here depends on the layout.
      const std::string place =
          weight_.info().experts > 0 ? weight_.name() + module_name(first.name) : first.file_name();
      adapters_.push_back({*b, first_output, outputs, random_key(context.job.seed, "dropout " + place)});
    }
    first_output += outputs;
  }
}

Tensor Linear::forward(const Tensor& x, const Pass& pass, Tensors* saved) const {
  const Products products{kernels_, pass.routed};
  Tensor y = at::empty({x.size(0), weight_.shape()[0] / stacked_experts(weight_)}, x.options());
  if (uses_fp8(pass)) {
    pass.routed == nullptr ? fp8_->forward_(y, x) : fp8_->forward_(y, x, pass.routed->groups);
  } else {
    if (fp8_ != nullptr && pass.training) fp8_->observe_input(x);
    products.multiply_(y, x, products.shaped(weight_.value()).mT(), /*accumulate=*/false, 1);
  }
  if (bias_) kernels_.add_bias_(y, bias_->value());
  if (a_) {
    Tensor low = project_low(x, pass);
    add_adapters_(y, low, pass);
    if (saved != nullptr) (*saved)[role_ + ".low"] = std::move(low);
  }
  return y;
}

void Linear::recompute(const Tensor& x, const Pass& pass, Tensors& saved) const {
  if (a_) saved[role_ + ".low"] = project_low(x, pass);
}

Linear::Backward Linear::backward_input(const Tensor& gradient, const Pass& pass, Tensors& saved) const {
  const Products products{kernels_, pass.routed};
  Backward result{at::empty({gradient.size(0), weight_.shape()[1]}, gradient.options()), gradient};
  if (uses_fp8(pass) && pass.routed != nullptr) {
    fp8_->backward_input_(result.input_gradient, gradient, pass.routed->groups);
  } else if (uses_fp8(pass)) {
    result.output_gradient = fp8_->backward_input_(result.input_gradient, gradient);
  } else {
    if (fp8_ != nullptr) fp8_->observe_gradient(gradient);
    products.multiply_(result.input_gradient, gradient, products.shaped(weight_.value()),
                       /*accumulate=*/false, 1);
  }
  if (bias_ && bias_->gradient().defined()) kernels_.bias_backward_(bias_->gradient(), gradient);
  if (a_)
    result.low_gradient =
        backward_adapters_(result.input_gradient, gradient, take(saved, role_ + ".low"), pass);
  return result;
}

void Linear::backward_weights(const Backward& backward, const Tensor& x, const Pass& pass) const {
  const Products products{kernels_, pass.routed};
  if (const Tensor gradient = weight_.gradient(); gradient.defined()) {
    if (uses_fp8(pass) && pass.routed != nullptr) {
      fp8_->backward_weight(backward.output_gradient, x, pass.routed->groups);
    } else if (uses_fp8(pass)) {
      fp8_->backward_weight(backward.output_gradient, x);
    } else {
      products.add_gradient_(products.shaped(gradient), backward.output_gradient, x, 1);
    }
  }
  if (!a_) return;
  const Tensor a_gradient = products.shaped(a_->gradient());
  if (!drops(pass)) return products.add_gradient_(a_gradient, backward.low_gradient, x, 1);
  for (size_t index = 0; index < adapters_.size(); ++index) {
    products.add_gradient_(rank_slice(a_gradient, -2, index), rank_slice(backward.low_gradient, 1, index),
                           dropped(x, index, pass), 1);
  }
}

Tensor Linear::rank_slice(const Tensor& tensor, int64_t axis, size_t adapter) const {
  return tensor.narrow(axis, static_cast<int64_t>(adapter) * rank_, rank_);
}

// As in peft, each adapter has its own mask, also where several share an input.
Tensor Linear::dropped(const Tensor& x, size_t adapter, const Pass& pass) const {
  Tensor out = at::empty_like(x);
  kernels_.dropout_(out, x, dropout_numbers(pass), first_input_, adapters_[adapter].dropout_key, dropout_,
                    /*accumulate=*/false);
  return out;
}

// Returns x A^T, [T, adapters * rank].
Tensor Linear::project_low(const Tensor& x, const Pass& pass) const {
  const Products products{kernels_, pass.routed};
  const Tensor a = products.shaped(a_->value());
  Tensor low = at::empty({x.size(0), a.size(-2)}, x.options());
  if (!drops(pass)) {
    products.multiply_(low, x, a.mT(), /*accumulate=*/false, 1);
    return low;
  }
  for (size_t index = 0; index < adapters_.size(); ++index) {
    products.multiply_(rank_slice(low, 1, index), dropped(x, index, pass), rank_slice(a, -2, index).mT(),
                       /*accumulate=*/false, 1);
  }
  return low;
}

void Linear::add_adapters_(const Tensor& y, const Tensor& low, const Pass& pass) const {
  const Products products{kernels_, pass.routed};
  for (size_t index = 0; index < adapters_.size(); ++index) {
    const Adapter& adapter = adapters_[index];
    products.multiply_(y.narrow(1, adapter.first_output, adapter.outputs), rank_slice(low, 1, index),
                       products.shaped(adapter.b.value()).mT(), /*accumulate=*/true, adapter_scale_);
  }
}

// Adds to the gradients of the input and of each B, and returns that of `low`.
Tensor Linear::backward_adapters_(const Tensor& input_gradient, const Tensor& gradient, const Tensor& low,
                                  const Pass& pass) const {
  const Products products{kernels_, pass.routed};
  const Tensor a = products.shaped(a_->value());
  Tensor low_gradient = at::empty_like(low);
  for (size_t index = 0; index < adapters_.size(); ++index) {
    const Adapter& adapter = adapters_[index];
    const Tensor own_gradient = gradient.narrow(1, adapter.first_output, adapter.outputs);
    const Tensor own_low_gradient = rank_slice(low_gradient, 1, index);
    products.multiply_(own_low_gradient, own_gradient, products.shaped(adapter.b.value()),
                       /*accumulate=*/false, adapter_scale_);
    products.add_gradient_(products.shaped(adapter.b.gradient()), own_gradient, rank_slice(low, 1, index),
                           adapter_scale_);
    if (drops(pass)) {
      const Tensor unmasked = at::empty_like(input_gradient);
      products.multiply_(unmasked, own_low_gradient, rank_slice(a, -2, index), /*accumulate=*/false, 1);
      kernels_.dropout_(input_gradient, unmasked, dropout_numbers(pass), first_input_, adapter.dropout_key,
                        dropout_,
                        /*accumulate=*/true);
    }
  }
  if (!drops(pass)) products.multiply_(input_gradient, low_gradient, a, /*accumulate=*/true, 1);
  return low_gradient;
}

}  // namespace braise
