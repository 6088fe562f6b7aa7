#include "train/trainer.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <chrono>
#include <cmath>
#include <csignal>

#include "formats/model_folder.h"
#include "job/schedule.h"
#include "train/events.h"
#include "train/export.h"
#include "train/hardware.h"
#include "train/inference.h"
#include "train/metrics.h"
#include "train/rows.h"
#include "train/step.h"
#include "train/stored_weights.h"
#include "train/trace.h"
#include "train/training_state.h"

namespace braise {
namespace {

volatile std::sig_atomic_t stop_requested = 0;

bool is_due(int64_t step, int64_t period) {
  return period > 0 && step % period == 0;
}

void announce_changed_horizon(const Manifest& stored, const Job& job) {
  const Schedule& before = stored.job.schedule;
  if (before.decay_steps == job.schedule.decay_steps) return;
  const int64_t step = stored.progress.step;
  emit_message("note",
               fmt::format("the schedule now spans {} steps instead of {}, so step {} uses the rate {:.4g} "
                           "instead of {:.4g}",
                           job.schedule.decay_steps, before.decay_steps, step + 1,
                           learning_rate(job.schedule, step), learning_rate(before, step)));
}

class Trainer {
 public:
  Trainer(const Job& job, const Hardware& hardware, const CheckpointFolder& checkpoints,
          const OpenCheckpoint* start)
      : job_(job),
        hardware_(hardware),
        mesh_(hardware.mesh()),
        checkpoints_(checkpoints),
        count_flops_(job),
        stored_(job, start, hardware.placement()),
        model_(job, hardware.placement(), /*training=*/true) {
    if (job.validation.share > 0 && !job.data.validation_shards.empty()) {
      validation_ = open_shards(job.data.validation_shards, job.model.architecture);
    }
    load_model(model_, stored_, start);
    if (start != nullptr) {
      progress_ = start->manifest.progress;
      last_checkpoint_ = start->folder;
    }
    note_memory("loaded");
  }

  void run(const TrainingRows& rows) {
    if (mesh_.rank() == 0) {
      metrics_.emplace(job_, progress_.step);
      // `braise run` writes this itself, but other launchers do not, and `eval` and `export` look for it.
      const fs::path record = fs::path(job_.output.run_dir) / "job.json";
      if (job_.parallel.nodes > 1 || !fs::exists(record)) write_json(record, job_to_json(job_));
    }
    announce_start();
    for (bool stopping = survey_ranks().stop; !stopping && progress_.step < job_.max_steps;) {
      Json line = run_step(rows);
      const Survey survey = survey_ranks();
      line["peak_memory_bytes"] = survey.peak_memory_bytes;
      if (metrics_) metrics_->record(line);
      emit("step", line);
      if (!memory_by_phase_.is_null()) emit("memory", std::exchange(memory_by_phase_, nullptr));

      const CheckpointSpec& policy = job_.checkpoint;
      const bool last = progress_.step == job_.max_steps;
      stopping = survey.stop && !last;
      const bool saving =
          is_due(progress_.step, policy.every_steps) || stopping || (last && policy.save_last);
      if (saving) save();
      if (is_due(progress_.step, policy.export_every_steps) || (last && policy.export_last)) export_model();
      if (last && !saving) checkpoints_.mark_finished(progress_);
    }
    if (tracing_) end_trace();
    emit("end",
         {{"status", progress_.step < job_.max_steps ? "stopped" : "finished"}, {"step", progress_.step}});
  }

  // Rank 0 writes; the others send it their parts.
  void export_model() {
    refuse_to_keep_broken_weights();
    const WeightCollector collector(model_);
    if (mesh_.rank() != 0) return collector.serve();
    publish_export(job_, progress_.step,
                   with_frozen_tensors(
                       job_, [&](const TensorInfo& tensor) { return collector.collect(tensor); }, stored_,
                       /*as_trained=*/true),
                   model_.placement().dtype);
    collector.finish();
  }

