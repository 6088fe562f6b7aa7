// What this machine has.
#pragma once

#include <cstdint>
#include <string>

namespace braise {

std::string host_name();

// The same for all containers on one kernel, which also share their flocks.
std::string machine_id();

// All that the host has, within the limits of this process's control groups.
int64_t host_memory();

// The bytes that this process could still take without swapping, within the limits of its control groups.
int64_t available_host_memory();

bool cpu_has_avx512();

// Whether the CPU multiplies bf16 values itself, with AVX512-BF16. Every CPU with AMX has that too.
bool cpu_has_bf16();

// Within CUDA_VISIBLE_DEVICES.
int64_t visible_gpus();

}  // namespace braise
