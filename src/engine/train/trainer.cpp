// The training loop: when to validate, save, export, skip a step and stop.
#include "engine/train/trainer.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <chrono>
#include <cmath>
#include <csignal>

#include "base/system/activity.h"
#include "engine/checkpoint/export.h"
#include "engine/checkpoint/saver.h"
#include "engine/checkpoint/stored_weights.h"
#include "engine/checkpoint/training_state.h"
#include "engine/objective/rollouts.h"
#include "engine/train/metrics.h"
#include "engine/train/shipper.h"
#include "engine/train/startup/auto_recompute.h"
#include "engine/train/step.h"
#include "engine/train/trace.h"
#include "engine/train/validator.h"
#include "formats/events.h"
#include "formats/model_folder.h"
#include "formats/run_names.h"
#include "job/divergence.h"

namespace braise {
namespace {

volatile std::sig_atomic_t stop_requested = 0;

constexpr int64_t kSkipWindowSteps = 100;

bool is_due(int64_t step, int64_t period) {
  return period > 0 && step % period == 0;
}

class Trainer {
 public:
  Trainer(const LaunchState& launch, const ReferenceScores& reference)
      : job_(launch.job),
        hardware_(launch.hardware),
        mesh_(hardware_.mesh()),
        checkpoints_(launch.checkpoints),
        count_flops_(job_),
        recompute_(settle_recompute(job_, hardware_.target())),
        stored_(job_, launch.start.opened(), hardware_.target()),
        model_(job_, hardware_.target(), /*training=*/true),
        objective_(make_objective({job_, hardware_.target(), &reference})),
        optimizer_(make_optimizer(job_, model_)),
        validator_(job_, mesh_),
        shipper_(job_, model_, *objective_, stored_, validator_),
        saver_({model_, optimizer_.get()}, job_, checkpoints_,
               launch.start.checkpoint ? launch.start.checkpoint->folder : fs::path()) {
    const StartingStep& start = launch.start;
    if (start.checkpoint) progress_ = start.checkpoint->manifest.progress;
    objective_->restore(std::exchange(progress_.objective, nullptr));
    sound_step_ = progress_.step - 1;
    start.kept ? recover(*start.kept) : load_model({model_, optimizer_.get()}, stored_, start.opened());
    note_memory("loaded");
  }

  void run(const TrainingRows& rows, Heartbeat& heartbeat, std::time_t launched, const Json& races) {
    launched_ = launched;
    if (mesh_.rank() == 0) {
      metrics_.emplace(job_, progress_.step - (recovered_line_.is_null() ? 0 : 1));
      // `braise run` writes this itself, but other launchers do not, and `eval` and `export` look for it.
      const fs::path record = fs::path(job_.output.run_dir) / kJobFile;
      if (job_.parallel.nodes > 1 || !fs::exists(record)) write_json(record, job_to_json(job_));
    }
    if (progress_.step == 0 && validator_ && !job_.model.weights_dir.empty()) measure_baseline();
    keeper_.emplace(TrainingState{model_, optimizer_.get()}, job_, stored_.frozen_checksum());
    if (!recovered_line_.is_null())
      model_.latch().change(model_.target().device, [&] { offer_to_keeper(recovered_line_); });
    announce_start(races);
    std::string status;
    try {
      status = train_steps(rows, heartbeat);
    } catch (const PeerLost&) {
      if (keeper_) keeper_->keep();
      throw;
    } catch (const Diverged& error) {
      explain(error);
    } catch (const RewardsFailed&) {
      save_completed_steps();
      // A scheduler's signal to stop may have ended the reward's command too.
      if (!survey_ranks().stop) throw;
      status = "stopped";
    }
    if (tracing_) end_trace();
    emit("end", {{"status", status}, {"step", progress_.step}});
  }

  // The run's last act, since the model may then hold an earlier step's weights.
  void ship(bool exporting) { shipper_.ship(progress_, exporting); }

