#include "agent/preparation.h"

#include "agent/run_folder.h"
#include "base/error.h"
#include "base/terminal.h"
#include "data/prepare.h"
#include "formats/model_folder.h"
#include "job/resume.h"

namespace braise {
namespace {

// All but the data is checked here, before the wait for tokenizing.
void agree_with_stored_job(Launch& launch, const StartingPoint& start) {
  if (!start.continued) return;
  const Job& stored = *start.continued;
  BatchSpec& batch = launch.job.batch;
  const int64_t asked_rows = batch.global_rows;
  if (!launch.global_batch_is_given) batch.global_rows = stored.batch.global_rows;

  Job wanted = launch.job;
  wanted.data.fingerprint = stored.data.fingerprint;
  check_resumable(stored, wanted, start.origin);
  if (batch.global_rows != asked_rows) {
    print_warning(fmt::format(
        "this run keeps the {} rows a step that it began with, where a new run would take {}. It trains "
        "the same, with {} at a time on each rank",
        batch.global_rows, asked_rows, batch.micro_rows));
  }
}

// What shows only once the rows are counted, and epochs have become steps.
void warn_of_step_counts(const Job& job, int64_t rows) {
  Job settled = job;
  settle_step_counts(settled, rows);
  const int64_t steps = settled.max_steps;
  const Schedule& schedule = settled.schedule;
  if (job.max_epochs > 0 && rows > 0) {
    Job unlimited = job;
    unlimited.max_steps = 0;
    settle_step_counts(unlimited, rows);
    const char* more_rows =
        job.data.packing ? ", or set model.data.packing=false to give each record a row" : "";
    if (steps < unlimited.max_steps) {
      print_warning(fmt::format(
          "trainer.max_steps ends this run after {} of the {} steps that trainer.max_epochs asks for; set "
          "trainer.max_steps=-1 to train them all",
          steps, unlimited.max_steps));
    } else if (steps <= schedule.warmup_steps) {
      print_warning(
          fmt::format("the epochs end at step {}, inside the warm-up of {} steps; lower "
                      "model.optim.sched.warmup_steps, raise trainer.max_epochs{}",
                      steps, schedule.warmup_steps, more_rows));
    }
    if (rows < job.batch.global_rows) {
      print_warning(
          fmt::format("a step takes {} rows, and the data has only {}; lower model.global_batch_size{}",
                      job.batch.global_rows, rows, more_rows));
    }
  }
  if (steps > schedule.warmup_steps &&
      schedule.decay_steps - schedule.constant_steps <= schedule.warmup_steps) {
    print_warning(
        fmt::format("the rate drops from its peak to its minimum with no decay: the schedule has {} steps "
                    "(model.lr_decay_iters, or the run's length), and model.optim.sched.warmup_steps ({}) "
                    "and constant_steps ({}) take them all",
                    schedule.decay_steps, schedule.warmup_steps, schedule.constant_steps));
  }
}

std::set<fs::path> cache_entries(const fs::path& cache_dir) {
  std::set<fs::path> entries;
  std::error_code changing;  // Other runs come and go.
  for (auto at = fs::recursive_directory_iterator(cache_dir, changing); at != fs::end(at);
       at.increment(changing)) {
    entries.insert(at->path());
    if (at.depth() > 0) at.disable_recursion_pending();
  }
  return entries;
}

}  // namespace

void Preparation::check_model() {
  Job& job = launch_.job;
  if (!job.model.weights_dir.empty()) check_model_weights(job.model.weights_dir, job.model.architecture);
  if (job.lora && !job.lora->initial_adapter.empty())
    check_adapter(*job.lora, job.model.architecture, job.model.weights_dir);
  fingerprint_starting_weights(job);
}

void Preparation::check_all(bool begun) {
  start_ = find_starting_point(launch_.job, launch_.starts_over(), begun);
  if (!start_.moves_aside) check_final_export_is_replaceable(launch_.job);
  check_model();
  agree_with_stored_job(launch_, start_);
}

int64_t Preparation::prepare_rows(bool quietly) {
  Job& job = launch_.job;
  changes_.on_undo([this, before = cache_entries(launch_.cache_dir)] { forget_data(before); });
  const PreparedData prepared = prepare_data(job, launch_.cache_dir, show_status);
  clear_status();
  if (start_.continued) check_resumable(*start_.continued, job, start_.origin);
  if (quietly) return prepared.train.rows;
  for (const std::string& line : describe(prepared)) print_message(line);
  for (const std::string& warning : prepared.warnings) print_warning(warning);
  warn_of_step_counts(job, prepared.train.rows);
  return prepared.train.rows;
}

std::vector<fs::path> Preparation::freeze(const fs::path& folder) {
  changes_.write(folder / kJobFile, json_text(job_to_json(launch_.job), 2) + "\n");
  changes_.write(folder / kRecipeFile, launch_.recipe_yaml);
  return {folder / kJobFile, folder / kRecipeFile};
}

void Preparation::forget_data(const std::set<fs::path>& before) const {
  if (!cache_lock_.is_alone()) return;  // Another run may have found these shards by now.
  const Job& job = launch_.job;
  for (const fs::path& entry : cache_entries(launch_.cache_dir)) {
    if (before.contains(entry)) continue;
    const bool ours = is_within(job.data.train_shards, entry) ||
                      is_within(job.data.validation_shards, entry) || is_within(job.model.assets_dir, entry);
    if (ours) fs::remove_all(entry);
  }
}

}  // namespace braise
