// Each kind of folder becomes a Job that the engine can evaluate, sample from or export.
#include "runs/saved_model.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "data/prepare.h"
#include "data/vocabulary/job_tokenizer.h"
#include "formats/adapter_folder.h"
#include "formats/exports/outcome.h"
#include "formats/image_settings.h"
#include "hub/hub.h"
#include "runs/lock.h"
#include "runs/run_folder.h"

namespace braise {
namespace {

constexpr const char* kResultsFolder = "results";
constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr int64_t kLongestDefaultRow = 2048;

bool holds(const fs::path& folder, const char* name) {
  std::error_code unreadable;
  return !folder.empty() && fs::exists(folder / name, unreadable);
}

fs::path find_whole_model(const std::string& name) {
  fs::path folder = find_model(name, ModelFiles::kAll, "", show_status);
  clear_status();
  return folder;
}

fs::path find_base_model(const std::string& name, const std::string& needed_by) {
  try {
    return find_whole_model(name);
  } catch (const InputError& error) {
    refuse("{} needs its base model: {}\nIf that has moved, name it with --base-model.", needed_by,
           error.what());
  }
}

SavedModel from_model_folder(const fs::path& folder, const std::string& name) {
  Job job;
  job.model.config = read_json(folder / "config.json");
  job.model.architecture = architecture_from_config(job.model.config, (folder / "config.json").string());
  read_image_settings(folder, job.model.architecture);
  job.model.source = name;
  job.model.weights_dir = folder;
  if (has_tokenizer(folder)) job.data.tokenizer = folder;
  job.data.row_length = std::min(job.model.architecture.max_positions, kLongestDefaultRow);
  return {job, folder, folder};
}

SavedModel from_adapter(const fs::path& folder, std::string base) {
  if (base.empty()) {
    const Json config = read_json(folder / kAdapterConfig);
    const char* key = "base_model_name_or_path";
    if (config.is_object() && config.contains(key) && config[key].is_string()) base = config[key];
  }
  if (base.empty())
    refuse("{} names no base model; give it with --base-model", (folder / kAdapterConfig).string());
  const fs::path base_folder = find_base_model(base, "the adapter " + display_path(folder));
  Job job = from_model_folder(base_folder, base).job;
  if (const fs::path file = folder / kBaseConfig; fs::exists(file))
    job.model.architecture = architecture_from_config(read_json(file), file.string());
  job.lora = read_adapter(folder, job.model);
  if (has_tokenizer(folder)) job.data.tokenizer = folder;
  return {job, folder, folder};
}

// The cache may have been cleared, and the tokenizer's own folder changed, since the run.
void find_run_tokenizer(Job& job, const fs::path& run_dir) {
  const bool is_changed = !job.data.chat_template.empty() || !job.data.added_tokens.empty();
  if (job.data.tokenizer.empty() || (job.data.tokenizer == "bytes" && !is_changed)) return;
  for (const fs::path& folder : {fs::path(job.model.assets_dir), run_dir / kModelLink}) {
    if (has_tokenizer(folder)) return use_exported_tokenizer(job, folder);
  }
}

// A checkpoint holds every trained weight: all of them, or the adapter's.
void use_checkpoint(Job& job, const FoundCheckpoint& checkpoint) {
  job.checkpoint.resume_from = checkpoint.path;
  job.compute.precision = checkpoint.manifest.job.compute.precision;
  if (job.lora) {
    if (!job.lora->stores_tables) job.lora->initial_adapter.clear();
  } else {
    job.model.weights_dir.clear();
  }
}

void find_lora_base(Job& job, const std::string& base_model) {
  if (!job.lora) return;
  job.model.weights_dir = weights_behind_link(job.model.weights_dir, job.model.weights_fingerprint);
  if (!base_model.empty()) {
    job.model.source = base_model;
  } else if (job.model.weights_dir.empty() || holds(job.model.weights_dir, "config.json")) {
    return;
  }
  job.model.weights_dir = find_base_model(job.model.source, "the run");
}

SavedModel from_checkpoint(const fs::path& folder) {
  const FoundCheckpoint checkpoint{folder, read_manifest(folder)};
  Job job = checkpoint.manifest.job;
  use_checkpoint(job, checkpoint);
  find_run_tokenizer(job, folder.parent_path().parent_path().parent_path());  // RUN/checkpoints/KIND/step_N
  return {job, folder, folder, true};
}

SavedModel from_run(const fs::path& folder) {
  Job job = read_run_job(folder);
  find_run_tokenizer(job, folder);
  std::optional<FoundCheckpoint> checkpoint = newest_checkpoint(job.checkpoint.dir);
  // A run that has ended stands for the step that it shipped.
  const std::optional<Outcome> outcome = read_outcome(folder);
  if (outcome && outcome->step != outcome->last_step && checkpoint &&
      checkpoint->manifest.progress.step <= outcome->last_step) {
    const fs::path best = checkpoint_path(job, outcome->step);
    checkpoint = unless_refused([&] { return FoundCheckpoint{best, read_manifest(best)}; });
    if (checkpoint) {
      use_checkpoint(job, *checkpoint);
      print_message(
          fmt::format("Using the checkpoint of step {}, the best of {}", outcome->step, outcome->last_step));
      return {job, folder, best, true};
    }
  }
  const fs::path record = finish_record(job.checkpoint.dir);
  const auto finish = record.empty() ? std::nullopt : std::optional(read_manifest(record));
  const fs::path link = folder / (job.lora ? kAdapterLink : kModelLink);
  const bool export_is_newer = finish && finish->job.checkpoint.export_last && fs::exists(link) &&
                               (!checkpoint || checkpoint->manifest.progress.step < finish->progress.step);
  if (checkpoint && !export_is_newer) {
    use_checkpoint(job, *checkpoint);
    const Manifest& manifest = checkpoint->manifest;
    if (manifest.progress.step < manifest.job.max_steps) {
      print_message(fmt::format("Using the checkpoint of step {} of {}", manifest.progress.step,
                                manifest.job.max_steps));
    }
    return {job, folder, checkpoint->path, true};
  }
  if (!fs::exists(link))
    refuse("the run {} has no checkpoint and no exported model yet", display_path(folder));
  const fs::path exported = fs::canonical(link);
  if (!export_is_newer) print_message(fmt::format("Using the export {}", display_path(exported)));
  job.checkpoint.resume_from.clear();
  (job.lora ? job.lora->initial_adapter : job.model.weights_dir) = exported;
  if (!job.lora) job.model.stored_tables.reset();
  return {job, folder, exported, true};
}

std::string nearest_run(const std::string& name) {
  std::vector<std::string> runs;
  for (const auto& entry : folder_entries(kResultsFolder)) {
    if (holds(entry.path(), kJobFile)) runs.push_back(entry.path().filename());
  }
  return nearest_word(fs::path(name).filename().string(), runs);
}

SavedModel identify(const std::string& name, const std::string& base_model) {
  for (const fs::path& path : {fs::path(name), kResultsFolder / fs::path(name)}) {
    if (holds(path, kAdapterConfig)) return from_adapter(fs::canonical(path), base_model);
    if (holds(path, "config.json")) return from_model_folder(fs::canonical(path), fs::canonical(path));
    if (holds(path, kManifestFile) && !holds(path, kJobFile)) return from_checkpoint(fs::canonical(path));
    if (holds(path, kJobFile)) return from_run(fs::canonical(path));
  }
  if (name.ends_with(".gguf"))
    refuse("{} is for llama.cpp, and Braise only writes such files; name the run or model that it came from",
           name);
  if (is_present(name)) {
    refuse(
        "{} is not the folder of a run, a checkpoint, a model or an adapter: it holds no {}, manifest.json, "
        "config.json or {}",
        name, kJobFile, kAdapterConfig);
  }
  const std::string nearest = nearest_run(name);
  const std::string no_run = fmt::format("there is no folder or run named {}{}", name,
                                         nearest.empty() ? "" : fmt::format(" (did you mean {}?)", nearest));
  // A Hub name is OWNER/MODEL, and a mistyped run's name should not wait for the network.
  if (name.find('/') == std::string::npos || name.starts_with(std::string(kResultsFolder) + "/")) {
    refuse("{}; a Hub model is named OWNER/MODEL", no_run);
  }
  try {
    return from_model_folder(find_whole_model(name), name);
  } catch (const InputError& error) {
    refuse("{}, and: {}", no_run, error.what());
  }
}

// False if the checkpoint was pruned first. Without hard links, or the right to write, it is read in place.
bool pin_checkpoint(SavedModel& model) {
  const fs::path checkpoint = model.job.checkpoint.resume_from;
  if (checkpoint.empty() || !find_lock_holder(model.job.output.run_dir)) return true;
  try {
    auto pinned = std::make_shared<AtomicDirectory>(checkpoint.parent_path() / "reading");
    for (const fs::path& file : own_checkpoint_files(checkpoint).unchanged)
      fs::create_hard_link(checkpoint / file, pinned->staging() / file);
    model.job.checkpoint.resume_from = pinned->staging();
    model.pinned = std::move(pinned);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): read in place
  }
  return fs::exists(manifest_path(checkpoint));
}

}  // namespace

