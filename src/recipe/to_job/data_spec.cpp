// Reads where the data is, and how it is to be read.
#include <cmath>

#include "base/files.h"
#include "base/strings.h"
#include "formats/checkpoint.h"
#include "formats/run_names.h"
#include "recipe/buckets.h"
#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

std::vector<std::string> read_sources(Settings& settings, const char* key) {
  std::vector<std::string> paths;
  for (const std::string& written : settings.texts(key))
    paths.push_back(names_hub_data(written) ? written : absolute_path(written));
  return paths;
}

bool has_something_to_continue(const CheckpointSpec& checkpoint) {
  std::error_code absent;
  return fs::exists(checkpoint.resume_from, absent) ||
         fs::exists(fs::path(checkpoint.dir) / kFinishFolder, absent) ||
         !list_checkpoints(checkpoint.dir).empty();
}

std::map<std::string, std::string> read_columns(Settings& settings) {
  std::map<std::string, std::string> columns;
  for (const std::string role :
       {"text", "prompt", "completion", "messages", "chosen", "rejected", "images"}) {
    if (settings.has("model.data.columns." + role))
      columns[role] = settings.text("model.data.columns." + role);
  }
  const bool preference = columns.contains("chosen") || columns.contains("rejected");
  const bool pair = columns.contains("completion") || (columns.contains("prompt") && !preference);
  if (columns.count("text") + columns.count("messages") + (pair ? 1 : 0) + (preference ? 1 : 0) > 1) {
    settings.reject("model.data.columns",
                    "mixes shapes; give text, or prompt and completion, or messages, or chosen and rejected");
  }
  return columns;
}

std::vector<double> read_weights(Settings& settings, size_t entries) {
  const char* key = "model.data.weights";
  if (!settings.has(key)) return {};
  const Json weights = settings.value(key);
  const auto is_weight = [](const Json& weight) { return weight.is_number() && weight > 0 && weight < 1e15; };
  if (!std::all_of(weights.begin(), weights.end(), is_weight)) {
    settings.reject(key, "must be a list of numbers above 0, such as [0.7,0.3]");
  } else if (weights.size() != entries && !settings.is_wrong("model.data.train_dir")) {
    settings.reject(key, "has {} numbers, but model.data.train_dir has {} entries; give one for each",
                    weights.size(), entries);
  }
  return settings.is_wrong(key) ? std::vector<double>() : weights.get<std::vector<double>>();
}

void read_part_limits(Settings& settings, DataSpec& data) {
  settings.read("model.data.max_prompt_tokens", data.max_prompt_tokens);
  settings.read("model.data.max_answer_tokens", data.max_answer_tokens);
  data.cuts_prompt_first = settings.flag("model.data.cut_prompt_first");
  const std::string objective = settings.text("model.objective.name");
  if (is_among(objective, {"dpo", "ipo", "simpo", "orpo"}) || settings.is_wrong("model.objective.name"))
    return;
  for (const auto& [name, is_set] :
       {std::pair("max_prompt_tokens", data.max_prompt_tokens > 0 && objective != "grpo"),
        {"max_answer_tokens", data.max_answer_tokens > 0},
        {"cut_prompt_first", data.cuts_prompt_first}}) {
    if (is_set)
      settings.reject(fmt::format("model.data.{}", name), "has no use under {}; set it to null", objective);
  }
}

}  // namespace

