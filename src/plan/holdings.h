// The sizes of a model's units on one rank, from which memory and traffic follow.
#pragma once

#include <algorithm>
#include <vector>

#include "job/job.h"

namespace braise {

// A unit's buffers on one tensor- and expert-parallel rank, before a shard group divides them. In values.
struct UnitSize {
  double trained = 0;
  double state_bytes = 0;  // The optimizer's, without the masters.
  double frozen = 0;
  double nf4_bytes = 0;
  double linear = 0;                  // What FP8 casts.
  double largest_linear = 0;          // The largest matrix of one product,
  double largest_tensor = 0;          // and of one tensor, as a file holds it.
  double largest_orthogonalized = 0;  // Of Muon's matrices, whole.
  double orthogonalizing_flops = 0;   // In a step, for the whole matrices.

  double stored_bytes(double value_bytes) const { return (trained + frozen) * value_bytes + nf4_bytes; }
};

struct BlockSize {
  UnitSize dense;
  UnitSize experts;  // They have a shard group of their own.
};

struct Holdings {
  BlockSize embedding;
  std::vector<BlockSize> layers;
  BlockSize head;
  std::vector<BlockSize> tower;  // The image encoder's.
};

// Of the job's layout, only the tensor and expert degrees matter.
Holdings measure_holdings(const Job& job);

// The tokens that shorter rows may fill in place of one full row. A CPU gains nothing from more than about a
// thousand, and pairs need no more, since they are not packed to the row's length.
inline int64_t room_of_a_row(const Job& job, bool on_cpu) {
  constexpr int64_t kEnoughForACpu = 1024;
  return on_cpu && job.objective.rows() == RowKind::kPair ? std::min(job.data.row_length, kEnoughForACpu)
                                                          : job.data.row_length;
}

// Whether a micro-batch may compute once the start that its documents have in common. Not if equal tokens can
// have different activations, through dropout, images or a router's balancing. Nor under FP8, where a shared
// token's summed gradient would make the scales depend on the layout.
bool may_share_prefixes(const Job& job, bool on_cpu, bool training);

// The rows and micro-batches of a step, on the data-parallel rank that gets the most. Each answer of a
// pair or of a group counts as a row, and two micro-batches that go side by side as one.
struct RankLoad {
  explicit RankLoad(const Job& job);

  int64_t rows;
  int64_t micro_batches;
  double micro_rows;
  double micro_tokens;  // After the context split.
};

}  // namespace braise
