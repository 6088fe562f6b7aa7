// Writes the token shards of one list of files.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/terminal.h"
#include "data/prepare.h"
#include "data/tokenized_files.h"

namespace braise {

inline constexpr std::string_view kRowsFolder = "rows";
inline constexpr std::string_view kHeldOutFolder = "held-out";

// What the cache keeps beside the shards, in report.json.
struct BuiltShards {
  SplitCounts counts;
  std::optional<SplitCounts> held_out;
  std::vector<std::string> readings;
  std::vector<std::string> warnings;
  bool has_bare_pairs = false;  // Some pairs were joined by model.data.pair_separator, not by a template.
  bool all_think = false;  // Every record, held out or not, turned on the template's switch for reasoning.
  std::set<int32_t> added_tokens_used;  // In the rows that are not held out.
  size_t files_reached = 0;             // If model.data.max_records ended the reading.
  bool may_hold_out_examples = true;    // False: no chat or pair is held out.
};
BRAISE_JSON_FIELDS(BuiltShards, counts, held_out, readings, warnings, has_bare_pairs, all_think,
                   added_tokens_used, files_reached, may_hold_out_examples)

// Gives the examples of some files in order, as for_each_example() does.
using ReadExamples = std::function<void(const TakeExample&)>;

// Packs the examples of `files` into kRowsFolder under `folder`, and job.data.held_out_share of them into
// kHeldOutFolder. Refuses files that give nothing to learn.
BuiltShards build_shards(const std::vector<SourceFile>& files, DataSplit split, const Job& job,
                         const TextModel* tokenizer, const ReadExamples& read, const fs::path& folder,
                         const ShowProgress& show_progress);

// The places of the first `limit` records that build_shards() holds out, or with 0 of all.
std::set<std::string> find_held_out(const std::vector<SourceFile>& files, const Job& job,
                                    const TextModel* tokenizer, int64_t limit);

// Counts the chats and pairs of `files`. `read` gives a file's examples, with nothing cut.
DataSurvey survey_files(std::span<const SourceFile> files, const Job& job,
                        const std::function<void(const SourceFile&, const TakeExample&)>& read,
                        const ShowProgress& show_progress);

void add_survey(const DataSurvey& more, DataSurvey& all);

}  // namespace braise
