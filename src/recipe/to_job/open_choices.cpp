// Lists what a recipe leaves unset, for a new run to choose and a resumed one to keep.
#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

// For a model that has no limit of its own.
constexpr int64_t kLongestChosenRow = 131072;

// Keys, and their fields of a Job. A resumed run keeps the checkpoint's field unless the recipe sets the key.
constexpr std::pair<const char*, const char*> kOpenFields[] = {
    {"model.max_context_width", "/data/row_length"},
    {"model.max_context_width", "/model/architecture/max_positions"},
    {"model.global_batch_size", "/batch/global_rows"},
    {"model.optim.lr", "/schedule/peak"},
    {"model.optim.sched.warmup_steps", "/schedule/warmup_steps"},
    {"model.optim.sched.cooldown_steps", "/schedule/cooldown_steps"},
    {"model.data.packing", "/data/packing"},
    {"model.data.max_records", "/data/max_records"},
    {"model.data.pair_separator", "/data/pair_separator"},
    {"model.data.allow_empty_answers", "/data/allow_empty_answers"},
    {"model.data.read_test_files", "/data/read_test_files"},
    {"model.rope_theta", "/model/architecture/rope_theta"},
    {"model.rope_scaling.rope_type", "/model/architecture/rope_scaling"},
    {"model.objective.beta", "/objective/beta"},
    {"model.objective.nll_weight", "/objective/nll_weight"},
    {"model.objective.samples", "/objective/grpo/samples"},
    {"model.objective.max_new_tokens", "/objective/grpo/max_new_tokens"},
    {"model.moe_load_balancing", "/router/balancing"},
    {"exp_manager.checkpoint_callback_params.save_top_k", "/checkpoint/keep"},
};

void keep_unset_fields(const Settings& settings, const Job& job, std::set<std::string>& kept) {
  const auto keep_unless = [&](std::initializer_list<const char*> keys, const char* field) {
    if (std::ranges::none_of(keys, [&](const char* key) { return settings.has(key); })) kept.insert(field);
  };
  for (const auto& [key, field] : kOpenFields) keep_unless({key}, field);
  keep_unless({"model.optim.lr", "model.optim.sched.min_lr"}, "/schedule/minimum");
  keep_unless({"model.layernorm_epsilon", "model.rms_norm_eps"}, "/model/architecture/norm_epsilon");
  keep_unless({"model.sliding_window", "model.mistral_sliding_window", "model.mixtral_sliding_window"},
              "/model/architecture/sliding_window");
  if (job.data.tokenizer.empty() && job.data.vocab_file.empty())
    keep_unless({kModelKey, kTokenizerKey}, "/data/tokenizer");
  if (!job.data.synthetic) keep_unless({"model.data.use_synthetic_data"}, "/data/synthetic");
  if (job.checkpoint.monitor == Monitor::kStep) {
    for (const char* field : {"/checkpoint/monitor", "/checkpoint/highest_is_best"})
      keep_unless({"exp_manager.checkpoint_callback_params.monitor"}, field);
  }
  if (!job.data.truncate) kept.insert("/data/truncate");
  kept.insert("/model/architecture/vision/feature_layers");
}

}  // namespace

bool wants_weights(const Settings& settings) {
  if (settings.has("model.do_finetune")) return settings.flag("model.do_finetune");
  return settings.has(kModelKey) || settings.is_wrong(kModelKey);
}

bool counts_batch_by_rank(const Settings& settings) {
  if (settings.integer("trainer.accumulate_grad_batches") > 1) return true;
  return !settings.has("model.max_global_batch_size") &&
         (settings.has("model.train_batch_size") || settings.dialect().counts_batch_by_rank);
}

OpenChoices read_choices(const Settings& settings, const Job& job) {
  const bool tunes = wants_weights(settings) && !job.data.synthetic && !job.data.corpora;
  const Architecture& model = job.model.architecture;
  const bool has_limit = settings.has(kModelKey) || model.learned_positions;
  const bool has_documents = job.objective.rows() == RowKind::kDocuments;
  OpenChoices choices{
      .fits_rows = !settings.has("model.max_context_width"),
      .longest_row = has_limit ? model.max_positions : kLongestChosenRow,
      .picks_packing = tunes && has_documents && !settings.has("model.data.packing"),
      .fits_batch = tunes && !settings.has("model.global_batch_size") && !counts_batch_by_rank(settings),
      .fits_warmup = !settings.has("model.optim.sched.warmup_steps"),
      .fits_epochs =
          !has_documents && !settings.has("trainer.max_epochs") && !settings.has("trainer.max_steps"),
      .keeps_step_count = !settings.has("trainer.max_steps"),
      .keeps_epochs = !settings.has("trainer.max_epochs")};
  if (job.guide && job.guide->model.architecture.learned_positions)
    choices.longest_row = std::min(choices.longest_row, job.guide->model.architecture.max_positions);
  keep_unset_fields(settings, job, choices.kept_fields);
  return choices;
}

}  // namespace braise
