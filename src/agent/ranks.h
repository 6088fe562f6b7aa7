// The environment and the cores of each rank that a node starts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "agent/nodes/node_place.h"
#include "base/system/process.h"

namespace braise {

// What one attempt's ranks are told, as torchrun would tell them.
struct RankPlan {
  NodePlace place;  // With the address and port where the ranks meet.
  int64_t ranks_per_node = 1;
  std::string run_id;
  int64_t restart_count = 0;
  int64_t max_restarts = 0;
};

// A copy of `process` for each rank of this node, with its variables and a share of the cores.
std::vector<ProcessSpec> plan_local_ranks(const ProcessSpec& process, const RankPlan& plan);

// Rank 0 inherits the socket, so no other program can take the port between our choice and its use.
void hand_over_store(const Descriptor& socket, ProcessSpec& first_rank);

// Sets a variable of `process`. Returns false, and changes nothing, if the user has set it.
bool set_default(ProcessSpec& process, const std::string& name, const std::string& value);

}  // namespace braise
