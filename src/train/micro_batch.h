#pragma once

#include <span>

#include "formats/token_shards.h"
#include "job/flops.h"
#include "model/model.h"

namespace braise {

// This data-parallel rank's rows of a step or a validation pass.
struct RowShare {
  RowShare(const Mesh& mesh, int64_t total_rows, int64_t micro_rows);

  // Empty where this rank has fewer rows than another: all ranks run equally many micro-batches.
  Range micro_batch(int64_t index) const;

  Range rows;
  int64_t micro_rows;
  int64_t micro_batches;
};

// Stands in for an empty micro-batch. It repeats a token of the step, so that it adds nothing to FP8's
// abs-maxima.
Row weightless_row(const Row& real);

// This rank's part of some rows. `first_position` is that of rows[0] in the run's series of rows.
MicroBatch make_micro_batch(std::span<const Row> rows, int64_t first_position, const Model& model,
                            bool training);

// The next `ids` of one document that has `earlier` tokens before them.
MicroBatch make_generation_batch(const std::vector<int32_t>& ids, int32_t earlier, bool all_logits,
                                 at::Device device);

// The total of every data-parallel rank's `own`.
Workload total_workload(const Workload& own, const Mesh& mesh);

}  // namespace braise
