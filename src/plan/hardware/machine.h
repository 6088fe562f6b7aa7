// The memory, speed and links that the planner assumes for one rank.
#pragma once

#include <string>

#include "job/job.h"
#include "plan/hardware/instances.h"

namespace braise {

// The hardware that a plan is for. Figures are for one rank unless they say otherwise.
struct Machine {
  std::string name;  // "p5.48xlarge (H100)"
  bool accelerated = false;
  double memory_bytes = 0;
  double peak_flops = 0;  // Dense bf16 on an accelerator, fp32 on a CPU. 0: unknown.
  // Bytes a second, one way, as collectives get them.
  double link_within_node = 0;
  double network_of_node = 0;
};

Machine machine_of(const Instance& instance);

// `ranks` processes that share a host's memory and cores.
Machine cpu_machine(double memory_bytes, int64_t cores, int64_t ranks, int64_t values_in_a_vector);

// A GPU known only by what nvidia-smi says.
Machine gpu_machine(const std::string& name, double memory_bytes);

// The size of a value in the type that the job would compute in there.
int64_t value_bytes(const Job& job, const Machine& machine);

// How much faster than in bf16 the decoder's linear layers are there, with their casts.
inline constexpr double kFp8Speedup = 1.6;
inline double linear_speedup(const Job& job, const Machine& machine) {
  return job.compute.fp8 && machine.accelerated ? kFp8Speedup : 1;
}

}  // namespace braise
