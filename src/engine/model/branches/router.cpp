// Top-k routing, Sinkhorn balancing, and the gradients of the balance loss and the z-loss.
#include "engine/model/branches/router.h"

#include <ATen/ATen.h>

#include <cmath>

#include "engine/kernels/products.h"

namespace braise {
namespace {

// A fixed count: a test of convergence would wait for the device, and tie a row to the others in its batch.
constexpr int kSinkhornIterations = 20;
// With these floors no factor overflows fp64, even for an expert that no token wants.
constexpr double kLeastProbability = 1e-100;
constexpr double kLeastSum = 1e-300;

// Four decimals keep a line of metrics short, since it holds a load for each expert.
double rounded(const Tensor& load) {
  constexpr double kSteps = 1e4;
  return std::round(load.item<double>() * kSteps) / kSteps;
}

// From the gradient of a softmax's output to that of its input.
Tensor through_softmax(const Tensor& gradient, const Tensor& output) {
  return (gradient - (gradient * output).sum(1, /*keepdim=*/true)).mul_(output);
}

}  // namespace

Router::Router(const ExpertsSpec& experts, const LayerContext& layer)
    : target_(layer.model.target),
      spec_(layer.model.job.router),
      choices_(experts.per_token),
      weight_(layer.unit.weight("router")),
      totals_(layer.model.routing_totals.defined() ? layer.model.routing_totals[layer.spec.index]
                                                   : Tensor()) {}

Routing Router::forward(const Tensor& x, const Pass& pass) const {
  const Tensor logits = at::empty({x.size(0), weight_.shape()[0]}, target_.options(at::kFloat));
  Products{target_.kernels, nullptr, pass.decoding}.multiply_(logits, x, weight_.value().t(),
                                                              /*accumulate=*/false, 1);
  const bool balances = pass.training && spec_.balancing == Balancing::kSinkhorn;
  const Tensor chosen =
      std::get<1>((balances ? sinkhorn_scores(logits, pass.batch.grid) : logits).topk(choices_));
  return {logits, chosen, logits.gather(1, chosen).softmax(1)};
}

// Scales each row's probabilities by token and by expert in turn, until every expert has an equal share of
// the row. Only the experts' factors can change a token's choice.
Tensor Router::sinkhorn_scores(const Tensor& logits, const RowGrid& grid) const {
  const int64_t rows = grid.lengths.size(0);
  const int64_t experts = logits.size(1);
  const Tensor own = logits.softmax(1, at::kDouble).clamp_min_(kLeastProbability);
  // Context-parallel ranks fill different cells, so one sum gives each of them the whole rows, exactly.
  const Tensor cells = at::zeros({rows * grid.width + 1, experts}, own.options())
                           .index_copy_(0, grid.cells, own)
                           .narrow(0, 0, rows * grid.width);
  target_.mesh.context.all_reduce_(cells);

  const Tensor probabilities = cells.view({rows, grid.width, experts});
  const Tensor fair_share = grid.lengths.to(at::kDouble).div_(experts).view({rows, 1, 1});
  Tensor by_expert = at::ones({rows, experts, 1}, own.options());
  for (int iteration = 0; iteration < kSinkhornIterations; ++iteration) {
    const Tensor by_token = probabilities.bmm(by_expert).clamp_min_(kLeastSum).reciprocal_();
    by_expert = fair_share / probabilities.mT().bmm(by_token);
  }
  return own.mul_(by_expert.squeeze(2).index_select(0, grid.rows));
}

Tensor Router::backward_input_(const Tensor& input_gradient, const Tensor& weights_gradient,
                               const Routing& routing, const Pass& pass) const {
  Tensor gradient = at::zeros_like(routing.logits)
                        .scatter_(1, routing.chosen, through_softmax(weights_gradient, routing.weights));
  // Tensor-parallel ranks see the same tokens, and their gradients are summed.
  if (target_.mesh.coordinates.tensor == 0) {
    gradient.add_(extra_losses_gradient(routing, pass.batch.grid), pass.scales.routers);
  }
  gradient = gradient.to(target_.dtype);
  target_.kernels.matmul_(input_gradient, gradient, weight_.value(), /*accumulate=*/true, 1);
  return gradient;
}

// A row's z-loss is the mean of its tokens' squared log-sum-exps. Its balance loss is the mean over its
// tokens of sum(probability x load), where an expert's load is its share of the row's choices times the
// expert count.
Tensor Router::extra_losses_gradient(const Routing& routing, const RowGrid& grid) const {
  const int64_t experts = routing.logits.size(1);
  const Tensor weights = grid.weights.unsqueeze(1);
  const Tensor probabilities = routing.logits.softmax(1);
  const Tensor log_sum = routing.logits.logsumexp(1, /*keepdim=*/true);
  totals_[kZLossSum].add_((weights * log_sum.square()).sum(at::kDouble));
  const Tensor gradient = probabilities * (log_sum * (2 * spec_.z_loss_coeff));

  // Ones and zeros, whose sums are exact in any order.
  const Tensor given = at::zeros_like(probabilities).scatter_(1, routing.chosen, 1).mul_(weights > 0);
  totals_.narrow(0, kExpertCounts, experts).add_(given.sum(0));
  if (spec_.balancing == Balancing::kAuxLoss) {
    const Tensor counts =
        at::zeros({grid.lengths.size(0), experts}, given.options()).index_add_(0, grid.rows, given);
    target_.mesh.context.all_reduce_(counts);
    const Tensor loads =
        (counts * experts / (grid.lengths * choices_).unsqueeze(1)).index_select(0, grid.rows);
    totals_[kAuxLossSum].add_((weights * loads * probabilities).sum(at::kDouble));
    gradient.add_(through_softmax(loads, probabilities), spec_.aux_loss_coeff);
  }
  return gradient.mul_(weights);
}

void Router::backward_weight(const Tensor& logits_gradient, const Tensor& x) const {
  target_.kernels.matmul_(weight_.gradient(), logits_gradient.t(), x, /*accumulate=*/true, 1);
}

Json routing_metrics(const Tensor& totals, Balancing balancing, int64_t labelled_tokens) {
  if (labelled_tokens == 0) return Json::object();
  const Tensor counts = totals.slice(1, kExpertCounts);
  const Tensor loads = counts / counts.mean(1, /*keepdim=*/true);
  Json fields = Json::object();
  for (const Tensor& load : loads.mean(0).unbind()) fields["expert_load"].push_back(rounded(load));
  fields["expert_load_min"] = rounded(loads.min());
  fields["expert_load_max"] = rounded(loads.max());
  const Tensor losses = totals.mean(0) / labelled_tokens;
  if (balancing == Balancing::kAuxLoss) fields["moe_aux_loss"] = losses[kAuxLossSum].item<double>();
  fields["moe_z_loss"] = losses[kZLossSum].item<double>();
  return fields;
}

}  // namespace braise
