#pragma once

#include <cstdint>
#include <vector>

#include "base/process.h"

namespace braise {

// The processes of one job on this machine.
struct LocalRanks {
  std::vector<ProcessSpec> processes;  // By rank.
  Descriptor store_socket;             // Where they meet. Close it once rank 0 has started.
};

// `count` copies of `process`, with torchrun's variables and a share of the cores each.
LocalRanks plan_local_ranks(const ProcessSpec& process, int64_t count);

}  // namespace braise
