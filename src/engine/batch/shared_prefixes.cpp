// A document takes its start from the one before it, or from the first with the same few ids.
#include "engine/batch/shared_prefixes.h"

#include <algorithm>
#include <map>

namespace braise {
namespace {

constexpr int64_t kShortestPrefix = 8;
constexpr double kLeastSaving = 0.02;

struct Source {
  std::span<const int32_t> ids;
  int64_t first_key = 0;  // Where its keys start in ContextShare::key_rows.
};

}  // namespace

std::optional<ContextShare> share_prefixes(std::span<const Row> rows) {
  std::map<std::vector<int32_t>, Source> sources;  // by their first kShortestPrefix ids
  ContextShare share;
  Source previous;
  int64_t start = 0;
  for (const Row& row : rows) {
    int64_t start_in_row = 0;
    for (const int32_t length : row.document_lengths) {
      const auto ids = std::span(row.ids).subspan(start_in_row, length);
      const auto targets = std::span(row.targets).subspan(start_in_row, length);
      // The last token stays, so that no document is without a query.
      const int64_t prompt = std::min<int64_t>(length - 1, std::ranges::find_if(targets, [](int32_t target) {
                                                             return target != kNoTarget;
                                                           }) - targets.begin());
      const Source own{ids, std::ssize(share.key_rows)};
      int64_t shared = 0;
      if (prompt >= kShortestPrefix) {
        const auto [found, is_first] = sources.try_emplace({ids.begin(), ids.begin() + kShortestPrefix}, own);
        const auto in_common = [&](const Source& other) {
          return std::ranges::mismatch(ids.first(prompt), other.ids).in1 - ids.begin();
        };
        const Source& source =
            is_first || in_common(previous) > in_common(found->second) ? previous : found->second;
        if (in_common(source) >= kShortestPrefix) shared = in_common(source);
        for (int64_t position = 0; position < shared; ++position)
          share.key_rows.push_back(share.key_rows[source.first_key + position]);
      }
      previous = own;
      for (int64_t position = shared; position < length; ++position) {
        share.key_rows.push_back(std::ssize(share.tokens));
        share.tokens.push_back(start + position);
      }
      share.query_offsets.push_back(static_cast<int32_t>(share.tokens.size()));
      share.key_offsets.push_back(static_cast<int32_t>(share.key_rows.size()));
      start += length;
      start_in_row += length;
    }
  }
  const auto saved = static_cast<double>(start - std::ssize(share.tokens));
  return saved > kLeastSaving * static_cast<double>(start) ? std::optional(share) : std::nullopt;
}

}  // namespace braise
