#include "train/resume.h"

#include <algorithm>

#include "job/resume.h"
#include "train/events.h"

namespace braise {
namespace {

fs::path finished_marker(const Job& job) {
  return fs::path(job.checkpoint.dir) / "finished";
}

// Out of the way of the same step being saved again, and of pruning, but not lost.
void set_aside(const fs::path& checkpoint) {
  for (int attempt = 1;; ++attempt) {
    const fs::path aside =
        checkpoint.parent_path() / fmt::format("damaged_{}_{}", attempt, checkpoint.filename().string());
    if (fs::exists(aside)) continue;
    fs::rename(checkpoint, aside);
    return;
  }
}

}  // namespace

OpenCheckpoint open_checkpoint(const fs::path& folder) {
  OpenCheckpoint checkpoint{folder, read_manifest(folder)};
  verify_checkpoint(folder, checkpoint.manifest);
  return checkpoint;
}

std::optional<OpenCheckpoint> find_starting_point(const Job& job) {
  std::optional<OpenCheckpoint> found;
  std::vector<std::pair<fs::path, std::string>> damaged;
  for (const fs::path& folder : list_checkpoints(job.checkpoint.dir)) {
    try {
      found = open_checkpoint(folder);
      break;
    } catch (const InputError& error) {
      damaged.emplace_back(folder, error.what());
    }
  }
  if (!found && !damaged.empty()) {
    refuse("the run has no whole checkpoint: {}. Restore it from a copy, or add --fresh to start again",
           damaged.front().second);
  }
  if (!found && !job.checkpoint.resume_from.empty()) found = open_checkpoint(job.checkpoint.resume_from);
  if (found) check_resumable(found->manifest.job, job, found->folder);
  for (const auto& [folder, cause] : damaged) {
    emit_message("warning", fmt::format("skipping a damaged checkpoint, and going back to step {}: {}",
                                        found->manifest.progress.step, cause));
    set_aside(folder);
  }
  return found;
}

void mark_finished(const Job& job, const Progress& progress) {
  write_manifest(finished_marker(job), {job, progress});
}

int64_t marked_finished_step(const Job& job) {
  if (!fs::exists(finished_marker(job) / "manifest.json")) return 0;
  const Manifest manifest = read_manifest(finished_marker(job));
  check_resumable(manifest.job, job, job.output.run_dir);
  return manifest.progress.step;
}

void prune_checkpoints(const Job& job, int64_t step) {
  if (job.checkpoint.keep <= 0) return;
  const std::vector<fs::path> all = list_checkpoints(job.checkpoint.dir);
  int64_t kept = 0;
  for (auto folder = std::ranges::find(all, checkpoint_path(job, step)); folder != all.end(); ++folder) {
    if (++kept > job.checkpoint.keep) remove_directory(*folder);
  }
}

void remove_unfinished_saves(const Job& job) {
  remove_partial_files(job.output.run_dir);
  remove_partial_files(checkpoint_path(job, 0).parent_path());
  remove_partial_files(export_path(job, 0).parent_path());
}

}  // namespace braise
