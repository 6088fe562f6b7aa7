// Picks the machine that a loaded recipe is meant for, and checks before a launch that it fits.
#include <cstdlib>
#include <thread>

#include "base/strings.h"
#include "base/system/host.h"
#include "base/terminal.h"
#include "cli/recipe_commands.h"
#include "cluster/client.h"
#include "job/precision.h"

namespace braise {
namespace {

bool uses_local_gpu(const Job& job) {
  return job.compute.accelerator != Accelerator::kCpu && visible_gpus() > 0;
}

// The largest, since we do not know which the job will get.
std::optional<Machine> local_gpu() {
  if (!find_program("nvidia-smi")) return std::nullopt;
  const ClientResult listing =
      run_client({{"nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"}});
  std::optional<Machine> largest;
  for (const std::string& line : split(listing.status == 0 ? listing.output : "", '\n')) {
    const size_t comma = line.rfind(',');
    if (comma == std::string::npos) continue;
    const double bytes = std::strtod(line.c_str() + comma + 1, nullptr) * (1 << 20);
    if (bytes > (largest ? largest->memory_bytes : 0)) largest = gpu_machine(line.substr(0, comma), bytes);
  }
  return largest;
}

Machine local_cpu(const Job& job) {
  const bool in_pairs =
      cpu_has_bf16() && training_precision(job.compute, /*on_gpu=*/false) == Precision::kBFloat16;
  const int64_t lanes = cpu_has_avx512() ? 16 : 8;
  return cpu_machine(static_cast<double>(host_memory()), std::max(1U, std::thread::hardware_concurrency()),
                     job.parallel.devices, in_pairs ? 2 * lanes : lanes);
}

// Slurm and SageMaker hand over whole nodes.
void warn_of_idle_gpus(const Workload& workload) {
  const ClusterSpec& cluster = workload.cluster;
  if ((cluster.type != "slurm" && cluster.type != "sm_jobs") || cluster.instance.chip != Chip::kGpu ||
      workload.accelerators == 0 || workload.tasks_per_node >= cluster.instance.accelerators) {
    return;
  }
  print_warning(fmt::format("the job uses {} of the {} GPUs of each {}; trainer.devices=auto uses them all",
                            workload.tasks_per_node, cluster.instance.accelerators, cluster.instance.name));
}

// Nothing is said of hardware that is not known.
void check_job_fits(const LoadedRecipe& loaded) {
  const Job& job = loaded.job;
  const ClusterSpec& cluster = loaded.workload.cluster;
  std::optional<Machine> machine;
  if (cluster.type == "local") {
    if (job.parallel.nodes == 1) machine = uses_local_gpu(job) ? local_gpu() : local_cpu(job);
  } else if (cluster.instance.chip == Chip::kGpu && job.compute.accelerator != Accelerator::kCpu) {
    machine = machine_of(cluster.instance);
  }
  if (machine)
    check_fits(job, *machine, [&](const Candidate& found) { return overrides_for(found, loaded); });
}

}  // namespace

void warn_of_ranks_without_rows(const Job& job) {
  const int64_t rows = job.objective.grpo ? step_documents(job) : job.batch.global_rows;
  const int64_t ranks = job.parallel.data();
  if (rows >= ranks) return;
  print_warning(
      fmt::format("a step has {} for {} data-parallel ranks, so {} of them would do no useful work; raise "
                  "model.global_batch_size, or lower {}",
                  count_of(rows, "row"), ranks, ranks - rows,
                  job.parallel.nodes > 1 ? "trainer.num_nodes" : "trainer.devices"));
}

Machine machine_to_plan_for(const LoadedRecipe& loaded) {
  const Job& job = loaded.job;
  const Instance& instance = loaded.meant_instance;
  if (job.compute.accelerator != Accelerator::kCpu && instance.chip != Chip::kNone)
    return machine_of(instance);
  if (job.compute.accelerator != Accelerator::kCpu && instance.is_unlisted &&
      loaded.workload.cluster.type != "local") {
    refuse(
        "the plan needs to know the nodes' GPUs; set gpu_type, as to a6000 or 48GB, or on AWS instance_type");
  }
  return (uses_local_gpu(job) ? local_gpu() : std::nullopt).value_or(local_cpu(job));
}

std::vector<std::string> overrides_for(const Candidate& candidate, const LoadedRecipe& loaded) {
  std::vector<std::string> words = layout_overrides(candidate, loaded.job);
  // It would contradict the global batch once the micro-batch or the ranks have changed.
  const Json passes = value_at(loaded.configuration, "recipes.trainer.accumulate_grad_batches");
  if (!passes.is_null() && passes != 1) words.insert(words.begin() + 1, "trainer.accumulate_grad_batches=1");
  // A batch that follows from the data does so in any layout, and naming one would change it.
  if (loaded.choices.fits_batch) words.erase(words.begin());
  return words;
}

void check_memory(const Invocation& invocation, const RecipeArguments& arguments, const LoadedRecipe& loaded,
                  bool dry_run) {
  if (loaded.workload.kind != Workload::Kind::kRecipe) return;
  warn_of_idle_gpus(loaded.workload);
  if (loaded.workload.cluster.type != "local") warn_of_ranks_without_rows(loaded.job);
  if (invocation.has("--ignore-memory") || (dry_run && loaded.workload.cluster.type == "local")) return;
  if (loaded.knows_model) return check_job_fits(loaded);
  // The real model may be of another family, so a fault of the stand-in says nothing about the job.
  const auto stand_in = unless_refused([&] { return load_by_own_dimensions(loaded, arguments); });
  if (stand_in && *stand_in) check_job_fits(**stand_in);
}

}  // namespace braise
