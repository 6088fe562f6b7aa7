// `braise run`: trains a recipe in this process, or submits it to a cluster.
#include <algorithm>
#include <numeric>

#include "agent/answers/conversation.h"
#include "agent/launch.h"
#include "base/error.h"
#include "base/system/host.h"
#include "base/terminal.h"
#include "cli/command.h"
#include "cli/recipe_commands.h"
#include "cluster/client.h"
#include "cluster/foreground.h"
#include "cluster/recipe_launch.h"
#include "cluster/records.h"
#include "cluster/submit.h"
#include "data/preview/preview.h"
#include "data/vocabulary/job_tokenizer.h"
#include "runs/earlier_run.h"
#include "storage/bucket_checkpoints.h"
#include "storage/inputs.h"

namespace braise {
namespace {

// One rank is left to the engine, which asks CUDA itself.
void check_enough_gpus(const Job& job) {
  const Accelerator accelerator = job.compute.accelerator;
  if (accelerator == Accelerator::kCpu || job.parallel.devices == 1) return;
  const int64_t gpus = visible_gpus();
  if (job.parallel.devices <= gpus || (gpus == 0 && accelerator == Accelerator::kAuto)) return;
  refuse(
      "trainer.devices is {}, but the number of visible GPUs is {}; lower it, check CUDA_VISIBLE_DEVICES, or "
      "set trainer.accelerator=cpu",
      job.parallel.devices, gpus);
}

void list_files(const std::vector<fs::path>& files, const std::vector<Need>& needs, bool as_json) {
  if (as_json) return print_json(dry_run_json(files, needs));
  for (const fs::path& file : files) print_result(display_path(file) + "\n");
}

void print_summary(const Json& summary, const Launch& launch) {
  print_result(run_headline(summary, launch) + "\n");
  for (const char* key : {"model", "adapter", "checkpoint"}) {
    if (summary[key].is_null()) continue;
    print_result(fmt::format("  {:<12}{}\n", key, display_path(summary[key].get<std::string>())));
  }
}

// Null if it cannot be made: the run itself has succeeded by now.
Json make_sample(const Job& job, bool quiet) {
  const std::string& prompt = job.output.sample_prompt.value();
  AnswerSettings settings{.top_k = 40};
  // Past the length of its training rows, a model's text falls apart.
  const int64_t room = job.data.row_length - std::ssize(prompt);
  settings.max_new_tokens = std::clamp<int64_t>(room, 32, settings.max_new_tokens);
  const auto show = [&](const std::string& text) {
    if (!quiet) print_result(text);
  };
  try {
    const SavedModel saved = find_saved_model(job.output.run_dir, "");
    const Respondent model(saved, std::nullopt, std::nullopt);
    const Question question = question_of(prompt, {}, model);
    show(fmt::format("\nA sample:\n{}", prompt));
    Json text = Conversation(model, settings).ask(question, show).text;
    show("\n");
    return text;
  } catch (const std::runtime_error& error) {
    print_warning(fmt::format("no sample: {}", error.what()));
    return nullptr;
  }
}

// Puts the run on the user's list of jobs, unless it is refused.
Json train_on_record(const Launch& launch) {
  SubmissionRecord record = local_run_record(launch.job.name, launch.job.output.run_dir);
  save_record(record);
  try {
    Json summary = run_launch(launch);
    const bool stopped = summary["status"] == "stopped";
    record_end(record, stopped ? SubmissionStatus{SubmissionState::kStopped}
                               : SubmissionStatus{.state = SubmissionState::kCompleted, .exit_status = 0});
    return summary;
  } catch (const InputError&) {
    forget_record(record);
    throw;
  } catch (const std::exception& error) {
    const bool stopped = dynamic_cast<const Interrupted*>(&error) != nullptr;
    record_end(record, {.state = stopped ? SubmissionState::kStopped : SubmissionState::kFailed,
                        .detail = error.what()});
    throw;
  }
}

// The agent divides the global batch among however many nodes come, if the layout lets it.
void check_fewer_nodes(const Submission& submission, const Job& job) {
  Problems problems;
  ClusterKeys keys(submission.cluster, problems);
  const ParallelSpec& layout = job.parallel;
  const int64_t group = layout.tensor * layout.pipeline * std::lcm(layout.context, layout.expert);
  const bool varies = keys.integer("min_nodes", layout.nodes, 1, layout.nodes) < layout.nodes;
  if (varies && layout.devices % group != 0) {
    keys.reject("min_nodes",
                "lets the number of nodes vary, so the {} ranks that split one copy of the model must divide "
                "trainer.devices ({})",
                group, layout.devices);
  }
  problems.refuse_if_any();
}

// A login node seldom has a GPU, and `./braise` then builds for the CPU. Say so now, and not after the queue.
void check_engine_has_cuda(const LoadedRecipe& loaded) {
  const Workload& workload = loaded.workload;
  const bool runs_our_engine = nodes_share_our_files(workload.cluster.type) && workload.program.empty() &&
                               !workload.environment.contains("BRAISE_ENGINE") &&
                               std::getenv("BRAISE_ENGINE") == nullptr;
  if (workload.accelerators == 0 || !runs_our_engine) return;
  const ClientResult libraries =
      run_client({.arguments = {engine_program()}, .environment = {{"LD_TRACE_LOADED_OBJECTS", "1"}}});
  if (libraries.status != 0 || libraries.output.find("_cuda.so") != std::string::npos) return;
  refuse(
      "the job asks for GPUs, but this Braise was built without CUDA; build it with BRAISE_CUDA=1, or set "
      "trainer.accelerator=cpu");
}

void warn_of_rivals(const Submission& submission) {
  for (SubmissionRecord& other : list_records()) {
    if (other.end || other.run_dir != submission.run_dir) continue;
    try {
      if (has_ended(current_status(other).state)) continue;
    } catch (const std::runtime_error&) {
      continue;  // Its cluster does not answer, and that is not this job's concern.
    }
    print_warning(fmt::format(
        "job {} has not ended, and writes to the same run. Whichever starts second continues it, or is "
        "refused while the other runs or if its recipe differs; for a run of its own, give this job "
        "another name",
        other.id));
  }
}

int report_submission(const SubmissionRecord& record, const std::optional<SubmissionStatus>& end,
                      bool as_json) {
  const bool succeeded = !end || end->state == SubmissionState::kCompleted;
  if (as_json) {
    print_json({{"id", record.id},
                {"name", record.name},
                {"cluster", record.cluster_type},
                {"scheduler_id", text_or_null(record.receipt.scheduler_id)},
                {"state", end ? state_name(end->state) : "submitted"},
                {"run_dir", text_or_null(record.run_dir)},
                {"launch_dir", record.folder}});
  } else if (!end) {
    print_result(
        fmt::format("Submitted {0} as job {1} ({2} {3}).\n  braise status {1}\n  braise logs -f {1}\n",
                    record.name, record.id, record.cluster_type, record.receipt.scheduler_id));
  } else if (succeeded) {
    print_result(fmt::format("{} is completed.\n", record.name));
  }
  if (succeeded) return 0;
  print_message(fmt::format(
      "{}job {} ({}) {}{}{}", end->state == SubmissionState::kFailed ? "error: " : "", record.id, record.name,
      end->state == SubmissionState::kFailed ? "failed" : fmt::format("is {}", state_name(end->state)),
      end->detail.empty() ? "" : ": ", end->detail));
  return kExitFailure;
}

// Refuses a foreign tokenizer or teacher before the queue. For a job with no tokenizer, it reads the first
// record to refuse text.
void check_tokenizer(const LoadedRecipe& loaded) {
  const Job& job = loaded.job;
  const DataSpec& data = job.data;
  if (loaded.knows_model && job.buckets.inputs.empty() && !can_be_continued(job)) {
    check_tokenizer_belongs(job);
    if (job.guide && !job.guide->model.weights_dir.empty()) check_guide_reads_alike(job);
  }
  if (!loaded.knows_model || !data.tokenizer.empty() || !data.vocab_file.empty() || data.train.empty() ||
      !loaded.unchecked.empty() || !job.buckets.inputs.empty() || can_be_continued(job))
    return;
  preview_json(job, 1, [](std::string_view) {});
}

int launch_elsewhere(LoadedRecipe loaded, SubmitOptions options, bool as_json) {
  options.dry_run |= ClusterKeys(loaded.workload.cluster).flag("slurm_create_submission_file_only", false);
  check_tokenizer(loaded);
  const Submission submission = make_submission(loaded, options);
  const bool is_recipe = submission.kind == Workload::Kind::kRecipe;
  if (is_recipe) check_fewer_nodes(submission, loaded.job);
  if (options.dry_run) {
    list_files(write_submission(submission), submission.needs, as_json);
    return 0;
  }
  if (is_recipe) check_engine_has_cuda(loaded);
  // A mistake in the data or the weights should not have to wait in a queue.
  const bool is_all_here = loaded.is_whole && loaded.job.buckets.inputs.empty();
  if (is_recipe && is_all_here) check_launch(make_launch(loaded, options.fresh));
  warn_of_rivals(submission);
  const SubmissionRecord record = submit(submission, loaded.secrets);
  return report_submission(
      record, make_backend(record.cluster_type)->attend(submission, loaded.secrets, record), as_json);
}

int run_rehearsal(const Invocation& invocation) {
  if (invocation.has("--dry-run")) refuse("--rehearse trains and --dry-run does not; give one of them");
  const Json report = rehearse(load_for_planning(recipe_arguments(invocation)));
  invocation.print(
      report,
      fmt::format("{} trained, saved, resumed and exported in miniature. Its own folder was not touched.\n",
                  report["name"].get<std::string>()));
  return 0;
}

int launch_recipe(const LoadedRecipe& loaded, const SubmitOptions& options, bool as_json) {
  if (loaded.workload.cluster.type != "local" || loaded.workload.kind != Workload::Kind::kRecipe)
    return launch_elsewhere(loaded, options, as_json);
  const Launch launch = make_launch(loaded, options.fresh);
  if (options.dry_run) {
    fetch_inputs(launch.job);
    fetch_starting_checkpoint(launch.job, {});
    list_files(write_launch_files(launch), {}, as_json);
    return 0;
  }
  check_enough_gpus(launch.job);
  Json summary = train_on_record(launch);
  const bool stopped = summary["status"] == "stopped";
  if (as_json && stopped) print_message(run_headline(summary, launch));
  if (!as_json) print_summary(summary, launch);
  summary["sample"] = !stopped && launch.job.output.sample_prompt ? make_sample(launch.job, as_json) : Json();
  if (as_json) print_json(summary);
  return stopped ? kExitFailure : 0;
}

int run(const Invocation& invocation) {
  if (invocation.has("--rehearse")) return run_rehearsal(invocation);
  SubmitOptions options{is_dry_run(invocation), invocation.has("--fresh")};
  const RecipeArguments arguments = recipe_arguments(invocation);
  const LoadedRecipe loaded = load_for(options.dry_run ? Purpose::kDryRun : Purpose::kLaunch, arguments);
  options.dry_run |= loaded.asks_for_dry_run;
  int status = 0;
  in_recipe_words(loaded, [&] {
    check_memory(invocation, arguments, loaded, options.dry_run);
    status = launch_recipe(loaded, options, invocation.has("--json"));
  });
  return status;
}

}  // namespace

Command run_command() {
  return {
      "run", "RECIPE [OVERRIDE...]",
      "Train a model; the same command again resumes the run\n"
      "RECIPE is a name from `braise recipes` or a YAML file. An override looks like trainer.max_steps=100.",
      with_recipe_options(
          {{"--dry-run", "", "Check, and write and list the launch files; start nothing"},
           {"--fresh", "", "Move an earlier run of this name aside and start over"},
           {"--rehearse", "", "Train a miniature here, through a save, a resume and an export"},
           {"--ignore-memory", "", "Go ahead although the job is predicted not to fit"}}),
      run};
}

}  // namespace braise
