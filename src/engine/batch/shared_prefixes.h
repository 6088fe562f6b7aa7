// Chats that begin alike, as with one system prompt or two answers to a prompt, have the same activations
// there. A micro-batch computes such a prefix once, and the other documents attend to its keys and values.
#pragma once

#include <optional>
#include <span>

#include "formats/tokens/token_shards.h"
#include "job/job.h"
#include "job/parallel/context_split.h"

namespace braise {

// False if equal tokens can have different activations, through dropout, images or a router's balancing. Also
// false under FP8, where a shared token's summed gradient would make the scales depend on the layout.
bool may_share_prefixes(const Job& job, bool training);

// The rows' tokens without the prefixes that an earlier document computes. A labelled token is never
// left out. Nothing if too little would be saved to repay gathering the keys.
std::optional<ContextShare> share_prefixes(std::span<const Row> rows);

}  // namespace braise
