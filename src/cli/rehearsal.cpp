// `run --rehearse`: picks data for a miniature of the job, and trains it in two launches.
#include <fmt/ranges.h>

#include "agent/engine.h"
#include "agent/launch.h"
#include "base/folders.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "cli/recipe_commands.h"
#include "data/prepare.h"
#include "data/readers/sources.h"
#include "data/readers/text_stream.h"
#include "data/vocabulary/job_tokenizer.h"
#include "hydra/yaml.h"
#include "plan/miniature.h"

namespace braise {
namespace {

constexpr int64_t kRecordsRead = 200;
constexpr size_t kTextBytesRead = 4'000'000;
constexpr int64_t kSampleRowLength = 64;
constexpr int64_t kOwnRowLength = 1024;

// What keeps the data that the recipe names from being read here, or "".
std::string obstacle_to_data(const LoadedRecipe& loaded) {
  if (!loaded.unchecked.empty()) return fmt::format("{}", fmt::join(loaded.unchecked, "; "));
  return loaded.job.buckets.inputs.empty() ? "" : "its inputs are in S3";
}

// Pairs for a model that is tuned, and text for one that starts from nothing, unless the objective needs
// more.
fs::path write_sample_records(const fs::path& folder, RowKind rows, bool tuned) {
  std::string lines;
  for (int64_t number = 0; number < kRecordsRead; ++number) {
    const std::string question = fmt::format("What is {} times 7?", number);
    const std::string answer = fmt::format(" It is {}.", 7 * number);
    lines +=
        json_text(rows == RowKind::kPair
                      ? Json{{"prompt", question}, {"chosen", answer}, {"rejected", " No idea."}}
                  : tuned || rows == RowKind::kPrompt ? Json{{"prompt", question}, {"completion", answer}}
                                                      : Json{{"text", question + answer}}) +
        "\n";
  }
  write_file(folder / "sample.jsonl", lines);
  return folder / "sample.jsonl";
}

// A text file is one record whatever its size, so of a long one only a copy of the start is read.
fs::path shortened(const SourceFile& file, const fs::path& folder) {
  if (file.format != FileFormat::kText) return file.path;
  TextStream stream(file.path);
  const std::string_view text = stream.peek(kTextBytesRead + 1);
  if (text.size() <= kTextBytesRead) return file.path;
  // The cut may fall within a character of up to four bytes. An earlier fault is left for the reader.
  size_t end = find_invalid_utf8(text.substr(0, kTextBytesRead));
  if (end > kTextBytesRead || end + 4 <= kTextBytesRead) end = kTextBytesRead;
  fs::path copy = folder / file.path.filename().replace_extension(".txt");
  write_file(copy, text.substr(0, end));
  return copy;
}

// Returns the change, for the user to read.
std::string choose_data(Job& job, bool own_data, bool tuned, const fs::path& folder) {
  DataSpec& data = job.data;
  if (own_data && data.corpora) return "data: the recipe's corpora, read in place";
  if (own_data) {
    const SourceFile first = find_sources(data, DataSplit::kTrain).files.front();
    const fs::path read = shortened(first, folder / "train");
    data.train = {read};
    data.weights.clear();
    if (!data.validation.empty())
      data.validation = {
          shortened(find_sources(data, DataSplit::kValidation).files.front(), folder / "validation")};
    if (data.max_records == 0 || data.max_records > kRecordsRead) data.max_records = kRecordsRead;
    return fmt::format(
        "data: the first {} of {}",
        read == first.path ? count_of(data.max_records, "record") : format_bytes(kTextBytesRead),
        display_path(first.path));
  }
  const bool synthetic = data.synthetic || job.model.architecture.vision;
  data = {.tokenizer = synthetic ? "" : "bytes",
          .row_length = data.row_length,
          .packing = data.packing,
          .shuffle = data.shuffle,
          .synthetic = synthetic};
  job.model.config = Json::object();
  if (synthetic) return "data: random ids";
  data.train = {write_sample_records(folder, job.objective.rows(), tuned)};
  data.held_out_share = 0.1;
  job.validation.share = 1;
  return "data: made-up records and the byte tokenizer";
}

bool data_is_accepted(Job job, const fs::path& cache) {
  return refusal_of([&] { prepare_data(job, cache, show_status); }).empty();
}

// Short rows may cut off every answer, so they grow until the data is accepted. At the recipe's own length,
// a refusal is one that the real run would get too.
Miniature make_miniature(const LoadedRecipe& loaded, bool own_data, const fs::path& folder) {
  for (int64_t longest_row = own_data ? kOwnRowLength : kSampleRowLength;; longest_row *= 2) {
    Miniature small = shrink(loaded.job, own_data, longest_row);
    // The real run's rows may be longer than these.
    small.job.data.truncate |= loaded.choices.fits_rows || longest_row < loaded.job.data.row_length;
    small.changes.push_back(choose_data(small.job, own_data, loaded.starts_from_weights, folder));
    const bool cuts_records = own_data && !small.job.data.corpora && longest_row < loaded.job.data.row_length;
    if (!cuts_records || data_is_accepted(small.job, folder / "cache")) return small;
  }
}

void keep_inside(Job& job, bool own_data, const fs::path& folder) {
  job.submission.clear();
  job.buckets = {};
  job.recovery.max_restarts = 0;
  // A miniature's answers mean nothing, and a reward command may cost money.
  job.validation.reward.reset();
  job.validation.early_stop.reset();
  if (auto& grpo = job.objective.grpo) {
    // A preset stays, to check that it can score the records.
    std::erase_if(grpo->reward.parts,
                  [&](const RewardPart& part) { return part.preset.empty() || !own_data; });
    grpo->reward.parts.push_back({.preset = kStandInReward});
    job.validation.reward = grpo->reward;
    job.validation.max_new_tokens = grpo->max_new_tokens;
    job.validation.max_answers = grpo->samples;
  }
  job.checkpoint = {
      .dir = folder / "run/checkpoints", .every_steps = 1, .in_background = job.checkpoint.in_background};
  job.output = {
      .run_dir = folder / "run",
      .tensorboard_dir = job.output.tensorboard_dir.empty() ? "" : (folder / "run/tensorboard").string(),
      .log_every_steps = 1};
  job.model.weights_dir.clear();
  if (job.lora) job.lora->initial_adapter.clear();
}

// A Hugging Face folder of random weights, in place of one that the recipe names.
fs::path write_random_model(const Job& job, ModelSpec model, uint64_t seed, const fs::path& folder) {
  model.weights_dir.clear();
  Job base{.seed = seed, .model = model, .compute = {.accelerator = Accelerator::kCpu}};
  base.data.row_length = job.data.row_length;
  run_engine_on(base, {.arguments = {"export", folder}, .on_event = [](const Json&) {}});
  return folder;
}

Json train_in_two_launches(const Launch& launch) {
  Launch half = launch;
  half.job.max_steps /= 2;
  half.job.checkpoint.export_last = false;
  Json summary = run_launch(half);
  if (summary["status"] == "finished") summary = run_launch(launch);
  if (summary["status"] != "finished") throw Interrupted();
  if (summary["model"].is_null()) fail("the rehearsal ended without an export");
  return summary;
}

}  // namespace

Json rehearse(const LoadedRecipe& loaded) {
  const std::string obstacle = obstacle_to_data(loaded);
  const DataSpec& data = loaded.job.data;
  const bool own_data = !data.synthetic && (!data.train.empty() || data.corpora) && obstacle.empty();
  const bool tuned = loaded.starts_from_weights;
  ScratchFolder scratch;
  const fs::path& folder = scratch.path();
  Miniature miniature;
  auto& [job, changes] = miniature;
  Json summary;
  try {
    miniature = make_miniature(loaded, own_data, folder);
    keep_inside(job, own_data, folder);
    if (tuned) changes.emplace_back("starting weights: random");
    if (job.objective.grpo) changes.emplace_back("reward: a stand-in");
    print_message(
        fmt::format("Rehearsing {} on the CPU, in miniature:\n  {}", job.name, fmt::join(changes, "\n  ")));
    if (tuned) job.model.weights_dir = write_random_model(job, job.model, job.seed + 1, folder / "base");
    if (job.objective.name == ObjectiveKind::kDistill && !job.guide) job.guide = {job.model};
    if (job.guide) {
      ModelSpec& guide = job.guide->model;
      Job grown = job;
      load_tokenizer(grown);
      guide.architecture.vocab = grown.model.architecture.vocab;
      guide.weights_dir = write_random_model(job, guide, job.seed + 2, folder / "guide");
    }
    summary = train_in_two_launches({.job = job,
                                     .recipe_yaml = to_yaml(loaded.configuration),
                                     .environment = loaded.environment,
                                     .cache_dir = folder / "cache"});
  } catch (const std::exception& error) {
    const bool has_logs = dynamic_cast<const InputError*>(&error) == nullptr &&
                          dynamic_cast<const Interrupted*>(&error) == nullptr;
    if (has_logs) scratch.keep();
    throw;
  }
  if (!obstacle.empty()) print_warning("the rehearsal's data was made up: " + obstacle);
  return {{"name", job.name},        {"status", "rehearsed"},          {"changes", changes},
          {"own_data", own_data},    {"ranks", job.parallel.world()},  {"step", summary["step"]},
          {"loss", summary["loss"]}, {"val_loss", summary["val_loss"]}};
}

}  // namespace braise
