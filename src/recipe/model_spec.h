#pragma once

#include "recipe/recipe.h"
#include "recipe/settings.h"

namespace braise {

// Fills in the job's model, adapter and tokenizer, from the recipe and the files that it names. Call it last:
// nothing is downloaded once the recipe has a mistake. `job.data.row_length` and `job.compute` must be set.
void read_model(Settings& settings, const ModelSource& source, Job& job);

}  // namespace braise
