// Settles what the job leaves open, finds where the run stands, and trains if any step is left.
#include "engine/train/startup/launch.h"

#include "engine/checkpoint/export.h"
#include "engine/checkpoint/stored_weights.h"
#include "engine/train/shipper.h"
#include "engine/train/startup/auto_recompute.h"
#include "engine/train/startup/race.h"
#include "engine/train/trainer.h"
#include "formats/events.h"
#include "formats/model_folder.h"
#include "job/divergence.h"
#include "job/precision.h"

namespace braise {
namespace {

// The node agent gives the time of the launch, so that a restart does not wind the clock back.
std::time_t launch_time() {
  const char* given = std::getenv("BRAISE_LAUNCHED_AT");
  return given == nullptr ? std::time(nullptr) : std::strtoll(given, nullptr, 10);
}

// A run keeps the precision that it began with. Nodes may differ in their CPUs, so for a new one rank 0
// decides.
void settle_precision(Job& job, const Job* resumed, const Hardware& hardware) {
  if (job.compute.precision != Precision::kAuto) return;
  const Precision own = training_precision(job.compute, hardware.device().is_cuda());
  const bool wide = hardware.mesh().exchange(own == Precision::kFloat32).front();
  job.compute.precision = resumed != nullptr ? resumed->compute.precision
                          : wide             ? Precision::kFloat32
                                             : Precision::kBFloat16;
}

}  // namespace

void train(Job job) {
  stop_on_signals();
  if (job.output.run_dir.empty()) refuse("the job has no output.run_dir");
  if (job.checkpoint.dir.empty()) job.checkpoint.dir = fs::path(job.output.run_dir) / "checkpoints";
  const RankEnvironment environment = RankEnvironment::read(job.parallel.world());
  own_reporter = environment.rank == 0         ? Reporter::kJob
                 : environment.local_rank == 0 ? Reporter::kNode
                                               : Reporter::kRank;
  const std::time_t launched = launch_time();
  Heartbeat heartbeat(environment.rank);

  const TrainingRows rows(job);
  settle_step_counts(job, rows.rows_per_epoch());
  job.data.fingerprint = rows.fingerprint();
  if (!job.data.validation_shards.empty())
    job.data.validation_fingerprint = TokenShards(job.data.validation_shards).fingerprint();
  fingerprint_starting_weights(job);
  Hardware hardware(job, environment);

  const CheckpointFolder checkpoints(job, hardware.mesh());
  const int64_t finished_step = checkpoints.marked_finished_step();
  const StartingStep starting = finished_step < job.max_steps
                                    ? find_starting_step(job, checkpoints, hardware.mesh(), hardware.device())
                                    : StartingStep();
  const OpenCheckpoint* start = starting.opened();
  const int64_t step = starting.step();
  if (start && start->folder == checkpoint_path(job, step)) job.id = run_identity(start->manifest.job);
  checkpoints.remove_unfinished_saves();
  const Job* resumed = start ? &start->manifest.job : nullptr;
  settle_precision(job, resumed, hardware);
  const bool ended_here = start && !starting.kept &&
                          (step == job.max_steps ||
                           (step < job.max_steps && stops_early(start->manifest.progress, job.validation)));
  if (ended_here || (!starting.kept && std::max(step, finished_step) >= job.max_steps)) {
    if (ended_here && ends_with_a_skip(start->manifest.progress)) throw Diverged::last_step(step);
    // A kill may have come between the last checkpoint and the export.
    const int64_t best = ended_here ? steps_by_merit(start->manifest.progress, job.checkpoint).front() : 0;
    if (ended_here && job.checkpoint.export_last &&
        hardware.mesh().exchange(is_published(ending_at(job, best), best)).front() == false) {
      job.compute.fast_paths.clear();  // None has been checked, and an export needs none.
      hardware.load_kernels(job);
      export_ended_run({job, hardware, checkpoints, starting});
    }
    emit("end", {{"status", "already_finished"}, {"step", std::max(step, finished_step)}});
  } else {
    if (finished_step > step) {
      emit_message("warning",
                   fmt::format("the run ended at step {} without a checkpoint (save_last is false), so it "
                               "trains again from step {}",
                               finished_step, step + 1));
    }
    if (start) announce_changed_rate(start->manifest, job);
    const Json races = choose_fast_paths(job, resumed, rows, hardware);
    hardware.load_kernels(job);
    use_spare_memory(job, resumed, hardware.target());
    ReferenceScores reference;
    if (reference.score_run(job, hardware.target(), rows, stop_is_requested)) {
      run_steps({job, hardware, checkpoints, starting}, reference, rows, heartbeat, launched, races);
    } else {
      emit("end", {{"status", "stopped"}, {"step", step}});
    }
  }
  hardware.mesh().barrier();  // A rank that left early would look lost.
}

}  // namespace braise
