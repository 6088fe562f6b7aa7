// Sends each example to the training or the held-out shards, by a hash of its content.
#include "data/shard_builder.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "arch/vision.h"
#include "base/strings.h"
#include "data/packing.h"
#include "data/tally.h"
#include "data/tokenized_files.h"
#include "text/tokenizer.h"

namespace braise {
namespace {

constexpr uint64_t kLargestHash = std::numeric_limits<uint64_t>::max();

// With this many records or passages, at least one is held out.
constexpr int64_t kEnoughToHoldOut = 10;

std::vector<int32_t> document_lengths(const TokenizedExample& tokenized) {
  const auto all = static_cast<int32_t>(tokenized.ids.size());
  if (tokenized.kind != TokenizedExample::Kind::kPair) return {all};
  const auto chosen = static_cast<int32_t>(tokenized.document_starts.front());
  return {chosen, all - chosen};
}

// Of a pair or a prompt. A document with labels ends where it predicts the last, since nothing later counts.
Row row_of(const TokenizedExample& tokenized) {
  Row row{.record = tokenized.record};
  int64_t first = 0;
  for (const int32_t length : document_lengths(tokenized)) {
    const auto labels = std::span(tokenized.labels).subspan(first, length);
    int32_t last = length - 1;
    while (last > 0 && labels[last] == kNoTarget) --last;
    const int32_t kept = row.document_lengths.emplace_back(last > 0 ? last : length);
    row.ids.insert(row.ids.end(), tokenized.ids.begin() + first, tokenized.ids.begin() + first + kept);
    row.targets.insert(row.targets.end(), labels.begin() + 1, labels.begin() + 1 + last);
    row.targets.resize(row.ids.size(), kNoTarget);
    first += length;
  }
  return row;
}

// Packs examples into one folder of shards, and counts them.
class SplitWriter {
 public:
  SplitWriter(const fs::path& folder, const Job& job)
      : writer_(folder, embedding_rows(job.model.architecture)),
        packer_(job.data, [this](const Row& row) { write(row); }) {}

  // `record` and `passage` are counted over both splits together.
  void add(TokenizedExample& tokenized, int64_t record, int64_t passage) {
    counts.records += record != last_record_ ? 1 : 0;
    if (tokenized.truncated && std::exchange(last_truncated_, record) != record) ++counts.truncated_records;
    last_record_ = record;
    if (!tokenized.problem.empty()) {
      ++counts.skipped_records;
    } else if (tokenized.dropped) {
      ++counts.dropped_records;
    } else if (tokenized.kind == TokenizedExample::Kind::kText) {
      // After a gap, where a passage was held out or skipped, a new document starts.
      const bool continues = !tokenized.first && passage == last_passage_ + 1;
      tokenized.document_starts.push_back(tokenized.ids.size());
      size_t begin = 0;
      for (const size_t end : tokenized.document_starts) {
        packer_.add_text(std::span(tokenized.ids).subspan(begin, end - begin), continues && begin == 0);
        begin = end;
      }
      last_passage_ = passage;
    } else if (tokenized.kind == TokenizedExample::Kind::kWhole) {
      packer_.add_example(std::move(tokenized.ids), std::move(tokenized.labels), std::move(tokenized.images));
    } else if (tokenized.kind != TokenizedExample::Kind::kTokenized) {
      write(row_of(tokenized));
    } else {
      packer_.add_row(std::move(tokenized.ids), std::move(tokenized.labels), std::move(tokenized.images));
    }
  }

  void finish() {
    packer_.finish();
    if (counts.rows > 0) writer_.finish();
  }

  SplitCounts counts;

 private:
  void write(const Row& row) {
    writer_.add(row);
    ++counts.rows;
    counts.tokens += std::ssize(row.ids);
    counts.labelled_tokens += std::ssize(row.ids) - std::ranges::count(row.targets, kNoTarget);
  }

