// Chats that begin alike, as with one system prompt or two answers to a prompt, have the same activations
// there. A micro-batch computes such a prefix once, and the other documents attend to its keys and values.
#pragma once

#include <optional>
#include <span>

#include "formats/tokens/token_shards.h"
#include "job/parallel/context_split.h"

namespace braise {

// The rows' tokens without the prefixes that an earlier document computes. A labelled token is never
// left out. Nothing if too little would be saved to repay gathering the keys.
std::optional<ContextShare> share_prefixes(std::span<const Row> rows);

}  // namespace braise