 private:
  struct Survey {
    bool stop;                  // A signal to any rank stops them all after the same step.
    int64_t peak_memory_bytes;  // of the fullest
  };

  Survey survey_ranks() const {
    const Tensor values =
        at::tensor({int64_t{stop_requested}, memory_use(model_.placement().device).peak_bytes}, at::kLong);
    mesh_.hosts.all_reduce_(values, Reduction::kMax);
    return {values.const_data_ptr<int64_t>()[0] != 0, values.const_data_ptr<int64_t>()[1]};
  }

  void announce_start() const {
    const std::vector<UnitInfo> units = describe_model(job_.model.architecture, job_.lora);
    const ParameterCount parameters = count_parameters(units);
    Json event = {{"device", hardware_.info().name},
                  {"precision", job_.compute.fp8                         ? "fp8"
                                : model_.placement().dtype == at::kFloat ? "fp32"
                                                                         : "bf16"},
                  {"threads", at::get_num_threads()},
                  {"ranks", mesh_.size()},
                  {"data_parallel", mesh_.layout.data()},
                  {"parameters", parameters.total},
                  {"trainable_parameters", parameters.trainable},
                  {"step", progress_.step},
                  {"max_steps", job_.max_steps},
                  {"resumed_from", last_checkpoint_.empty() ? Json() : Json(last_checkpoint_.string())}};
    if (job_.lora && job_.lora->quantize_base) {
      int64_t bytes = 0;
      int64_t values = 0;
      for (const Unit& unit : model_.units()) bytes += unit.nf4_bytes();
      for (const Unit& unit : model_.units()) {
        for (const TensorInfo& tensor : list_tensors({unit.info()}, Storage::kNf4)) values += tensor.size();
      }
      event.update({{"nf4_bytes", bytes}, {"nf4_values", values}});
    }
    emit("start", event);
  }

  // Returns the step's line of metrics.
  Json run_step(const TrainingRows& rows) {
    const int64_t step = progress_.step + 1;
    if (!tracing_ && mesh_.rank() == 0 && step >= job_.output.trace_first_step &&
        step <= job_.output.trace_last_step) {
      start_trace(/*with_gpu=*/!model_.placement().device.is_cpu());
      tracing_ = true;
    }
    const auto began = std::chrono::steady_clock::now();
    const StepResult result =
        train_step(model_, job_, progress_, rows, [&](const char* phase) { note_memory(phase); });
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    if (tracing_ && step == job_.output.trace_last_step) end_trace();
    if (!std::isfinite(result.loss)) stop_diverged("the loss is", step);
    if (!std::isfinite(result.gradient_norm)) stop_diverged("the gradient is", step);
    progress_ = {step, progress_.rows + job_.batch.global_rows, progress_.tokens + result.workload.tokens};

    const double flops_per_second =
        count_flops_(result.workload) / seconds / static_cast<double>(mesh_.size());
    Json line = {{"step", step},
                 {"loss", result.loss},
                 {"grad_norm", result.gradient_norm},
                 {"lr", result.learning_rate},
                 {"tokens", progress_.tokens},
                 {"step_seconds", seconds},
                 {"tokens_per_second", static_cast<double>(result.workload.tokens) / seconds},

                 {"tflops", flops_per_second / 1e12}};
    if (const double peak = hardware_.info().peak_bf16_flops; peak > 0) line["mfu"] = flops_per_second / peak;
    if (validation_ && (is_due(step, job_.validation.every_steps) || step == job_.max_steps)) {
      const double loss = evaluate(model_, *validation_, job_.validation).loss;
      if (!std::isfinite(loss)) stop_diverged("the validation loss is", step);
      line["val_loss"] = loss;
    }
    return line;
  }

  void end_trace() {
    const fs::path path = fs::path(job_.output.run_dir) / "trace.json";
    finish_trace(path);
    tracing_ = false;
    emit_message("note", fmt::format("wrote a Chrome trace to {}", path.string()));
  }

