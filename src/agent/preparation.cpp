// The checks on weights and earlier runs, the choices made from the data, and what is printed of them.
#include "agent/preparation.h"

#include "base/strings.h"
#include "base/terminal.h"
#include "data/cache/cache.h"
#include "data/vocabulary/job_tokenizer.h"
#include "data/vocabulary/trained_tokens.h"
#include "formats/adapter_folder.h"
#include "formats/run_names.h"
#include "formats/tokens/shard_mix.h"
#include "job/resume.h"
#include "runs/branch.h"

namespace braise {
namespace {

std::string describe_start(const Job& job, const StartingPoint& start) {
  if (start.branches) {
    const int64_t skipped = job.branch.skip_rows;
    return fmt::format("Branches from {}{}", start.origin,
                       skipped > 0 ? ", skipping " + count_of(skipped, "row") : "");
  }
  if (start.continued) return fmt::format("Continues from {}", start.origin);
  const std::string& source = job.model.source;
  if (job.model.weights_dir.empty()) {
    return "Starts from random weights" +
           (source.empty()
                ? ""
                : fmt::format(", with only the shape of {}; model.do_finetune=true loads its own", source));
  }
  const bool has_adapter = job.lora && !job.lora->initial_adapter.empty();
  return fmt::format("Starts from the weights of {}{}", source,
                     has_adapter ? " and the adapter " + display_path(job.lora->initial_adapter) : "");
}

std::string describe_tokens(const std::map<int32_t, std::string>& tokens) {
  std::vector<std::string> spellings;
  spellings.reserve(tokens.size());
  for (const auto& [id, spelling] : tokens) spellings.push_back(printable(spelling));
  return "Also trains these new or untrained tokens: " + list_some(spellings);
}

std::string describe_steps(Job job, int64_t rows) {
  settle_step_counts(job, rows);
  const ObjectiveSpec& objective = job.objective;
  const int64_t steps = job.max_steps - job.branch.step;
  const double epochs = static_cast<double>(steps) * static_cast<double>(job.batch.global_rows) /
                        static_cast<double>(job.batch.rows_in_an_epoch(rows) * objective.steps_per_batch());
  std::string batch = count_of(job.batch.global_rows, objective.row_noun());
  if (objective.grpo) batch += fmt::format(" x {} answers", objective.grpo->samples);
  if (objective.steps_per_batch() > 1)
    batch += fmt::format(", {} steps on each such batch", objective.steps_per_batch());
  const std::string passes = fmt::format("{:.3g}", epochs);
  return fmt::format("Takes {} of {} ({} epoch{}), {} of them to warm up", count_of(steps, "step"), batch,
                     passes, passes == "1" ? "" : "s",
                     format_count(std::max<int64_t>(
                         0, job.schedule.first_step + job.schedule.warmup_steps - job.branch.step)));
}

bool is_its_own_teacher(const Job& job) {
  return job.objective.name == ObjectiveKind::kDistill && job.guide &&
         job.guide->model.weights_fingerprint == job.model.weights_fingerprint;
}

// What shows only once the rows are counted, and epochs have become steps.
void warn_of_step_counts(const Job& job, int64_t rows) {
  if (job.batch.drop_last && rows > 0 && rows < job.batch.global_rows) {
    refuse("the data has only {}, which fill no batch of {}; add data, or lower model.global_batch_size",
           count_of(rows, job.objective.row_noun()), job.batch.global_rows);
  }
  Job settled = job;
  settle_step_counts(settled, rows);
  const int64_t steps = settled.max_steps;
  const Schedule& schedule = settled.schedule;
  const int64_t warm_at = schedule.first_step + schedule.warmup_steps;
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
    } else if (steps <= warm_at) {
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
  if (steps > warm_at && schedule.decay_steps - schedule.constant_steps <= warm_at) {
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

void Preparation::check_all(bool begun) {
  start_ = find_starting_point(launch_.job, launch_.starts_over(), begun);
  launch_.job.id = start_.identity;
  has_step_limit_ = !launch_.choices.keeps_step_count;
  follow(start_.continued);
  if (!start_.continued) return;
  // All but the data is checked here, before the wait for tokenizing.
  Job wanted = launch_.job;
  wanted.data.fingerprint = start_.continued->data.fingerprint;
  wanted.model.stored_tables = start_.continued->model.stored_tables;
  if (wanted.model.stored_tables)
    wanted.model.architecture.vocab = start_.continued->model.architecture.vocab;
  (start_.branches ? check_can_branch : check_resumable)(*start_.continued, wanted, start_.origin);
}

void Preparation::follow(const std::optional<Job>& continued) {
  Job& job = launch_.job;
  start_.continued = continued;
  if (continued) keep_choices(job, launch_.choices, *continued);
  const std::string named = job.model.weights_dir;
  job.model.weights_dir = weights_behind_link(named, continued ? continued->model.weights_fingerprint : "");
  if (!named.empty() && job.data.tokenizer == named) job.data.tokenizer = job.model.weights_dir;
  if (!job.model.weights_dir.empty())
    check_model_weights(job.model.weights_dir, stored_architecture(job.model));
  if (job.lora && !job.lora->initial_adapter.empty()) check_adapter(*job.lora, job.model);
  if (!continued) check_tokenizer_belongs(job);
  if (job.guide) {
    ModelSpec& guide = job.guide->model;
    guide.weights_dir = weights_behind_link(
        guide.weights_dir, continued && continued->guide ? continued->guide->model.weights_fingerprint : "");
    check_model_weights(guide.weights_dir, guide.architecture);
    if (!continued) check_guide_reads_alike(job);
  }
  fingerprint_starting_weights(job);
}

int64_t Preparation::prepare_rows(bool quietly) {
  Job& job = launch_.job;
  changes_.on_undo([this, before = cache_entries(launch_.cache_dir)] { forget_data(before); });
  choose_rows_from_data(job, launch_.choices, cache_, show_status);
  PreparedData prepared;
  if (start_.continued && keep_rows_of_earlier_version(job, *start_.continued, cache_)) {
    prepared.train.rows = TokenShards(job.data.train_shards).rows();
  } else {
    prepared = prepare_data(job, cache_, show_status, start_.continued ? &*start_.continued : nullptr);
  }
  std::map<int32_t, std::string> tokens;
  if (!start_.continued && prepared.tokenizer) {
    tokens = find_tokens_to_train(job, *prepared.tokenizer, prepared.added_tokens_used);
    train_token_rows(job, tokens);
  }
  clear_status();
  choose_steps(job, launch_.choices, prepared.train.rows, prepared.train.tokens);
  launch_.choices = {};
  if (quietly) return prepared.train.rows;
  if (start_.branches) {
    begin_branch(job, prepared.train.rows, has_step_limit_);
  } else if (start_.continued) {
    check_resumable(*start_.continued, job, start_.origin);
  }
  print_message(describe_start(job, start_));
  if (job.data.synthetic) print_message("Training data: random ids, which only measure speed");
  if (!tokens.empty()) print_message(describe_tokens(tokens));
  if (prepared.thinks)
    print_message("Every record has reasoning, so the model's template will ask for it by default");
  if (job.data.reader_version < kReaderVersion) {
    print_message("Training data: the rows that an earlier version of Braise prepared for this run");
  } else {
    for (const std::string& line : describe(prepared)) print_message(line);
  }
  if (prepared.train.rows > 0) print_message(describe_steps(job, prepared.train.rows));
  for (const std::string& warning : prepared.warnings) print_warning(warning);
  if (is_its_own_teacher(job))
    print_warning("the teacher has the student's own starting weights, so it can teach nothing beyond those");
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
  std::vector<fs::path> ours = {job.data.train_shards, job.data.validation_shards, job.model.assets_dir};
  for (const fs::path folder : {job.data.train_shards, job.data.validation_shards}) {
    if (folder.empty() || !fs::exists(folder / kMixFile)) continue;
    const ShardMix mix(folder / kMixFile);
    for (const MixSource& source : mix.sources()) ours.push_back(folder.parent_path() / source.folder);
  }
  for (const fs::path& entry : cache_entries(launch_.cache_dir)) {
    const auto lies_here = [&](const fs::path& folder) { return is_within(folder, entry); };
    if (!before.contains(entry) && std::ranges::any_of(ours, lies_here)) fs::remove_all(entry);
  }
}

}  // namespace braise
