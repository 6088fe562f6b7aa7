// Reads the loss and its settings, and the teacher or reference that it names.
#include <fmt/ranges.h>

#include <algorithm>

#include "arch/family.h"
#include "base/strings.h"
#include "formats/model_folder.h"
#include "formats/run_names.h"
#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

constexpr const char* kNameKey = "model.objective.name";

std::string key_of(std::string_view name) {
  return fmt::format("model.objective.{}", name);
}

// Each key that only some objectives read, with their names.
constexpr std::pair<std::string_view, std::string_view> kReaders[] = {
    {"beta", "dpo ipo simpo orpo distill grpo"},
    {"label_smoothing", "dpo simpo"},
    {"nll_weight", "dpo ipo simpo orpo"},
    {"simpo_gamma", "simpo"},
    {"reference", "dpo ipo grpo"},
    {"teacher", "distill"},
    {"quantize_teacher", "distill"},
    {"temperature", "distill grpo"},
    {"samples", "grpo"},
    {"variant", "grpo"},
    {"updates", "grpo"},
    {"mini_batches", "grpo"},
    {"dual_clip", "grpo"},
    {"clip_low", "grpo"},
    {"clip_high", "grpo"},
    {"loss_mean", "grpo"},
    {"scale_rewards", "grpo"},
    {"mask_truncated", "grpo"},
    {"length_buffer", "grpo"},
    {"max_failed_rewards", "grpo"}};

void reject_keys_of_others(Settings& settings) {
  for (const auto& [name, readers] : kReaders) {
    const std::vector<std::string> names = split(readers, ' ');
    if (settings.has(key_of(name)) && !settings.is_wrong(kNameKey) &&
        std::ranges::count(names, settings.text(kNameKey)) == 0)
      settings.reject(key_of(name), "is for {}, and {} is {}; set it to null, or change the objective",
                      fmt::join(names, ", "), kNameKey, settings.text(kNameKey));
  }
}

// As each was published.
void apply_grpo_variant(const std::string& variant, GrpoSpec& grpo) {
  if (variant == "dapo") {
    grpo.clip_high = 0.28;
    grpo.mask_truncated = true;
    grpo.length_buffer = grpo.max_new_tokens / 5;
  } else if (variant == "dr_grpo") {
    grpo.mean = LossMean::kConstant;
    grpo.scale_rewards = false;
  } else if (variant == "gspo") {
    grpo.ratio_by_answer = true;
    grpo.mean = LossMean::kAnswer;
    grpo.clip_low = 3e-4;
    grpo.clip_high = 4e-4;
  } else if (variant == "verl") {
    grpo.dual_clip = 3;
    grpo.plain_kl = true;
    grpo.deviation_epsilon = 1e-6;
  }
}

GrpoSpec read_grpo(Settings& settings, const Job& job) {
  GrpoSpec grpo{.reward = job.validation.reward.value_or(RewardSpec()),
                .samples = settings.integer(key_of("samples")),
                .max_new_tokens = settings.integer(key_of("max_new_tokens")),
                .updates = settings.integer(key_of("updates")),
                .mini_batches = settings.integer(key_of("mini_batches")),
                .max_failed_rewards = settings.number(key_of("max_failed_rewards"))};
  if (!settings.has(kRewardKey) && !settings.is_wrong(kRewardKey) && !settings.is_plan())
    settings.reject(kRewardKey,
                    "is not set, and grpo learns from it; set it to a preset such as gsm8k, or to {{command: "
                    "[WORD, ...]}}");
  apply_grpo_variant(settings.text(key_of("variant")), grpo);
  settings.read(key_of("dual_clip"), grpo.dual_clip);
  settings.read(key_of("clip_low"), grpo.clip_low);
  settings.read(key_of("clip_high"), grpo.clip_high);
  settings.read(key_of("loss_mean"), grpo.mean);
  settings.read(key_of("scale_rewards"), grpo.scale_rewards);
  settings.read(key_of("mask_truncated"), grpo.mask_truncated);
  settings.read(key_of("length_buffer"), grpo.length_buffer);
  if (grpo.length_buffer > grpo.max_new_tokens)
    settings.reject(key_of("length_buffer"), "is more than {} ({}); lower it", key_of("max_new_tokens"),
                    grpo.max_new_tokens);
  if (job.batch.global_rows % grpo.mini_batches != 0)
    settings.reject(key_of("mini_batches"),
                    "must divide a batch's {} prompts; change it or model.global_batch_size",
                    job.batch.global_rows);
  return grpo;
}

void check_data(Settings& settings, DataSpec& data) {
  if (data.synthetic || data.corpora) {
    settings.reject(data.synthetic ? "model.data.use_synthetic_data" : "model.data.data_prefix",
                    "gives plain text, and {} needs records; name them in model.data.train_dir",
                    settings.text(kNameKey));
  }
  data.packing = false;  // Each is a row, and rows share micro-batches.
}

// Dropout would set a model apart from its own reference, and from the sampler.
void turn_off_dropout(Settings& settings, Job& job) {
  Architecture& model = job.model.architecture;
  double unused = 0;
  for (const auto& [key, rate] : {std::pair("model.hidden_dropout", &model.embedding_dropout),
                                  {"model.hidden_dropout", &model.residual_dropout},
                                  {"model.attention_dropout", &model.attention_dropout},
                                  {"model.peft.dropout", job.lora ? &job.lora->dropout : &unused}}) {
    if (!settings.has(key)) *rate = 0;
    if (*rate > 0 && job.objective.grpo && !settings.is_wrong(key))
      settings.reject(key, "would make grpo train another model than the one that it samples; set it to 0");
  }
}

