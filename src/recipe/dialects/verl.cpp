// The verl dialect: its rules for SFT, DPO and GRPO, in native keys.
#include "recipe/dialects/verl.h"

#include "base/strings.h"
#include "recipe/keys/domains.h"
#include "recipe/settings.h"

namespace braise {
namespace {

class VerlTranslation {
 public:
  explicit VerlTranslation(Settings& settings)
      : settings_(settings),
        samples_(is_present("actor_rollout_ref")),
        model_(samples_ ? "actor_rollout_ref.model." : "model."),
        optimizer_(samples_ ? "actor_rollout_ref.actor.optim." : "optim.") {}

  void run() {
    for (const char* block : {"model", "optim"}) {
      if (samples_ && is_present(block))
        settings_.problems().add("{} is for SFT and DPO; GRPO reads those under actor_rollout_ref",
                                 settings_.where(verl_key(block)));
    }
    give(model_ + "path", kModelKey, nullptr);
    translate_fine_tuner_keys(settings_, verl_key("data.train_val_split_ratio"));
    if (samples_) {
      grpo();
    } else if (has("data.chosen_key")) {
      dpo();
    } else {
      name_column("messages");
    }
    data();
    adapter();
    optimizer();
    schedule();
    saving();
  }

 private:
  bool is_present(const std::string& name) const { return settings_.find(verl_key(name)) != nullptr; }
  bool has(const std::string& name) const { return settings_.has(verl_key(name)); }
  Json value(const std::string& name) const { return settings_.value(verl_key(name)); }
  int64_t count(const std::string& name) const { return settings_.integer(verl_key(name)); }
  void give(const std::string& name, const std::string& key, const Json& given) {
    settings_.translate(verl_key(name), key, given);
  }
  // For a key in other units or words, about which advice must stay in the native ones.
  void derive(const std::string& name, const std::string& key, const Json& given) {
    if (!given.is_null()) settings_.fall_back(key, given, verl_key(name));
  }
  void pass(const std::string& name, const std::string& key) { give(name, key, value(name)); }

  void name_column(const std::string& role) {
    const std::string name = fmt::format("data.{}_key", role);
    give(name, "model.data.columns." + role, value(name) == role ? Json() : value(name));
  }

  void dpo() {
    const bool is_ipo = value("trainer.loss_type") == "ipo";
    give("trainer.loss_type", "model.objective.name", is_ipo ? "ipo" : "dpo");
    pass("trainer.beta", "model.objective.beta");
    if (value("trainer.label_smoothing") != 0)
      pass("trainer.label_smoothing", "model.objective.label_smoothing");
    settings_.fall_back("model.objective.nll_weight", 0);
    for (const char* role : {"prompt", "chosen", "rejected"}) name_column(role);
    settings_.fall_back("model.data.truncate", value("data.truncation") != "error",
                        verl_key("data.truncation"));
    derive("data.truncation", "model.data.cut_prompt_first", value("data.truncation") == "left");
  }

  void grpo() {
    const std::string actor = "actor_rollout_ref.actor.";
    const std::string objective = "model.objective.";
    settings_.fall_back(objective + "name", "grpo");
    settings_.fall_back(objective + "variant", "verl");
    name_column("prompt");
    pass("data.max_response_length", objective + "max_new_tokens");
    pass("data.max_prompt_length", "model.data.max_prompt_tokens");
    derive("data.max_prompt_length", "model.max_context_width",
           count("data.max_prompt_length") + settings_.integer(objective + "max_new_tokens"));
    for (const std::string side : {"low", "high"}) {
      const std::string own = fmt::format("{}clip_ratio_{}", actor, side);
      pass(has(own) ? own : actor + "clip_ratio", fmt::format("{}clip_{}", objective, side));
    }
    give(actor + "kl_loss_coef", objective + "beta",
         value(actor + "use_kl_loss") == true ? value(actor + "kl_loss_coef") : Json(0));
    give(actor + "loss_agg_mode", objective + "loss_mean",
         value(actor + "loss_agg_mode") == "token-mean" ? "token" : "answer");
    // verl scores with the adapter off, where the native reference would have the initial one.
    if (settings_.has(kAdapterKey) && settings_.number(objective + "beta") > 0)
      give(model_ + "path", kReferenceKey, settings_.value(kModelKey));

    const std::string mini = actor + "ppo_mini_batch_size";
    settings_.fall_back("model.global_batch_size", count(mini));
    const int64_t prompts = settings_.integer("model.global_batch_size");
    if (prompts % count(mini) != 0 && !settings_.has(objective + "mini_batches"))
      settings_.reject(verl_key(mini),
                       "is {}, which does not divide model.global_batch_size ({}); change one of the two",
                       count(mini), prompts);
    settings_.fall_back(objective + "mini_batches", std::max<int64_t>(1, prompts / count(mini)),
                        verl_key(mini));
    steps_per_batch_ =
        settings_.integer(objective + "mini_batches") * settings_.integer(objective + "updates");
    settings_.fall_back("model.optim.sched.by_batch", true);

    const int64_t answers = count("data.val_max_samples");
    give("data.val_max_samples", "trainer.limit_val_answers",
         answers > 0 ? answers : static_cast<int64_t>(kLargestCount));
    // verl ships its last step.
    settings_.fall_back("exp_manager.checkpoint_callback_params.monitor", "step");
    translate_verl_reward(settings_);
  }

