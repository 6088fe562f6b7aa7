// Fits a file of llmft or verl to the hardware. AWS's trainers keep less of the optimizer's state than ours,
// so a recipe may fit its instance only with that state in host memory.
#include "base/system/host.h"
#include "plan/memory.h"
#include "recipe/dialects/fine_tuners.h"
#include "recipe/to_workload/to_workload.h"

namespace braise {

void use_local_devices(Settings& settings) {
  const char* key = "trainer.devices";
  if (!settings.dialect().devices_give_way || !settings.has(key) || settings.is_wrong(key) ||
      is_override(settings.find(key)) || settings.integer("trainer.num_nodes") > 1)
    return;
  const int64_t here =
      settings.text("trainer.accelerator") == "cpu" ? 1 : std::max<int64_t>(1, visible_gpus());
  if (settings.integer(key) <= here) return;
  settings.warn(key, "is {}, but the job uses this machine's {}; it trains the same", settings.integer(key),
                here);
  settings.replace(key, here);
}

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