  // Only during a launch's first step.
  void note_memory(const char* phase) {
    if (memory_by_phase_.is_null() || memory_by_phase_.contains(phase)) return;
    const MemoryUse use = memory_use(model_.placement().device);
    memory_by_phase_[phase] = {{"bytes", use.current_bytes}, {"peak_bytes", use.peak_bytes}};
  }

  void save() {
    refuse_to_keep_broken_weights();
    if (metrics_) metrics_->sync();
    const fs::path folder = checkpoint_path(job_, progress_.step);
    save_checkpoint(model_, {job_, progress_, stored_.frozen_checksum()}, checkpoints_, folder);
    last_checkpoint_ = folder;
    checkpoints_.prune(progress_.step);
    emit("checkpoint", {{"step", progress_.step}, {"path", folder.string()}});
  }

  // A finite gradient can still overflow the weights, which only the next step's loss would show.
  void refuse_to_keep_broken_weights() const {
    if (!weights_are_finite(model_)) stop_diverged("the weights are", progress_.step);
  }

  [[noreturn]] void stop_diverged(const char* subject, int64_t step) const {
    fail(
        "{} not finite at step {}, so training stopped and that step was not saved{}. Lower model.optim.lr "
        "or "
        "lengthen the warm-up, and check the data and the starting weights",
        subject, step,
        last_checkpoint_.empty()
            ? ""
            : fmt::format("; the last good checkpoint is {}", last_checkpoint_.string()));
  }

  const Job& job_;
  const Hardware& hardware_;
  const Mesh& mesh_;
  const CheckpointFolder& checkpoints_;
  FlopCounter count_flops_;
  StoredWeights stored_;
  Model model_;
  std::optional<MetricsLog> metrics_;
  std::unique_ptr<TokenShards> validation_;
  Progress progress_;
  fs::path last_checkpoint_;
  Json memory_by_phase_ = Json::object();
  bool tracing_ = false;
};

}  // namespace

void train(Job job) {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { stop_requested = 1; });
  if (job.output.run_dir.empty()) refuse("the job has no output.run_dir");
  if (job.checkpoint.dir.empty()) job.checkpoint.dir = fs::path(job.output.run_dir) / "checkpoints";
  const LaunchEnvironment launch = LaunchEnvironment::read(job.parallel.world());
  events_muted = launch.rank != 0;

  const TrainingRows rows(job);
  settle_step_counts(job, rows.rows_per_epoch());
  job.data.fingerprint = rows.fingerprint();
  if (!job.data.validation_shards.empty())
    job.data.validation_fingerprint = TokenShards(job.data.validation_shards).fingerprint();
  fingerprint_starting_weights(job);
  const Hardware hardware(job, launch);

  const CheckpointFolder checkpoints(job, hardware.mesh());
  const int64_t finished_step = checkpoints.marked_finished_step();
  const std::optional<OpenCheckpoint> start =
      finished_step < job.max_steps ? checkpoints.find_starting_point() : std::nullopt;
  const int64_t step = start ? start->manifest.progress.step : 0;
  checkpoints.remove_unfinished_saves();
  if (std::max(step, finished_step) >= job.max_steps) {
    // A kill may have come between the last checkpoint and the export.
    if (step == job.max_steps && job.checkpoint.export_last &&
        hardware.mesh().exchange(is_published(job, step)).front() == false) {
      Trainer(job, hardware, checkpoints, &*start).export_model();
    }
    emit("end", {{"status", "already_finished"}, {"step", std::max(step, finished_step)}});
  } else {
    if (finished_step > step) {
      emit_message("warning",
                   fmt::format("the run ended at step {} without a checkpoint (save_last is false), so it "
                               "trains again from step {}",
                               finished_step, step + 1));
    }
    if (start) announce_changed_horizon(start->manifest, job);
    Trainer(job, hardware, checkpoints, start ? &*start : nullptr).run(rows);
  }
  hardware.mesh().barrier();  // A rank that left early would look lost.
}

}  // namespace braise
