// Tells a run's own files from anyone else's, and moves only those.
#include "runs/earlier_run.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "formats/exports/exports.h"
#include "runs/run_folder.h"

namespace braise {
namespace {

constexpr std::array kSaveFolders = {kExportFolders[0], kExportFolders[1], kCheckpointFolders[0],
                                     kCheckpointFolders[1], kFinishFolder};

fs::path with_suffix(const fs::path& path, const std::string& suffix) {
  const fs::path real = fs::weakly_canonical(path);
  return (real.has_filename() ? real : real.parent_path()).string() + suffix;
}

// "step_12.log" gives "step_#.log".
std::string without_numbers(std::string_view name) {
  std::string shape;
  for (const char letter : name) {
    const bool is_digit = letter >= '0' && letter <= '9';
    if (!is_digit || !shape.ends_with('#')) shape += is_digit ? '#' : letter;
  }
  return shape;
}

// Other programs also name their logs by the time, so the first line is checked too.
bool is_our_log(const fs::path& path) {
  if (!without_numbers(path.filename().string()).starts_with("#-#") || path.extension() != ".log")
    return false;
  return fs::is_regular_file(path) && MappedFile(path).bytes().starts_with("braise ");
}

// The manifest of the newest checkpoint, or else the record of a finish. Nothing if all are damaged.
std::optional<Manifest> last_saved(const fs::path& dir) {
  auto found = unless_refused([&] { return newest_checkpoint(dir, finish_record(dir)); });
  return found && *found ? std::optional(std::move((*found)->manifest)) : std::nullopt;
}

// What a run with no checkpoint of its own continues from, if anything. Another node may have published a
// save that is only staged on this disk, and the engine then completes it.
fs::path other_record(const Job& job) {
  const fs::path finish = finish_record(job.checkpoint.dir);
  const std::vector<fs::path> staged = staged_checkpoints(job);
  return !finish.empty() || job.parallel.nodes == 1 || staged.empty() ? finish : staged.front();
}

std::optional<Job> readable_run_job(const fs::path& run_dir) {
  return unless_refused([&] { return read_run_job(run_dir); });
}

// An export without a record is known by the run's link, and is only ever moved.
bool owns_final_export(const Job& job) {
  const fs::path folder = job.checkpoint.final_export_dir;
  if (!has_content(folder)) return false;
  if (const auto owner = export_owner(folder)) return owner == stored_identity(job);
  return is_within(fs::path(job.output.run_dir) / kModelLink, folder);
}

// What the run has in one of kSaveFolders: the whole folder if all in it is the run's, or else its entries.
std::vector<fs::path> own_saves(const Job& job, const char* kind) {
  const fs::path folder = fs::path(job.checkpoint.dir) / kind;
  if (kind == std::string_view(kFinishFolder))
    return own_checkpoint_files(folder).unchanged.empty() ? std::vector<fs::path>() : std::vector{folder};
  const bool has_run = last_saved(job.checkpoint.dir) || readable_run_job(job.output.run_dir);
  std::vector<fs::path> own;
  bool is_all = true;
  for (const auto& entry : folder_entries(folder)) {
    const std::string name = entry.path().filename();
    const bool is_export =
        name.starts_with(kExportPrefix) &&
        (export_owner(entry) ? export_owner(entry) == stored_identity(job) : has_run && holds_a_model(entry));
    const bool is_checkpoint =
        name.find(kCheckpointPrefix) != std::string::npos && !own_checkpoint_files(entry).unchanged.empty();
    if (is_export || is_checkpoint) own.push_back(entry);
    is_all &= is_export || is_checkpoint || destination_of_partial(entry);
  }
  return is_all && !own.empty() ? std::vector{folder} : own;
}

// `writer` is the job that saved what `job` finds in its checkpoint folder. A run whose folder was only moved
// or renamed is still the same run.
bool belongs_to_another_run(const Job& writer, const Job& job) {
  if (is_same_folder(writer.output.run_dir, job.output.run_dir)) return false;
  const auto saves_there = [&](const std::optional<Job>& stored) {
    return stored && is_same_folder(stored->checkpoint.dir, job.checkpoint.dir);
  };
  if (saves_there(readable_run_job(writer.output.run_dir))) return true;
  const std::optional<Job> stored = readable_run_job(job.output.run_dir);
  const bool same_name = writer.name == job.name || (stored && writer.name == stored->name);
  return !same_name && !saves_there(stored) && !is_within(job.checkpoint.dir, job.output.run_dir);
}

// In the order of moving. If a kill cuts that short, what remains can still be resumed or moved.
std::vector<fs::path> earlier_files(const Job& job) {
  const fs::path run_dir = job.output.run_dir;
  std::vector<fs::path> paths = {run_dir / kMetricsFile, run_dir / kAttemptsFile};
  for (const fs::path& folder : {run_dir / kLogFolder, run_dir, fs::path(job.output.tensorboard_dir)}) {
    if (!is_within(folder, run_dir)) continue;
    for (const auto& entry : folder_entries(folder)) {
      const std::string name = entry.path().filename();
      const bool ours = name.starts_with(kEventFilePrefix) || name == kTraceFile || is_our_log(entry.path());
      if (ours) paths.push_back(entry.path());
    }
  }
  if (owns_final_export(job)) paths.emplace_back(job.checkpoint.final_export_dir);
  for (const char* kind : kSaveFolders) std::ranges::move(own_saves(job, kind), std::back_inserter(paths));
  for (const char* name :
       {kOutcomeFile, kReferenceScoresFile, kModelLink, kAdapterLink, kRecipeFile, kJobFile})
    paths.push_back(run_dir / name);
  std::erase_if(paths, [](const fs::path& path) { return !is_present(path); });
  return paths;
}

// False for a mount point, such as a container's output folder, and if the parent is read-only.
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
    return is_within(folder, job_.output.run_dir) ? path_after_move(folder, job_.output.run_dir, run_dir())
                                                  : folder / name_;
  }

