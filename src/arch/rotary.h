// The settings and the table of rotary position embeddings.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "arch/architecture.h"

namespace braise {

struct RotarySpec {
  int64_t dim;  // The values of each head that are rotated, from its start. 0: none.
  double theta;
  std::optional<RopeScaling> scaling;

  bool operator==(const RotarySpec&) const = default;
};

// The angle by which each position turns one pair of values.
float rotary_frequency(const RotarySpec& rotary, int64_t pair);

// For each of the first `positions` positions, dim / 2 cosines and then as many sines.
std::vector<float> rotary_table(const RotarySpec& rotary, int64_t positions);

}  // namespace braise
