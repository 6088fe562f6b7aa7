// What a recipe's own data makes of its plan.
#pragma once

#include <optional>
#include <string>

#include "plan/speed.h"
#include "recipe/recipe.h"

namespace braise {

struct PlannedData {
  // The job with documents of the data's mean length, for its speed. Nothing if the data was not read.
  std::optional<Job> typical;
  double labelled_share = 1;  // Of its tokens.
  std::string assumption;     // Why it was not read. Empty if there is nothing to say.
};

// Settles the rows, the batch and the steps of loaded.job as a new run would, if its data is on this machine
// and takes only seconds to read. It leaves nothing on disk.
PlannedData settle_from_data(LoadedRecipe& loaded);

// The rows of a pair or of a group are taken to differ only in their labelled tokens.
TokenShares token_shares(const PlannedData& data, const Machine& machine);

}  // namespace braise