 private:
  void recover(const KeptStep& kept) {
    load_model_with({model_, optimizer_.get()}, stored_,
                    [&](const std::vector<HeldState>& states) { kept.fill(states, model_.target().device); });
    KeptStep::discard(mesh_);
    const Json& trainer = kept.trainer();
    recovered_line_ = trainer["line"];
    sound_step_ = trainer["sound_step"];
    first_loss_ = trainer["first_loss"];
    export_owed_ = trainer["export_owed"];
    // The fault may have cut a save short, and the clock for saves starts again.
    save_owed_ = saves_before_the_end(job_, progress_.step);
    emit_message("note",
                 fmt::format("Recovered step {} from the ranks that outlived the fault", progress_.step));
  }

  void offer_to_keeper(const Json& line) {
    if (!keeper_ || !keeper_->is_on()) return;
    Progress progress = progress_;
    progress.objective = objective_->state();
    keeper_->step_completed({progress,
                             {{"line", line},
                              {"sound_step", sound_step_},
                              {"first_loss", first_loss_},
                              {"export_owed", export_owed_}}});
  }

  // A reward that cannot be scored is refused now, before any step is paid for.
  void measure_baseline() {
    Json figures = validator_.measure(model_, *objective_, /*strictly=*/true);
    if (!std::isfinite(figures.value("val_loss", 0.0))) return;
    validator_.add_samples(model_, figures);
    progress_.baseline = figures;
    figures.erase("samples");
    emit("baseline", figures);
  }

  // The maximum over all ranks, so that they all act after the same step.
  struct Survey {
    bool stop;
    bool out_of_time;
    bool save_by_the_clock;
    int64_t peak_memory_bytes;  // of the fullest rank
  };

  Survey survey_ranks() {
    const bool keeps_time = mesh_.rank() == 0;
    const bool out_of_time =
        job_.max_seconds > 0 && std::difftime(std::time(nullptr), launched_) >= job_.max_seconds;
    const bool save = !saver_.is_busy() && saver_.is_due_by_the_clock();
    const Tensor values =
        at::tensor({int64_t{stop_is_requested()}, int64_t{keeps_time && out_of_time},
                    int64_t{keeps_time && save}, memory_use(model_.target().device).peak_bytes},
                   at::kLong);
    mesh_.hosts.all_reduce_(values, Reduction::kMax);
    const auto* found = values.const_data_ptr<int64_t>();
    return {found[0] != 0, found[1] != 0, found[2] != 0, found[3]};
  }

  // Returns the `end` event's status.
  std::string train_steps(const TrainingRows& rows, Heartbeat& heartbeat) {
    heartbeat.step_completed(progress_.step);
    if (recovered_line_.is_null() && survey_ranks().stop) return "stopped";
    const CheckpointSpec& policy = job_.checkpoint;
    if (lacks_its_export()) shipper_.export_step(progress_);
    for (bool first = true;; first = false) {
      // All that follows a recovered step's update is done again.
      Json line = first && !recovered_line_.is_null() ? recovered_line_ : run_step(rows);
      const int64_t step = progress_.step;
      heartbeat.step_completed(step);
      if (first) saver_.reserve_memory(step);
      Survey survey = survey_ranks();
      survey.out_of_time &= !line.contains("skipped");  // It must end on a finite step, to export.
      if (!line.contains("skipped") && validator_ && (validates(step) || survey.out_of_time)) validate(line);
      line["peak_memory_bytes"] = survey.peak_memory_bytes;
      if (metrics_) metrics_->record(line);
      emit("step", line);
      last_line_ = line;
      if (memory_by_phase_.contains("optimizer")) emit("memory", std::exchange(memory_by_phase_, nullptr));

      const bool finished = step == job_.max_steps || stops_early(progress_, job_.validation);
      if (finished || survey.out_of_time || survey.stop) return end_training(line, survey, finished);
      save_owed_ |= is_due(step, policy.every_steps) || survey.save_by_the_clock ||
                    (needs_validation(policy.monitor) && has_held_out_figures(line));
      export_owed_ |= is_due(step, policy.export_every_steps);
      // These weights may have caused the skip, so saving them must not replace a good checkpoint.
      if (line.contains("skipped")) continue;
      if (save_owed_) saver_.wait();
      prune_once_save_is_sound();
      if (std::exchange(save_owed_, false)) {
        saver_.start(save_request(line, sound_step_));
        unproven_save_ = step;
      }
      if (std::exchange(export_owed_, false)) shipper_.export_step(progress_);
    }
  }

