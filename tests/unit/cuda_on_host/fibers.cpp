// The scheduler behind simulator.h.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "base/error.h"
#include "simulator.h"

// Saves the x86-64 registers that a call must keep, and goes on with those at `to`. swapcontext() would add a
// system call to each of millions of switches. The sanitizer is not told of them, which is safe as long as
// nothing throws on a fiber.
extern "C" void braise_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl braise_switch_stacks
braise_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

namespace braise::simulator {

Place place;

namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10;
// Enough for a sanitizer's report. The odd size keeps the stacks' tops out of each other's cache sets.
constexpr size_t kStackBytes = (128 << 10) + 1088;

enum class State { kReady, kAtWarp, kAtBarrier, kEnded };

struct Fiber {
  void* stack_pointer = nullptr;
  std::unique_ptr<char[]> stack;
  State state = State::kEnded;
  const char* instruction = nullptr;
  dim3 thread;
};

Order order = Order::kRising;
std::mt19937 shuffler;  // NOLINT(bugprone-random-generator-seed): a failure should repeat.
void* scheduler_stack_pointer = nullptr;
std::array<Fiber, kMaxThreads> fibers;
int running = 0;
const std::string* kernel_name = nullptr;
const std::function<void()>* kernel_body = nullptr;
// By the identity of their type. The dynamic one's is null.
std::map<const void*, std::vector<char>> shared_objects;
// What the running warp's lanes give to the next exchange, and what they gave to the last.
std::array<LaneWords, kWarp> given, exchanged;

[[noreturn]] void stop(const char* problem) {
  fmt::print(stderr, "{}: {}\n", *kernel_name, problem);
  std::abort();
}

void pause_as(State state) {
  fibers[running].state = state;
  braise_switch_stacks(&fibers[running].stack_pointer, scheduler_stack_pointer);
}

// A fiber serves one thread after another.
[[noreturn]] void serve() {
  while (true) {
    (*kernel_body)();
    pause_as(State::kEnded);
  }
}

void give_stack(Fiber& fiber) {
  fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  // From the top down: a null return address for serve(), serve() itself, and the six registers.
  void** frame = reinterpret_cast<void**>(fiber.stack.get() + kStackBytes) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(&serve);
  fiber.stack_pointer = static_cast<void*>(frame);
}

std::vector<int> in_order(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == Order::kFalling) std::ranges::reverse(numbers);
  if (order == Order::kShuffled) std::ranges::shuffle(numbers, shuffler);
  return numbers;
}

dim3 coordinates(unsigned number, dim3 size) {
  return {number % size.x, number / size.x % size.y, number / size.x / size.y};
}

// Until each of its threads has ended or waits at a barrier.
void run_warp(int warp) {
  const std::span<Fiber> lanes(&fibers[warp * kWarp], kWarp);
  const std::vector<int> turns = in_order(kWarp);
  while (true) {
    for (const int lane : turns) {
      if (lanes[lane].state == State::kEnded) continue;
      running = warp * kWarp + lane;
      place.thread = lanes[lane].thread;
      braise_switch_stacks(&scheduler_stack_pointer, lanes[lane].stack_pointer);
    }
    if (std::ranges::count(lanes, State::kAtWarp, &Fiber::state) == 0) return;
    for (const Fiber& lane : lanes) {
      if (lane.state != State::kAtWarp || lane.instruction != lanes[0].instruction)
        stop("only some lanes of a warp reach an instruction that needs them all");
    }
    exchanged = given;
  }
}

// As on a GPU, a barrier does not wait for threads that have ended.
void run_block(int threads) {
  for (auto& [identity, bytes] : shared_objects) std::ranges::fill(bytes, '\xff');
  const std::span<Fiber> block(fibers.data(), threads);
  for (Fiber& fiber : block) fiber.state = State::kReady;
  do {
    for (const int warp : in_order(threads / kWarp)) run_warp(warp);
  } while (std::ranges::count(block, State::kAtBarrier, &Fiber::state) > 0);
}

}  // namespace

void set_order(Order wanted) {
  order = wanted;
}

std::map<std::string, int64_t>& launch_counts() {
  static std::map<std::string, int64_t> counts;
  return counts;
}

void run(const std::string& kernel, dim3 blocks, dim3 threads, size_t shared_bytes,
         const std::function<void()>& body) {
  constexpr unsigned kMaxOuterBlocks = 65535;
  const int thread_count = static_cast<int>(threads.x * threads.y * threads.z);
  const int block_count = static_cast<int>(blocks.x * blocks.y * blocks.z);
  if (thread_count == 0 || thread_count > kMaxThreads || thread_count % kWarp != 0 || block_count <= 0 ||
      std::max(blocks.y, blocks.z) > kMaxOuterBlocks || shared_bytes > kMaxSharedBytes) {
    fail("cannot launch {} with {} blocks of {} threads and {} shared bytes", kernel, block_count,
         thread_count, shared_bytes);
  }
  kernel_name = &kernel;
  kernel_body = &body;
  place.block_size = threads;
  place.grid_size = blocks;
  shared_objects.clear();
  shared_objects[nullptr] = std::vector<char>(shared_bytes);
  for (int number = 0; number < thread_count; ++number) {
    if (!fibers[number].stack) give_stack(fibers[number]);
    fibers[number].thread = coordinates(number, threads);
  }
  for (const int block : in_order(block_count)) {
    place.block = coordinates(block, blocks);
    run_block(thread_count);
  }
}

void* shared_object(const void* identity, size_t bytes) {
  return shared_objects.try_emplace(identity, bytes, '\xff').first->second.data();
}

void* dynamic_shared() {
  return shared_objects[nullptr].data();
}

void wait_for_block() {
  pause_as(State::kAtBarrier);
}

const LaneWords* exchange_in_warp(const char* instruction, const LaneWords& own) {
  given[lane()] = own;
  fibers[running].instruction = instruction;
  pause_as(State::kAtWarp);
  return exchanged.data();
}

int lane() {
  return running % kWarp;
}

}  // namespace braise::simulator
