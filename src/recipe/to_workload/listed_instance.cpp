// AWS's trainers keep less of the optimizer's state than ours, so a recipe may fit its instance only with
// that state in host memory.
#include "plan/memory.h"
#include "recipe/dialects/fine_tuners.h"
#include "recipe/to_workload/to_workload.h"

namespace braise {

void offload_if_needed(Settings& settings, const Instance& instance, LoadedRecipe& loaded) {
  const std::string key = "model.optim.offload";
  const std::string own_key = settings.dialect().own_name(key);
  const auto written = [&](const std::string& name) { return settings.root().find("recipes." + name); };
  const bool is_chosen = !is_unset(written(key)) || is_override(written(own_key));
  if (is_chosen || !loaded.knows_model || !settings.problems().empty() || instance.chip != Chip::kGpu ||
      loaded.job.compute.accelerator == Accelerator::kCpu || !is_on_listed_instance(settings.root()))
    return;
  const Machine machine = machine_of(instance);
  Job job = loaded.job;
  job.checkpoint.in_background = false;
  const auto fits = [&] { return predict(job, machine).memory.total() <= machine.memory_bytes; };
  if (fits()) return;
  job.optimizer.offload = true;
  if (!fits()) return;
  loaded.job.optimizer.offload = true;
  loaded.warnings.push_back(
      fmt::format("the optimizer's state does not fit the GPUs of {}, so it stays in host memory. The run "
                  "trains the same, "
                  "but more slowly; `braise plan --auto` lists other layouts",
                  instance.name));
  // The nodes read the job from this.
  std::string pointer = "/recipes/" + (is_unset(written(own_key)) ? key : own_key);
  std::ranges::replace(pointer, '.', '/');
  loaded.workload.configuration[Json::json_pointer(pointer)] = true;
}

}  // namespace braise
