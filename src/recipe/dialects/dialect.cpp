// Recognises a recipe's dialect, and does the part of translation that follows from its table.
#include "recipe/dialects/dialect.h"

#include <deque>

#include "base/strings.h"
#include "plan/hardware/instances.h"
#include "recipe/settings.h"

namespace braise {
namespace {

void reject_other_values(Settings& settings, const DialectKey& row) {
  const std::string key(row.key.name);
  if (!row.only || !settings.has(key)) return;
  const Json value = settings.value(key);
  const std::vector<std::string> allowed = split(*row.only, '|');
  const auto equals = [&](const std::string& word) {
    return value == word || value == Json::parse(word, nullptr, false);
  };
  if (std::ranges::any_of(allowed, equals)) return;
  settings.reject(key, "is {}, which is not supported. {}; set {}={}", settings.text(key), row.key.meaning,
                  key, allowed.empty() ? "null" : allowed[0]);
}

// Keys hold views of their names, and the dialects are made once.
std::string_view lasting_name(std::string_view prefix, std::string_view name) {
  static std::deque<std::string> names;
  return names.emplace_back(fmt::format("{}{}", prefix, name));
}

// Upstream's recipe for DPO has these keys, and TRL's loss.
void translate_dpo_keys(Settings& settings) {
  const char* key = "model.dpo.enabled";
  if (!settings.flag(key)) return;
  settings.derive("model.objective.name", "dpo", key);
  settings.fall_back("model.objective.nll_weight", 0, key);
  for (const std::string name : {"beta", "label_smoothing"})
    settings.translate("model.dpo." + name, "model.objective." + name, settings.value("model.dpo." + name));
}

}  // namespace

void Dialect::add(std::string_view prefix, std::span<const DialectKey> rows) {
  for (const DialectKey& row : rows) keys.emplace_back(row).key.name = lasting_name(prefix, row.key.name);
}

void Dialect::add_unused(std::span<const UnusedKeys> groups, std::string_view prefix) {
  for (const auto& [names, domain, reason] : groups) {
    for (const std::string& name : split(names, ' '))
      keys.push_back({{lasting_name(prefix, name), domain, "", reason, Effect::kNone}});
  }
}

std::string Dialect::own_name(const std::string& native) const {
  const auto row = std::ranges::find(keys, native, &DialectKey::same_as);
  return row == keys.end() ? native : std::string(row->key.name);
}

std::string Dialect::native_name(const std::string& own) const {
  const auto row = std::ranges::find(keys, own, [](const DialectKey& other) { return other.key.name; });
  return row == keys.end() || row->same_as.empty() ? own : std::string(row->same_as);
}

const std::vector<Dialect>& dialects() {
  static const std::vector<Dialect> all = [] {
    std::vector<Dialect> made;
    for (const auto make : kDialects) made.push_back(make());
    return made;
  }();
  return all;
}

const Dialect& dialect_of(const ConfigValue& root) {
  const std::string type = lower_case(root.text_at("recipes.run.model_type"));
  const auto is_present = [&](const std::string& key) { return root.find("recipes." + key) != nullptr; };
  for (const Dialect& dialect : dialects()) {
    if (!type.empty() && dialect.model_type == type) return dialect;
  }
  for (const Dialect& dialect : dialects()) {
    if (std::ranges::any_of(dialect.marker_keys, is_present)) return dialect;
  }
  return dialects().front();
}

void refuse_closed_recipe(const ConfigValue& root) {
  const auto refuse_if = [&](bool applies, const char* reason) {
    if (applies) refuse("{}: {}", root.child("recipes")->origin, reason);
  };
  const std::string type = lower_case(root.text_at("recipes.run.model_type"));
  refuse_if(type.starts_with("amazon.nova"),
            "this is a recipe for Amazon Nova, whose weights are closed, so only AWS can run it");
  refuse_if(type.starts_with("mtrl"),
            "this is a recipe for multi-turn RL (MTRL), a service that AWS manages; fine-tuning/grpo trains "
            "on single turns");
  refuse_if(root.find("recipes.evaluation") != nullptr || root.find("recipes.llm_as_judge") != nullptr,
            "this is one of AWS's managed evaluations, which trains nothing; `braise eval` scores a model");
  refuse_if(
      type == "hyperpod_checkpointless_nemo",
      "this is a checkpointless recipe, which configures a NeMo script in AWS's image; use fine-tuning/sft, "
      "fine-tuning/lora or training/pretrain, which also recover from a replica");
}

void translate_dialect(Settings& settings) {
  translate_dpo_keys(settings);
  for (const DialectKey& row : settings.dialect().keys) {
    if (!row.same_as.empty()) settings.read_as(std::string(row.key.name), std::string(row.same_as));
    if (!runs_on_trainium(settings)) reject_other_values(settings, row);
  }
  settings.dialect().translate(settings);
}

bool runs_on_trainium(const Settings& settings) {
  if (!settings.dialect().has_neuron_trainer || settings.text("cluster_type") == "local" ||
      settings.is_plan())
    return false;
  const std::optional<Instance> instance = find_instance(settings.text("instance_type"));
  return instance && instance->chip == Chip::kTrainium;
}

}  // namespace braise
