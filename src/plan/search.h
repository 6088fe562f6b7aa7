// Searches for parallel layouts that fit a machine.
#pragma once

#include <optional>
#include <vector>

#include "plan/memory.h"
#include "plan/speed.h"

namespace braise {

// A way to run the same training.
struct Candidate {
  ParallelSpec layout;
  int64_t micro_rows = 1;
  bool offload = false;
  Memory memory;
  StepTime time;
  OptimizerSpec optimizer;
  bool fp8 = false;
};

// The layouts that fit with room to spare, fastest first, each with its best micro-batch under automatic
// recompute. The nodes and the global batch stay the job's. Memory is for full rows, and time for `mean`
// ones.
std::vector<Candidate> search_layouts(const Job& job, const Machine& machine, const MeanRows& mean = {});

// The best layout on the job's nodes with each smaller form of its optimizer that fits, from the least change
// to the most: offloaded, with 8-bit moments, with bf16 masters, without FP8's copies of the weights. A form
// is left out if a part of it suffices.
std::vector<Candidate> fit_with_smaller_optimizer(const Job& job, const Machine& machine,
                                                  const MeanRows& mean = {});

// The best layout on the fewest nodes, of up to 1,024, on which any fits.
std::optional<Candidate> fit_on_fewest_nodes(const Job& job, const Machine& machine);

}  // namespace braise
