#include "agent/run_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <ctime>

#include "base/error.h"

namespace braise {
namespace {

constexpr const char* kFinishRecord = "finished";
constexpr std::array kCheckpointFolders = {"full", "peft_full", "sharded", "peft_sharded", kFinishRecord};

// The local time, with a count after it if need be.
std::string unused_stamp(const std::function<bool(const std::string&)>& is_taken) {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%Y%m%d-%H%M%S", ::localtime_r(&now, &parts));
  std::string stamp = time.data();
  for (int count = 2; is_taken(stamp); ++count) stamp = fmt::format("{}_{}", time.data(), count);
  return stamp;
}

fs::path with_suffix(const fs::path& path, const std::string& suffix) {
  const fs::path real = fs::weakly_canonical(path);
  return (real.has_filename() ? real : real.parent_path()).string() + suffix;
}

// `path` after `from` has moved to `to`.
fs::path moved(const fs::path& path, const fs::path& from, const fs::path& to) {
  if (!is_within(path, from)) return path;
  const fs::path rest = fs::relative(path, from);
  return rest == "." ? to : to / rest;
}

bool has_content(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path, absent) && !fs::is_empty(path, absent);
}

std::optional<Job> readable_run_job(const fs::path& run_dir) {
  try {
    return read_run_job(run_dir);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// The link may lead elsewhere: to a later periodic export, or nowhere after a kill just before it was made.
bool owns_final_export(const Job& job) {
  const fs::path folder = job.checkpoint.final_export_dir;
  if (!has_content(folder)) return false;
  const fs::path link = fs::path(job.output.run_dir) / kModelLink;
  if (fs::is_symlink(link) && fs::exists(link) &&
      (fs::equivalent(link, folder) || is_within(link, folder / "final-model"))) {
    return true;
  }
  const std::optional<Job> earlier = readable_run_job(job.output.run_dir);
  const bool is_export = is_present(folder / "config.json") || is_present(folder / "adapter_config.json");
  return is_export && earlier && earlier->checkpoint.final_export_dir == folder;
}

// Recipe key -> path.
std::vector<std::pair<std::string, std::string>> inputs_of(const Job& job) {
  std::vector<std::pair<std::string, std::string>> inputs = {
      {"model.hf_model_name_or_path", job.model.weights_dir},
      {"exp_manager.resume_from_checkpoint", job.checkpoint.resume_from}};
  if (job.lora) inputs.emplace_back("model.peft.initial_adapter", job.lora->initial_adapter);
  if (job.data.tokenizer != "bytes") inputs.emplace_back("model.data.tokenizer_name", job.data.tokenizer);
  for (const std::string& path : job.data.train) inputs.emplace_back("model.data.train_dir", path);
  for (const std::string& path : job.data.validation) inputs.emplace_back("model.data.val_dir", path);
  return inputs;
}

// In the order of moving: if that is cut short, what remains is still a run that can be resumed or moved.
std::vector<fs::path> earlier_files(const Job& job) {
  const fs::path run_dir = job.output.run_dir;
  std::vector<fs::path> paths = {run_dir / kLogFolder, run_dir / kMetricsFile};
  for (const fs::path& folder : {run_dir, fs::path(job.output.tensorboard_dir)}) {
    if (!is_within(folder, run_dir)) continue;
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder, absent)) {
      const std::string name = entry.path().filename();
      const bool ours = name.starts_with("events.out.tfevents.") || name == "trace.json";
      if (ours) paths.push_back(entry.path());
    }
  }
  if (owns_final_export(job)) paths.emplace_back(job.checkpoint.final_export_dir);
  for (const char* name : kCheckpointFolders) paths.push_back(fs::path(job.checkpoint.dir) / name);
  for (const char* name : {kModelLink, kAdapterLink, kRecipeFile, kJobFile}) paths.push_back(run_dir / name);
  std::erase_if(paths, [](const fs::path& path) { return !is_present(path); });
  return paths;
}

// Not so for a mount point, such as a container's output folder.
bool can_move_beside(const fs::path& folder) {
  struct stat own{};
  struct stat parent{};
  const fs::path above = folder / "..";
  return ::stat(folder.c_str(), &own) == 0 && ::stat(above.c_str(), &parent) == 0 &&
         own.st_dev == parent.st_dev && ::access(above.c_str(), W_OK) == 0;
}

// Where an earlier run's files go.
class Aside {
 public:
  explicit Aside(const Job& job) : job_(job) {
    name_ = "earlier-" + unused_stamp([&](const std::string& stamp) {
              name_ = "earlier-" + stamp;
              return is_present(run_dir()) || is_present(checkpoint_dir());
            });
  }