const char* guide_key(const Job& job) {
  return job.objective.name == ObjectiveKind::kDistill ? kTeacherKey : kReferenceKey;
}

void read_guide(Settings& settings, const ModelSource& source, Job& job) {
  const char* key = guide_key(job);
  if (!settings.has(key) || settings.is_wrong(key)) return;
  if (job.objective.grpo && !job.objective.has_reference())
    return settings.reject(key, "is used only by the KL term; set {} above 0, or this to null",
                           key_of("beta"));
  GuideSpec guide{{.source = settings.text(key)}, settings.flag(key_of("quantize_teacher"))};
  Architecture& model = guide.model.architecture;
  const std::string name = expand_home(guide.model.source);
  const auto fetch = [&] {
    refuse_run_folder(folder_meant_by(name, settings.text("base_results_dir")), "config.json", kModelLink);
    const fs::path file = fs::path(source.model_folder(name, access_token(settings), false)) / "config.json";
    guide.model.config = read_json(file);
    model = architecture_from_config(guide.model.config, file.string());
  };
  if (!may_fetch(settings, name) || !settings.attempt(key, fetch)) return;
  if (model.vision) return settings.reject(key, "is a vision model; name one that reads only text");
  if (model.learned_positions && model.max_positions < job.data.row_length) {
    if (settings.has("model.max_context_width"))
      return settings.reject(key, "has only {0} learned positions; set model.max_context_width={0}",
                             model.max_positions);
    job.data.row_length = model.max_positions;
  }
  job.guide = std::move(guide);
}

}  // namespace

void read_objective(Settings& settings, Job& job) {
  reject_keys_of_others(settings);
  ObjectiveSpec& objective = job.objective;
  objective.name = settings.value(kNameKey).get<ObjectiveKind>();
  if (objective.name == ObjectiveKind::kNextToken) return;
  const bool has_pairs = objective.rows() == RowKind::kPair;
  // SimPO compares means over tokens, which are far smaller than sums.
  objective.beta = objective.name == ObjectiveKind::kSimpo ? 2 : has_pairs ? 0.1 : 0;
  // DPO alone can widen the margin while both answers grow less likely, and then writes like neither.
  // Iterative RPO has this weight against that. Llama 3's 0.2 learned less from small files of pairs.
  if (objective.name == ObjectiveKind::kDpo || objective.name == ObjectiveKind::kOrpo)
    objective.nll_weight = 1;
  settings.read(key_of("beta"), objective.beta);
  settings.read(key_of("nll_weight"), objective.nll_weight);
  objective.label_smoothing = settings.number(key_of("label_smoothing"));
  objective.simpo_gamma = settings.number(key_of("simpo_gamma"));
  objective.temperature = settings.number(key_of("temperature"));
  if (has_pairs && objective.beta == 0)
    settings.reject(key_of("beta"), "must be above 0 for {}", settings.text(kNameKey));
  if (objective.name == ObjectiveKind::kDistill && objective.beta > 1)
    settings.reject(key_of("beta"), "must be from 0, the forward KL, to 1, the reverse KL");
  if (objective.name == ObjectiveKind::kDistill && !settings.has(kTeacherKey) && !settings.is_plan())
    settings.reject(kTeacherKey, "is not set; name the model to learn from");
  if (objective.rows() != RowKind::kDocuments) check_data(settings, job.data);
  if (objective.name != ObjectiveKind::kGrpo) return;
  objective.grpo = read_grpo(settings, job);
  if (job.validation.share == 0) job.validation.reward.reset();
}

void fit_objective(Settings& settings, const ModelSource& source, Job& job) {
  if (job.objective.name == ObjectiveKind::kNextToken) return;
  if (job.model.architecture.vision)
    return settings.reject(kNameKey, "is {}, but a vision model trains only with next_token",
                           settings.text(kNameKey));
  if (job.model.architecture.experts > 0 && job.objective.rows() != RowKind::kDocuments &&
      job.router.balancing == Balancing::kSinkhorn)
    settings.reject(
        "model.moe_load_balancing",
        "must be aux_loss or none for {}, since sinkhorn routes otherwise in training than in scoring",
        settings.text(kNameKey));
  if (job.router.balancing == Balancing::kBias)
    settings.reject("model.moe_load_balancing",
                    "must be aux_loss or none for {}, since bias would move the reference's router too",
                    settings.text(kNameKey));
  turn_off_dropout(settings, job);
  read_guide(settings, source, job);
}

void fetch_guide(Settings& settings, const ModelSource& source, const BucketSpec& buckets, Job& job) {
  if (!job.guide || !settings.problems().empty() || settings.is_plan()) return;
  ModelSpec& model = job.guide->model;
  settings.attempt(guide_key(job), [&] {
    model.weights_dir = source.model_folder(expand_home(model.source), access_token(settings), true);
  });
  if (buckets.inputs.contains(model.source)) model.source = buckets.inputs.at(model.source);
}

}  // namespace braise