DataSpec read_data(Settings& settings) {
  DataSpec data{.columns = read_columns(settings),
                .row_length = settings.integer("model.max_context_width"),
                .packing = settings.flag("model.data.packing"),
                .shuffle = settings.flag("model.data.shuffle"),
                .synthetic = settings.flag("model.data.use_synthetic_data"),
                .images_per_row = settings.integer("model.data.images_per_row"),
                .skip_bad_records = settings.flag("model.data.skip_bad_records")};
  // Under a preference objective, a prompt's name alone still leaves the record a preference.
  if (is_among(settings.text("model.objective.name"), {"dpo", "ipo", "simpo", "orpo"}) &&
      data.columns.size() == 1 && data.columns.contains("prompt"))
    data.columns["chosen"] = "chosen";
  data.template_pairs = settings.flag("model.data.template_pairs");
  const ConfigValue* separator = settings.find("model.data.pair_separator");  // An empty one counts too.
  data.pair_separator = separator != nullptr && separator->is_text() ? separator->text() : "\n\n";
  data.truncate = settings.has("model.data.truncate") ? settings.flag("model.data.truncate")
                                                      : settings.has("model.max_context_width");
  data.allow_empty_answers = settings.flag("model.data.allow_empty_answers");
  data.read_test_files = settings.flag("model.data.read_test_files");
  data.ignored_fields = settings.texts("model.data.ignored_fields");
  settings.read("model.data.max_records", data.max_records);
  read_part_limits(settings, data);
  if (settings.text("model.data.dataset_type") == "synthetic") {
    if (settings.has("model.data.use_synthetic_data") && !data.synthetic) {
      settings.reject("model.data.dataset_type",
                      "is synthetic, but model.data.use_synthetic_data is false; make them agree");
    }
    data.synthetic = true;
  }
  if (data.synthetic) {
    for (const char* key : {"model.data.train_dir", "model.data.val_dir", "model.data.data_prefix"}) {
      if (!settings.has(key)) continue;
      settings.warn(key,
                    "is not read: the data is synthetic, which means random ids. To use the files, set "
                    "model.data.use_synthetic_data=false");
    }
    return data;
  }
  data.train = read_sources(settings, "model.data.train_dir");
  data.validation = read_sources(settings, "model.data.val_dir");
  data.weights = read_weights(settings, data.train.size());
  data.corpora = read_corpora(settings);
  if (data.corpora || settings.is_wrong("model.data.data_prefix")) return data;
  if (data.train.empty()) {
    settings.reject("model.data.train_dir",
                    "is not set; add model.data.train_dir=FILES, or model.data.use_synthetic_data=true");
  }
  if (data.validation.empty()) data.held_out_share = settings.number("model.data.held_out_share");
  return data;
}

// The data readers would find a missing file too, but only after the model has been downloaded.
namespace {

// The name beside `path` that is most like its own, or "".
std::string nearest_neighbour(const fs::path& path) {
  constexpr size_t kMostNames = 10000;
  std::vector<std::string> names;
  std::error_code unreadable;
  for (auto at = fs::directory_iterator(path.parent_path(), unreadable);
       at != fs::end(at) && names.size() < kMostNames; at.increment(unreadable))
    names.push_back(at->path().filename());
  return nearest_word(path.filename().string(), names);
}

}  // namespace

void check_sources_exist(Settings& settings, const Job& job) {
  if (job.data.synthetic) return;
  for (const char* key : {"model.data.train_dir", "model.data.val_dir"}) {
    for (const std::string& written : settings.texts(key)) {
      const bool is_glob = written.find_first_of("*?[{") != std::string::npos;
      if (is_glob || names_hub_data(written) || is_copy_of_s3(written) || settings.is_wrong(key)) continue;
      const std::string path = absolute_path(written);
      std::error_code unreadable;
      // A run that continues may find its rows in the cache.
      if (fs::exists(path, unreadable) || unreadable || has_something_to_continue(job.checkpoint)) continue;
      const std::string nearest = nearest_neighbour(path);
      settings.problems().add("{} names {}, which does not exist{}", settings.where(key), path,
                              nearest.empty() ? "" : fmt::format("; did you mean {}?", nearest));
    }
  }
}

void fetch_data_sets(Settings& settings, const ModelSource& source, DataSpec& data) {
  for (const auto& [key, entries] :
       {std::pair{"model.data.train_dir", &data.train}, {"model.data.val_dir", &data.validation}}) {
    for (std::string& entry : *entries) {
      if (!settings.problems().empty() || settings.is_wrong(key) || !names_hub_data(entry)) continue;
      const std::string name = entries == &data.train ? entry : entry + std::string(kForValidation);
      settings.attempt(key, [&] { entry = source.data_folder(name, access_token(settings)); });
    }
  }
}

}  // namespace braise
