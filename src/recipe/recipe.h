// Loads a recipe and its overrides into a Job and a Workload.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "hydra/overrides.h"
#include "job/choices.h"
#include "recipe/to_workload/workload.h"

namespace braise {

inline constexpr std::string_view kForValidation = " (for validation)";

// How a recipe reaches the model, tokenizer, template and data sets that it names. The caller supplies these,
// since they may download. Each takes a Hub name or a path, and the recipe's access token (or ""), and
// returns an absolute local folder.
struct ModelSource {
  std::function<std::string(const std::string& name, const std::string& token, bool with_weights)>
      model_folder;
  std::function<std::string(const std::string& name, const std::string& token)> tokenizer_folder;
  std::function<std::string(const std::string& name, const std::string& token)> template_folder;
  // Of a split of a Hub data set. The name ends in kForValidation if it is for val_dir.
  std::function<std::string(const std::string& name, const std::string& token)> data_folder;
};

// For each native key that a dialect has another name for, that name.
using Spellings = std::map<std::string, std::string>;

std::string respell_keys(std::string message, const Spellings& spellings);

struct LoadedRecipe {
  // All but model.assets_dir, the tokenizer's ids in model.config, and what preparing the data adds.
  Job job;
  OpenChoices choices;
  Json configuration;                 // As compose_configuration() gives it.
  std::vector<std::string> warnings;  // For the user to read before the run starts.
  bool asks_for_dry_run = false;      // By the key dry_run.
  Spellings spellings;
  std::string results_dir;  // base_results_dir, absolute.
  // env_vars, for the engine's process. It may hold secrets: never write it to a file or a log.
  std::map<std::string, std::string> environment;

  Workload workload;  // Unless its kind is kRecipe, `job` is empty.
  SecretValues secrets;

  // For a plan, or a cluster whose nodes may see other files than we do, `job` may be incomplete:
  bool is_whole = true;                // False in those cases. The weights are then not fetched.
  bool knows_model = false;            // Whether the model's dimensions could be read.
  std::vector<std::string> unchecked;  // Each input that could not be seen from here, and why.

  // Only for Purpose::kPlan.
  bool starts_from_weights = false;
  Instance meant_instance;  // The cluster's, or the one that a local recipe is evidently written for.
};

// Calls `work`, whose warnings and refusal name keys as the recipe's dialect does.
void in_recipe_words(const LoadedRecipe& loaded, const std::function<void()>& work);

enum class Purpose {
  kWorkHere,  // The job must be whole, whatever its cluster.
  kLaunch,    // It may be a custom script. Nodes that do not share our files may see others.
  kDryRun,    // As kLaunch, but any cluster's nodes may see what we do not.
  kPlan,      // The data and the starting weights may be absent, and need not even be named.
};

struct RecipeArguments {
  // RECIPE (a catalog name or a YAML path, or `recipes=NAME`), overrides, and Hydra's --config-path and
  // --config-name.
  std::vector<std::string> words;
  std::vector<Override> values = {};  // Overrides that are typed already. They are applied before `words`.
};

class Secrets;
class Settings;

// Fills the workload of a recipe that AWS's Neuron trainer runs.
using NeuronReader = void (*)(Settings&, const Secrets&, LoadedRecipe&);

// The composed, resolved configuration in the files' own keys, with secrets masked. Needs no data or model.
// Like Hydra it takes any key; `warnings` gets the unknown keys and wrong values that load_recipe() would
// refuse.
Json compose_configuration(const RecipeArguments& arguments, std::vector<std::string>& warnings);

// Refuses with all the mistakes at once, each with its file and line or its override. Writes nothing.
// Without `read_neuron`, a recipe for the Neuron trainer is refused.
LoadedRecipe load_recipe(const RecipeArguments& arguments, const ModelSource& source,
                         Purpose purpose = Purpose::kWorkHere, NeuronReader read_neuron = nullptr);

struct NativeRecipe {
  Json keys;  // As a recipe's file holds them.
  std::vector<std::string> warnings;
};

// The native keys that give the same job, less those that make no difference. Needs no data.
NativeRecipe native_recipe(const RecipeArguments& arguments, const ModelSource& source);

// On a node: the job of a Workload::configuration. Only `job`, `choices`, `configuration` and
// `results_dir` are filled.
LoadedRecipe load_frozen_recipe(const Json& configuration, const ModelSource& source);

// Only what says where a job would run. No recipe need be named.
Workload load_cluster(const RecipeArguments& arguments);

}  // namespace braise
