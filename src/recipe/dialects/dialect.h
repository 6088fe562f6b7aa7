// A dialect is another trainer's set of recipe keys. Its recipes may hold the native keys too. Translation
// turns its keys into native ones, so the code that builds a Job knows no dialect.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hydra/config_value.h"
#include "job/job.h"
#include "recipe/keys/keys.h"

namespace braise {

class Settings;

// A row that has the name of a native key shadows it. The Job then gets the native default, unless the
// translation gives a value with Settings::replace().
struct DialectKey {
  Key key;                        // Its name is relative to the recipe.
  std::string_view same_as = {};  // The native key that it is another name for, and whose domain it has.
  // If set, the values that are not refused, separated by '|'. Empty: the key must be unset.
  std::optional<std::string_view> only = {};
};

constexpr DialectKey another_name(std::string_view name, std::string_view native) {
  return {.key = {name, {Type::kAnyValue}}, .same_as = native};
}

constexpr DialectKey only(std::string_view name, Domain domain, std::string_view values,
                          std::string_view why) {
  return {.key = {name, domain, "", why}, .only = values};
}

// Keys that are accepted without effect, for one reason.
struct UnusedKeys {
  std::string_view names;  // Separated by spaces.
  Domain domain;
  std::string_view reason;
};

// A variable of upstream's launcher scripts, and the key that it fills if that is unset.
struct LauncherVariable {
  const char* name;
  const char* key;
};

// Whatever is left at its default here does nothing.
struct Dialect {
  std::string_view name;                      // For messages and the key reference.
  std::string_view model_type;                // The run.model_type that selects it.
  std::vector<std::string> marker_keys = {};  // Any of these selects it if run.model_type selects none.
  std::vector<DialectKey> keys = {};
  std::vector<LauncherVariable> variables = {};
  std::string_view instance_type = {};  // The default of run.instance_type.
  bool counts_batch_by_rank = false;  // Without a global batch size, each rank adds a micro-batch to a step.
  bool has_neuron_trainer = false;    // On a Trainium instance, AWS's trainer runs its recipes.
  bool devices_give_way = false;  // Its files' device count is only that of the node they were written for.
  std::string_view run_folder_key = {};  // Its own key for exp_manager.exp_dir, which `rewrite` applies.
  // Changes the configuration before it is resolved, for what decides the run's folder or its nodes.
  void (*rewrite)(ConfigValue& root, const std::string& cluster_type,
                  std::vector<std::string>& notes) = nullptr;
  // Sets native keys from its own and from its trainer's defaults. The another_name() rows are applied first.
  void (*translate)(Settings&) = [](Settings&) {};
  // For what no native key can say. It runs once the job has its model.
  void (*finish)(Settings&, Job&) = [](Settings&, Job&) {};

  // The names are relative to `prefix`, which is empty or ends with a dot.
  void add(std::string_view prefix, std::span<const DialectKey> rows);
  void add_unused(std::span<const UnusedKeys> groups, std::string_view prefix = "");
  // These follow an another_name() row either way. A key that has none stays as it is.
  std::string own_name(const std::string& native) const;
  std::string native_name(const std::string& own) const;
};

Dialect native_dialect();
Dialect hugging_face_dialect();
Dialect megatron_dialect();
Dialect trainium_dialect();
Dialect llmft_dialect();
Dialect verl_dialect();
inline constexpr Dialect (*kDialects[])() = {native_dialect,   hugging_face_dialect, megatron_dialect,
                                             trainium_dialect, llmft_dialect,        verl_dialect};

// Those of kDialects. The first is for a recipe that selects none.
const std::vector<Dialect>& dialects();
const Dialect& dialect_of(const ConfigValue& root);

// Refuses those of upstream's recipes that only AWS's own services or images can run.
void refuse_closed_recipe(const ConfigValue& root);

void translate_dialect(Settings& settings);

// Whether AWS's Neuron trainer runs this recipe, and not Braise's engine. A plan is always of the engine.
bool runs_on_trainium(const Settings& settings);

}  // namespace braise
