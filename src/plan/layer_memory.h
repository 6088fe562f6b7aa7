// The activation memory of each decoder layer, of an image, and of the logits.
#pragma once

#include <vector>

#include "arch/layer_spec.h"
#include "job/job.h"

namespace braise {

// What one decoder layer takes on a rank besides its weights, in bytes for each token of that rank's
// micro-batch (after the context split, before the sequence split). No `mode` here is Recompute::kAuto.
struct LayerBytes {
  double input = 0;
  double gate_up = 0;
  double all = 0;      // What backward reads, those two included.
  double working = 0;  // What backward adds to that at its peak.

  // From forward until backward.
  double kept(Recompute mode) const {
    return mode == Recompute::kFull ? input : mode == Recompute::kSelective ? all - gate_up : all;
  }
  // At the layer's peak, beyond what it keeps. One layer at a time needs it.
  double scratch(Recompute mode) const { return all - kept(mode) + working; }
};

using LayerMemory = std::vector<LayerBytes>;  // For each decoder layer.

// `value_bytes` is the size of the compute type.
LayerMemory layer_memory(const Job& job, int64_t value_bytes, bool on_gpu);

// What one image in a micro-batch adds on the first pipeline stage, in bytes: the tower and its output. The
// text side of the cross-attention layers is in LayerMemory.
struct ImageMemory {
  double kept = 0;
  double scratch = 0;
  double keys_values = 0;  // Kept by each cross-attention layer that is not recomputed in full.
};

// `mode` is that of the tower's layers. Zero without a tower.
ImageMemory image_memory(const Job& job, int64_t value_bytes, Recompute mode);

// How many of `rows` tokens the lm_head makes logits for at once. Each chunk reads the output matrix three
// times and rewrites its gradient, so chunks are as large as memory allows.
int64_t logit_rows_per_chunk(int64_t rows, int64_t row_bytes, bool on_cpu);

// The rows of logits whose divergence from a teacher's is found at once, in kDivergenceCopies fp32 tensors.
int64_t divergence_rows(int64_t vocabulary, bool on_cpu);
inline constexpr int64_t kDivergenceCopies = 6;

}  // namespace braise
