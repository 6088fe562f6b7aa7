#pragma once

#include <optional>

#include "formats/checkpoint.h"

namespace braise {

struct OpenCheckpoint {
  fs::path folder;
  Manifest manifest;
};

// Reads the manifest and verifies every slice.
OpenCheckpoint open_checkpoint(const fs::path& folder);

// The run's newest whole checkpoint, else the one that the job names, else none. Damaged ones are skipped
// loudly and renamed. Refuses if the job may not continue from it.
std::optional<OpenCheckpoint> find_starting_point(const Job& job);

// A run that ends without a checkpoint still leaves a manifest, so that the same command does not train it
// again.
void mark_finished(const Job& job, const Progress& progress);
// The last step of such a run, or 0. Refuses if the job is not that run's.
int64_t marked_finished_step(const Job& job);

// Call once the checkpoint of `step` is whole.
void prune_checkpoints(const Job& job, int64_t step);

// Clears away what a killed save or export left.
void remove_unfinished_saves(const Job& job);

}  // namespace braise
