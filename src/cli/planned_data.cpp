// Prepares the data in a scratch folder, as `eval` does.
#include "cli/planned_data.h"

#include <algorithm>

#include "base/folders.h"
#include "base/numbers.h"
#include "base/terminal.h"
#include "data/prepare.h"

namespace braise {
namespace {

constexpr uintmax_t kMostBytesPlanned = uintmax_t{64} << 20;

void refuse_if_large(const DataSpec& data) {
  uintmax_t bytes = 0;
  for (const DataSplit split : {DataSplit::kTrain, DataSplit::kValidation}) {
    if (split == DataSplit::kValidation && data.validation.empty()) continue;
    for (const SourceFile& file : find_sources(data, split).files) bytes += fs::file_size(file.path);
  }
  if (bytes > kMostBytesPlanned) refuse("it has more than {} MiB", kMostBytesPlanned >> 20);
}

MeanRows mean_rows(const Job& job, const SplitCounts& counts) {
  const int64_t documents = counts.rows * (job.objective.rows() == RowKind::kPair ? 2 : 1);
  const int64_t answer = job.objective.grpo ? job.objective.grpo->max_new_tokens : 0;
  const int64_t tokens =
      std::clamp<int64_t>(divide_up(counts.tokens, documents) + answer, 1, job.data.row_length);
  const auto share = [](int64_t part, int64_t whole) {
    return std::min(1.0, static_cast<double>(part) / static_cast<double>(whole));
  };
  return {tokens, job.objective.grpo ? share(answer, tokens) : share(counts.labelled_tokens, counts.tokens)};
}

}  // namespace

PlannedData settle_from_data(LoadedRecipe& loaded) {
  Job job = loaded.job;
  const DataSpec& data = job.data;
  if (data.train.empty() || data.synthetic || data.corpora) return {};
  PreparedData prepared;
  const std::string obstacle = refusal_of([&] {
    if (!job.buckets.inputs.empty()) refuse("a plan reads nothing from S3");
    refuse_if_large(data);
    const ScratchFolder scratch;
    choose_rows_from_data(job, loaded.choices, show_status);
    prepared = prepare_data(job, scratch.path(), show_status);
    if (job.batch.rows_in_an_epoch(prepared.train.rows) == 0) refuse("it fills no batch");
  });
  clear_status();
  if (!obstacle.empty()) {
    return {.assumption = "The data does not count here: " +
                          respell_keys(obstacle.substr(0, obstacle.find('\n')), loaded.spellings)};
  }
  choose_steps(job, loaded.choices, prepared.train.rows, prepared.train.tokens);
  settle_step_counts(job, prepared.train.rows);
  loaded.job = job;
  return {mean_rows(job, prepared.train)};
}

}  // namespace braise
