// Tokenizes a record's chosen and rejected answers as the two documents of one row.
#pragma once

#include "data/examples/example.h"
#include "data/tokenized_example.h"

namespace braise {

// Only what follows the start that the two share is learned. A pair that prefers nothing is dropped.
void encode_preference_pair(Json& fields, ExampleRules rules, const Job& job, TokenizedExample& tokenized);

}  // namespace braise
