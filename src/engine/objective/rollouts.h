// A batch of GRPO's answers: sampled by the model in training, scored by the agent, and ranked in their
// groups.
#pragma once

#include <stdexcept>

#include "engine/batch/row_share.h"

namespace braise {

// The agent could not score a batch. Every rank throws it, before the step has changed anything.
class RewardsFailed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Rollout {
  std::vector<int32_t> ids;  // As they were drawn, with the stop if there was one.
  bool truncated = false;
  std::optional<double> reward;  // Nothing if it could not be had. The answer then counts for nothing.
  double advantage = 0;
  // The log-probability of each id: as the sampler found it and, where they are needed, as the model did
  // before the batch's first update and as the reference does.
  std::vector<float> sampled, old, reference;
};
BRAISE_JSON_FIELDS(Rollout, ids, truncated, reward, advantage, sampled, old, reference)

// Each prompt's samples in turn, with their rewards and advantages. All ranks call it together.
std::vector<Rollout> roll_out(Model& model, const Job& job, const RowSource& prompts, int64_t cached_tokens);

// Of one prompt's samples. They are all zero if the rewards are equal.
void set_advantages(std::span<Rollout> group, const GrpoSpec& spec);

bool has_signal(std::span<const Rollout> group);

// The batch's fields of the line of metrics.
Json describe_rollouts(std::span<const Rollout> batch, const GrpoSpec& spec);

}  // namespace braise