  void data() {
    const Json engine_seed = value_at(value("engine"), "seed");
    give("data.seed", "model.seed",
         has("data.seed") || !engine_seed.is_number_integer() ? value("data.seed") : engine_seed);
    if (count("data.train_max_samples") > 0) pass("data.train_max_samples", "model.data.max_records");
    const char* name = value("data.chat_template_kwargs").empty() ? "data.apply_chat_template_kwargs"
                                                                  : "data.chat_template_kwargs";
    Json variables = Json::object();
    for (const char* each : {"data.apply_chat_template_kwargs", "data.chat_template_kwargs"}) {
      if (has(each)) variables.update(value(each));
    }
    if (variables.erase("reasoning_effot") > 0)
      settings_.warn(verl_key(name),
                     "has reasoning_effot, which no template reads; reasoning_effort may be meant");
    give(name, "model.data.chat_template_kwargs", variables.empty() ? Json() : variables);
  }

  void adapter() {
    const Json changes = value(model_ + "override_config");
    for (const auto& [name, change] : changes.items()) {
      if (name != "attn_implementation" && !change.empty() && change != Json{{"freeze_moe_router", false}})
        settings_.reject(verl_key(model_ + "override_config"),
                         "has {}; change a copy of the model's config.json instead", name);
    }
    if (count(model_ + "lora_rank") == 0 && !settings_.has(kAdapterKey)) return;
    derive(model_ + "lora_rank", "model.peft.peft_type", "lora");
    pass(model_ + "lora_dropout", "model.peft.dropout");
    // As in verl, an initial adapter has its own settings.
    if (settings_.has(kAdapterKey)) return;
    pass(model_ + "lora_rank", "model.peft.rank");
    pass(model_ + "lora_alpha", "model.peft.alpha");
    pass(model_ + "target_modules", "model.peft.target_modules");
    translate_lora_exclusions(settings_, verl_key(model_ + "exclude_modules"),
                              verl_key(model_ + "target_parameters"));
  }

  void optimizer() {
    const char* own_clip = "actor_rollout_ref.actor.grad_clip";
    // Upstream's files have both. The one that was changed is the one that is meant.
    const bool by_actor = has(own_clip) && (value(own_clip) != 1 || value(optimizer_ + "clip_grad") == 1);
    pass(by_actor ? own_clip : optimizer_ + "clip_grad", "model.grad_clip");
    give(optimizer_ + "lr", "model.optim.lr", samples_ ? 1e-6 : 1e-3);
    settings_.fall_back("model.optim.betas", Json::array({0.9, 0.999}));
    const std::string more = optimizer_ + "override_optimizer_config";
    const Json changes = value(more);
    for (const auto& [name, change] : changes.items()) {
      if (name == "eps" && change.is_number() && change > 0) {
        give(more, "model.optim.eps", change);
      } else if (name.find("optimizer") == std::string::npos) {
        settings_.reject(verl_key(more), "has {}: {}, which Braise cannot follow; remove it", name,
                         json_text(change));
      }
    }
    settings_.fall_back("model.sharding_strategy", "full_shard");
    settings_.fall_back("model.train_batch_size", 1);
    settings_.fall_back("model.moe_load_balancing", "none");
  }

