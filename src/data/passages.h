#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/text_model.h"

namespace braise {

// The ids of `text` where it follows `context`: the ids of both together, less those of the context, of which
// only the end matters. Encoding it alone would give it the space that SentencePiece-style tokenizers put
// before a text. If a token would span the seam, `text` starts a new token instead.
std::vector<int32_t> encode_after(const TextModel& tokenizer, std::string_view context,
                                  std::string_view text);

}  // namespace braise