  TokenShardWriter writer_;
  Packer packer_;
  int64_t last_record_ = -1;
  int64_t last_truncated_ = -1;
  int64_t last_passage_ = -1;
};

// The result of reading the files once. An example whose split_hash is below `threshold` is held out.
struct Pass {
  BuiltShards built;
  Tally tally;
  int64_t usable = 0;
  bool has_images = false;
  uint64_t lowest_hash = kLargestHash;
  uint64_t highest_hash = 0;

  void count(const TokenizedExample& tokenized) {
    ++usable;
    lowest_hash = std::min(lowest_hash, tokenized.split_hash);
    highest_hash = std::max(highest_hash, tokenized.split_hash);
  }
};

uint64_t threshold_of(double share) {
  return share >= 1 ? kLargestHash : static_cast<uint64_t>(std::ceil(std::ldexp(share, 64)));
}

Pass run_pass(const std::vector<SourceFile>& files, const Job& job, const TextModel* tokenizer,
              const ReadExamples& read, uint64_t threshold, const fs::path& folder,
              const ShowProgress& show_progress) {
  Pass pass;
  pass.built.may_hold_out_examples = false;
  SplitWriter kept(folder / kRowsFolder, job);
  std::optional<SplitWriter> held_out;
  int64_t records = 0;
  int64_t passages = 0;
  size_t reached = 0;
  std::vector<bool> is_used(embedding_rows(job.model.architecture));
  read([&](TokenizedExample& tokenized) {
    const size_t file = tokenized.location.file - files.data();
    if (tokenized.first && records > 0 && records == job.data.max_records) {
      pass.built.files_reached = reached;
      return false;
    }
    reached = file + 1;
    pass.tally.add(tokenized);
    records += tokenized.first ? 1 : 0;
    const bool usable = tokenized.problem.empty() && !tokenized.dropped;
    if (usable) {
      pass.built.all_think = tokenized.thinks && (pass.built.all_think || pass.usable == 0);
      pass.count(tokenized);
      pass.has_images = pass.has_images || !tokenized.images.empty();
      pass.built.has_bare_pairs = pass.built.has_bare_pairs || tokenized.is_bare_pair;
    }
    const bool held = usable && tokenized.split_hash < threshold;
    if (usable && !held) {
      for (const int32_t id : tokenized.ids) is_used[id] = true;
    }
    if (held && tokenized.is_whole()) pass.built.may_hold_out_examples = true;
    if (held && !held_out) held_out.emplace(folder / kHeldOutFolder, job);
    (held ? *held_out : kept).add(tokenized, records, ++passages);
    if (passages % 256 == 0) {
      show_progress(fmt::format("Tokenizing {} (file {} of {}): {} tokens",
                                tokenized.location.file->path.filename().string(), reached, files.size(),
                                format_count(kept.counts.tokens)));
    }
    return true;
  });
  kept.finish();
  if (tokenizer != nullptr) {
    for (const auto& [id, token] : tokenizer->tokenizer().added()) {
      if (is_used[id]) pass.built.added_tokens_used.insert(id);
    }
  }
  pass.built.counts = kept.counts;
  if (held_out) held_out->finish();
  if (held_out && held_out->counts.rows > 0) pass.built.held_out = held_out->counts;
  return pass;
}

// A threshold for a second pass, if this one held out every record, or none although there were enough.
std::optional<uint64_t> better_threshold(const Pass& pass, uint64_t threshold) {
  if (threshold == 0 || pass.usable == 0) return std::nullopt;
  if (pass.highest_hash < threshold) return pass.highest_hash;
  const bool can_spare_one = pass.usable >= kEnoughToHoldOut && pass.lowest_hash < pass.highest_hash;
  if (pass.lowest_hash >= threshold && can_spare_one) return pass.lowest_hash + 1;
  return std::nullopt;
}

}  // namespace

BuiltShards build_shards(const std::vector<SourceFile>& files, DataSplit split, const Job& job,
                         const TextModel* tokenizer, const ReadExamples& read, const fs::path& folder,
                         const ShowProgress& show_progress) {
  const double share = job.data.held_out_share;
  const uint64_t threshold = threshold_of(share);
  Pass pass = run_pass(files, job, tokenizer, read, threshold, folder, show_progress);
  if (const std::optional<uint64_t> better = better_threshold(pass, threshold)) {
    fs::remove_all(folder / kRowsFolder);
    fs::remove_all(folder / kHeldOutFolder);
    pass = run_pass(files, job, tokenizer, read, *better, folder, show_progress);
  }
  if (pass.built.counts.rows == 0) {
    std::vector<std::string> names;
    names.reserve(files.size());
    for (const SourceFile& file : files) names.push_back(file.path);
    refuse("{} ({}): {}", recipe_key(split), list_some(names),
           pass.tally.explain_emptiness(job.data.row_length));
  }
  pass.built.readings = pass.tally.readings();
  pass.built.warnings = pass.tally.warnings(job.data.row_length);
  if (job.model.architecture.vision && !pass.has_images) {
    pass.built.warnings.push_back(
        fmt::format("{}: no record has an image, so the model reads only text. If images are in a column "
                    "with an unusual name, set model.data.columns.images",
                    recipe_key(split)));
  }
  if (share > 0 && !pass.built.held_out) {
    pass.built.warnings.emplace_back(
        "there is too little data to hold any out, so all of it is trained on and there is no validation");
  }
  return pass.built;
}

std::set<std::string> find_held_out(const std::vector<SourceFile>& files, const Job& job,
                                    const TextModel* tokenizer, int64_t limit) {
  std::set<std::string> held;
  Pass pass;
  const auto read_below = [&](uint64_t threshold) {
    held.clear();
    int64_t records = 0;
    for_each_example(files, job, tokenizer, [&](TokenizedExample& tokenized) {
      if (tokenized.first && records > 0 && records == job.data.max_records) return false;
      records += tokenized.first ? 1 : 0;
      if (!tokenized.problem.empty() || tokenized.dropped) return true;
      pass.count(tokenized);
      if (tokenized.split_hash < threshold && tokenized.is_whole()) held.insert(tokenized.location.text());
      // Once a record has been kept and one held out, the threshold stands.
      return limit == 0 || std::ssize(held) < limit || pass.highest_hash < threshold;
    });
  };
  const uint64_t threshold = threshold_of(job.data.held_out_share);
  read_below(threshold);
  if (const std::optional<uint64_t> better = better_threshold(pass, threshold)) read_below(*better);
  return held;
}

DataSurvey survey_files(std::span<const SourceFile> files, const Job& job,
                        const std::function<void(const SourceFile&, const TakeExample&)>& read,
                        const ShowProgress& show_progress) {
  // A file that starts with this many text records is assumed to hold no chats, so that it is not tokenized
  // twice.
  constexpr int64_t kEnoughText = 1000;
  const int64_t answer = job.objective.grpo ? job.objective.grpo->max_new_tokens : 0;
  DataSurvey survey;
  int64_t records = 0;
  for (const SourceFile& file : files) {
    const int64_t examples_before = survey.examples;
    int64_t others = 0;
    survey.has_other_records |= file.format == FileFormat::kText;
    if (file.format == FileFormat::kText) continue;
    read(file, [&](TokenizedExample& tokenized) {
      if (tokenized.first && job.data.max_records > 0 && records >= job.data.max_records) return false;
      if (tokenized.first && ++records % 256 == 0)
        show_progress(fmt::format("Measuring {}", count_of(records, "record")));
      if (!tokenized.problem.empty() || tokenized.dropped) return true;
      if (!tokenized.is_whole()) {
        survey.has_other_records = true;
        return ++others < kEnoughText || survey.examples > examples_before;
      }
      ++survey.examples;
      survey.tokens += std::ssize(tokenized.ids);
      survey.longest =
          std::max<int64_t>(survey.longest, std::ranges::max(document_lengths(tokenized)) + answer);
      return true;
    });
  }
  return survey;
}

void add_survey(const DataSurvey& more, DataSurvey& all) {
  all.examples += more.examples;
  all.tokens += more.tokens;
  all.longest = std::max(all.longest, more.longest);
  all.has_other_records = all.has_other_records || more.has_other_records;
}

}  // namespace braise
