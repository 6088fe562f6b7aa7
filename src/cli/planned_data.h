// What a recipe's own data makes of its plan.
#pragma once

#include <string>

#include "plan/speed.h"
#include "recipe/recipe.h"

namespace braise {

struct PlannedData {
  MeanRows mean;
  std::string assumption;  // Why the data was not read. Empty if there is nothing to say.
};

// Settles the rows, the batch and the steps of loaded.job as a new run would, if its data is on this machine
// and takes only seconds to read. It leaves nothing on disk.
PlannedData settle_from_data(LoadedRecipe& loaded);

}  // namespace braise
