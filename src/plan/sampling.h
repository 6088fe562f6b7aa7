// The sizes of generation, which the decoder and the planner share.
#pragma once

#include "base/numbers.h"
#include "job/job.h"

namespace braise {

// Past so many sequences, a pass takes longer in proportion.
inline int64_t decoded_together(bool accelerated) {
  return accelerated ? 256 : 48;
}

// The keys and values of one token, on the rank that holds the most.
inline int64_t cached_values_per_token(const Architecture& model, const ParallelSpec& layout) {
  return divide_up(model.layers, layout.pipeline) * 2 * divide_up(model.kv_heads, layout.tensor) *
         model.head_dim;
}

}  // namespace braise
