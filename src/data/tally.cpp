// Keeps the first case of each kind, and words the warnings.
#include "data/tally.h"

#include <algorithm>

#include "base/strings.h"

namespace braise {

void Tally::add(const TokenizedExample& tokenized) {
  const auto note = [&](Cases& cases) {
    if (cases.count++ == 0)
      cases.first = tokenized.problem.empty() ? tokenized.location.text() : tokenized.problem;
  };
  if (!tokenized.title.empty() && titled_.count++ == 0) titled_.first = tokenized.title;
  if (tokenized.first) record_warnings_.clear();
  if (!tokenized.problem.empty()) return note(skipped_);
  if (tokenized.truncated && record_warnings_.insert("truncated").second) note(truncated_);
  if (tokenized.dropped) note(dropped_);
  const auto explains_drop = [](const std::string& warning) { return warning.ends_with(kGotDropped); };
  if (tokenized.dropped && std::ranges::none_of(tokenized.warnings, explains_drop)) note(without_targets_);
  for (const std::string& warning : tokenized.warnings) {
    if (record_warnings_.insert(warning).second) note(warned_[warning]);
  }
  constexpr size_t kMostReadings = 8;
  if (readings_.size() < kMostReadings &&
      std::ranges::find(readings_, tokenized.reading) == readings_.end()) {
    readings_.push_back(tokenized.reading);
  }
}

std::vector<std::string> Tally::warnings(int64_t row_length) const {
  std::vector<std::string> lines;
  const auto warn = [&](const Cases& cases, std::string_view what, std::string_view things = "records") {
    if (cases.count == 0) return;
    lines.push_back(
        fmt::format("{} of the {} {}. The first: {}", format_count(cases.count), things, what, cases.first));
  };
  warn(truncated_,
       fmt::format("exceeded model.max_context_width and got truncated to {} tokens", row_length));
  warn(without_targets_, "had nothing left to learn and got dropped");
  warn(skipped_, "had a fault and got skipped");
  for (const auto& [warning, cases] : warned_) warn(cases, warning);
  warn(titled_, "had a title above the header, which got skipped", "files");
  return lines;
}

std::string Tally::explain_emptiness(int64_t row_length) const {
  if (dropped_.count == 0) {
    return skipped_.count == 0 ? "the data is empty: it holds no records"
                               : "every record is bad. The first: " + skipped_.first;
  }
  const std::string cause =
      truncated_.count > 0
          ? fmt::format("truncation to {} tokens leaves nothing labelled; raise model.max_context_width",
                        row_length)
      : !warned_.empty() ? "they " + warned_.begin()->first
                         : "each is empty or has nothing labelled";
  return fmt::format("there is nothing to learn. Every record was dropped ({} in all, the first in {}): {}",
                     format_count(dropped_.count), dropped_.first, cause);
}

}  // namespace braise
