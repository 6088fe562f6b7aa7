// The loss over held-out rows, for validation and for `braise-engine eval`.
#pragma once

#include "engine/objective/objective.h"
#include "formats/tokens/token_shards.h"

namespace braise {

struct Evaluation {
  double loss = 0;  // divided by the objective's denominator
  int64_t labelled_tokens = 0;
  int64_t rows = 0;
  Json loss_by_source;            // Null unless the rows are a mix.
  Json metrics = Json::object();  // The objective's own means.
};

// Reads the first rows, so every pass sees the same ones. All ranks call it together.
Evaluation evaluate(Model& model, Objective& objective, const TokenShards& shards, const Job& job);

}  // namespace braise