  fs::path destination(const fs::path& path) const {
    const fs::path folder = path.parent_path();
    if (is_within(folder, job_.output.run_dir))
      return path_after_move(folder, job_.output.run_dir, run_dir()) / path.filename();
    if (path == job_.checkpoint.final_export_dir) return with_suffix(path, "." + name_);
    return checkpoint_dir() / path.lexically_relative(job_.checkpoint.dir);
  }

 private:
  const Job& job_;
  std::string name_;
};

// Refuses if the run would replace files that it did not write.
void check_nothing_is_overwritten(const Job& job, bool moving_aside) {
  const fs::path run_dir = job.output.run_dir;
  const std::string& final_export = job.checkpoint.final_export_dir;
  if (is_within(run_dir, final_export) || is_within(job.checkpoint.dir, final_export)) {
    refuse(
        "exp_manager.export_full_model.final_export_dir is {}, which holds the run itself; name a new folder",
        display_path(final_export));
  }
  // A run that has begun may find files added there, which its export leaves in place.
  const bool is_free = !has_content(final_export) || (!holds_a_model(final_export) && can_be_continued(job));
  if (!is_free && !owns_final_export(job)) {
    refuse(
        "exp_manager.export_full_model.final_export_dir is {}, which holds files that this run did not "
        "write; name a new or empty folder",
        display_path(final_export));
  }
  if (moving_aside) return;
  const bool ours = !list_checkpoints(job.checkpoint.dir).empty() || readable_run_job(run_dir);
  for (const std::string_view name :
       {kJobFile, kRecipeFile, kOutcomeFile, kReferenceScoresFile, kModelLink, kAdapterLink}) {
    const fs::path path = run_dir / name;
    const bool must_be_link = name == kModelLink || name == kAdapterLink;
    if (is_present(path) && (!ours || (must_be_link && !fs::is_symlink(path)))) {
      refuse(
          "the run would replace {}, which Braise did not write. Pick another run.name, "
          "or add --fresh to move it aside",
          display_path(path));
    }
  }
}

// Refuses if checkpoint.dir holds another run's checkpoints, or this run has left its own elsewhere.
void check_checkpoint_folder(const Job& job) {
  const std::string folder = display_path(job.checkpoint.dir);
  const std::optional<Manifest> saved = last_saved(job.checkpoint.dir);
  if (saved && belongs_to_another_run(saved->job, job)) {
    refuse(
        "{} holds the checkpoints of another run, {}. Pick another exp_manager.checkpoint_dir; to start from "
        "one of them, also set exp_manager.resume_from_checkpoint",
        folder, display_path(saved->job.output.run_dir));
  }
  const std::optional<Job> stored = readable_run_job(job.output.run_dir);
  if (!stored || is_same_folder(stored->checkpoint.dir, job.checkpoint.dir)) return;
  const std::optional<Manifest> left = last_saved(stored->checkpoint.dir);
  if (!left || (saved && saved->progress.step >= left->progress.step)) return;
  refuse(
      "exp_manager.checkpoint_dir is {0}, but this run's checkpoints are in {1}. Set it back to {1}, move "
      "what that folder holds to {0}, or pick another run.name",
      folder, display_path(stored->checkpoint.dir));
}