SavedModel find_saved_model(const std::string& name, const std::string& base_model) {
  constexpr int kMostTries = 20;
  SavedModel model = identify(name, base_model);
  for (int tries = 1; !pin_checkpoint(model) && tries < kMostTries; ++tries)
    model = identify(name, base_model);
  Job& job = model.job;
  if (!base_model.empty() && !job.lora)
    refuse("--base-model is for adapters and LoRA runs, and {} is neither", name);
  if (model.is_from_training) find_lora_base(job, base_model);
  if (!job.model.weights_dir.empty())
    check_model_weights(job.model.weights_dir, stored_architecture(job.model));
  if (job.lora && !job.lora->initial_adapter.empty()) check_adapter(*job.lora, job.model);
  job.parallel = {};
  // A model trained on a GPU is often tried out elsewhere.
  if (job.compute.accelerator == Accelerator::kGpu) job.compute.accelerator = Accelerator::kAuto;
  return model;
}

std::string pair_separator(const Job& job) {
  const fs::path folder = job.data.tokenizer == "bytes" ? job.model.assets_dir : job.data.tokenizer;
  if (folder.empty() || !fs::exists(folder / "tokenizer_config.json")) return "";
  const Json separator = read_json(folder / "tokenizer_config.json").value(kPairSeparatorField, Json());
  return separator.is_string() ? separator.get<std::string>() : "";
}

}  // namespace braise
