#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/random.h"
#include "kernels/twin_check.h"

// The inputs and calls with which kernels/twin_check.h tries each operation.
namespace braise {

struct TwinCase {
  // Calls operations on its own copies of the inputs, and returns all that they may have written. Views are
  // cut inside, from wider tensors that are returned whole, so a write outside a view shows.
  using Operation = std::function<std::vector<Tensor>(const Kernels&, const std::vector<Tensor>&)>;

  static constexpr double kExact = 0;  // As `noise`: not even the rounding.

  std::string kernel;
  std::vector<Tensor> inputs;  // On the CPU.
  Operation operation;
  // A value may differ from the twin's by one rounding to its type, plus `noise` times the largest value of
  // its tensor, which counts as at least `least_scale`.
  double noise;
  double least_scale;
  bool strict;          // Also to be run twice, and with NaN and infinity in each input.
  std::string variant;  // What the inputs' shapes do not say.
};

class Draws {
 public:
  explicit Draws(uint64_t seed) : seed_(seed) {}

  uint64_t seed() const { return seed_; }
  uint64_t word() { return random_word(seed_, count_++); }
  int64_t below(int64_t end) { return static_cast<int64_t>(word() % end); }

 private:
  uint64_t seed_;
  uint64_t count_ = 0;
};

// A case is valid only while `visit` runs.
void for_each_twin_case(at::Device device, at::ScalarType type, CheckDepth depth,
                        int64_t whole_rows_head_size, Draws& draws,
                        const std::function<void(const TwinCase&)>& visit);

}  // namespace braise
