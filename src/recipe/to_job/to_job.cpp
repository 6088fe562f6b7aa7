// Reads the batch, optimizer, schedule, compute and output of a Job.
#include "recipe/to_job/to_job.h"

#include <array>
#include <cmath>

#include "base/files.h"
#include "base/numbers.h"
#include "base/strings.h"
#include "job/fast_paths.h"
#include "recipe/buckets.h"
#include "recipe/dialects/dialect.h"
#include "recipe/keys/keys.h"

namespace braise {
namespace {

constexpr double kEpochsWithoutLimit = 3;
constexpr int64_t kMostRowsInAStep = 2'000'000'000;
constexpr size_t kLongestRunName = 128;

void reject_unsupported(Settings& settings) {
  for (const char* key : kPrecisionKeys) {
    if (!settings.has(key) || std::ranges::count(kSupportedPrecisions, settings.text(key)) > 0) continue;
    settings.reject(key, "is {}, but Braise does not compute in fp16, which needs loss scaling; set {}=bf16",
                    settings.text(key), key);
  }
  // By now the s3:// addresses that are allowed have become local paths.
  using enum PathRole;
  for (const std::string& key :
       native_keys().path_keys({kInput, kModel, kDiskInput, kOutput, kBucketOutput})) {
    if (settings.is_wrong(key) || json_text(settings.value(key)).find("://") == std::string::npos) continue;
    settings.reject(key,
                    "is a URL, but must be a local path. Braise takes s3:// addresses for data, models, "
                    "exp_manager.checkpoint_dir and final_export_dir");
  }
}

// Seconds, or Lightning's DD:HH:MM:SS, whose days may be left out. 0 if the key is unset.
double read_duration(Settings& settings, const std::string& key) {
  if (!settings.has(key)) return 0;
  const std::vector<std::string> parts = split(settings.text(key), ':');
  constexpr std::array<double, 4> kUnits = {86400, 3600, 60, 1};
  bool readable = parts.size() == 1 || parts.size() == 3 || parts.size() == 4;
  double seconds = 0;
  for (size_t index = 0; readable && index < parts.size(); ++index) {
    const double count = parse_number<double>(parts[index]).value_or(-1);
    readable = count >= 0 && std::isfinite(count);
    seconds += count * kUnits[kUnits.size() - parts.size() + index];
  }
  if (!readable || seconds <= 0) {
    settings.reject(key, "is {}; write a positive time as \"DD:HH:MM:SS\", \"HH:MM:SS\" or seconds",
                    settings.text(key));
  }
  return seconds;
}

void read_length(Settings& settings, Job& job) {
  job.max_seconds = read_duration(settings, "trainer.max_time");
  for (const char* key : {"trainer.max_steps", "trainer.max_epochs"}) {
    if (settings.has(key) && settings.number(key) <= 0 && settings.number(key) != -1) {
      settings.reject(key, "is {}; it must be above 0, or -1 for no limit", settings.text(key));
    }
  }
  job.max_epochs =
      settings.has("trainer.max_epochs") ? std::max(0.0, settings.number("trainer.max_epochs")) : 0;
  const bool tunes = wants_weights(settings) && !job.data.synthetic;
  const bool by_epochs = (job.max_epochs > 0 || tunes) && !settings.has("trainer.max_steps");
  job.max_steps = by_epochs ? 0 : std::max<int64_t>(0, settings.integer("trainer.max_steps"));
  if (job.max_steps == 0 && job.max_epochs == 0) job.max_epochs = kEpochsWithoutLimit;
}

BatchSpec read_batch(Settings& settings, const ParallelSpec& layout) {
  const char* passes_key = "trainer.accumulate_grad_batches";
  const int64_t micro_rows = settings.integer("model.train_batch_size");
  const int64_t passes = settings.integer(passes_key);
  const int64_t ranks = std::max<int64_t>(1, layout.data());
  if (micro_rows * passes > kMostRowsInAStep / ranks) {
    settings.reject("model.train_batch_size", "makes steps of more than {} rows", kMostRowsInAStep);
    return {};
  }
  const int64_t derived = micro_rows * passes * ranks;
  const bool is_given = settings.has("model.global_batch_size");
  if (!is_given && counts_batch_by_rank(settings)) return {micro_rows, derived};
  const int64_t global_rows =
      settings.integer(is_given ? "model.global_batch_size" : "model.max_global_batch_size");
  if (passes > 1 && derived != global_rows) {
    settings.reject(passes_key,
                    "makes steps of {} rows, but model.global_batch_size is {}; set one of the two to null",
                    derived, global_rows);
  }
  return {std::min(micro_rows, global_rows), global_rows};
}

Precision precision_named(const std::string& name) {
  if (name.starts_with("bf16")) return Precision::kBFloat16;
  return name.find("32") != std::string::npos ? Precision::kFloat32 : Precision::kAuto;
}

void read_fp8(Settings& settings, ComputeSpec& compute) {
  if (!settings.flag("model.fp8")) return;
  if (!settings.flag("use_smp_model")) {
    settings.warn("model.fp8",
                  "is turned off by use_smp_model=false, as upstream; set use_smp_model=true to get FP8");
    return;
  }
  if (compute.precision == Precision::kFloat32) {
    settings.reject("model.fp8",
                    "needs bf16, but the precision is 32; set model.fp8=false or trainer.precision=bf16");
  }
  compute.precision = Precision::kBFloat16;
  compute.fp8 = Fp8Spec{.history_length = settings.integer("model.fp8_amax_history_len"),
                        .most_recent = settings.text("model.fp8_amax_compute_algo") == "most_recent"};
}

ComputeSpec read_compute(Settings& settings) {
  const Json recompute = settings.value("model.activation_checkpointing");
  const bool agree = precision_named(settings.text("trainer.precision")) ==
                     precision_named(settings.text("model.precision"));
  ComputeSpec compute{.precision = precision_named(
                          settings.text(pick_alias(settings, "trainer.precision", "model.precision", agree))),
                      .recompute = recompute == true ? Recompute::kFull : Recompute::kNone,
                      .offload_activations = settings.flag("model.offload_activations"),
                      .activation_horizon = settings.integer("model.activation_loading_horizon"),
                      .deterministic = settings.flag("trainer.deterministic"),
                      .fused_kernels = settings.flag("model.fused_kernels")};
  settings.read("trainer.accelerator", compute.accelerator);
  if (recompute.is_string()) compute.recompute = recompute.get<Recompute>();
  for (const std::string_view path : kFastPathNames) {
    const std::string key = fmt::format("model.fast_paths.{}", path);
    if (settings.has(key)) compute.fast_paths[std::string(path)] = settings.flag(key);
  }
  read_fp8(settings, compute);
  return compute;
}

void fit_precision_to_masters(Settings& settings, Job& job) {
  if (!job.optimizer.bf16_masters) return;
  if (job.compute.precision == Precision::kFloat32)
    settings.reject("model.optim.master_weights",
                    "is bf16, but the precision is 32; set trainer.precision=bf16");
  job.compute.precision = Precision::kBFloat16;
}

std::string folder_or(const Settings& settings, const char* key, const std::string& fallback) {
  return settings.has(key) ? absolute_path(settings.text(key)) : fallback;
}

OutputSpec read_output(Settings& settings) {
  OutputSpec output{.run_dir = absolute_path(settings.text(kRunDirKey)),
                    .log_every_steps = settings.integer("trainer.log_every_n_steps")};
  if (folder_or(settings, "run.results_dir", output.run_dir) != output.run_dir) {
    settings.warn("run.results_dir",
                  "has no effect: the run's folder is {}. Set exp_manager.exp_dir to choose it",
                  output.run_dir);
  }
  if (settings.flag("exp_manager.create_tensorboard_logger")) {
    output.tensorboard_dir = folder_or(
        settings, kLogDirKey,
        folder_or(settings, "exp_manager.summary_writer_kwargs.save_dir", output.run_dir + "/tensorboard"));
  }
  // An empty prompt asks for a sample too.
  if (const ConfigValue* prompt = settings.find("run.sample_prompt");
      prompt != nullptr && !prompt->is_null()) {
    output.sample_prompt = settings.text("run.sample_prompt");
  }
  const char* first_key = "run.trace_first_step";
  const char* last_key = "run.trace_last_step";
  settings.read(first_key, output.trace_first_step);
  output.trace_last_step = settings.has(last_key) ? settings.integer(last_key) : output.trace_first_step;
  if (settings.has(last_key) &&
      (!settings.has(first_key) || output.trace_last_step < output.trace_first_step)) {
    settings.reject(last_key, "needs a {} that is not after it", first_key);
  }
  output.mlflow = read_trackers(settings, output);
  return output;
}

CheckpointSpec read_checkpoint(Settings& settings, const std::string& run_dir,
                               const ValidationSpec& validation) {
  const std::string saves = "exp_manager.checkpoint_callback_params.";
  const std::string exports = "exp_manager.export_full_model.";
  const int64_t top_k = settings.integer(saves + "save_top_k");
  CheckpointSpec checkpoint{.dir = folder_or(settings, kCheckpointDirKey, run_dir + "/checkpoints"),
                            .resume_from = absolute_path(settings.text(kResumeKey)),
                            .resume_if_exists = settings.flag("exp_manager.resume_if_exists"),
                            .every_steps = top_k == 0 ? 0 : settings.integer(saves + "every_n_train_steps"),
                            .every_epoch = top_k != 0 && settings.flag(saves + "every_epoch") &&
                                           !settings.has(saves + "every_n_train_steps"),
                            .every_seconds = read_duration(settings, saves + "train_time_interval"),
                            .in_background = settings.flag("exp_manager.async_checkpointing"),
                            .keep = top_k < 0 ? 0 : std::max<int64_t>(1, top_k),
                            .save_last = settings.flag(saves + "save_last"),
                            .export_every_steps = settings.integer(exports + "every_n_train_steps"),
                            .export_last = settings.flag(exports + "save_last"),
                            .final_export_dir = absolute_path(settings.text(exports + "final_export_dir"))};
  if (top_k == 0 && checkpoint.every_seconds > 0) {
    settings.reject(saves + "train_time_interval",
                    "asks for checkpoints, but {}save_top_k is 0; set that to 2", saves);
  }
  if (top_k != 0) read_ranking(settings, validation, checkpoint);
  if (settings.flag("exp_manager.auto_checkpoint.enabled")) {
    checkpoint.save_last = true;
    checkpoint.node_failure_hours = settings.number("exp_manager.auto_checkpoint.node_failure_hours");
    if (top_k == 0)
      checkpoint.keep = default_value(*native_keys().find("recipes." + saves + "save_top_k")).get<int64_t>();
  }
  if (!checkpoint.save_last && !checkpoint.export_last) {
    settings.warn(exports + "save_last",
                  "and {}save_last are both false, so the last step's weights are not kept", saves);
  }
  return checkpoint;
}

}  // namespace

const char* pick_alias(Settings& settings, const char* key, const char* alias, bool agree) {
  if (settings.has(key) && settings.has(alias) && !agree) {
    settings.reject(alias, "is {}, but {} is {} ({}); make them equal, or set one to null",
                    settings.text(alias), key, settings.text(key), settings.find(key)->origin);
  }
  return settings.has(alias) && !settings.has(key) ? alias : key;
}

namespace {

// A run whose folder does not follow from its name is moved by the folder's key, which advice must then name.
Spellings spellings_for(const Settings& settings, const Job& job) {
  Spellings spellings = settings.spellings();
  if (const std::string own(settings.dialect().run_folder_key);
      !own.empty() && settings.text(own) == settings.text(kRunDirKey))
    spellings[kRunDirKey] = own;
  if (settings.cluster_type() != "sm_jobs" && job.output.run_dir.find(job.name) == std::string::npos) {
    for (const char* advice : {"another", "a new"})
      spellings[fmt::format("{} run.name", advice)] = fmt::format("{} {}", advice, kRunDirKey);
  }
  return spellings;
}

}  // namespace

std::string read_run_name(Settings& settings, const std::string& key) {
  std::string name = settings.text(key);
  const auto unsafe = [](unsigned char letter) {
    return letter < ' ' || letter == 0x7f || letter == '/' || letter == '\\';
  };
  if (name.starts_with('.') || name.size() > kLongestRunName || std::ranges::any_of(name, unsafe)) {
    settings.reject(key,
                    "names the run's folder, so it cannot start with a dot, hold a slash or a control "
                    "character, or pass {} bytes; to choose the place, set exp_manager.exp_dir",
                    kLongestRunName);
  }
  return name;
}

void to_job(Settings& settings, const ModelSource& source, const BucketSpec& buckets, LoadedRecipe& loaded) {
  settings.unshadow_native_keys();
  reject_unsupported(settings);
  Job& job = loaded.job;
  job.name = read_run_name(settings, "run.name");
  job.seed = settings.integer("model.seed");
  job.data = read_data(settings);
  read_length(settings, job);
  job.parallel = read_parallel(settings);
  job.batch = read_batch(settings, job.parallel);
  job.batch.drop_last = settings.flag("model.data.drop_last");
  if (job.batch.drop_last && (!job.data.weights.empty() || job.data.corpora))
    settings.reject("model.data.drop_last",
                    "needs one order of all rows, which weighted sources and corpora lack; set it to false");
  job.optimizer = read_optimizer(settings);
  job.compute = read_compute(settings);
  fit_precision_to_masters(settings, job);
  job.validation = read_validation(settings, job.data);
  read_objective(settings, job);
  job.output = read_output(settings);
  job.checkpoint = read_checkpoint(settings, job.output.run_dir, job.validation);
  check_sources_exist(settings, job);
  job.recovery = {.max_restarts = settings.integer("run.max_restarts"),
                  .hang_timeout_seconds = settings.number("run.hang_timeout_seconds"),
                  .join_timeout_seconds = settings.number("run.join_timeout_seconds"),
                  .check_disk_room = settings.flag("exp_manager.check_disk_room"),
                  .from_replicas = settings.flag("run.recover_from_replicas")};
  job.branch.skip_rows = settings.integer("model.data.skip_rows");
  if (job.branch.skip_rows > 0 && !settings.has(kResumeKey) && !settings.is_wrong(kResumeKey)) {
    settings.reject("model.data.skip_rows",
                    "is for a branch; set a new run.name, and {} to a step before those rows", kResumeKey);
  }
  loaded.knows_model = read_model(settings, source, job);
  job.schedule = read_schedule(settings, job, loaded.knows_model);
  if (loaded.knows_model) {
    settings.dialect().finish(settings, job);
    check_corpora(settings, job);
    job.router = read_router(settings, job);
    fit_objective(settings, source, job);
    check_parallel(settings, job);
  }
  fetch_data_sets(settings, source, job.data);
  fetch_weights(settings, source, job);
  fetch_guide(settings, source, buckets, job);
  job.buckets = buckets;
  if (buckets.inputs.contains(job.model.source)) job.model.source = buckets.inputs.at(job.model.source);
  loaded.choices = read_choices(settings, job);
  loaded.spellings = spellings_for(settings, job);
}

std::map<std::string, std::string> read_environment(Settings& settings) {
  std::map<std::string, std::string> environment;
  if (!settings.has("env_vars")) return environment;
  for (const ConfigValue& variable : settings.find("env_vars")->children) {
    if (variable.is_null()) continue;
    const std::string value = python_text(variable.scalar);
    if (!variable.is_scalar() || variable.key.empty() || variable.key.find('=') != std::string::npos ||
        (variable.key + value).find('\0') != std::string::npos) {
      settings.problems().add("{}: env_vars.{} must be a variable's name with one value", variable.origin,
                              variable.key);
    }
    environment[variable.key] = value;
  }
  return environment;
}

}  // namespace braise