  fs::path run_dir() const {
    const fs::path folder = job_.output.run_dir;
    return can_move_beside(folder) ? with_suffix(folder, "." + name_) : folder / name_;
  }

  fs::path checkpoint_dir() const {
    const fs::path folder = job_.checkpoint.dir;
    return is_within(folder, job_.output.run_dir) ? moved(folder, job_.output.run_dir, run_dir())
                                                  : folder / name_;
  }

  fs::path destination(const fs::path& path) const {
    const fs::path folder = path.parent_path();
    if (is_within(folder, job_.output.run_dir))
      return moved(folder, job_.output.run_dir, run_dir()) / path.filename();
    if (path == job_.checkpoint.final_export_dir) return with_suffix(path, "." + name_);
    return checkpoint_dir() / path.filename();
  }

 private:
  const Job& job_;
  std::string name_;
};

void move_outputs(Job& job, const fs::path& from, const fs::path& to) {
  for (std::string* path : {&job.output.run_dir, &job.output.tensorboard_dir, &job.checkpoint.dir,
                            &job.checkpoint.final_export_dir}) {
    *path = moved(*path, from, to);
  }
}

}  // namespace

Job read_run_job(const fs::path& run_dir) {
  const fs::path file = run_dir / kJobFile;
  Job job = job_from_json(read_json(file), file.string());
  move_outputs(job, fs::path(job.output.run_dir), fs::canonical(run_dir));
  return job;
}

std::optional<FoundCheckpoint> newest_checkpoint(const fs::path& checkpoint_dir) {
  std::string damage;
  for (const fs::path& path : list_checkpoints(checkpoint_dir)) {
    try {
      return FoundCheckpoint{path, read_manifest(path)};
    } catch (const InputError& error) {
      damage += fmt::format("\n  - {}", error.what());
    }
  }
  if (damage.empty()) return std::nullopt;
  refuse("no checkpoint in {} can be read:{}\nRestore one, or start the run again with --fresh.",
         display_path(checkpoint_dir), damage);
}

std::optional<Manifest> finish_record(const fs::path& checkpoint_dir) {
  if (!has_content(checkpoint_dir / kFinishRecord)) return std::nullopt;
  return read_manifest(checkpoint_dir / kFinishRecord);
}

Json last_metrics(const fs::path& run_dir) {
  if (!fs::is_regular_file(run_dir / kMetricsFile)) return Json::object();
  const MappedFile file(run_dir / kMetricsFile);
  const std::string_view lines = file.bytes().substr(0, file.bytes().rfind('\n'));
  const Json metrics = Json::parse(std::string(lines.substr(lines.rfind('\n') + 1)), nullptr, false);
  return metrics.is_object() ? metrics : Json::object();
}

std::vector<fs::path> new_log_paths(const fs::path& run_dir, int64_t ranks) {
  const fs::path folder = run_dir / kLogFolder;
  const std::string stamp =
      unused_stamp([&](const std::string& name) { return is_present(folder / (name + ".log")); });
  std::vector<fs::path> paths = {folder / (stamp + ".log")};
  for (int64_t rank = 1; rank < ranks; ++rank)
    paths.push_back(folder / fmt::format("{}.rank{}.log", stamp, rank));
  return paths;
}

bool holds_results(const Job& job) {
  const fs::path run_dir = job.output.run_dir;
  bool found = has_content(run_dir / kMetricsFile) || is_present(run_dir / kModelLink);
  for (const char* name : kCheckpointFolders) found |= has_content(fs::path(job.checkpoint.dir) / name);
  return found;
}

