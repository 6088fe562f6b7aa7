// The training loop, from a start that startup/launch.cpp has settled.
#pragma once

#include <ctime>

#include "engine/batch/rows.h"
#include "engine/objective/reference_scores.h"
#include "engine/train/heartbeat.h"
#include "engine/train/startup/hardware.h"
#include "engine/train/startup/starting_step.h"
#include "job/job.h"

namespace braise {

struct LaunchState {
  const Job& job;
  const Hardware& hardware;
  const CheckpointFolder& checkpoints;
  const StartingStep& start;
};

// From now on SIGINT, SIGTERM and SIGUSR1 ask the loop to save and stop.
void stop_on_signals();
bool stop_is_requested();

bool ends_with_a_skip(const Progress& progress);

// Trains to the last step or to a stop. The time limit counts from `launched`, and the `start` event reports
// `races`.
void run_steps(const LaunchState& launch, const ReferenceScores& reference, const TrainingRows& rows,
               Heartbeat& heartbeat, std::time_t launched, const Json& races);

// For a run that was killed between its last checkpoint and its export.
void export_ended_run(const LaunchState& launch);

}  // namespace braise
