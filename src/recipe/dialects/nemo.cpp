// NeMo's shared keys, and its defaults where they differ from the native ones.
#include "recipe/dialects/nemo.h"

#include <cmath>

#include "recipe/keys/domains.h"
#include "recipe/settings.h"

namespace braise {
namespace {

// clang-format off
constexpr DialectKey kShared[] = {
  another_name("model.num_layers", "model.num_hidden_layers"),
  another_name("model.optim.sched.max_steps", "model.lr_decay_iters"),
  {{"model.activations_checkpoint_granularity", words("selective|full"), "", "What backward computes again, as in `model.activation_checkpointing`. Unset: nothing"}},
  {{"exp_manager.create_checkpoint_callback", kBool, "true", "False: no checkpoints"}},
  {{"exp_manager.checkpoint_callback_params.every_n_train_steps", kCountOrMinusOne, "200", "Steps between checkpoints; 0 or -1: none. Unset with `monitor: val_loss`: those between validations"}},
  only("trainer.check_val_every_n_epoch", kCount, "1", "Validation follows `trainer.val_check_interval` alone"),
};

constexpr UnusedKeys kSharedUnused[] = {
  {"trainer.limit_test_batches", kNotNegative, "There is no test pass; see `braise eval`"},
  {"trainer.num_sanity_val_steps", kCountOrMinusOne, kLightning},
  {"exp_manager.checkpoint_callback_params.filename", kText, "Checkpoints are named by their step"},
  {"exp_manager.checkpoint_callback_params.model_parallel_size", kCount, "Any layout reads any checkpoint"},
  {"model.use_cpu_initialization", kBool, "The starting weights are the same on every device"},
};
// clang-format on

// Unless the recipe asks, NeMo does not clip gradients, and keeps the learning rate constant.
void default_the_optimizer(Settings& settings) {
  if (!settings.has("trainer.gradient_clip_val")) settings.fall_back("model.grad_clip", 0.0);
  const ConfigValue* schedule = settings.find("model.optim.sched");
  const bool constant = schedule == nullptr || schedule->is_null();
  settings.fall_back("model.optim.sched.min_lr", constant ? settings.number("model.optim.lr") : 0.0);
  settings.fall_back("model.optim.sched.warmup_steps", 0);
  settings.fall_back("model.optim.betas", Json::array({0.9, 0.999}));
}

}  // namespace

Dialect with_nemo_keys(Dialect dialect, std::span<const DialectKey> keys,
                       std::span<const UnusedKeys> unused) {
  dialect.keys.assign(keys.begin(), keys.end());
  dialect.keys.insert(dialect.keys.end(), std::begin(kShared), std::end(kShared));
  dialect.add_unused(unused);
  dialect.add_unused(kSharedUnused);
  return dialect;
}

void translate_nemo_keys(Settings& settings) {
  const char* granularity_key = "model.activations_checkpoint_granularity";
  const std::string granularity = settings.text(granularity_key);
  settings.fall_back("model.activation_checkpointing",
                     granularity == "selective" ? Json(granularity) : Json(granularity == "full"),
                     granularity_key);
  settings.fall_back("model.seed", 1234);
  default_the_optimizer(settings);

  const std::string saves = "exp_manager.checkpoint_callback_params.";
  if (runs_on_trainium(settings)) return;
  settings.fall_back("model.val_batch_size", settings.integer("model.train_batch_size"));
  // Each save that is ranked by val_loss needs a validation, so saves default to the validation interval.
  const Json interval = settings.value("trainer.val_check_interval");
  if (settings.text(saves + "monitor") == "val_loss" && interval.is_number_integer() && interval > 0)
    settings.fall_back(saves + "every_n_train_steps", interval, "trainer.val_check_interval");
  if (const std::string key = saves + "every_n_train_steps"; settings.has(key))
    settings.replace(key, std::max<int64_t>(0, settings.integer(key)));
  if (!settings.flag("exp_manager.create_checkpoint_callback")) {
    settings.replace(saves + "save_top_k", 0);
    settings.replace(saves + "save_last", false);
  }
}

void count_validation_in_global_batches(Settings& /*settings*/, Job& job) {
  constexpr double kMoreThanAnyData = 1e15;
  const double rows =
      static_cast<double>(job.validation.max_batches) * static_cast<double>(job.batch.global_rows);
  const int64_t rows_at_once = job.validation.micro_rows * std::max<int64_t>(1, job.parallel.data());
  job.validation.max_batches =
      std::llround(std::ceil(std::min(rows, kMoreThanAnyData) / static_cast<double>(rows_at_once)));
}

}  // namespace braise
