// An estimate of a step's time, from its arithmetic and its traffic.
#pragma once

#include <string>
#include <vector>

#include "plan/flops.h"
#include "plan/hardware/machine.h"
#include "plan/holdings.h"
#include "plan/layer_memory.h"
#include "plan/recompute.h"

namespace braise {

// What one rank sends along one axis in a step.
struct Traffic {
  const char* axis;  // shard, replica, tensor, context, expert, pipeline, offload or optimizer
  double bytes = 0;
  double seconds = 0;
  bool crosses_nodes = false;
  bool overlaps = false;  // The engine computes meanwhile.
};

// Of the tokens in a step's rows.
struct TokenShares {
  double computed = 1;  // The others are in a prompt that another row computes.
  double labelled = 1;
};

// A step's FLOPs over all ranks, if every row is one full document.
struct StepFlops {
  explicit StepFlops(const Job& job, const TokenShares& shares = {});

  double model = 0;      // As the metrics count them.
  double attention = 0;  // The part of it that FP8 does not speed up, with the head.
  double head = 0;
  double frozen = 0;  // Beside those: the forward passes of a reference, a teacher or the sampler.
  double images = 0;  // The part that grows with the images.
};

struct StepTime {
  std::vector<Traffic> traffic;
  // Both 0 if the machine's speed is unknown.
  double fastest_seconds = 0;
  double slowest_seconds = 0;
};

StepTime estimate_step(const Job& job, const Machine& machine, const Holdings& holdings,
                       const LayerMemory& activations, const StepFlops& flops,
                       const RecomputePlan& recompute);

// What the estimate rests on, a sentence each.
std::vector<std::string> speed_assumptions(const Job& job, const Machine& machine);

// The rows of real data are often far from full.
struct MeanRows {
  int64_t tokens = 0;         // Of a document. 0: the data was not read, so every row is full.
  double labelled_share = 1;  // Of those tokens.
};

// A micro-batch is filled by its tokens, so it holds more rows when they are short.
Job with_mean_rows(Job job, const MeanRows& mean);

StepTime estimate_mean_step(const Job& job, const MeanRows& mean, const Machine& machine,
                            const Holdings& holdings, const RecomputePlan& recompute);

}  // namespace braise
