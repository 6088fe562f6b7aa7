#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/folders.h"
#include "formats/checkpoint.h"
#include "job/job.h"

// What a run leaves on disk; see docs/runs.md.
namespace braise {

inline constexpr const char* kJobFile = "job.json";
inline constexpr const char* kRecipeFile = "resolved-recipe.yaml";
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kLogFolder = "logs";
inline constexpr const char* kModelLink = "model";
inline constexpr const char* kAdapterLink = "adapter";

// The job of the folder's last launch. If the folder has moved since, the job's paths follow it.
Job read_run_job(const fs::path& run_dir);

struct FoundCheckpoint {
  fs::path path;
  Manifest manifest;
};

// The newest whose manifest can be read. Refuses if there are checkpoints and none can.
std::optional<FoundCheckpoint> newest_checkpoint(const fs::path& checkpoint_dir);

// What the engine records of a run that finished without saving a checkpoint.
std::optional<Manifest> finish_record(const fs::path& checkpoint_dir);

// The last whole line of metrics.jsonl, or an empty object.
Json last_metrics(const fs::path& run_dir);

// A launch's logs are named by its time, and by rank.
std::string new_log_stamp(const fs::path& run_dir);
fs::path log_path(const fs::path& run_dir, const std::string& stamp, int64_t rank);

// Whether job.submission has started this run before, as the run's folder or its checkpoints show.
bool has_begun(const Job& job);

// Whether an engine given `job` would find a checkpoint, or the record of a finish.
bool can_be_continued(const Job& job);

// Whether an earlier launch left metrics, checkpoints or models where `job` would write its own.
bool holds_results(const Job& job);

// Refuses if the run would replace files that it did not write.
void check_nothing_is_overwritten(const Job& job, bool moving_aside);

// Refuses if final_export_dir, which the last export replaces whole, holds anything but an export's files.
void check_final_export_is_replaceable(const Job& job);

// Refuses if checkpoint.dir holds another run's checkpoints, or this run has left its own elsewhere.
void check_checkpoint_folder(const Job& job);

// Refuses if the earlier run cannot be moved aside, because `job` reads from it.
void check_can_move_aside(const Job& job);

// Moves what the earlier run wrote to a new run folder, and returns that. Other files stay where they are,
// and what lies outside the run's folder stays on its own disk.
fs::path move_aside(const Job& job, Changes& changes);

}  // namespace braise
