#include "plan/recompute.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/strings.h"

namespace braise {

RecomputePlan RecomputePlan::uniform(int64_t layers, Recompute mode) {
  return {layers, mode == Recompute::kFull ? layers : 0, mode == Recompute::kSelective ? layers : 0, mode};
}

RecomputeFlops::RecomputeFlops(const Job& job, double linear_speedup) {
  const Architecture& model = job.model.architecture;
  const auto product = [&](int64_t width) {
    return 2 * static_cast<double>(model.hidden * width) / linear_speedup;
  };
  const double down = product(std::max<int64_t>(1, model.experts_per_token) * model.ffn);
  selective = model.activation == Activation::kSwiGlu ? 2 * down : down;
  // A query meets half of its row's keys on average, in two products.
  const int64_t length = job.data.row_length;
  const int64_t keys = model.sliding_window > 0 ? std::min(length / 2, model.sliding_window) : length / 2;
  const double attention = product(2 * model.head_dim * (model.heads + model.kv_heads)) +
                           4 * static_cast<double>(model.heads * model.head_dim * keys);
  // Only a router's gradient needs the down projection again.
  full = attention + selective + (model.experts > 0 ? down : 0);
}

RecomputePlan cheapest_recompute(int64_t layers, const RecomputeFlops& flops,
                                 const std::function<bool(const RecomputePlan&)>& fits) {
  if (const auto none = RecomputePlan::uniform(layers, Recompute::kNone); fits(none)) return none;
  RecomputePlan best = RecomputePlan::uniform(layers, Recompute::kFull);
  // Each layer that is taken out of full recompute asks for at least as many selective ones as before.
  for (RecomputePlan plan = best; plan.full >= 0; --plan.full) {
    while (!fits(plan)) {
      if (plan.full + ++plan.selective > layers) return best;
    }
    if (flops.of(plan) < flops.of(best)) best = plan;
  }
  return best;
}

std::string describe(const RecomputePlan& plan, const Architecture& model) {
  const auto some = [&](int64_t count) {
    return count == plan.layers ? "every layer"
                                : fmt::format("{} of {}", count, count_of(plan.layers, "layer"));
  };
  std::vector<std::string> parts;
  if (model.vision && plan.tower == Recompute::kFull) parts.emplace_back("the image encoder");
  if (plan.full > 0) parts.push_back(some(plan.full) + " in full");
  if (plan.selective > 0) parts.push_back(some(plan.selective) + " selectively");
  return parts.empty() ? "nothing" : fmt::format("{}", fmt::join(parts, " and "));
}

}  // namespace braise