void check_nothing_is_overwritten(const Job& job, bool moving_aside) {
  const fs::path run_dir = job.output.run_dir;
  const std::string& final_export = job.checkpoint.final_export_dir;
  if (is_within(run_dir, final_export) || is_within(job.checkpoint.dir, final_export)) {
    refuse(
        "exp_manager.export_full_model.final_export_dir is {}, which holds the run itself; name a new folder",
        display_path(final_export));
  }
  if (has_content(final_export) && !owns_final_export(job)) {
    refuse(
        "exp_manager.export_full_model.final_export_dir is {}, which holds files that the export would "
        "replace; name a new or empty folder",
        display_path(final_export));
  }
  if (moving_aside) return;
  const bool ours = !list_checkpoints(job.checkpoint.dir).empty() || readable_run_job(run_dir);
  for (const std::string_view name : {kJobFile, kRecipeFile, kModelLink, kAdapterLink}) {
    const fs::path path = run_dir / name;
    const bool must_be_link = name == kModelLink || name == kAdapterLink;
    if (is_present(path) && (!ours || (must_be_link && !fs::is_symlink(path)))) {
      refuse(
          "the run would replace {}, which Braise did not write. Pick another run.name or "
          "exp_manager.exp_dir, or add --fresh to move it aside",
          display_path(path));
    }
  }
}

void check_can_move_aside(const Job& job) {
  for (const fs::path& path : earlier_files(job)) {
    for (const auto& [key, input] : inputs_of(job)) {
      if (!is_within(input, path)) continue;
      refuse("{} is {}, a part of the earlier run, which would be moved aside. Pick another run.name", key,
             display_path(input));
    }
  }
  if (is_within(job.checkpoint.dir, job.output.run_dir)) return;
  std::optional<FoundCheckpoint> checkpoint;
  try {
    checkpoint = newest_checkpoint(job.checkpoint.dir);
  } catch (const InputError&) {
    return;  // No run can use these.
  }
  if (!checkpoint) return;
  const fs::path owner = checkpoint->manifest.job.output.run_dir;
  if (!is_within(owner, job.output.run_dir) && is_present(owner / kJobFile)) {
    refuse("{} holds the checkpoints of another run, {}. Pick another exp_manager.checkpoint_dir",
           display_path(job.checkpoint.dir), display_path(owner));
  }
}

fs::path move_aside(const Job& job, Changes& changes) {
  const fs::path run_dir = job.output.run_dir;
  const Aside aside(job);
  std::optional<Job> earlier = readable_run_job(run_dir);
  std::vector<std::pair<fs::path, fs::path>> links;  // new link -> its target
  for (const char* name : {kModelLink, kAdapterLink}) {
    if (fs::is_symlink(run_dir / name) && fs::exists(run_dir / name)) {
      links.emplace_back(aside.run_dir() / name, fs::canonical(run_dir / name));
    }
  }
  // The moved job.json and links must lead to the moved files, and never to those of the new run.
  if (earlier) {
    earlier->output.run_dir = aside.run_dir();
    earlier->output.tensorboard_dir = moved(earlier->output.tensorboard_dir, run_dir, aside.run_dir());
    const std::string& folder = earlier->checkpoint.dir;
    if (is_within(folder, job.checkpoint.dir) && is_within(job.checkpoint.dir, folder)) {
      earlier->checkpoint.dir = aside.checkpoint_dir();
    }
  }
  for (const fs::path& path : earlier_files(job)) {
    if (!is_present(path)) continue;  // It has moved with its folder.
    const fs::path destination = aside.destination(path);
    if (!fs::is_symlink(path)) {
      for (auto& [link, target] : links) target = moved(target, path, destination);
      if (earlier) {
        earlier->checkpoint.final_export_dir = moved(earlier->checkpoint.final_export_dir, path, destination);
      }
    }
    changes.move(path, destination);
  }
  for (const auto& [link, target] : links) {
    changes.remove(link);
    replace_symlink(link, target);
  }
  if (earlier) changes.write(aside.run_dir() / kJobFile, json_text(job_to_json(*earlier), 2) + "\n");
  return aside.run_dir();
}

}  // namespace braise
