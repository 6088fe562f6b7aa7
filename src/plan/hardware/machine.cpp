// Derives a Machine from an instance type, a GPU's name or a count of cores.
#include "plan/hardware/machine.h"

#include <fmt/format.h>

#include <algorithm>

#include "job/precision.h"

namespace braise {
namespace {

// Of a link's nominal rate, what a large collective gets.
constexpr double kLinkEfficiency = 0.8;
constexpr double kPciBytesPerSecond = 25e9;
// Two fused multiply-adds a cycle, at about 3 GHz.
constexpr double kLaneFlops = 12.5e9;
constexpr double kLoopbackBytesPerSecond = 2e9;

// NVLink or NeuronLink, one way.
double nominal_link(std::string_view accelerator) {
  if (accelerator == "B200" || accelerator == "B300") return 900e9;
  if (accelerator == "H100" || accelerator == "H200") return 450e9;
  if (accelerator == "A100") return 300e9;
  return accelerator.starts_with("Trainium") ? 192e9 : kPciBytesPerSecond;
}

}  // namespace

Machine machine_of(const Instance& instance) {
  const auto sharers = static_cast<double>(instance.processes_each);
  return {.name = fmt::format("{} ({})", instance.name, instance.accelerator),
          .accelerated = true,
          .memory_bytes = static_cast<double>(instance.memory_mib << 20) / sharers,
          .peak_flops = instance.bf16_tflops * 1e12 / sharers,
          .link_within_node = kLinkEfficiency * nominal_link(instance.accelerator),
          .network_of_node = kLinkEfficiency * std::max(instance.network_gbps, 10.0) * 1e9 / 8};
}

Machine cpu_machine(double memory_bytes, int64_t cores, int64_t ranks, int64_t values_in_a_vector) {
  const auto sharers = static_cast<double>(ranks);
  return {.name = fmt::format("this machine ({} CPU cores)", cores),
          .memory_bytes = memory_bytes / sharers,
          .peak_flops = kLaneFlops * static_cast<double>(cores * values_in_a_vector) / sharers,
          .link_within_node = kLoopbackBytesPerSecond,
          .network_of_node = kLoopbackBytesPerSecond};
}

Machine gpu_machine(const std::string& name, double memory_bytes) {
  const std::optional<Instance> known = find_gpu(name);
  Machine machine =
      known ? machine_of(*known)
            : Machine{.accelerated = true, .link_within_node = kLinkEfficiency * kPciBytesPerSecond};
  machine.name = fmt::format("this machine ({})", name);
  machine.memory_bytes = memory_bytes;
  return machine;
}

int64_t value_bytes(const Job& job, const Machine& machine) {
  return training_precision(job.compute, machine.accelerated) == Precision::kFloat32 ? 4 : 2;
}

}  // namespace braise
