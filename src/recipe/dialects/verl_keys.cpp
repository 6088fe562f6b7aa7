// The keys of verl 0.5 and 0.7 as AWS ships them. GRPO's model and optimizer lie under actor_rollout_ref, and
// those of SFT and DPO at the top.
#include "recipe/dialects/verl.h"
#include "recipe/keys/domains.h"

namespace braise {
namespace {

constexpr Domain kShare{.type = Type::kNumber, .minimum = 0, .maximum = 1};
constexpr Domain kStepsOrEpoch{Type::kInteger, "after_each_epoch", -1, kLargestCount};
constexpr std::string_view kNoOwnCode = "Braise runs no code of verl's";
constexpr std::string_view kNeedsCritic = "GRPO has no critic, and its KL term is in the loss";

// clang-format off
constexpr DialectKey kVerlModel[] = {
  another_name("path", "model.hf_model_name_or_path"),
  another_name("tokenizer_path", "model.data.tokenizer_name"),
  another_name("lora_adapter_path", "model.peft.initial_adapter"),
  {{"lora_rank", kCountOrZero, "0", "0: every weight trains"}},
  {{"lora_alpha", kPositive, "16", "As `model.peft.alpha`"}},
  {{"lora_dropout", kBelowOne, "0", "As `model.peft.dropout`"}},
  {{"target_modules", kTexts, "", "As `model.peft.target_modules`"}},
  {{"exclude_modules", kTexts, "", "As `model.peft.exclude_modules`"}},
  {{"target_parameters", kTexts, "", "The stacks of experts to adapt. Unset: none"}},
  {{"override_config", kAnything, "", "Only `attn_implementation` and Megatron's defaults, which have no effect"}},
  only("custom_chat_template", kAnyValue, "", "Name a file in `model.data.chat_template`"),
  only("hf_config_path", kAnyValue, "", "The model's own `config.json` is used"),
};

constexpr UnusedKeys kVerlModelUnused[] = {
  {"_target_ attn_implementation enable_activation_offload enable_gradient_checkpointing fused_kernel_options tiled_mlp use_fused_kernels "
   "use_liger use_remove_padding use_shm is_saving_checkpoint_in_lora patch_full_model patched_model_path", kAnyValue, kInternals},
  {"lora", kAnyValue, "Only for Megatron's engine, which is refused"},
  {"external_lib trust_remote_code", kAnyValue, kNoOwnCode},
};

constexpr DialectKey kVerlOptimizer[] = {
  another_name("lr", "model.optim.lr"),
  another_name("betas", "model.optim.betas"),
  another_name("weight_decay", "model.optim.weight_decay"),
  {{"clip_grad", kNotNegative, "1", "The gradient's largest norm"}},
  {{"lr_scheduler_type", words("constant|cosine"), "constant", "After the warm-up"}},
  {{"warmup_style", words("constant|cosine"), "", "Its older name, which wins"}},
  {{"lr_warmup_steps", kCountOrMinusOne, "-1", "0 or -1: by the ratio"}},
  {{"lr_warmup_steps_ratio", kBelowOne, "0", "The warm-up's share of the run, rounded down"}},
  {{"min_lr_ratio", kShare, "0", "Where the cosine ends, as a share of `lr`"}},
  only("num_cycles", kPositive, "0.5", "The cosine falls once"),
  only("optimizer", kText, "AdamW|adam", "`model.optim.name` has the other optimizers"),
  only("optimizer_impl", kText, "torch.optim", kNoOwnCode),
  {{"override_optimizer_config", kAnything, "", "`eps` is honoured, and Megatron's settings for memory have no effect"}},
};

constexpr UnusedKeys kVerlOptimizerUnused[] = {
  {"_target_ total_training_steps", kAnyValue, "verl fills it in"},
  {"lr_decay_steps lr_decay_style lr_warmup_init lr_wsd_decay_steps lr_wsd_decay_style min_lr use_checkpoint_opt_param_scheduler "
   "weight_decay_incr_style", kAnyValue, "Only for Megatron's engine, which is refused"},
};

constexpr DialectKey kVerlData[] = {
  another_name("train_files", "model.data.train_dir"),
  another_name("val_files", "model.data.val_dir"),
  another_name("train_batch_size", "model.global_batch_size"),
  another_name("shuffle", "model.data.shuffle"),
  another_name("max_length", "model.max_context_width"),
  another_name("remove_invalid_samples", "model.data.skip_bad_records"),
  {{"seed", {Type::kInteger, "", 0}, "", "As `model.seed`. Unset: the engine's"}},
  {{"train_val_split_ratio", {.type = Type::kNumber, .minimum = 0, .maximum = 1, .open_minimum = true}, "1", "The share that trains, if there is no validation file"}},
  {{"train_max_samples", kCountOrMinusOne, "-1", "Read only the first so many records; -1: all"}},
  {{"val_max_samples", kCountOrMinusOne, "-1", "The records that a GRPO validation answers; -1: all"}},
  {{"truncation", words("error|right|left"), "error", "Of a longer record in DPO. SFT cuts its end, as verl does without padding"}},
  {{"max_prompt_length", kCount, "512", "GRPO leaves out longer prompts"}},
  {{"max_response_length", kCount, "512", "The default of the rollout's `response_length`, which it also sets as an override"}},
  {{"prompt_key", kText, "prompt", "A column"}},
  {{"messages_key", kText, "messages", "A column"}},
  {{"chosen_key", kText, "", "A column. With it, the method is DPO"}},
  {{"rejected_key", kText, "rejected", "A column"}},
  {{"apply_chat_template_kwargs", kAnything, "", "As `model.data.chat_template_kwargs`"}},
  {{"chat_template_kwargs", kAnything, "", "The same"}},
  only("filter_overlong_prompts", kBool, "true", "A longer prompt is left out"),
  only("pad_mode", kText, "no_padding", "Rows are not padded"),
  only("reward_fn_key", kText, "data_source", "That column chooses the reward"),
  only("tokenizer", kAnyValue, "", "Name it in the model's `tokenizer_path`"),
  only("custom_cls.path", kAnyValue, "", kNoOwnCode),
  only("datagen.path", kAnyValue, "", kNoOwnCode),
  only("sampler.class_path", kAnyValue, "", kNoOwnCode),
  only("tool_config_path", kAnyValue, "", "GRPO calls no tools"),
};

constexpr UnusedKeys kVerlDataUnused[] = {
  {"_target_ dataloader_num_workers filter_overlong_prompts_workers max_token_len_per_gpu micro_batch_size_per_gpu use_dynamic_bsz use_shm "
   "val_batch_size validation_shuffle return_full_prompt return_multi_modal_inputs return_raw_chat return_raw_input_ids "
   "ignore_input_ids_mismatch", kAnyValue, kInternals},
  {"auto_convert_format", kAnyValue, "Every shape of record is read"},
  {"split_seed", kAnyValue, "The split follows from each record and the run's seed"},
  {"image_key image_patch_size video_key", kAnyValue, "Only the text model trains"},
  {"trust_remote_code custom_cls.name datagen.name sampler.class_name", kAnyValue, kNoOwnCode},
};

constexpr DialectKey kVerlTrainer[] = {
  another_name("total_epochs", "trainer.max_epochs"),
  another_name("resume_from_path", "exp_manager.resume_from_checkpoint"),
  another_name("project_name", "exp_manager.mlflow_logger_kwargs.experiment_name"),
  another_name("experiment_name", "exp_manager.mlflow_logger_kwargs.run_name"),
  another_name("max_ckpt_to_keep", "exp_manager.checkpoint_callback_params.save_top_k"),
  another_name("max_actor_ckpt_to_keep", "exp_manager.checkpoint_callback_params.save_top_k"),
  {{"nnodes", kRanks, "", "Sets `trainer.num_nodes`, as an override or if the file lacks that"}},
  {{"n_gpus_per_node", kRanks, "", "Sets `trainer.devices` in the same way"}},
  {{"total_training_steps", kCount, "", "The most batches, and the schedule's length"}},
  {{"save_freq", kStepsOrEpoch, "-1", "Batches between checkpoints. -1: Braise's default"}},
  {{"test_freq", kStepsOrEpoch, "-1", "Batches between validations. -1: only at the end"}},
  {{"default_local_dir", kOutputPath, "", "The run's folder, unless it is SageMaker's own"}},
  {{"resume_mode", words("auto|resume_path|disable"), "auto", "`disable` moves an earlier run aside"}},
  {{"loss_type", words("sigmoid|ipo"), "sigmoid", "Of DPO"}},
  {{"beta", kPositive, "0.01", "Of DPO"}},
  {{"label_smoothing", {.type = Type::kNumber, .minimum = 0, .maximum = 0.5, .open_maximum = true}, "0", "Of DPO"}},
  only("reference_free", kBool, "false", "DPO has a reference; `simpo` and `orpo` have none"),
  only("val_only", kBool, "false", "`braise eval` scores a model"),
  only("critic_warmup", kCountOrZero, "0", kNeedsCritic),
  only("use_custom_rollouts", kBool, "false", kNoOwnCode),
  only("early_stopping.enable", kBool, "false", "`exp_manager.create_early_stopping_callback` stops a run early"),
  only("default_hdfs_dir", kAnyValue, "", "`exp_manager.checkpoint_dir` may be in S3"),
};

constexpr UnusedKeys kVerlTrainerUnused[] = {
  {"device", kAnyValue, "`trainer.accelerator` gives the hardware"},
  {"balance_batch del_local_ckpt_after_load esi_redundant_time ray_wait_register_center_timeout use_legacy_worker_impl training_mode "
   "max_critic_ckpt_to_keep", kAnyValue, kInternals},
  {"controller_nsight_options worker_nsight_options npu_profile profile_steps profile_interval", kAnyValue, "verl's profilers; see `run.trace_first_step`"},
  {"logger log_val_generations rollout_data_dir validation_data_dir", kAnyValue, "Metrics go to `metrics.jsonl`, TensorBoard and any `mlflow.tracking_uri`"},
  {"merge_lora_on_final_save", kAnyValue, "An adapter is exported both alone and merged"},
  {"val_before_train", kAnyValue, "The untuned model is always validated"},
  {"custom_rollout early_stopping.min_delta early_stopping.patience", kAnyValue, "Its switch must be off"},
};

constexpr DialectKey kVerlActor[] = {
  {{"ppo_mini_batch_size", kCount, "256", "Prompts in one step. It must divide `data.train_batch_size`"}},
  another_name("ppo_epochs", "model.objective.updates"),
  another_name("clip_ratio_c", "model.objective.dual_clip"),
  {{"clip_ratio", kBelowOne, "0.2", "The default of the next two"}},
  {{"clip_ratio_low", kBelowOne, "", "As `model.objective.clip_low`"}},
  {{"clip_ratio_high", kNotNegative, "", "As `model.objective.clip_high`"}},
  {{"grad_clip", kNotNegative, "", "Wins over the optimizer's `clip_grad`"}},
  {{"use_kl_loss", kBool, "false", "Add the KL term"}},
  {{"kl_loss_coef", kNotNegative, "0.001", "Its weight"}},
  {{"loss_agg_mode", words("token-mean|seq-mean-token-mean"), "token-mean", "The mean is over the whole step, where verl's is over each micro-batch"}},
  {{"strategy", words("fsdp|fsdp2|megatron"), "fsdp", "`megatron` is refused, since its schedule and LoRA differ"}},
  only("kl_loss_type", kText, "low_var_kl|k3", "The KL term is the k3 estimate"),
  only("entropy_coeff", kNotNegative, "0", "The loss has no entropy bonus"),
  only("entropy_advantage", kBool, "false", "Advantages follow from rewards alone"),
  only("shuffle", kBool, "false", "Mini-batches are in the batch's order"),
  only("policy_loss.loss_mode", kText, "vanilla", "`model.objective.variant` has the other losses"),
  only("router_replay.mode", kText, "disabled", "The sampler routes as training does"),
};

constexpr UnusedKeys kVerlActorUnused[] = {
  {"_target_ calculate_entropy checkpoint data_loader_seed entropy_checkpointing entropy_from_logits_with_chunking fsdp_config megatron "
   "load_weight ppo_max_token_len_per_gpu ppo_micro_batch_size ppo_micro_batch_size_per_gpu profiler rollout_n "
   "ulysses_sequence_parallel_size use_dynamic_bsz use_fused_kernels use_remove_padding use_torch_compile", kAnyValue, kInternals},
  {"freeze_vision_tower", kAnyValue, "Only the text model trains"},
  {"entropy_advantage_alpha entropy_advantage_kappa loss_scale_factor tau_neg tau_pos policy_loss._target_ policy_loss.clip_cov_lb "
   "policy_loss.clip_cov_ratio policy_loss.clip_cov_ub policy_loss.kl_cov_ratio policy_loss.ppo_kl_coef router_replay._target_ "
   "router_replay.record_file router_replay.replay_file", kAnyValue, "For a mode that is refused"},
};

constexpr DialectKey kVerlRollout[] = {
  another_name("n", "model.objective.samples"),
  another_name("temperature", "model.objective.temperature"),
  another_name("response_length", "model.objective.max_new_tokens"),
  only("top_p", kPositive, "1", "GRPO samples the whole distribution that it trains"),
  only("top_k", kCountOrMinusOne, "-1|0", "GRPO samples the whole distribution that it trains"),
  only("do_sample", kBool, "true", "GRPO needs answers that differ"),
  only("ignore_eos", kBool, "false", "An answer ends at its stop token"),
  only("quantization", kAnyValue, "", "The model in training is the sampler"),
  only("multi_turn.enable", kBool, "false", "GRPO samples one turn"),
};

constexpr UnusedKeys kVerlRolloutUnused[] = {
  {"_target_ agent calculate_log_probs cudagraph_capture_sizes data_parallel_size disable_log_stats dtype enable_chunked_prefill "
   "enable_prefix_caching enable_rollout_routing_replay enforce_eager engine_kwargs expert_parallel_size free_cache_engine "
   "gpu_memory_utilization layer_name_map layered_summon load_format log_prob_max_token_len_per_gpu log_prob_micro_batch_size "
   "log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz logprobs_mode max_model_len max_num_batched_tokens max_num_seqs "
   "merge_lora_for_inference mode multi_stage_wake_up name over_sample_rate pipeline_model_parallel_size profiler prometheus prompt_length "
   "quantization_config_file skip_dump_dir skip_rollout skip_tokenizer_init tensor_model_parallel_size trace "
   "update_weights_bucket_megabytes", kAnyValue, "For vLLM; the model in training is the sampler"},
  {"val_kwargs", kAnyValue, "Validation answers each prompt once, greedily"},
  {"multi_turn._target_ multi_turn.format multi_turn.interaction_config_path multi_turn.max_assistant_turns multi_turn.max_parallel_calls "
   "multi_turn.max_tool_response_length multi_turn.max_user_turns multi_turn.num_repeat_rollouts multi_turn.tokenization_sanity_check_mode "
   "multi_turn.tool_config_path multi_turn.tool_response_truncate_side multi_turn.use_inference_chat_template", kAnyValue, "Its switch must be off"},
};

constexpr DialectKey kVerlRest[] = {
  {{"engine", kAnything, "", "Of SFT and DPO. `seed` is honoured, Megatron's is refused, and the rest tunes internals"}},
  another_name("algorithm.norm_adv_by_std_in_grpo", "model.objective.scale_rewards"),
  only("algorithm.adv_estimator", kText, "grpo", kNeedsCritic),
  only("algorithm.use_kl_in_reward", kBool, "false", kNeedsCritic),
  only("algorithm.use_pf_ppo", kBool, "false", "Every answer is used once"),
  only("algorithm.rollout_correction.rollout_rs", kAnyValue, "", "The model in training is the sampler"),
  only("algorithm.rollout_correction.rollout_token_veto_threshold", kAnyValue, "", "The model in training is the sampler"),
  only("reward_model.enable", kBool, "false", "A reward model can be served behind `{url: ...}`"),
  only("reward_model.sandbox_fusion.url", kAnyValue, "", "Call the sandbox from `custom_reward_function.path`"),
  only("reward_model.reward_loop_module_path", kAnyValue, "", kNoOwnCode),
  only("reward_manager.module.path", kAnyValue, "", kNoOwnCode),
  {{"reward_model.reward_kwargs", kAnything, "", "With `reward_fn_name: llmj`, the judge's `kwargs`. Otherwise keywords for the reward function"}},
  {{"custom_reward_function.lambda_arn", kText, "", "A Lambda that scores answers"}},
  {{"custom_reward_function.path", kDiskPath, "", "A Python file, which `python3` runs"}},
  {{"custom_reward_function.name", kText, "", "Its function, or else `gsm8k` or `prime_math`. Unset: each record's `data_source` chooses"}},
  {{"custom_reward_function.reward_kwargs", kAnything, "", "Keywords for that function"}},
};

constexpr UnusedKeys kVerlRestUnused[] = {
  {"critic algorithm.gamma algorithm.lam algorithm.kl_ctrl algorithm.kl_penalty algorithm.pf_ppo", kAnyValue, kNeedsCritic},
  {"algorithm.rollout_correction.bypass_mode algorithm.rollout_correction.loss_type algorithm.rollout_correction.rollout_is "
   "algorithm.rollout_correction.rollout_is_batch_normalize algorithm.rollout_correction.rollout_is_threshold "
   "algorithm.rollout_correction.rollout_rs_threshold algorithm.rollout_correction.rollout_rs_threshold_lower", kAnyValue,
   "The model in training is the sampler, so there is no mismatch to correct"},
  {"reward_model.model reward_model.rollout reward_model.megatron reward_model.profiler reward_model.enable_resource_pool "
   "reward_model.forward_max_token_len_per_gpu reward_model.load_weight reward_model.max_length reward_model.micro_batch_size "
   "reward_model.micro_batch_size_per_gpu reward_model.n_gpus_per_node reward_model.nnodes reward_model.nccl_timeout reward_model.strategy "
   "reward_model.ulysses_sequence_parallel_size reward_model.use_dynamic_bsz", kAnyValue, "For a reward model, which is not downloaded"},
  {"algorithm._target_ actor_rollout_ref.ref actor_rollout_ref.hybrid_engine actor_rollout_ref.merge_lora_for_inference "
   "actor_rollout_ref.nccl_timeout actor_rollout_ref.profiler checkpoint profiler global_profiler transfer_queue "
   "reward_model.launch_reward_fn_async reward_model.num_workers reward_model.reward_manager reward_model.reward_loop_class_name "
   "reward_model.reward_loop_source reward_model.use_reward_loop reward_model.sandbox_fusion.max_concurrent "
   "reward_model.sandbox_fusion.memory_limit_mb reward_manager._target_ reward_manager.name reward_manager.source "
   "reward_manager.module._target_ reward_manager.module.name", kAnyValue, kInternals},
  {"ray_init ray_kwargs", kAnyValue, "Braise needs no Ray"},
  {"trainer_callbacks", kAnyValue, "AWS's metering"},
};

constexpr UnusedKeys kRayCluster[] = {{"ray_cluster", kAnyValue, "Braise needs no Ray. An override of `worker_nodes.replicas` sets `trainer.num_nodes`"}};
// clang-format on

}  // namespace

void add_verl_keys(Dialect& dialect) {
  const auto add = [&](const char* block, std::span<const DialectKey> keys,
                       std::span<const UnusedKeys> unused) {
    dialect.add(verl_key(block), keys);
    dialect.add_unused(unused, verl_key(block));
  };
  add_fine_tuner_keys(dialect);
  dialect.add_unused(kRayCluster);
  add("data.", kVerlData, kVerlDataUnused);
  add("trainer.", kVerlTrainer, kVerlTrainerUnused);
  add("model.", kVerlModel, kVerlModelUnused);
  add("optim.", kVerlOptimizer, kVerlOptimizerUnused);
  add("actor_rollout_ref.model.", kVerlModel, kVerlModelUnused);
  add("actor_rollout_ref.actor.optim.", kVerlOptimizer, kVerlOptimizerUnused);
  add("actor_rollout_ref.actor.", kVerlActor, kVerlActorUnused);
  add("actor_rollout_ref.rollout.", kVerlRollout, kVerlRolloutUnused);
  add("", kVerlRest, kVerlRestUnused);
}

}  // namespace braise