// A resumed command still names the checkpoint that the run began from, which is fine. Naming any other one
// is refused, since it would be ignored.
void check_named_start(const Job& job, const FoundCheckpoint& newest) {
  const fs::path named = job.checkpoint.resume_from;
  const fs::path began_from = newest.manifest.job.checkpoint.resume_from;
  if (named.empty() || is_same_folder(named, newest.path) || named.filename() == began_from.filename())
    return;
  refuse(
      "exp_manager.resume_from_checkpoint is {}, but this run has gone on to {}. To start from the former, "
      "pick another run.name, which keeps this run whole; to continue, leave the key out",
      display_path(named), display_path(newest.path));
}

// Refuses if `job` reads from what would be moved.
void check_can_move_aside(const Job& job) {
  const std::vector<fs::path> moved = earlier_files(job);
  // Every path in the job is an input, but for those taken out here, so a new one cannot be missed.
  Json fields = job_to_json(job);
  for (const char* part : {"checkpoint", "output", "buckets"}) fields.erase(part);
  for (const char* field : {"source", "config"}) fields["model"].erase(field);
  fields["checkpoint"]["resume_from"] = job.checkpoint.resume_from;
  const Json values = fields.flatten();
  for (const Json& value : values) {
    const fs::path input = value.is_string() ? value.get<std::string>() : "";
    if (input.is_absolute() &&
        std::ranges::any_of(moved, [&](const fs::path& path) { return is_within(input, path); }))
      refuse(
          "the recipe reads {}, a part of the earlier run, which would be moved aside. Pick another run.name",
          display_path(input));
  }
}

}  // namespace

bool has_earlier_run(const Job& job, bool fresh) {
  const fs::path run_dir = job.output.run_dir;
  bool found = has_content(run_dir / kMetricsFile) || is_present(run_dir / kModelLink);
  for (const char* kind : kSaveFolders) found |= !own_saves(job, kind).empty();
  return found || (fresh && is_present(run_dir / kJobFile));
}

StartingPoint find_starting_point(const Job& job, bool starts_over, bool begun) {
  const bool fresh = starts_over && !begun;
  check_nothing_is_overwritten(job, fresh);
  check_checkpoint_folder(job);
  const fs::path record = other_record(job);
  if (const auto found = fresh ? std::nullopt : newest_checkpoint(job.checkpoint.dir, record)) {
    if (found->path != record) check_named_start(job, *found);
    const Manifest& saved = found->manifest;
    return {saved.job, display_path(found->path == record ? job.output.run_dir : found->path.string()),
            saved.progress.step, false, run_identity(saved.job)};
  }
  // With no checkpoint the run starts again, and what an earlier attempt left is kept all the same.
  StartingPoint start{.moves_aside = !begun && has_earlier_run(job, fresh),
                      .identity = fresh ? job.submission : stored_identity(job)};
  if (start.identity.empty()) start.identity = random_hex();
  if (start.moves_aside) check_can_move_aside(job);
  if (job.checkpoint.resume_from.empty()) return start;
  const Manifest named = read_manifest(job.checkpoint.resume_from);
  start.continued = named.job;
  start.origin = display_path(job.checkpoint.resume_from);
  start.step = named.progress.step;
  start.branches = named.job.name != job.name;
  return start;
}

bool has_begun(const Job& job) {
  if (job.submission.empty()) return false;
  const std::optional<Job> launched = readable_run_job(job.output.run_dir);
  if (launched && launched->submission == job.submission) return true;
  const std::optional<Manifest> saved = last_saved(job.checkpoint.dir);
  return saved && saved->job.submission == job.submission;
}

bool can_be_continued(const Job& job) {
  return last_saved(job.checkpoint.dir).has_value();
}

std::string stored_identity(const Job& job) {
  if (const std::optional<Manifest> saved = last_saved(job.checkpoint.dir)) return run_identity(saved->job);
  const std::optional<Job> launched = readable_run_job(job.output.run_dir);
  return launched ? run_identity(*launched) : job.submission;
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
    earlier->output.tensorboard_dir =
        path_after_move(earlier->output.tensorboard_dir, run_dir, aside.run_dir());
    if (is_same_folder(earlier->checkpoint.dir, job.checkpoint.dir)) {
      earlier->checkpoint.dir = aside.checkpoint_dir();
    }
  }
  for (const fs::path& path : earlier_files(job)) {
    if (!is_present(path)) continue;  // It has moved with its folder.
    const fs::path destination = aside.destination(path);
    if (!fs::is_symlink(path)) {
      for (auto& [link, target] : links) target = path_after_move(target, path, destination);
      if (earlier) {
        earlier->checkpoint.final_export_dir =
            path_after_move(earlier->checkpoint.final_export_dir, path, destination);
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
