#include "model/fp8.h"

#include <ATen/ATen.h>

namespace braise {
namespace {

constexpr double kE4m3Max = 448;
constexpr double kE5m2Max = 57344;
// A delayed scale is a guess, and what outgrows it is clipped. Room to grow costs only the smallest binades,
// of which E4M3 has 18 and E5M2 has 32.
constexpr double kInputHeadroom = 2;
constexpr double kGradientHeadroom = 16;
// Keeps the scale of a tensor of zeros finite.
constexpr double kSmallestAmax = 1e-20;

Tensor empty_as(const Tensor& x, at::ScalarType format) {
  return at::empty(x.sizes(), x.options().dtype(format));
}

Tensor empty_transposed(const Tensor& x, at::ScalarType format) {
  return at::empty({x.size(1), x.size(0)}, x.options().dtype(format));
}

// An expert is given any number of rows, and a cast takes a positive multiple of 16.
Tensor with_zero_rows(const Tensor& x) {
  constexpr int64_t kMultiple = 16;
  const int64_t missing = x.size(0) == 0 ? kMultiple : -x.size(0) & (kMultiple - 1);
  return missing == 0 ? x : at::constant_pad_nd(x, {0, 0, 0, missing});
}

Tensor padded_cast(const Fp8Scaling& scaling, int64_t layer, const Tensor& values,
                   Fp8Scaling::Operand operand, bool transposed) {
  const at::ScalarType format = operand == Fp8Scaling::kInput ? at::kFloat8_e4m3fn : at::kFloat8_e5m2;
  const Tensor padded = with_zero_rows(values);
  Tensor cast = transposed ? empty_transposed(padded, format) : empty_as(padded, format);
  scaling.cast_(transposed ? Tensor() : cast, transposed ? cast : Tensor(), padded, layer, operand);
  return cast;
}

void multiply_groups_(const Kernels& kernels, const Tensor& out, const Tensor& cast,
                      const std::vector<Tensor>& weights, const Tensor& unscale, const Tensor& weight_unscale,
                      const RowGroups& groups) {
  for (int64_t group = 0; group < groups.count(); ++group) {
    const Tensor rows = groups.rows_of(cast, group);
    if (rows.size(0) == 0) continue;
    kernels.fp8_matmul_(groups.rows_of(out, group), rows, weights[group], unscale, weight_unscale,
                        /*accumulate=*/false);
  }
}

}  // namespace

Fp8Products::Fp8Products(Weight weight, const Placement& placement, const Fp8Scaling& scaling, int64_t index)
    : weight_(std::move(weight)), placement_(placement), scaling_(scaling), index_(index) {}

bool Fp8Products::is_active() const {
  return scaling_.has_history();
}

void Fp8Products::observe_input(const Tensor& x) const {
  scaling_.cast_({}, {}, with_zero_rows(x), index_, Fp8Scaling::kInput);
}

void Fp8Products::observe_gradient(const Tensor& gradient) const {
  scaling_.cast_({}, {}, with_zero_rows(gradient), index_, Fp8Scaling::kGradient);
}

void Fp8Products::forward_(const Tensor& out, const Tensor& x) {
  cast_weight();
  const Tensor cast = empty_as(x, at::kFloat8_e4m3fn);
  scaling_.cast_(cast, {}, x, index_, Fp8Scaling::kInput);
  placement_.kernels.fp8_matmul_(out, cast, plain_weight_, scaling_.unscale(index_, Fp8Scaling::kInput),
                                 weight_unscale_, /*accumulate=*/false);
  drop_transient_casts();
}

Tensor Fp8Products::backward_input_(const Tensor& input_gradient, const Tensor& gradient) {
  cast_weight();
  const Tensor cast = empty_as(gradient, at::kFloat8_e5m2);
  Tensor transposed = weight_.gradient().defined() ? empty_transposed(gradient, at::kFloat8_e5m2) : Tensor();
  scaling_.cast_(cast, transposed, gradient, index_, Fp8Scaling::kGradient);
  placement_.kernels.fp8_matmul_(input_gradient, cast, transposed_weight_,
                                 scaling_.unscale(index_, Fp8Scaling::kGradient), weight_unscale_,
                                 /*accumulate=*/false);
  drop_transient_casts();
  return transposed;
}

void Fp8Products::backward_weight(const Tensor& transposed_gradient, const Tensor& x) const {
  const Tensor cast = empty_transposed(x, at::kFloat8_e4m3fn);
  scaling_.cast_({}, cast, x, index_, Fp8Scaling::kInput);
  placement_.kernels.fp8_matmul_(weight_.gradient(), transposed_gradient, cast,
                                 scaling_.unscale(index_, Fp8Scaling::kGradient),
                                 scaling_.unscale(index_, Fp8Scaling::kInput), /*accumulate=*/true);
}

void Fp8Products::forward_(const Tensor& out, const Tensor& x, const RowGroups& groups) {
  cast_weight();
  multiply_groups_(placement_.kernels, out,
                   padded_cast(scaling_, index_, x, Fp8Scaling::kInput, /*transposed=*/false),
                   plain_weight_.chunk(groups.count(), 0), scaling_.unscale(index_, Fp8Scaling::kInput),
                   weight_unscale_, groups);
  drop_transient_casts();
}

void Fp8Products::backward_input_(const Tensor& input_gradient, const Tensor& gradient,
                                  const RowGroups& groups) {
  cast_weight();
  multiply_groups_(placement_.kernels, input_gradient,
                   padded_cast(scaling_, index_, gradient, Fp8Scaling::kGradient,
                               /*transposed=*/false),
                   transposed_weight_.chunk(groups.count(), 1),
                   scaling_.unscale(index_, Fp8Scaling::kGradient), weight_unscale_, groups);
  drop_transient_casts();
}

void Fp8Products::backward_weight(const Tensor& gradient, const Tensor& x, const RowGroups& groups) const {
  const std::vector<Tensor> gradients = weight_.gradient().chunk(groups.count());
  for (int64_t group = 0; group < groups.count(); ++group) {
    if (groups.rows_of(x, group).size(0) == 0) continue;
    const auto transposed = [&](const Tensor& values, Fp8Scaling::Operand operand) {
      return padded_cast(scaling_, index_, groups.rows_of(values, group), operand,
                         /*transposed=*/true);
    };
    placement_.kernels.fp8_matmul_(gradients[group], transposed(gradient, Fp8Scaling::kGradient),
                                   transposed(x, Fp8Scaling::kInput),
                                   scaling_.unscale(index_, Fp8Scaling::kGradient),
                                   scaling_.unscale(index_, Fp8Scaling::kInput), /*accumulate=*/true);
  }
}

void Fp8Products::weight_changed() {
  if (weight_.info().storage == Storage::kTrainable)
    plain_weight_ = transposed_weight_ = weight_unscale_ = Tensor();
}

void Fp8Products::cast_weight() {
  if (plain_weight_.defined()) return;
  const Tensor value = weight_.value();
  const Tensor amax = at::zeros({1}, placement_.options(at::kFloat));
  if (!weight_unscale_.defined()) {
    placement_.kernels.fp8_cast_({}, {}, value, at::ones_like(amax), amax);
    placement_.mesh.tensor.all_reduce_(amax, Reduction::kMax);
    if (weight_.info().experts > 0) placement_.mesh.expert.all_reduce_(amax, Reduction::kMax);
    weight_unscale_ = amax.clamp_min(kSmallestAmax) / kE4m3Max;
  }
  plain_weight_ = empty_as(value, at::kFloat8_e4m3fn);
  transposed_weight_ = empty_transposed(value, at::kFloat8_e4m3fn);
  placement_.kernels.fp8_cast_(plain_weight_, transposed_weight_, value, weight_unscale_.reciprocal(), amax);
}

// Keeping the casts of a sharded or NF4 weight would take back the memory that it saves.
void Fp8Products::drop_transient_casts() {
  if (!weight_.is_resident()) plain_weight_ = transposed_weight_ = Tensor();
}

Fp8Scaling::Fp8Scaling(const Fp8Spec& spec, const Placement& placement, int64_t layers)
    : spec_(spec),
      placement_(placement),
      history_(at::zeros({layers * kOperands, spec.history_length}, placement.options(at::kFloat))),
      amax_(at::zeros({layers * kOperands}, history_.options())),
      scale_(at::ones_like(amax_)),
      unscale_(at::ones_like(amax_)),
      target_(at::tensor({kE4m3Max / kInputHeadroom, kE5m2Max / kGradientHeadroom})
                  .to(history_.options())
                  .repeat({layers})),
      is_gradient_(at::arange(layers * kOperands, history_.options()).remainder(kOperands) ==
                   int64_t{kGradient}) {}

Fp8Products& Fp8Scaling::add_layer(Weight weight) {
  return layers_.emplace_back(std::move(weight), placement_, *this, static_cast<int64_t>(layers_.size()));
}

void Fp8Scaling::cast_(const Tensor& plain, const Tensor& transposed, const Tensor& values, int64_t layer,
                       Operand operand) const {
  const int64_t place = layer * kOperands + operand;
  placement_.kernels.fp8_cast_(plain, transposed, values, scale_.narrow(0, place, 1),
                               amax_.narrow(0, place, 1));
}

void Fp8Scaling::begin_step(double gradient_scale) {
  gradient_scale_ = gradient_scale;
  const Tensor past = spec_.most_recent ? history_.select(1, 0) : history_.amax(1);
  const Tensor amax = at::where(is_gradient_, past * gradient_scale, past);
  // An operand that has only been zero says nothing about the next step, and gets no scaling.
  unscale_ = at::where(amax > kSmallestAmax, amax / target_, 1.0);
  scale_ = unscale_.reciprocal();
}

void Fp8Scaling::end_step() {
  placement_.mesh.stage.all_reduce_(amax_, Reduction::kMax);
  const Tensor newest = at::where(is_gradient_, amax_ / gradient_scale_, amax_);
  history_ = at::cat({newest.unsqueeze(1), history_.narrow(1, 0, spec_.history_length - 1)}, 1);
  amax_.zero_();
  has_history_ = true;
  for (Fp8Products& layer : layers_) layer.weight_changed();
}

std::vector<std::pair<std::string, Tensor>> Fp8Scaling::histories() const {
  std::vector<std::pair<std::string, Tensor>> named;
  named.reserve(layers_.size());
  for (const Fp8Products& layer : layers_) {
    named.emplace_back(layer.name(),
                       history_.narrow(0, static_cast<int64_t>(named.size()) * kOperands, kOperands));
  }
  return named;
}

}  // namespace braise
