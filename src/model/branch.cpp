#include "model/branch.h"

#include <ATen/ATen.h>

#include "base/random.h"

namespace braise {

Norm::Norm(const Unit& unit, const std::string& role, const ModelContext& context)
    : Norm(unit, role, context.placement.kernels, context.job.model.architecture.norm_epsilon) {}

Norm::Norm(const Unit& unit, const std::string& role, const Kernels& kernels, double epsilon)
    : kernels_(kernels), weight_(unit.weight(role)), bias_(unit.find(role + ".bias")), epsilon_(epsilon) {}

Normed Norm::forward_(const Tensor& x, const Tensor& branch) const {
  return bias_ ? kernels_.layer_norm_(x, branch, weight_.value(), bias_->value(), epsilon_)
               : kernels_.rms_norm_(x, branch, weight_.value(), epsilon_);
}

Tensor Norm::backward_(const Tensor& gradient, const Normed& normed, const Tensor& residual_gradient) const {
  if (!bias_)
    return kernels_.rms_norm_backward_(gradient, normed, weight_.value(), residual_gradient,
                                       weight_.gradient());
  return kernels_.layer_norm_backward_(gradient, normed, weight_.value(), bias_->value(), residual_gradient,
                                       weight_.gradient(), bias_->gradient());
}

Dropout::Dropout(const ModelContext& context, const std::string& place, double rate)
    : kernels_(context.placement.kernels),
      key_(random_key(context.job.seed, "dropout after " + place)),
      rate_(rate) {}

Tensor Dropout::forward_(const Tensor& x, const Pass& pass) const {
  if (pass.training && rate_ > 0)
    kernels_.dropout_(x, x, pass.batch.token_numbers, 0, key_, rate_, /*accumulate=*/false);
  return x;
}

Tensor Dropout::backward(const Tensor& gradient, const Pass& pass) const {
  if (rate_ == 0) return gradient;
  Tensor masked = at::empty_like(gradient);
  kernels_.dropout_(masked, gradient, pass.batch.token_numbers, 0, key_, rate_, /*accumulate=*/false);
  return masked;
}

Tensor Gate::forward(const Tensor& branch, Tensors* saved) const {
  if (!weight_) return branch;
  if (saved != nullptr && is_trained()) (*saved)[role_] = branch;
  return branch * factor();
}

Tensor Gate::backward(const Tensor& gradient, Tensors& saved) const {
  if (!weight_) return gradient;
  if (const Tensor branch = take(saved, role_); branch.defined()) add_gradient(gradient, branch);
  return gradient * factor();
}

void Gate::add_gradient(const Tensor& gradient, const Tensor& branch) const {
  const Weight& weight = weight_.value();
  weight.gradient().add_((1 - weight.value().to(at::kFloat).tanh().square()) *
                         (gradient * branch).sum(at::kFloat));
}

Branch::Backward backward_to_input(const Linear& first, const Tensor& gradient, const Pass& pass,
                                   Tensors& saved) {
  Linear::Backward backward = first.backward_input(gradient, pass, saved);
  Branch::Backward result{std::exchange(backward.input_gradient, {}), {}};
  if (first.is_trained()) {
    result.finish = [&first, &pass, backward](const Tensor& x) { first.backward_weights(backward, x, pass); };
  }
  return result;
}

Tensor backward_to_residual(const Branch::Backward& backward, const Norm& norm, const Normed& normed,
                            const Tensor& residual_gradient, const Mesh& mesh) {
  Tensor result = mesh.sum_to_residual_(backward.input_gradient);
  const Tensor input = norm.backward_(result, normed, residual_gradient);
  if (backward.finish) backward.finish(mesh.gather_tokens(input));
  return result;
}

}  // namespace braise
