#pragma once

#include <span>

#include "formats/token_shards.h"
#include "model/model.h"

namespace braise {

// `first_position` is that of rows[0] in the run's series of rows.
MicroBatch make_training_batch(std::span<const Row> rows, int64_t first_position, const Model& model);

MicroBatch make_evaluation_batch(std::span<const Row> rows, at::Device device);

// The next `ids` of one document that has `earlier` tokens before them.
MicroBatch make_generation_batch(const std::vector<int32_t>& ids, int32_t earlier, bool all_logits,
                                 at::Device device);

}  // namespace braise
