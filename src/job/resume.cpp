// Compares the two job.json documents field by field.
#include "job/resume.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/folders.h"
#include "base/strings.h"

namespace braise {
namespace {

// What a resume may change, as JSON pointers into job.json. Each covers all that is below it. Every other
// field must stay the same, so a new one is fixed until it is listed here.
constexpr std::string_view kFreeFields[] = {
    "/name", "/id", "/submission", "/max_steps", "/max_epochs", "/max_seconds", "/parallel", "/validation",
    "/checkpoint", "/output", "/recovery", "/buckets", "/batch/micro_rows", "/optimizer/max_skipped_steps",
    "/optimizer/offload", "/schedule/decay_steps", "/compute/accelerator", "/compute/recompute",
    "/compute/offload_activations", "/compute/activation_horizon", "/compute/deterministic",
    "/compute/fused_kernels", "/compute/fast_paths",
    // A run and its inputs may move. The starting weights are compared by their fingerprints.
    "/model/source", "/model/weights_dir", "/model/assets_dir", "/model/config", "/lora/initial_adapter",
    "/guide/model/source", "/guide/model/weights_dir", "/guide/model/config",
    // How rewards are fetched. comparable() keeps what they mean.
    "/objective/grpo/reward/timeout_seconds", "/objective/grpo/reward/retries",
    "/objective/grpo/reward/workers", "/objective/grpo/max_failed_rewards", "/objective/grpo/stop_ids",
    // These act only through the token shards, which are compared by their fingerprint.
    "/data/train", "/data/validation", "/data/tokenizer", "/data/columns", "/data/skip_bad_records",
    "/data/held_out_share", "/data/max_records", "/data/template_pairs", "/data/corpora",
    "/data/pair_separator", "/data/truncate", "/data/allow_empty_answers", "/data/read_test_files",
    "/data/vocab_file", "/data/merge_file", "/data/train_shards", "/data/validation_shards",
    "/data/validation_fingerprint", "/data/weights", "/data/chat_template", "/data/chat_template_kwargs",
    "/data/added_tokens", "/data/ignored_fields", "/data/max_prompt_tokens", "/data/max_answer_tokens",
    "/data/cuts_prompt_first", "/data/reader_version",
    // changes_that_forbid_resume() has a rule and a message of its own for each of these.
    "/model/weights_fingerprint", "/lora/adapter_fingerprint", "/lora/quantize_base", "/compute/precision",
    "/data/fingerprint", "/branch"};

struct FieldKey {
  const char* field;  // in job.json
  const char* key;    // in a recipe
};

// How messages name a field. One that is not here is named by its path in job.json.
constexpr auto kFieldKeys = std::to_array<FieldKey>({
    {"/seed", "model.seed"},
    {"/model/architecture/family", "model.model_type"},
    {"/model/architecture/layers", "model.num_hidden_layers"},
    {"/model/architecture/hidden", "model.hidden_size"},
    {"/model/architecture/heads", "model.num_attention_heads"},
    {"/model/architecture/kv_heads", "model.num_key_value_heads"},
    {"/model/architecture/head_dim", "the head size"},
    {"/model/architecture/ffn", "model.intermediate_size"},
    {"/model/architecture/vocab", "model.vocab_size"},
    {"/model/architecture/norm_epsilon", "model.rms_norm_eps"},
    {"/model/architecture/rope_theta", "model.rope_theta"},
    {"/model/architecture/rope_scaling", "model.rope_scaling"},
    {"/model/architecture/tied_embeddings", "model.tie_word_embeddings"},
    {"/model/architecture/init_std", "model.initializer_range"},
    {"/model/architecture/experts", "model.num_local_experts"},
    {"/model/architecture/experts_per_token", "model.num_experts_per_tok"},
    {"/model/architecture/mixture/width", "model.moe_intermediate_size"},
    {"/router/balancing", "model.moe_load_balancing"},
    {"/router/aux_loss_coeff", "model.moe_aux_loss_coeff"},
    {"/router/z_loss_coeff", "model.moe_z_loss_coeff"},
    {"/model/architecture/sliding_window", "model.sliding_window"},
    {"/model/architecture/residual_dropout", "model.hidden_dropout"},
    {"/model/architecture/attention_dropout", "model.attention_dropout"},
    {"/lora/rank", "model.peft.rank"},
    {"/lora/alpha", "model.peft.alpha"},
    {"/lora/dropout", "model.peft.dropout"},
    {"/lora/targets", "model.peft.target_modules"},
    {"/lora/rslora", "model.peft.use_rslora"},
    {"/lora/dora", "model.peft.use_dora"},
    {"/lora/exceptions", "model.peft.rank_pattern, alpha_pattern or layers_to_transform"},
    {"/lora/saved_modules", "model.peft.modules_to_save"},
    {"/model/stored_tables", "the new tokens (model.data.chat_template, added_tokens)"},
    {"/data/row_length", "model.max_context_width"},
    {"/data/packing", "model.data.packing"},
    {"/data/images_per_row", "model.data.images_per_row"},
    {"/data/shuffle", "model.data.shuffle"},
    {"/data/synthetic", "model.data.use_synthetic_data"},
    {"/batch/global_rows", "model.global_batch_size"},
    {"/objective/name", "model.objective.name"},
    {"/objective/beta", "model.objective.beta"},
    {"/objective/label_smoothing", "model.objective.label_smoothing"},
    {"/objective/nll_weight", "model.objective.nll_weight"},
    {"/objective/simpo_gamma", "model.objective.simpo_gamma"},
    {"/objective/temperature", "model.objective.temperature"},
    {"/objective/grpo/reward/parts", "model.objective.reward"},
    {"/objective/grpo/samples", "model.objective.samples"},
    {"/objective/grpo/max_new_tokens", "model.objective.max_new_tokens"},
    {"/objective/grpo/updates", "model.objective.updates"},
    {"/objective/grpo/mini_batches", "model.objective.mini_batches"},
    {"/objective/grpo/clip_low", "model.objective.clip_low"},
    {"/objective/grpo/clip_high", "model.objective.clip_high"},
    {"/objective/grpo/mean", "model.objective.loss_mean"},
    {"/objective/grpo/ratio_by_answer", "model.objective.variant is gspo"},
    {"/objective/grpo/scale_rewards", "model.objective.scale_rewards"},
    {"/objective/grpo/mask_truncated", "model.objective.mask_truncated"},
    {"/objective/grpo/length_buffer", "model.objective.length_buffer"},
    {"/guide/model/weights_fingerprint", "the weights of model.objective.teacher or reference"},
    {"/guide/quantized", "model.objective.quantize_teacher"},
    {"/optimizer/name", "model.optim.name"},
    {"/optimizer/beta1", "model.optim.betas[0]"},
    {"/optimizer/beta2", "model.optim.betas[1]"},
    {"/optimizer/epsilon", "model.optim.eps"},
    {"/optimizer/weight_decay", "model.optim.weight_decay"},
    {"/optimizer/decay_vectors", "model.do_layer_norm_weight_decay"},
    {"/optimizer/clip_norm", "model.grad_clip"},
    {"/optimizer/momentum", "model.optim.momentum"},
    {"/optimizer/bf16_masters", "model.optim.master_weights is bf16"},
    {"/schedule/cooldown_steps", "model.optim.sched.cooldown_steps"},
    {"/schedule/kind", "model.optim.sched.name"},
    {"/schedule/peak", "model.optim.lr"},
    {"/schedule/minimum", "model.optim.sched.min_lr"},
    {"/schedule/warmup_steps", "model.optim.sched.warmup_steps"},
    {"/schedule/warmup_ratio", "model.optim.sched.warmup_ratio"},
    {"/schedule/stride", "model.optim.sched.by_batch"},
    {"/batch/drop_last", "model.data.drop_last"},
    {"/schedule/constant_steps", "model.optim.sched.constant_steps"},
    {"/compute/fp8/history_length", "model.fp8_amax_history_len"},
    {"/compute/fp8/most_recent", "model.fp8_amax_compute_algo is most_recent"},
});

Json comparable(Job job) {
  if (job.lora) std::ranges::sort(job.lora->targets);
  Architecture& model = job.model.architecture;
  if (!model.learned_positions) model.max_positions = 0;  // Rotary positions have no limit.
  if (job.objective.grpo) {
    // A command may be mended, and a server may move.
    for (RewardPart& part : job.objective.grpo->reward.parts) {
      if (part.judge) part.judge->region.clear();
      part = {.preset = part.preset, .judge = part.judge, .weight = part.weight};
    }
  }
  return job_to_json(job);
}

std::string describe_change(std::string_view key, const Json& before, const Json& after) {
  return fmt::format("{}: {} -> {}", key, json_text(before), json_text(after));
}

void find_changes(const Json& before, const Json& after, const std::string& field,
                  std::vector<std::string>& changes) {
  if (before == after || std::ranges::count(kFreeFields, field) > 0) return;
  // Turning one of these on or off is reported by its key.
  if (is_among(field, {"/lora", "/compute/fp8", "/guide", "/objective/grpo"}) &&
      (before.is_null() || after.is_null()))
    return;
  const auto* named = std::ranges::find(kFieldKeys, field, &FieldKey::field);
  if (named != kFieldKeys.end()) return changes.push_back(describe_change(named->key, before, after));
  if (!before.is_object() || !after.is_object() || before.size() != after.size())
    return changes.push_back(describe_change(fmt::format("the job's {}", field.substr(1)), before, after));
  for (const auto& [name, value] : before.items())
    find_changes(value, after.value(name, Json()), fmt::format("{}/{}", field, name), changes);
}

const char* peft_type(const Job& job) {
  return !job.lora ? "null" : job.lora->quantize_base ? "qlora_4bit" : "lora";
}

std::vector<std::string> starting_folders(const Job& job) {
  return {job.model.weights_dir, job.lora ? job.lora->initial_adapter : "",
          job.guide ? job.guide->model.weights_dir : ""};
}

// A model in the folder of `earlier` that only `job` starts from, or "".
std::string output_read_by(const Job& job, const Job& earlier) {
  for (const std::string& folder : starting_folders(job)) {
    if (is_within(folder, earlier.output.run_dir) &&
        std::ranges::count(starting_folders(earlier), folder) == 0)
      return folder;
  }
  return "";
}

}  // namespace

std::vector<std::string> changes_that_forbid_resume(const Job& stored, const Job& wanted) {
  std::vector<std::string> changes;
  const auto compare = [&](std::string_view key, const Json& before, const Json& after) {
    if (before != after) changes.push_back(describe_change(key, before, after));
  };
  const Json before = comparable(stored);
  const Json after = comparable(wanted);
  find_changes(before, after, "", changes);
  compare("model.peft.peft_type", peft_type(stored), peft_type(wanted));
  compare("model.fp8", stored.compute.fp8.has_value(), wanted.compute.fp8.has_value());
  compare("model.objective.teacher or reference is set", stored.guide.has_value(), wanted.guide.has_value());
  compare("model.do_finetune", !stored.model.weights_dir.empty(), !wanted.model.weights_dir.empty());
  if (!stored.model.weights_dir.empty() && !wanted.model.weights_dir.empty() &&
      stored.model.weights_fingerprint != wanted.model.weights_fingerprint) {
    changes.push_back(
        fmt::format("model.hf_model_name_or_path: {} holds other base weights than the run began with, in {}",
                    wanted.model.source, stored.model.source));
  }
  if (stored.lora && wanted.lora && stored.lora->adapter_fingerprint != wanted.lora->adapter_fingerprint) {
    changes.emplace_back("model.peft.initial_adapter: it is not the adapter that the run began with");
  }
  if (stored.compute.precision != Precision::kAuto && wanted.compute.precision != Precision::kAuto) {
    compare("trainer.precision", before["compute"]["precision"], after["compute"]["precision"]);
  }
  if (wanted.branch.skip_rows > 0)
    compare("model.data.skip_rows", stored.branch.skip_rows, wanted.branch.skip_rows);
  if (stored.data.fingerprint != wanted.data.fingerprint) {
    changes.emplace_back(
        wanted.data.corpora
            ? "model.data.data_prefix: the training rows differ (the corpora, their order or weights, "
              "splits_string, reset_attention_mask or eod_mask_loss have changed)"
            : "model.data.train_dir: the training rows differ (the files, tokenizer, chat template, "
              "columns, weights or held-out share have changed)");
    if (!wanted.data.corpora && stored.data.reader_version < wanted.data.reader_version) {
      changes.back() +=
          ". If none has, this version reads the data differently, and the run's own rows are no longer in "
          "its cache. Finish it with the version that began it, or start a new run from its `braise export`";
    }
  }
  return changes;
}

void check_resumable(const Job& stored, const Job& wanted, const std::string& checkpoint) {
  const std::vector<std::string> changes = changes_that_forbid_resume(stored, wanted);
  if (changes.empty()) return;
  // A later stage, such as DPO after fine-tuning. --fresh would move its input away.
  if (const std::string input = output_read_by(wanted, stored); !input.empty()) {
    refuse(
        "the recipe reads {}, which the earlier run of the same name wrote; give the new run its own "
        "run.name",
        display_path(input));
  }
  refuse(
      "cannot continue from {}, because the recipe has changed:\n  - {}\nUndo the change, pick another "
      "run.name, or add --fresh to move the earlier run aside.{}",
      checkpoint, fmt::join(changes, "\n  - "),
      changes_that_forbid_branch(stored, wanted).empty()
          ? " To go on from there with the change, also set exp_manager.resume_from_checkpoint under the new "
            "name."
          : "");
}

std::vector<std::string> changes_that_forbid_branch(const Job& parent, const Job& wanted) {
  Job same = wanted;
  same.seed = parent.seed;
  same.data = parent.data;
  same.batch = parent.batch;
  same.schedule = parent.schedule;
  same.branch = parent.branch;
  same.optimizer = parent.optimizer;
  // These two decide what the stored state means.
  same.optimizer.name = wanted.optimizer.name;
  same.optimizer.bf16_masters = wanted.optimizer.bf16_masters;
  return changes_that_forbid_resume(parent, same);
}

void check_can_branch(const Job& parent, const Job& wanted, const std::string& checkpoint) {
  const std::vector<std::string> changes = changes_that_forbid_branch(parent, wanted);
  if (changes.empty()) return;
  refuse(
      "cannot branch from {}, because the recipe has changed:\n  - {}\nA branch may change the rate, the "
      "schedule, the batch, the seed and the data. Undo the rest, or start a new run from `braise export` of "
      "that "
      "checkpoint.",
      checkpoint, fmt::join(changes, "\n  - "));
}

}  // namespace braise
