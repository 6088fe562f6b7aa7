// Prepares each list of sources, mixes them by weight, and gathers the tokenizer's files for exports.
#include "data/prepare.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/strings.h"
#include "data/cache/cache.h"
#include "data/cache/job_sources.h"
#include "data/cache/survey.h"
#include "data/corpora.h"
#include "data/tokenized_files.h"
#include "data/vocabulary/job_tokenizer.h"
#include "formats/tokens/shard_mix.h"

namespace braise {
namespace {

void note_pair_separator(std::string& tokenizer_config, const std::string& separator) {
  Json config = Json::parse(tokenizer_config);
  config.erase(kPairSeparatorField);
  if (!separator.empty()) config[kPairSeparatorField] = separator;
  tokenizer_config = json_text(config, 2) + "\n";
}

// Stages the tokenizer's files for exports, and returns their folder, or nothing if there are none.
// `separator` is unset without training data, and tokenizer_config.json then keeps the one that it has.
fs::path stage_assets(const Job& job, const TextModel* tokenizer, const std::optional<std::string>& separator,
                      bool thinks, CacheUpdate& cache) {
  std::map<std::string, std::string> files;
  const fs::path generation_config = fs::path(job.model.weights_dir) / "generation_config.json";
  if (tokenizer != nullptr) {
    files = tokenizer->export_files(thinks);
    if (separator) note_pair_separator(files.at("tokenizer_config.json"), *separator);
  } else if (!job.model.weights_dir.empty() && fs::exists(generation_config)) {
    files[generation_config.filename()] = json_text(read_json(generation_config), 2) + "\n";
  }
  return files.empty() ? fs::path() : cache.add_files("assets", files);
}

fs::path stage_blend(const BlendPlan& plan, CacheUpdate& cache) {
  return cache.add_files("corpora", {{kBlendFile, json_text(plan.to_json(), 2) + "\n"}});
}

void set_token_ids(Job& job, const TextModel& tokenizer) {
  ModelSpec& model = job.model;
  const auto id_or_null = [](std::optional<int32_t> id) { return id ? Json(*id) : Json(); };
  std::error_code no_such_folder;
  const bool is_models_own = fs::equivalent(job.data.tokenizer, model.weights_dir, no_such_folder);
  if (!is_models_own || !job.data.chat_template.empty())
    model.config["eos_token_id"] = id_or_null(tokenizer.end_id());
  if (is_models_own) return;
  model.config["bos_token_id"] = id_or_null(tokenizer.start_id());
  model.config["pad_token_id"] = id_or_null(tokenizer.pad_id());
}

// The shards of one split, from each of its sources.
struct SplitShards {
  void add(const std::string& name, const fs::path& folder, const SplitCounts& more, double weight = 1) {
    parts.push_back({name, folder.parent_path().filename() / folder.filename(), weight});
    only = folder;
    for (int64_t SplitCounts::* count :
         {&SplitCounts::records, &SplitCounts::rows, &SplitCounts::tokens, &SplitCounts::labelled_tokens,
          &SplitCounts::truncated_records, &SplitCounts::dropped_records, &SplitCounts::skipped_records})
      counts.*count += more.*count;
  }

  fs::path folder(const DataSpec& data, CacheUpdate& cache) const {
    return data.weights.empty() ? only : cache.add_files("mix", {{kMixFile, mix_file_text(parts)}});
  }

