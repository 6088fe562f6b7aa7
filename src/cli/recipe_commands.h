// What the commands that take a RECIPE share: loading it, checking its memory, rehearsing it.
#pragma once

#include <string>
#include <vector>

#include "cli/command.h"
#include "plan/fitting.h"
#include "recipe/recipe.h"

namespace braise {

// `options`, and those that every command with a RECIPE takes.
inline std::vector<Option> with_recipe_options(std::vector<Option> options) {
  options.push_back({"--config-path", "FOLDER", "Compose from the root configuration and groups in FOLDER"});
  options.push_back({"--config-name", "NAME", "The root configuration's file name (default: config)"});
  return options;
}

// What load_recipe() and compose_configuration() take. A recipe at an https address is downloaded.
RecipeArguments recipe_arguments(const Invocation& invocation);

// By --dry-run, or by NEMO_LAUNCHER_DEBUG, which is upstream's switch for the same.
bool is_dry_run(const Invocation& invocation);

// load_recipe() for a command: it downloads what the recipe names, and prints the warnings. Only a launch or
// a dry run fetches the weights.
LoadedRecipe load_for(Purpose purpose, const RecipeArguments& arguments);

// The same for `plan` and rehearsals. Refuses if the model's dimensions cannot be had.
LoadedRecipe load_for_planning(const RecipeArguments& arguments);

// Where `loaded` does not know its model, the job of the recipe's own dimensions, if it gives them.
std::optional<LoadedRecipe> load_by_own_dimensions(const LoadedRecipe& loaded, RecipeArguments arguments);

// The cluster's instance, or the one that a local recipe is evidently written for; otherwise this machine.
Machine machine_to_plan_for(const LoadedRecipe& loaded);

// Ranks without a row compute on padding, so that the run trains the same.
void warn_of_ranks_without_rows(const Job& job);

// The overrides that turn the job into `candidate`.
std::vector<std::string> overrides_for(const Candidate& candidate, const LoadedRecipe& loaded);

// Refuses a job that cannot fit where it is about to run, unless the command has --ignore-memory. A local dry
// run is not checked, since it writes a job for some other machine. It also warns of idle GPUs.
void check_memory(const Invocation& invocation, const RecipeArguments& arguments, const LoadedRecipe& loaded,
                  bool dry_run);

// Trains a miniature of the job in a folder of its own, through a save, a resume and an export, and removes
// that folder unless it fails. Returns what `run --rehearse --json` prints.
Json rehearse(const LoadedRecipe& loaded);

}  // namespace braise
