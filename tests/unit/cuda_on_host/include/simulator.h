#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

// Runs a CUDA launch on one host thread: a block at a time, with a fiber for each of its threads.
//
// A warp runs until all its threads have ended or wait at a barrier, and only then does the next one start.
// So warps are as far apart as the kernel's barriers allow, and a missing barrier changes what some thread
// reads.
namespace braise::simulator {

enum class Order { kRising, kFalling, kShuffled };

// Of the blocks of a launch, the warps of a block and the lanes of a warp.
void set_order(Order wanted);

// How often each kernel has run. One that some line of code could launch is here from the start.
std::map<std::string, int64_t>& launch_counts();

struct Place {
  dim3 thread, block, block_size, grid_size;
};
extern Place place;  // Of the running thread.

// Throws if a GPU would refuse the launch. A kernel that would hang one ends the program.
void run(const std::string& kernel, dim3 blocks, dim3 threads, size_t shared_bytes,
         const std::function<void()>& body);

// Shared memory has exactly the size asked for, and is NaN at the start of each block.
void* shared_object(const void* identity, size_t bytes);
void* dynamic_shared();

void wait_for_block();

// Waits until all 32 lanes have given theirs for the same instruction, and returns them all.
struct LaneWords {
  uint32_t words[6];
};
const LaneWords* exchange_in_warp(const char* instruction, const LaneWords& own);
int lane();

uint64_t shuffle_xor(uint64_t value, int distance);

}  // namespace braise::simulator
