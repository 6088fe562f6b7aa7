// Tokenizes a pair or a chat.
#pragma once

#include "data/examples/example.h"
#include "data/tokenized_example.h"

namespace braise {

// The rows that teach it; none if nothing in it is to be learned. Sets the `warnings`, `thinks` and
// `is_bare_pair` of `tokenized`. Consumes the example's messages.
std::vector<LabelledTokens> encode_turns(Example& example, const TextModel& tokenizer, const Job& job,
                                         TokenizedExample& tokenized);

}  // namespace braise
