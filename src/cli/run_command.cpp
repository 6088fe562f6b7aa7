#include <algorithm>

#include "agent/generation.h"
#include "agent/launch.h"
#include "base/error.h"
#include "base/terminal.h"
#include "cli/command.h"
#include "cli/recipe_arguments.h"
#include "cli/recipe_job.h"
#include "recipe/parallel_spec.h"

namespace braise {
namespace {

bool gives_global_batch(const Json& configuration) {
  const Json::json_pointer key("/recipes/model/global_batch_size");
  return configuration.contains(key) && !configuration[key].is_null();
}

// One rank is left to the engine, which asks CUDA itself.
void check_enough_gpus(const Job& job) {
  const Accelerator accelerator = job.compute.accelerator;
  if (accelerator == Accelerator::kCpu || job.parallel.devices == 1) return;
  const int64_t gpus = visible_gpus();
  if (job.parallel.devices <= gpus || (gpus == 0 && accelerator == Accelerator::kAuto)) return;
  refuse(
      "trainer.devices is {}, but the number of visible GPUs is {}; lower it, check CUDA_VISIBLE_DEVICES, or "
      "set "
      "trainer.accelerator=cpu",
      job.parallel.devices, gpus);
}

void list_files(const std::vector<fs::path>& files, bool as_json) {
  if (as_json) return print_json({{"files", std::vector<std::string>(files.begin(), files.end())}});
  for (const fs::path& file : files) print_result(display_path(file) + "\n");
}

std::string headline(const Json& summary, const Launch& launch) {
  const std::string name = summary["name"];
  const int64_t step = summary["step"];
  if (summary["status"] == "stopped") {
    const char* change = launch.fresh                              ? " without --fresh"
                         : !launch.job.checkpoint.resume_if_exists ? " with exp_manager.resume_if_exists=true"
                                                                   : "";
    return fmt::format("Stopped {} at step {} of {}. Run the same command{} to continue.", name, step,
                       summary["max_steps"].get<int64_t>(), change);
  }
  if (summary["status"] == "already_finished") {
    return fmt::format("{} is already finished, at step {}. {} --fresh to start over.", name, step,
                       summary["checkpoint"].is_null() ? "Add" : "Raise trainer.max_steps to go on, or add");
  }
  std::string text = fmt::format("Finished {} at step {}", name, step);
  for (const char* key : {"loss", "val_loss"}) {
    if (summary[key].is_number()) text += fmt::format(", {} {:.4f}", key, summary[key].get<double>());
  }
  return text + ".";
}

void print_summary(const Json& summary, const Launch& launch) {
  print_result(headline(summary, launch) + "\n");
  for (const char* key : {"model", "adapter", "checkpoint"}) {
    if (summary[key].is_null()) continue;
    print_result(fmt::format("  {:<12}{}\n", key, display_path(summary[key].get<std::string>())));
  }
}

// Null if it cannot be made: the run itself has succeeded by now.
Json make_sample(const Job& job, bool quiet) {
  GenerationRequest request;
  request.prompt = *job.output.sample_prompt;
  request.top_k = 40;
  // Past the length of its training rows, a model's text falls apart.
  const int64_t room = job.data.row_length - std::ssize(request.prompt);
  request.max_new_tokens = std::clamp<int64_t>(room, 32, request.max_new_tokens);
  const auto show = [&](const std::string& text) {
    if (!quiet) print_result(text);
  };
  try {
    const SavedModel model = find_saved_model(job.output.run_dir, "");
    show(fmt::format("\nA sample:\n{}", request.prompt));
    Json text = generate_text(model, request, show).text;
    show("\n");
    return text;
  } catch (const std::runtime_error& error) {
    print_warning(fmt::format("no sample: {}", error.what()));
    return nullptr;
  }
}

int run(const Invocation& invocation) {
  const LoadedJob loaded = load_recipe_job(recipe_arguments(invocation), true);
  const Launch launch{loaded.job,
                      to_yaml(loaded.configuration),
                      loaded.environment,
                      data_cache_dir(loaded),
                      invocation.has("--fresh"),
                      gives_global_batch(loaded.configuration)};
  const bool as_json = invocation.has("--json");
  if (invocation.has("--dry-run")) {
    list_files(write_launch_files(launch), as_json);
    return 0;
  }
  check_enough_gpus(launch.job);
  Json summary = train(launch);
  const bool stopped = summary["status"] == "stopped";
  if (as_json && stopped) print_message(headline(summary, launch));
  if (!as_json) print_summary(summary, launch);
  summary["sample"] = !stopped && launch.job.output.sample_prompt ? make_sample(launch.job, as_json) : Json();
  if (as_json) print_json(summary);
  return stopped ? kExitFailure : 0;
}

}  // namespace

Command run_command() {
  return {
      "run", "RECIPE [OVERRIDE...]",
      "Train a model; the same command again resumes the run\n"
      "RECIPE is a name from `braise recipes` or a YAML file. An override looks like trainer.max_steps=100.",
      with_recipe_options(
          {{"--dry-run", "", "Check, prepare the data, and write and list the launch files; start nothing"},
           {"--fresh", "", "Move an earlier run of this name aside and start over"}}),
      run};
}

}  // namespace braise
