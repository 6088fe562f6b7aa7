// Reads when a job validates, and what its figures decide.
#include <algorithm>

#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

constexpr const char* kMonitorKey = "exp_manager.checkpoint_callback_params.monitor";
constexpr const char* kEarlyStopKey = "exp_manager.create_early_stopping_callback";
constexpr const char* kNeedsData = "needs validation; set model.data.held_out_share or model.data.val_dir";

bool samples_answers(const Settings& settings) {
  return settings.text("model.objective.name") == "grpo";
}

// As in Lightning, a whole number counts and a decimal is a share: 1 and 1.0 differ.
ValidationSpec read_passes(Settings& settings, const DataSpec& data) {
  const char* limit_key = "trainer.limit_val_batches";
  const char* interval_key = "trainer.val_check_interval";
  for (const char* key : {limit_key, interval_key}) {
    if (settings.value(key).is_number_float() && (settings.number(key) < 0 || settings.number(key) > 1)) {
      settings.reject(key, "is {}; a decimal is a share from 0.0 to 1.0, so write a count without the point",
                      settings.text(key));
    }
  }
  ValidationSpec validation{.micro_rows = settings.integer("model.val_batch_size")};
  const bool in_corpora = data.corpora && (data.corpora->split.empty() ? !data.corpora->validation.empty()
                                                                       : data.corpora->split[1] > 0);
  if (data.validation.empty() && data.held_out_share == 0 && !in_corpora) return validation;
  if (settings.number(limit_key) == 0) {
    settings.warn(limit_key,
                  "is 0, so nothing is validated in spite of {}; set {}=1.0 to validate on all rows",
                  in_corpora                ? "the corpora's share for it"
                  : data.validation.empty() ? "model.data.held_out_share"
                                            : "model.data.val_dir",
                  limit_key);
    return validation;
  }
  if (settings.value(limit_key).is_number_float()) {
    validation.share = settings.number(limit_key);
  } else {
    validation.share = 1;
    validation.max_batches = settings.integer(limit_key);
  }
  if (settings.value(interval_key).is_number_float()) {
    validation.every_epochs = settings.number(interval_key);
  } else {
    validation.every_steps = std::max<int64_t>(0, settings.integer(interval_key));
  }
  return validation;
}

Monitor read_monitor(Settings& settings, const char* key, Monitor fallback) {
  Monitor monitor = fallback;
  settings.read(key, monitor);
  if (settings.has(key) && monitor == Monitor::kValidationReward && !settings.has(kRewardKey) &&
      !settings.is_wrong(kRewardKey))
    settings.reject(key, "is val_reward, so set {}", kRewardKey);
  if (settings.has(key) && samples_answers(settings) &&
      (monitor == Monitor::kLoss || monitor == Monitor::kValidationLoss))
    settings.reject(key, "is {}, and grpo has no loss that ranks its steps; set it to val_reward",
                    settings.text(key));
  return monitor;
}

EarlyStopSpec read_early_stop(Settings& settings, const ValidationSpec& validation) {
  const std::string block = "exp_manager.early_stopping_callback_params.";
  if (validation.share == 0) {
    settings.reject(kEarlyStopKey, "{}", kNeedsData);
  } else if (validation.every_steps == 0 && validation.every_epochs == 0) {
    settings.reject(kEarlyStopKey, "needs validation before the end; set trainer.val_check_interval");
  }
  const bool by_loss = !validation.reward || settings.text(kMonitorKey) == "val_loss";
  return {read_monitor(settings, (block + "monitor").c_str(),
                       by_loss ? Monitor::kValidationLoss : Monitor::kValidationReward),
          settings.integer(block + "patience"), settings.number(block + "min_delta")};
}

}  // namespace

ValidationSpec read_validation(Settings& settings, const DataSpec& data) {
  ValidationSpec validation = read_passes(settings, data);
  validation.reward = read_reward(settings);
  if (validation.reward && validation.share == 0 && !samples_answers(settings))
    settings.reject(kRewardKey, "{}", kNeedsData);
  validation.max_answers = settings.integer("trainer.limit_val_answers");
  validation.max_new_tokens = settings.integer("model.objective.max_new_tokens");
  if (settings.flag(kEarlyStopKey)) validation.early_stop = read_early_stop(settings, validation);
  return validation;
}

void read_ranking(Settings& settings, const ValidationSpec& validation, CheckpointSpec& checkpoint) {
  const char* mode_key = "exp_manager.checkpoint_callback_params.mode";
  const Monitor monitor = read_monitor(settings, kMonitorKey,
                                       validation.early_stop ? validation.early_stop->monitor
                                       : validation.reward   ? Monitor::kValidationReward
                                                             : Monitor::kStep);
  const std::string name = Json(monitor);
  if (needs_validation(monitor) && validation.share == 0) {
    settings.warn(kMonitorKey, "is {}, but nothing is validated, so the newest checkpoints are kept", name);
    return;
  }
  checkpoint.monitor = monitor;
  checkpoint.highest_is_best = !name.ends_with("loss");
  if (!settings.has(mode_key) || (settings.text(mode_key) == "max") == checkpoint.highest_is_best) return;
  // A mode that was written for the default monitor does not turn another one upside down.
  if (!settings.has(kMonitorKey) && monitor != Monitor::kStep) return;
  if (monitor == Monitor::kStep) {
    checkpoint.highest_is_best = false;
    return;
  }
  settings.reject(mode_key, "is {}, which would keep the steps with the worst {}; set it to {}",
                  settings.text(mode_key), name, checkpoint.highest_is_best ? "max" : "min");
}

}  // namespace braise
