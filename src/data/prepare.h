// Turns a job's data files into token shards, and reports what they held.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/json_fields.h"
#include "base/terminal.h"
#include "data/cache/data_cache.h"
#include "data/readers/sources.h"
#include "job/choices.h"

namespace braise {

// A field of an export's tokenizer_config.json: what followed each prompt, if no template joined the pairs.
inline constexpr const char* kPairSeparatorField = "pair_separator";

struct SplitCounts {
  int64_t records = 0;  // All that were read, used or not.
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t labelled_tokens = 0;
  int64_t truncated_records = 0;
  int64_t dropped_records = 0;  // Nothing in them was left to learn.
  int64_t skipped_records = 0;  // Bad ones, under skip_bad_records.
};
BRAISE_JSON_FIELDS(SplitCounts, records, rows, tokens, labelled_tokens, truncated_records, dropped_records,
                   skipped_records)

// Which files a list of paths stood for, and how they were read.
struct SourceReport {
  std::vector<std::string> files;
  std::vector<std::string> left_out;
  std::vector<std::string> unread;    // model.data.max_records ended the reading before them.
  std::vector<std::string> readings;  // "pairs from `question`, `answer`"
};

class TextModel;

// An entry of train_dir, under model.data.weights.
struct MixedSource {
  std::string name;
  double share = 0;  // Of the rows that training draws.
  int64_t rows = 0;
};
BRAISE_JSON_FIELDS(MixedSource, name, share, rows)

struct PreparedData {
  SplitCounts train;
  std::optional<SplitCounts> validation;
  SourceReport train_sources;
  SourceReport validation_sources;  // Empty if validation is a held-out share.
  bool from_cache = false;
  bool thinks = false;  // All training had a switch for reasoning on, so that is the export's default.
  std::vector<std::string> warnings;
  std::vector<MixedSource> mix;
  std::shared_ptr<const TextModel> tokenizer;  // May be null.
  std::set<int32_t> added_tokens_used;         // In the training rows.
};

// Tokenizes and packs the job's data into shards in the cache, keyed on content, unless they are there. Fills
// in the job's data.train_shards, data.validation_shards, data.fingerprint, model.assets_dir (also in the
// cache) and the token ids in model.config, and grows its vocabulary for new tokens. Either list of sources
// may be empty, as for `eval`; synthetic data gets only the assets. Bad data is refused by file, line and
// field, and leaves only what DataCache::take_back() deals with. A job that continues another can do without
// files whose rows that one left in the cache.
PreparedData prepare_data(Job& job, DataCache& cache, const ShowProgress& show_progress,
                          const Job* continued = nullptr);
// The same in a folder that will not be used again.
PreparedData prepare_data(Job& job, const fs::path& scratch, const ShowProgress& show_progress);

// A run that began under other rules of reading goes on with the rows that it has, if the cache still holds
// them and neither its files nor its data settings have changed. This then does prepare_data()'s work, and
// returns true.
bool keep_rows_of_earlier_version(Job& job, const Job& stored, DataCache& cache);

// Whether `choices` leaves the job's row length or packing to the data.
bool needs_survey(const Job& job, const OpenChoices& choices);

// Settles those two. What it measures is noted in the cache, if there is one.
void choose_rows_from_data(Job& job, const OpenChoices& choices, DataCache& cache,
                           const ShowProgress& show_progress);
void choose_rows_from_data(Job& job, const OpenChoices& choices, const ShowProgress& show_progress);

// The counts as lines for a person, and as `data prepare --json` prints them.
std::vector<std::string> describe(const PreparedData& prepared);
Json prepared_data_json(const PreparedData& prepared);

}  // namespace braise