  void schedule() {
    const std::string kind =
        optimizer_ + (has(optimizer_ + "warmup_style") ? "warmup_style" : "lr_scheduler_type");
    derive(kind, "model.optim.sched.name", value(kind) == "cosine" ? "cosine_with_min_lr" : "constant");
    derive(optimizer_ + "min_lr_ratio", "model.optim.sched.min_lr",
           value(optimizer_ + "min_lr_ratio").get<double>() * settings_.number("model.optim.lr"));
    if (const int64_t batches = count(optimizer_ + "lr_warmup_steps"); batches > 0) {
      derive(optimizer_ + "lr_warmup_steps", "model.optim.sched.warmup_steps", batches * steps_per_batch_);
    } else {
      pass(optimizer_ + "lr_warmup_steps_ratio", "model.optim.sched.warmup_ratio");
    }
    if (const char* name = "trainer.total_training_steps"; has(name)) {
      for (const char* key : {"trainer.max_steps", "model.lr_decay_iters"})
        derive(name, key, count(name) * steps_per_batch_);
    }
  }

  void saving() {
    const std::string saves = "exp_manager.checkpoint_callback_params.";
    const auto in_steps = [&](const char* name) {
      return count(name) > 0 ? Json(count(name) * steps_per_batch_) : Json();
    };
    const bool by_epoch = value("trainer.save_freq").is_string();
    derive("trainer.save_freq", saves + (by_epoch ? "every_epoch" : "every_n_train_steps"),
           by_epoch ? Json(true) : in_steps("trainer.save_freq"));
    derive("trainer.test_freq", "trainer.val_check_interval",
           value("trainer.test_freq").is_string() ? Json(1.0) : in_steps("trainer.test_freq"));
    if (value("trainer.resume_mode") == "disable")
      derive("trainer.resume_mode", "exp_manager.resume_if_exists", false);
  }

  Settings& settings_;
  bool samples_;       // The method is GRPO.
  std::string model_;  // The blocks that this method reads.
  std::string optimizer_;
  int64_t steps_per_batch_ = 1;  // verl counts batches where Braise counts the optimizer's steps.
};

// Most files say some things twice, and an override of either is meant to count. Some say them only in verl's
// own keys.
void rewrite_verl(ConfigValue& root, const std::string& cluster_type, std::vector<std::string>& notes) {
  for (const auto& [own, key] : {std::pair("trainer.nnodes", "recipes.trainer.num_nodes"),
                                 {"trainer.n_gpus_per_node", "recipes.trainer.devices"}}) {
    const ConfigValue* given = root.find("recipes." + verl_key(own));
    if (!is_unset(given) && root.find(key) == nullptr) put(root, key, *given);
  }
  rewrite_fine_tuner_keys(root, cluster_type, notes);
  const std::pair<std::string, std::string> repeats[] = {
      {"ray_cluster.worker_nodes.replicas", "trainer.num_nodes"},
      {verl_key("trainer.nnodes"), "trainer.num_nodes"},
      {verl_key("trainer.n_gpus_per_node"), "trainer.devices"},
      {verl_key("data.max_response_length"), verl_key("actor_rollout_ref.rollout.response_length")}};
  for (const auto& [repeat, key] : repeats) {
    const ConfigValue* given = root.find("recipes." + repeat);
    const ConfigValue* written = root.find("recipes." + key);
    if (is_override(given) && !given->is_null() && !is_override(written) &&
        (written != nullptr || key.starts_with("trainer.")))
      put(root, "recipes." + key, *given);
  }
}

// It waits for the model, since upstream uses Megatron only for a family whose refusal says more.
void reject_megatron(Settings& settings, Job& /*job*/) {
  const std::string strategy = verl_key("actor_rollout_ref.actor.strategy");
  const std::string engine = verl_key("engine");
  const bool by_engine =
      json_text(value_at(settings.value(engine), "_target_")).find("Mcore") != std::string::npos ||
      value_at(settings.value(engine), "strategy") == "megatron";
  if (by_engine || settings.text(strategy) == "megatron")
    settings.reject(
        by_engine ? engine : strategy,
        "is Megatron's, whose schedule and LoRA differ from those of FSDP; start from a recipe for FSDP");
}

}  // namespace

Dialect verl_dialect() {
  Dialect dialect{.name = "verl",
                  .model_type = "verl",
                  .devices_give_way = true,
                  .run_folder_key = "training_config.trainer.default_local_dir",
                  .rewrite = rewrite_verl,
                  .translate = [](Settings& settings) { VerlTranslation(settings).run(); },
                  .finish = reject_megatron};
  add_verl_keys(dialect);
  return dialect;
}

}  // namespace braise