  // For a step that failed before it changed anything.
  void save_completed_steps() {
    saver_.wait();
    if (!last_line_.is_null() && !last_line_.contains("skipped") &&
        saver_.last_checkpoint() != checkpoint_path(job_, progress_.step))
      saver_.save(save_request(last_line_, sound_step_));
  }

  // Prunes again once the newest checkpoint has proved sound. Doing so before the next save means that the
  // disk needs room for only one more checkpoint than the run keeps.
  void prune_once_save_is_sound() {
    if (!unproven_save_ || *unproven_save_ > sound_step_ || saver_.is_busy()) return;
    const Activity pruning("removing old checkpoints");
    checkpoints_.prune(*std::exchange(unproven_save_, std::nullopt), sound_step_);
  }

  // True after a kill that came between a checkpoint and the export of the same step.
  bool lacks_its_export() const {
    const int64_t step = progress_.step;
    const bool was_due = is_due(step, job_.checkpoint.export_every_steps) && !ends_with_a_skip(progress_) &&
                         saver_.last_checkpoint() == checkpoint_path(job_, step);
    return was_due && mesh_.exchange(fs::exists(export_path(job_, step))).front() == false;
  }

  std::string end_training(const Json& line, const Survey& survey, bool finished) {
    const CheckpointSpec& policy = job_.checkpoint;
    const int64_t step = progress_.step;
    const bool stopped = !finished && !survey.out_of_time;
    const bool saving = step < job_.max_steps || policy.save_last || is_due(step, policy.every_steps);
    saver_.wait();
    prune_once_save_is_sound();
    // No later step can test the final weights, so they count as sound if the weights before them were.
    if (saving) saver_.save(save_request(line, sound_step_ == step - 1 ? step : sound_step_));
    if (line.contains("skipped") && finished) throw Diverged::last_step(step);
    if ((stopped || !policy.export_last) && is_due(step, policy.export_every_steps) &&
        !line.contains("skipped"))
      shipper_.export_step(progress_);
    keeper_.reset();
    if (!stopped) ship(policy.export_last);
    if (!saving) checkpoints_.mark_finished(progress_);
    return finished ? "finished" : stopped ? "stopped" : "max_time";
  }

