// Reads the optimizer and its schedule, and chooses the rate of a fine-tuning.
#include <cmath>

#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

constexpr const char* kMinimumRateKey = "model.optim.sched.min_lr";
constexpr const char* kCooldownKey = "model.optim.sched.cooldown_steps";
constexpr double kUsualWidth = 4096;

// The rule joins the usual rate for a 7B model to one that benchmarks/defaults.py finds good at a width
// of 576. Alpha multiplies each update, and modules that train whole do not bear the rate of a small model's
// adapter.
double adapter_rate(const LoraSpec& lora, double width) {
  constexpr double kUsualRate = 4e-4;
  constexpr double kUsualAlpha = 16;
  const double highest = lora.saved_modules.empty() ? 2e-3 : kUsualRate;
  const double alpha = lora.rslora ? lora.alpha * std::sqrt(lora.rank) : lora.alpha;
  return std::min(highest, kUsualRate * std::pow(kUsualWidth / width, 0.8)) *
         std::min(1.0, kUsualAlpha / alpha);
}

// Adam moves every weight by about the rate, and weights are of the order of 1 / sqrt(width). So the usual
// rate for a 7B model is scaled by that: unscaled, it leaves a small model all but untaught by a small file.
double whole_model_rate(double width) {
  return std::min(2e-4, 2e-5 * std::sqrt(kUsualWidth / width));
}

// Preferences and rewards only nudge what a model can do already. A twentieth gives the usual 1e-6 for a 7B
// model. ORPO also teaches the chosen answers, and is usually run at 8e-6. So does DPO with its NLL term,
// which holds the model steady: at a twentieth, a small file of pairs moved the margins and changed no
// answer.
double share_of_rate(const Job& job) {
  if (job.objective.rows() == RowKind::kDocuments) return 1;
  if (job.objective.name == ObjectiveKind::kOrpo) return 0.4;
  return job.objective.name == ObjectiveKind::kDpo && job.objective.nll_weight > 0 ? 0.2 : 0.05;
}

// A narrow model has large weights, and bf16 rounds away much of what a short run at GRPO's rate adds to
// them. So that rate is scaled by the width a second time, but little further than it has been tried.
double grpo_boost(const Job& job, double width) {
  return job.objective.grpo && !job.lora ? std::clamp(std::sqrt(kUsualWidth / width), 1.0, 3.0) : 1;
}

double read_peak_rate(const Settings& settings, const Job& job, bool knows_model) {
  const double written = settings.number("model.optim.lr");
  if (settings.has("model.optim.lr") || !knows_model || !wants_weights(settings)) return written;
  const auto width = static_cast<double>(job.model.architecture.hidden);
  const double lowest =
      settings.has(kMinimumRateKey) ? std::min(written, settings.number(kMinimumRateKey)) : 0;
  const double rate = job.lora ? adapter_rate(*job.lora, width) : whole_model_rate(width);
  return std::max(lowest, rate * share_of_rate(job) * grpo_boost(job, width));
}

}  // namespace

OptimizerSpec read_optimizer(Settings& settings) {
  const Json betas = settings.value("model.optim.betas");
  const bool agree = settings.value("model.grad_clip") == settings.value("trainer.gradient_clip_val");
  // The other dialects' own words, such as fused_adam, all mean AdamW, and leave this default.
  OptimizerKind name = OptimizerKind::kAdamW;
  from_json(settings.value("model.optim.name"), name);
  if (settings.has("model.optim.momentum") && name != OptimizerKind::kMuon)
    settings.reject("model.optim.momentum",
                    "is Muon's; set model.optim.name=muon, or for AdamW model.optim.betas");
  return {.name = name,
          .beta1 = betas[0].get<double>(),
          .beta2 = betas[1].get<double>(),
          .epsilon = settings.number("model.optim.eps"),
          .weight_decay = settings.number("model.optim.weight_decay"),
          .clip_norm =
              settings.number(pick_alias(settings, "model.grad_clip", "trainer.gradient_clip_val", agree)),
          .decay_vectors = settings.flag("model.do_layer_norm_weight_decay"),
          .max_skipped_steps = settings.integer("trainer.max_skipped_steps"),
          .momentum = settings.number("model.optim.momentum"),
          .bf16_masters = settings.text("model.optim.master_weights") == "bf16",
          .offload = settings.flag("model.optim.offload")};
}

Schedule read_schedule(Settings& settings, const Job& job, bool knows_model) {
  const char* warmup_key = "model.optim.sched.warmup_steps";
  const char* tail_key = "model.optim.sched.constant_steps";
  Schedule schedule{.peak = read_peak_rate(settings, job, knows_model),
                    .minimum = settings.number(kMinimumRateKey),
                    .warmup_steps = settings.integer(warmup_key),
                    .constant_steps = settings.integer(tail_key)};
  if (settings.has("model.lr_decay_iters")) {
    schedule.decay_steps = std::max<int64_t>(0, settings.integer("model.lr_decay_iters"));
  }
  if (!settings.has(warmup_key) && settings.has("model.optim.sched.warmup_ratio")) {
    schedule.warmup_ratio = settings.number("model.optim.sched.warmup_ratio");
    schedule.warmup_steps = 0;
  }
  if (settings.flag("model.optim.sched.by_batch")) schedule.stride = job.objective.steps_per_batch();
  const std::string name = settings.text("model.optim.sched.name");
  if (name == "LinearAnnealingWithWarmUp") schedule.kind = ScheduleKind::kLinear;
  from_json(Json(name), schedule.kind);
  const bool has_cooldown = schedule.kind == ScheduleKind::kWarmupStableDecay;
  const auto reject_if_set = [&](const char* key, const char* reason) {
    if (settings.has(key) && settings.number(key) != 0)
      settings.reject(key, "is {}, but {} {}; set {}={}", settings.text(key), name, reason, key,
                      std::string_view(key) == kCooldownKey ? "null" : "0");
  };
  settings.read(kCooldownKey, schedule.cooldown_steps);
  if (!has_cooldown) reject_if_set(kCooldownKey, "has no cooldown, which only wsd has");
  if (has_cooldown) reject_if_set(tail_key, "has no tail");
  if (has_cooldown && !settings.has(kMinimumRateKey)) {
    schedule.minimum = 0;
  } else if (schedule.kind == ScheduleKind::kConstant) {
    schedule.minimum = 0;  // Recipes that were written for a cosine name one, and it can mean nothing here.
    reject_if_set(tail_key, "has no tail");
  } else if (schedule.kind == ScheduleKind::kLinear) {
    schedule.minimum = 0;
    for (const char* key : {kMinimumRateKey, tail_key}) reject_if_set(key, "falls to 0 and ends there");
  } else if (schedule.minimum >= schedule.peak && !settings.has(kMinimumRateKey)) {
    schedule.minimum = schedule.peak / 10;
  } else if (schedule.minimum > schedule.peak && !settings.is_wrong("model.optim.lr")) {
    settings.reject(kMinimumRateKey, "is {}, which is above model.optim.lr ({}); lower it", schedule.minimum,
                    schedule.peak);
  }
  if (schedule.peak >= 1) {
    settings.warn("model.optim.lr",
                  "is {}, and each step moves a weight by about that much. Is a minus missing, as in 3e-4?",
                  schedule.peak);
  }
  if (settings.has(warmup_key) && job.max_steps > 0 && schedule.warmup_steps > job.max_steps) {
    settings.warn(warmup_key, "is {}, so this run of {} steps ends before the rate reaches model.optim.lr",
                  schedule.warmup_steps, job.max_steps);
  }
  return schedule;
}

}  // namespace braise
