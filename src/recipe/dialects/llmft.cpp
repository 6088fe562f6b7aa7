// The llmft dialect: the keys of AWS's fine-tuning trainer, most of which have OpenRLHF's names.
#include "base/numbers.h"
#include "base/strings.h"
#include "recipe/dialects/fine_tuners.h"
#include "recipe/keys/domains.h"
#include "recipe/settings.h"

namespace braise {
namespace {

constexpr Domain kTrainingShare{.type = Type::kNumber, .minimum = 0, .maximum = 1, .open_minimum = true};

// clang-format off
constexpr DialectKey kElasticKeys[] = {
  {{"elastic_policy.is_elastic", kBool, "false", "Train with the batch and rate of `scale_config`; on Slurm, on as many nodes as it can give"}},
  {{"elastic_policy.min_nodes", kRanks, "1", "The fewest of them"}},
  {{"elastic_policy.max_nodes", kRanks, "", "The most. Unset: `trainer.num_nodes`"}},
  {{"scale_config", kAnything, "", "For each count of nodes, keys to lay over the recipe. They may differ only in the micro-batch"}},
};

constexpr UnusedKeys kElasticUnused[] = {
  {"scaling_timeout graceful_shutdown_timeout faulty_timeout use_graceful_shutdown replica_increment_step", kAnyValue, "For HyperPod's operator"},
};

constexpr UnusedKeys kMisplaced[] = {{"fsdp_config.state_dict_type", kAnyValue, kInternals}};

constexpr DialectKey kLlmftKeys[] = {
  another_name("model_config.model_name_or_path", "model.hf_model_name_or_path"),
  another_name("model_config.lora_checkpoint_file_path", "model.peft.initial_adapter"),
  another_name("model_config.peft_config.peft_type", "model.peft.peft_type"),
  another_name("model_config.peft_config.r", "model.peft.rank"),
  another_name("model_config.peft_config.lora_alpha", "model.peft.alpha"),
  another_name("model_config.peft_config.lora_dropout", "model.peft.dropout"),
  another_name("model_config.peft_config.target_modules", "model.peft.target_modules"),
  another_name("model_config.peft_config.modules_to_save", "model.peft.modules_to_save"),
  another_name("model_config.peft_config.use_dora", "model.peft.use_dora"),
  another_name("model_config.peft_config.use_rslora", "model.peft.use_rslora"),
  {{"model_config.peft_config.exclude_modules", kTexts, "", "As `model.peft.exclude_modules`"}},
  {{"model_config.peft_config.target_parameters", kTexts, "", "The stacks of experts to adapt. Unset: none"}},
  only("model_config.peft_config.bias", kText, "none", "An adapter trains no biases"),
  only("model_config.peft_config.task_type", kText, "CAUSAL_LM", "The model predicts tokens"),
  only("model_config.multimodal", kBool, "false", "Only the text model trains"),
  another_name("datasets.train_data.file_path", "model.data.train_dir"),
  another_name("datasets.val_data.file_path", "model.data.val_dir"),
  another_name("datasets.train_data.limit", "model.data.max_records"),
  only("datasets.data_dir", kAnyValue, "", "The data is named by each `file_path`"),
  {{"datasets.train_val_split_ratio", kTrainingShare, "0.9", "The share that trains, if there is no validation file"}},
  {{"datasets.preprocessor_cfgs", {Type::kList}, "", "Steps that name the columns, turn thinking on or off, and limit the lengths of a preference. A chat longer than `max_len` is cut, even with `SequenceLengthFilter`"}},
};

constexpr UnusedKeys kLlmftUnused[] = {
  {"model_config.attn_implementation model_config.device_map force_rerun datasets.save_intermediate_processing_steps datasets.save_processed_dataset", kAnyValue, kInternals},
  {"model_config.model_save_name datasets.train_data.name datasets.val_data.name", kAnyValue, "A label"},
  {"model_config.generation_cfg", kAnyValue, "Training generates nothing"},
  {"model_config.chat_template_key model_config.apply_chat_template", kAnyValue, "The model's own template is used, or `model.data.chat_template`"},
  {"datasets.val_data.limit", kAnyValue, "`trainer.limit_val_batches` shortens validation"},
  {"datasets.train_val_split_seed", kAnyValue, "The split follows from each record and the run's seed"},
};

constexpr DialectKey kArguments[] = {
  {{"trainer_type", words("sft|dpo"), "sft", "The method"}},
  another_name("train_batch_size", "model.global_batch_size"),
  another_name("micro_train_batch_size", "model.train_batch_size"),
  another_name("max_epochs", "trainer.max_epochs"),
  another_name("max_len", "model.max_context_width"),
  another_name("learning_rate", "model.optim.lr"),
  another_name("lr_warmup_ratio", "model.optim.sched.warmup_ratio"),
  another_name("adam_betas", "model.optim.betas"),
  another_name("seed", "model.seed"),
  another_name("packing_samples", "model.data.packing"),
  another_name("logging_steps", "trainer.log_every_n_steps"),
  another_name("max_ckpt_num", "exp_manager.checkpoint_callback_params.save_top_k"),
  another_name("resume_checkpoint_path", "exp_manager.resume_from_checkpoint"),
  another_name("strategy.fsdp_config.cpu_offload", "model.optim.offload"),
  another_name("strategy.fsdp_config.sharding_strategy", "model.sharding_strategy"),
  {{"max_samples", kPositive, "", "Read only the first so many records"}},
  {{"lr_scheduler", words("cosine|constant|linear"), "cosine", "After the warm-up. The first and the last fall to 0"}},
  {{"weight_decay", kNotNegative, "0", "Decoupled, and not of norms or biases"}},
  {{"l2", kNotNegative, "0", "The same"}},
  {{"gradient_clipping", kBool, "true", "False: no clipping"}},
  {{"gradient_clipping_threshold", kNotNegative, "", "The gradient's largest norm. Unset: `max_norm`"}},
  {{"max_norm", kNotNegative, "1", "The same"}},
  {{"aux_loss_coef", kNotNegative, "0", "The weight of the experts' balance loss"}},
  {{"loss_type", words("sigmoid|ipo"), "sigmoid", "Of DPO"}},
  {{"beta", kPositive, "0.01", "Of DPO"}},
  {{"label_smoothing", {.type = Type::kNumber, .minimum = 0, .maximum = 0.5, .open_maximum = true}, "0", "Of DPO"}},
  {{"nll_loss_coef", kNotNegative, "0", "In DPO, the weight of the chosen answers' cross-entropy"}},
  {{"save_steps", kCountOrMinusOne, "0", "Steps between checkpoints; 0 or -1: an epoch"}},
  {{"eval_steps", kCountOrMinusOne, "0", "Steps between validations; 0 or -1: an epoch"}},
  {{"training_dir", kOutputPath, "", "The run's folder, unless it is SageMaker's own"}},
  only("pretrain_mode", kBool, "false", "Prompts are not learned; give them as plain text for that"),
  only("reference_free", kBool, "false", "DPO has a reference; `simpo` and `orpo` have none"),
  only("M", kCount, "1", "AWS has not said what it means"),
  only("sampling_method", kText, "mc", "AWS has not said what it means"),
};

constexpr UnusedKeys kArgumentsUnused[] = {
  {"gradient_checkpointing gradient_checkpointing_use_reentrant grad_accum_dtype ref_offload ring_attn_size ring_head_stride "
   "ulysses_sequence_parallel_size disable_fast_tokenizer uneven_batch strategy.fsdp_config.auto_wrap_policy strategy.fsdp_config.activation_checkpointing "
   "strategy.fsdp_config.backward_prefetch strategy.fsdp_config.cpu_ram_efficient_loading strategy.fsdp_config.forward_prefetch "
   "strategy.fsdp_config.state_dict_type strategy.fsdp_config.sync_module_states strategy.fsdp_config.use_orig_params", kAnyValue, kInternals},
  {"override_training_dir load_checkpoint", kAnyValue, "A run continues from its own checkpoint; `--fresh` starts over"},
  {"max_ckpt_mem disable_ds_ckpt save_hf_ckpt merge_weights", kAnyValue, "Checkpoints are Braise's, and an adapter is exported both alone and merged"},
  {"use_tensorboard use_wandb log_gpu_memory log_run_time", kAnyValue, "Metrics go to `metrics.jsonl` and TensorBoard"},
  {"trainer_callbacks", kAnyValue, "AWS's metering"},
};
// clang-format on

constexpr const char* kPreprocessorsKey = "training_config.datasets.preprocessor_cfgs";

std::string argument(std::string_view name) {
  return fmt::format("training_config.training_args.{}", name);
}

// What an entry of scale_config says about the result.
ConfigValue without_layout(ConfigValue entry) {
  for (const std::string& key :
       {std::string("trainer"), argument("micro_train_batch_size"), argument("uneven_batch")})
    entry.take(key);
  return entry;
}

void lay_under_overrides(ConfigValue& target, const ConfigValue& values) {
  for (const ConfigValue& value : values.children) {
    ConfigValue* present = target.child(value.key);
    if (present != nullptr && present->is_map() && value.is_map()) {
      lay_under_overrides(*present, value);
    } else if (!is_override(present)) {
      target.set(value.key, value);
    }
  }
}

void apply_elastic_policy(ConfigValue& root, const std::string& cluster_type,
                          std::vector<std::string>& notes) {
  if (lower_case(root.text_at("recipes.elastic_policy.is_elastic")) != "true") return;
  if (const ConfigValue* scales = root.find("recipes.scale_config");
      scales != nullptr && !scales->children.empty()) {
    const ConfigValue shared = without_layout(scales->children.front());
    for (const ConfigValue& entry : scales->children) {
      if (nlohmann::json(without_layout(entry).to_json()) != nlohmann::json(shared.to_json()))
        refuse(
            "{}: scale_config.{} trains otherwise than scale_config.{}, and a run trains the same on any "
            "number of nodes; make them agree",
            entry.origin, entry.key, shared.key);
    }
    lay_under_overrides(*root.child("recipes"), shared);
  }
  if (cluster_type != "slurm")
    return void(notes.emplace_back(
        "elastic_policy.is_elastic varies the nodes only on Slurm; this job has trainer.num_nodes"));
  const auto copy = [&](const std::string& name, const std::string& path) {
    const ConfigValue* count = root.find("recipes.elastic_policy." + name);
    put(root, path, is_unset(count) ? ConfigValue{.scalar = 1} : *count);
  };
  if (!is_unset(root.find("recipes.elastic_policy.max_nodes")))
    copy("max_nodes", "recipes.trainer.num_nodes");
  if (!is_override(root.find("cluster.min_nodes"))) copy("min_nodes", "cluster.min_nodes");
}

void rewrite_llmft(ConfigValue& root, const std::string& cluster_type, std::vector<std::string>& notes) {
  rewrite_fine_tuner_keys(root, cluster_type, notes);
  apply_elastic_policy(root, cluster_type, notes);
}

// One setting of one preprocessing step. False if Braise cannot follow it.
bool translate_step_setting(Settings& settings, const std::string& name, const Json& value) {
  const auto give = [&](const std::string& key, const Json& given) {
    settings.fall_back("model.data." + key, given, kPreprocessorsKey);
    return true;
  };
  const auto name_column = [&](const std::string& role, const Json& column) {
    // The reader finds these by itself, so data with either pair of names serves.
    const char* older = role == "chosen"     ? "pst_completion"
                        : role == "rejected" ? "neg_completion"
                                             : "prompt";
    return column == role || column == older || (column.is_string() && give("columns." + role, column));
  };
  const bool is_count = value.is_number_integer() && value > 0;
  if (value.is_null() || is_among(name, {"type", "column_names", "selected_columns", "tokens_labels",
                                         "chat_template_name", "preference_label_key"}))
    return true;
  if (name == "prompt_key") return name_column("prompt", value);
  if (name == "key_map") {
    const auto is_role = [](const Json& word) { return word == "chosen" || word == "rejected"; };
    // Upstream maps a column to its role. The other way round can mean only one thing too.
    return value.is_object() &&
           std::ranges::all_of(value.get<std::map<std::string, Json>>(), [&](const auto& entry) {
             const auto& [from, to] = entry;
             return is_role(to) ? name_column(to, from) : is_role(from) && name_column(from, to);
           });
  }
  if (is_among(name, {"completion_positive_key", "pst_completion_key"})) return name_column("chosen", value);
  if (is_among(name, {"completion_negative_key", "neg_completion_key"}))
    return name_column("rejected", value);
  if (name == "enable_thinking") return value.is_boolean() && give("chat_template_kwargs", {{name, value}});
  if (name == "max_prompt_length") return is_count && give("max_prompt_tokens", value);
  if (name == "max_completion_length") return is_count && give("max_answer_tokens", value);
  // A filter that is no shorter than a row leaves nothing out.
  if (name == "max_seq_length") return is_count && value >= settings.integer("model.max_context_width");
  return (name == "ignore_prompt_labels" && value == true) ||
         (is_among(name, {"add_special_tokens", "multi_turn"}) && value == false);
}

void translate_preprocessors(Settings& settings) {
  for (const Json& step : settings.value(kPreprocessorsKey)) {
    const Json type = step.is_object() ? step.value("type", Json()) : Json();
    if (!is_among(python_text(type),
                  {"TrainingSFTSampleConverter", "Seq2SeqTokensProcessor", "DropColumns",
                   "TrainingPOSampleConverter", "ApplyChatTemplate", "SelectColumns", "TokenizeSampleDPO",
                   "SequenceLengthFilter", "AddPreferenceLabel", "PreferenceTrainingSampleFilter"}))
      return settings.reject(
          kPreprocessorsKey,
          "has a step of type {}, which Braise does not know; do that to the data first, and remove the step",
          json_text(type));
    for (const auto& [name, value] : step.items()) {
      if (!translate_step_setting(settings, name, value))
        settings.reject(kPreprocessorsKey, "has {}: {} in {}, which Braise cannot follow; remove it", name,
                        json_text(value), python_text(type));
    }
  }
}

void translate_llmft_optimizer(Settings& settings) {
  const auto give = [&](const char* name, const std::string& key, const Json& value) {
    settings.translate(argument(name), "model." + key, value);
  };
  const auto number = [&](const char* name) { return settings.number(argument(name)); };
  const std::string kind = settings.text(argument("lr_scheduler"));
  give("lr_scheduler", "optim.sched.name",
       kind == "cosine"   ? "cosine_with_min_lr"
       : kind == "linear" ? "LinearAnnealingWithWarmUp"
                          : kind);
  settings.fall_back("model.optim.sched.min_lr", 0.0);
  if (number("l2") > 0 && number("weight_decay") > 0 && number("l2") != number("weight_decay"))
    settings.reject(argument("l2"), "and weight_decay are both weight decay, and differ; set one to 0");
  give("weight_decay", "optim.weight_decay", std::max(number("l2"), number("weight_decay")));
  settings.fall_back("model.do_layer_norm_weight_decay", false);
  // Upstream's files have both. The one that was changed is the one that is meant.
  const char* clip = settings.has(argument("gradient_clipping_threshold")) &&
                             (number("gradient_clipping_threshold") != 1 || number("max_norm") == 1)
                         ? "gradient_clipping_threshold"
                         : "max_norm";
  give(clip, "grad_clip", settings.flag(argument("gradient_clipping")) ? number(clip) : 0.0);
  give("aux_loss_coef", "moe_load_balancing", number("aux_loss_coef") > 0 ? "aux_loss" : "none");
  if (number("aux_loss_coef") > 0) give("aux_loss_coef", "moe_aux_loss_coeff", number("aux_loss_coef"));
}

void translate_llmft_dpo(Settings& settings) {
  const bool is_ipo = settings.text(argument("loss_type")) == "ipo";
  settings.translate(argument("trainer_type"), "model.objective.name", is_ipo ? "ipo" : "dpo");
  for (const auto& [own, native] :
       {std::pair("beta", "beta"), {"nll_loss_coef", "nll_weight"}, {"label_smoothing", "label_smoothing"}}) {
    if (is_ipo && std::string_view(own) == "label_smoothing" && settings.number(argument(own)) == 0) continue;
    settings.translate(argument(own), fmt::format("model.objective.{}", native),
                       settings.value(argument(own)));
  }
}

void translate_llmft(Settings& settings) {
  translate_fine_tuner_keys(settings, "training_config.datasets.train_val_split_ratio");
  translate_preprocessors(settings);
  translate_llmft_optimizer(settings);
  if (settings.text(argument("trainer_type")) == "dpo") translate_llmft_dpo(settings);
  const std::string peft = "training_config.model_config.peft_config.";
  if (settings.has("model.peft.rank")) settings.fall_back("model.peft.peft_type", "lora", peft + "r");
  if (settings.has("model.peft.peft_type")) {
    settings.fall_back("model.peft.dropout", 0.0);
    translate_lora_exclusions(settings, peft + "exclude_modules", peft + "target_parameters");
  }
  // The files' own value stands for no limit.
  constexpr double kAllSamples = 1e8;
  if (const std::string key = argument("max_samples");
      settings.has(key) && settings.number(key) < kAllSamples) {
    const auto most = std::max<int64_t>(1, static_cast<int64_t>(settings.number(key)));
    const char* limit = "model.data.max_records";
    settings.replace(limit, settings.has(limit) ? std::min(most, settings.integer(limit)) : most);
  }
  const int64_t saves = settings.integer(argument("save_steps"));
  settings.translate(argument("save_steps"),
                     fmt::format("exp_manager.checkpoint_callback_params.{}",
                                 saves > 0 ? "every_n_train_steps" : "every_epoch"),
                     saves > 0 ? Json(saves) : Json(true));
  const int64_t validations = settings.integer(argument("eval_steps"));
  settings.translate(argument("eval_steps"), "trainer.val_check_interval",
                     validations > 0 ? Json(validations) : Json(1.0));
}

}  // namespace

Dialect llmft_dialect() {
  Dialect dialect{.name = "llmft",
                  .model_type = "llm_finetuning_aws",
                  .devices_give_way = true,
                  .run_folder_key = "training_config.training_args.training_dir",
                  .rewrite = rewrite_llmft,
                  .translate = translate_llmft};
  add_fine_tuner_keys(dialect);
  dialect.add("", kElasticKeys);
  dialect.add_unused(kElasticUnused, "elastic_policy.");
  dialect.add_unused(kMisplaced);
  dialect.add("training_config.", kLlmftKeys);
  dialect.add_unused(kLlmftUnused, "training_config.");
  dialect.add(argument(""), kArguments);
  dialect.add_unused(kArgumentsUnused, argument(""));
  return dialect;
}

}  // namespace braise