  std::vector<MixSource> parts;
  fs::path only;
  SplitCounts counts;
};

void add_to_report(const JobSource& source, const CacheUpdate::Entry& entry, const DataSpec& data,
                   SourceReport& report, PreparedData& prepared) {
  const BuiltShards& built = entry.built;
  const std::vector<SourceFile>& files = source.found.files;
  const size_t reached = built.files_reached > 0 ? built.files_reached : files.size();
  std::vector<std::string> unread;
  for (size_t file = 0; file < files.size(); ++file)
    (file < reached ? report.files : unread).push_back(files[file].path);
  report.unread.insert(report.unread.end(), unread.begin(), unread.end());
  report.left_out.insert(report.left_out.end(), source.found.left_out.begin(), source.found.left_out.end());
  for (const std::string& reading : built.readings) {
    if (std::ranges::count(report.readings, reading) == 0) report.readings.push_back(reading);
  }
  std::ranges::copy(source.found.warnings, std::back_inserter(prepared.warnings));
  for (const std::string& warning : built.warnings)
    prepared.warnings.push_back(source.name.empty() ? warning
                                                    : fmt::format("in {}, {}", source.name, warning));
  if (!unread.empty()) {
    prepared.warnings.push_back(
        fmt::format("model.data.max_records ({}) ended the reading before {}: {}. With model.data.weights, "
                    "the limit holds for each entry",
                    data.max_records, count_of(std::ssize(unread), "file"), list_some(unread)));
  }
  prepared.from_cache = prepared.from_cache && entry.from_cache;
}

void warn_of_overlap(PreparedData& prepared) {
  const std::set<std::string> trained(prepared.train_sources.files.begin(),
                                      prepared.train_sources.files.end());
  std::vector<std::string> both = prepared.validation_sources.files;
  std::erase_if(both, [&](const std::string& file) { return !trained.contains(file); });
  if (both.empty()) return;
  prepared.warnings.push_back(
      fmt::format("validation data is also trained on, so its loss will look too good: {}", list_some(both)));
}

// Rows that stand in for their files cannot show that the tokenizer is the same, but its files can.
void check_same_tokenizer(const Job& job, const Job& continued) {
  const fs::path stored = continued.model.assets_dir;
  if (stored.filename() == fs::path(job.model.assets_dir).filename()) return;
  if (stored.empty() && job.data.tokenizer == "bytes") return;
  refuse(
      "data files of the run are gone, and the rows in its cache were made with another tokenizer or chat "
      "template. Go back to those, or bring the files back");
}

}  // namespace

PreparedData prepare_data(Job& job, const fs::path& scratch, const ShowProgress& show_progress) {
  DataCache cache(scratch, DataCache::Use::kOnce);
  return prepare_data(job, cache, show_progress);
}

PreparedData prepare_data(Job& job, DataCache& cache, const ShowProgress& show_progress,
                          const Job* continued) {
  const std::shared_ptr<const TextModel> tokenizer = load_tokenizer(job);
  DataSpec& data = job.data;
  // Both lists are checked first: a mistyped val_dir must not surface after an hour of tokenizing.
  const auto find = [&](DataSplit split) {
    return find_sources_or_rows(job, split, continued, tokenizer.get(), cache, show_progress);
  };
  const std::vector<JobSource> train = find(DataSplit::kTrain);
  const std::vector<JobSource> validation = find(DataSplit::kValidation);
  const bool has_train = !train.empty();
  const bool has_validation = !validation.empty();
  const auto is_kept = [](const JobSource& source) { return !source.kept_entry.empty(); };
  const bool lacks_files = std::ranges::any_of(train, is_kept) || std::ranges::any_of(validation, is_kept);
  if (has_train && !data.columns.empty() && !lacks_files)
    check_columns_apply(job, find_known_sources(data, DataSplit::kTrain, cache));

  CacheUpdate update(cache);
  const Job settings = with_final_split(job);
  const auto entry_for = [&](const JobSource& source, DataSplit split) -> CacheUpdate::Entry {
    if (is_kept(source)) return {source.kept_entry, read_entry(source.kept_entry).value(), true};
    return update.find_or_build(
        hash_files(source.found.files, split, settings, tokenizer.get(), cache, show_progress), settings,
        tokenizer.get(), show_progress);
  };
  PreparedData prepared{.from_cache = has_train || has_validation, .tokenizer = tokenizer};
  fs::path train_shards;
  fs::path validation_shards;
  SplitShards trained;
  SplitShards validated;
  std::optional<std::string> separator;
  for (const JobSource& source : validation) {
    const auto entry = entry_for(source, DataSplit::kValidation);
    validated.add(source.name, entry.folder / kRowsFolder, entry.built.counts);
    add_to_report(source, entry, data, prepared.validation_sources, prepared);
  }
  if (data.corpora && !data.synthetic) {
    const PlannedCorpora corpora = plan_corpora(job, cache, show_progress);
    prepared.train = corpora.train.counts;
    prepared.train_sources = corpora.train.sources;
    prepared.warnings.insert(prepared.warnings.end(), corpora.warnings.begin(), corpora.warnings.end());
    train_shards = stage_blend(corpora.train.plan, update);
    if (corpora.validation && !has_validation) {
      prepared.validation = corpora.validation->counts;
      if (!data.corpora->validation.empty()) prepared.validation_sources = corpora.validation->sources;
      validation_shards = stage_blend(corpora.validation->plan, update);
    }
  }
  for (size_t index = 0; index < train.size(); ++index) {
    const JobSource& source = train[index];
    const auto entry = entry_for(source, DataSplit::kTrain);
    const BuiltShards& built = entry.built;
    const double weight = data.weights.empty() ? 1 : data.weights.at(index);
    trained.add(source.name, entry.folder / kRowsFolder, built.counts, weight);
    if (built.held_out) validated.add(source.name, entry.folder / kHeldOutFolder, *built.held_out);
    add_to_report(source, entry, data, prepared.train_sources, prepared);
    prepared.added_tokens_used.insert(built.added_tokens_used.begin(), built.added_tokens_used.end());
    prepared.thinks = built.all_think && (prepared.thinks || index == 0);
    separator = built.has_bare_pairs ? data.pair_separator : separator.value_or("");
    if (!data.weights.empty())
      prepared.mix.push_back(
          {source.name, weight / std::reduce(data.weights.begin(), data.weights.end()), built.counts.rows});
  }
  if (has_train) {
    prepared.train = trained.counts;
    train_shards = trained.folder(data, update);
  }
  if (!validated.parts.empty()) {
    prepared.validation = validated.counts;
    validation_shards = validated.folder(data, update);
  }
  warn_of_overlap(prepared);
  job.model.assets_dir = stage_assets(job, tokenizer.get(), separator, prepared.thinks, update);
  if (lacks_files && continued != nullptr) check_same_tokenizer(job, *continued);
  update.commit();

  data.reader_version = kReaderVersion;
  data.train_shards = train_shards;
  data.validation_shards = validation_shards;
  data.fingerprint = train_shards.empty() ? "" : TokenShards(train_shards).fingerprint();
  // `bytes` is only the default for a model with no tokenizer. Larger ids show that another one made the
  // data, so the export must not get it.
  if (data.tokenizer == "bytes" && has_train && job.model.weights_dir.empty() &&
      TokenShards(train_shards).largest_id() >= tokenizer->vocabulary_size()) {
    data.tokenizer.clear();
    job.model.assets_dir.clear();
    return prepared;
  }
  if (tokenizer) set_token_ids(job, *tokenizer);
  if (tokenizer && job.objective.grpo) job.objective.grpo->stop_ids = tokenizer->stop_ids();
  if (tokenizer && data.tokenizer.empty()) data.tokenizer = job.model.assets_dir;
  return prepared;
}

bool keep_rows_of_earlier_version(Job& job, const Job& stored, DataCache& cache) {
  const fs::path manifest = fs::path(stored.data.train_shards) / "shards.json";
  if (stored.data.reader_version >= kReaderVersion || stored.data.train.empty() || !fs::exists(manifest))
    return false;
  DataSpec wanted = job.data;
  wanted.train_shards = stored.data.train_shards;
  wanted.validation_shards = stored.data.validation_shards;
  wanted.fingerprint = stored.data.fingerprint;
  wanted.validation_fingerprint = stored.data.validation_fingerprint;
  wanted.reader_version = stored.data.reader_version;
  const auto is_there = [](const std::string& folder) { return folder.empty() || fs::exists(folder); };
  if (Json(wanted) != Json(stored.data) || !is_there(stored.model.assets_dir) ||
      !is_there(wanted.validation_shards))
    return false;
  for (const DataSplit split : {DataSplit::kTrain, DataSplit::kValidation}) {
    for (const JobSource& source : find_each_source(wanted, split, cache, /*may_be_gone=*/true)) {
      for (const SourceFile& file : source.found.files) {
        if (fs::last_write_time(file.path) > fs::last_write_time(manifest)) return false;
      }
    }
  }
  job.data = wanted;
  job.model.assets_dir = stored.model.assets_dir;
  job.model.config = stored.model.config;
  return true;
}

bool needs_survey(const Job& job, const OpenChoices& choices) {
  return !job.data.synthetic && !job.data.corpora && (choices.fits_rows || choices.picks_packing);
}

void choose_rows_from_data(Job& job, const OpenChoices& choices, DataCache& cache,
                           const ShowProgress& show_progress) {
  if (!needs_survey(job, choices)) return;
  const std::unique_ptr<TextModel> tokenizer = load_tokenizer(job);
  const Job uncut = with_endless_rows(job);
  const auto read = [&](const SourceFile& file, const TakeExample& consume) {
    for_each_example({&file, 1}, uncut, tokenizer.get(), consume);
  };
  const auto measure = [&](const std::vector<SourceFile>& files, DataSplit split) {
    if (!cache.is_lasting()) return survey_files(files, uncut, read, show_progress);
    const HashedFiles hashed = hash_files(files, split, job, tokenizer.get(), cache, show_progress);
    cache.save_notes();
    return SourceSurvey(hashed, job, tokenizer.get(), cache, show_progress).measure();
  };
  DataSurvey found;
  for (const DataSplit split : {DataSplit::kValidation, DataSplit::kTrain}) {
    for (const JobSource& source : find_each_source(job.data, split, cache)) {
      const DataSurvey own = measure(source.found.files, split);
      add_survey(split == DataSplit::kTrain ? own : DataSurvey{.longest = own.longest}, found);
    }
  }
  choose_rows(job, choices, found);
}

void choose_rows_from_data(Job& job, const OpenChoices& choices, const ShowProgress& show_progress) {
  DataCache none({}, DataCache::Use::kOnce);
  choose_rows_from_data(job, choices, none, show_progress);
}

}  // namespace braise