  void announce_start(const Json& races) const {
    const ParameterCount parameters = count_parameters(describe_model(job_.model.architecture, job_.lora));
    Json event = {{"device", hardware_.info().name},
                  {"precision", job_.compute.fp8                      ? "fp8"
                                : model_.target().dtype == at::kFloat ? "fp32"
                                                                      : "bf16"},
                  {"fast_paths", job_.compute.fast_paths},
                  {"races", races},
                  {"threads", at::get_num_threads()},
                  {"ranks", mesh_.size()},
                  {"data_parallel", mesh_.layout.data()},
                  {"parameters", parameters.total},
                  {"trainable_parameters", parameters.trainable},
                  {"step", progress_.step},
                  {"max_steps", job_.max_steps},
                  {"recovered", !recovered_line_.is_null()},
                  {"resumed_from",
                   saver_.last_checkpoint().empty() ? Json() : Json(saver_.last_checkpoint().string())}};
    if (job_.lora && job_.lora->quantize_base) {
      int64_t bytes = 0;
      int64_t values = 0;
      for (const Unit& unit : model_.units()) {
        bytes += unit.nf4_bytes();
        for (const TensorInfo& tensor : list_tensors(unit.info(), Storage::kNf4)) values += tensor.size();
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
      start_trace(/*with_gpu=*/!model_.target().device.is_cpu());
      tracing_ = true;
    }
    const Activity stepping(fmt::format("step {}", step), Activity::Kind::kStep);
    const auto began = std::chrono::steady_clock::now();
    const StepResult result = find_gradient(model_, *objective_, job_, recompute_, count_flops_, progress_,
                                            rows, [&](const char* phase) { note_memory(phase); });
    Json line;
    model_.latch().change(model_.target().device, [&] {
      apply_gradient(model_, *optimizer_, progress_, result);
      wait_for_device(model_.target().device);
      line =
          count_step(result, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
      offer_to_keeper(line);
    });
    note_memory("optimizer");
    if (tracing_ && step == job_.output.trace_last_step) end_trace();
    return line;
  }

  // Adds a step to the progress, and returns its line of metrics.
  Json count_step(const StepResult& result, double seconds) {
    const int64_t step = progress_.step + 1;
    if (!result.is_finite()) skip(step, std::isfinite(result.loss) ? "gradient" : "loss");
    if (step == 1 && result.is_finite()) first_loss_ = result.loss;
    if (result.is_finite() && result.loss <= worst_sound_loss()) sound_step_ = step - 1;
    progress_.step = step;
    if (step % job_.objective.steps_per_batch() == 0) progress_.rows += job_.batch.global_rows;
    progress_.tokens += result.counts.tokens;

    const double flops_per_second = count_flops_(result.counts) / seconds / static_cast<double>(mesh_.size());
    Json line = {{"step", step},
                 {"loss", result.loss},
                 {"grad_norm", std::sqrt(result.squared_norm)},
                 {"lr", result.learning_rate},
                 {"tokens", progress_.tokens},
                 {"step_seconds", seconds},
                 {"tokens_per_second", static_cast<double>(result.counts.tokens) / seconds},
                 {"tflops", flops_per_second / 1e12}};
    if (const double peak = hardware_.info().peak_bf16_flops; peak > 0) line["mfu"] = flops_per_second / peak;
    if (result.is_finite()) line.update(result.metrics);
    if (!result.is_finite()) line.update({{"loss", nullptr}, {"grad_norm", nullptr}, {"skipped", true}});
    for (const char* key : kHeldOutFigures) {
      if (step == 1 && progress_.baseline.contains(key))
        line[fmt::format("base_{}", key)] = progress_.baseline[key];
    }
    return line;
  }

  // Weights count as ruined once the loss is twice that of uniform guessing, and twice the first step's.
  double worst_sound_loss() const {
    return 2 * std::max(std::log(static_cast<double>(job_.model.architecture.vocab)), first_loss_);
  }

  bool validates(int64_t step) const {
    const bool ranks_a_checkpoint =
        needs_validation(job_.checkpoint.monitor) && is_due(step, job_.checkpoint.every_steps);
    return is_due(step, job_.validation.every_steps) || step == job_.max_steps || ranks_a_checkpoint;
  }

  void validate(Json& line) {
    Json figures = validator_.measure(model_, *objective_);
    if (!std::isfinite(figures.value("val_loss", 0.0)))
      throw Diverged(fmt::format("the validation loss is not finite at step {}", progress_.step));
    for (const char* key : kHeldOutFigures) {
      if (figures.contains(key)) line[key] = figures[key];
    }
    if (figures.contains("val_loss_by_source")) line["val_loss_by_source"] = figures["val_loss_by_source"];
    figures.erase("val_loss_by_source");
    figures["step"] = progress_.step;
    progress_.validations.push_back(figures);
  }

  void skip(int64_t step, const char* culprit) {
    std::vector<int64_t>& skipped = progress_.skipped_steps;
    const auto recent =
        std::ranges::count_if(skipped, [&](int64_t at) { return at > step - kSkipWindowSteps; });
    const std::string what = fmt::format("the {} is not finite at step {}", culprit, step);
    if (recent >= job_.optimizer.max_skipped_steps) {
      throw Diverged(fmt::format("{}, and trainer.max_skipped_steps lets only {} of {} steps be skipped",
                                 what, job_.optimizer.max_skipped_steps, kSkipWindowSteps));
    }
    skipped.push_back(step);
    emit_message("warning", what + ", so all ranks skip its rows; the weights are unchanged");
  }

  void end_trace() {
    const fs::path path = fs::path(job_.output.run_dir) / kTraceFile;
    finish_trace(path);
    tracing_ = false;
    emit_message("note", fmt::format("wrote a Chrome trace to {}", path.string()));
  }

  // Only during a launch's first step.
  void note_memory(const char* phase) {
    if (memory_by_phase_.is_null() || memory_by_phase_.contains(phase)) return;
    const MemoryUse use = memory_use(model_.target().device);
    memory_by_phase_[phase] = {{"bytes", use.current_bytes}, {"peak_bytes", use.peak_bytes}};
  }

  Saver::Request save_request(const Json& line, int64_t sound_step) {
    Manifest manifest{job_, progress_, stored_.frozen_checksum()};
    manifest.progress.objective = objective_->state();
    for (const char* key : {"loss", "val_loss", "val_reward"}) {
      if (line.contains(key)) manifest.metrics[key] = line[key];
    }
    // A checkpoint must not outlive the metrics of its steps.
    const auto sync_metrics = [this] {
      if (metrics_) metrics_->sync();
    };
    return {std::move(manifest), sync_metrics, sound_step};
  }

  [[noreturn]] void explain(const Diverged& error) {
    std::string cause = error.what();
    try {
      saver_.wait();
    } catch (const Diverged& earlier) {
      cause = earlier.what();
    }
    const std::optional<fs::path> kept = checkpoints_.go_back_to(sound_step_);
    mesh_.barrier();  // Once one rank exits, the agent ends the others.
    throw Diverged(fmt::format(
        "{}. Training stopped{}. Lower model.optim.lr or lengthen the warm-up, and check the data and the "
        "starting weights",
        cause, kept ? fmt::format("; the last good checkpoint is {}", kept->string()) : ""));
  }

  const Job& job_;
  const Hardware& hardware_;
  const Mesh& mesh_;
  const CheckpointFolder& checkpoints_;
  FlopCounter count_flops_;
  RecomputePlan recompute_;  // Before the model takes its memory.
  StoredWeights stored_;
  Model model_;
  std::unique_ptr<Objective> objective_;
  std::unique_ptr<Optimizer> optimizer_;
  Validator validator_;
  Shipper shipper_;
  std::optional<MetricsLog> metrics_;
  Progress progress_;
  Json last_line_;  // Of this launch's metrics.
  // The last step whose weights are known to be sound, which means that the next step had a plausible loss.
  int64_t sound_step_ = 0;
  double first_loss_ = 0;
  std::optional<int64_t> unproven_save_;  // A save not yet known to be sound. The one before it is kept.
  bool save_owed_ = false;                // These two wait for a step that was not skipped.
  bool export_owed_ = false;
  Json recovered_line_;  // Of the step that this launch took over from memory.
  std::time_t launched_ = 0;
  Json memory_by_phase_ = Json::object();
  bool tracing_ = false;
  // Last: their threads use the others.
  Saver saver_;
  std::optional<StateKeeper> keeper_;
};

}  // namespace

void stop_on_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) std::signal(signal, [](int) { stop_requested = 1; });
}

bool stop_is_requested() {
  return stop_requested != 0;
}

bool ends_with_a_skip(const Progress& progress) {
  return !progress.skipped_steps.empty() && progress.skipped_steps.back() == progress.step;
}

void run_steps(const LaunchState& launch, const ReferenceScores& reference, const TrainingRows& rows,
               Heartbeat& heartbeat, std::time_t launched, const Json& races) {
  Trainer(launch, reference).run(rows, heartbeat, launched, races);
}

void export_ended_run(const LaunchState& launch) {
  Trainer(launch, {}).ship(/*exporting=*/true);
}

}  // namespace braise
