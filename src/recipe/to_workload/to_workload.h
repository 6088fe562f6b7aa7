// From a recipe or a custom script to a Workload.
#pragma once

#include "recipe/recipe.h"
#include "recipe/secrets.h"
#include "recipe/settings.h"

namespace braise {

// Whether an override sets it to false. A file does not count, since some of upstream's have saving off.
bool is_turned_off(const Settings& settings, const std::string& key);

// Fills the cluster, the variables and the secrets of `loaded`. Call it before the others.
void read_cluster(Settings& settings, const Secrets& secrets, LoadedRecipe& loaded);

// Lists the paths that a recipe names. Those that only the nodes may see are left unchecked.
void read_paths(Settings& settings, Workload& workload);

// Fills the rest of the workload from `loaded.job`, and checks the job against the instance.
void describe_job(Settings& settings, LoadedRecipe& loaded);

// Fills the rest of the workload from training_cfg.
void read_script(Settings& settings, const Secrets& secrets, LoadedRecipe& loaded);

// Adds the paths that readers have given to Settings::check_exists().
void list_checked_inputs(const Settings& settings, Workload& workload);

// On an instance that the recipe lists, turns model.optim.offload on if the job fits only so. Call it once
// the workload has its configuration.
void offload_if_needed(Settings& settings, const Instance& instance, LoadedRecipe& loaded);

// For a local run of a file that was written for a node with more devices.
void use_local_devices(Settings& settings);

// Lists the secrets, and adds the instance's variables. Call it last.
void finish_workload(LoadedRecipe& loaded);

// Reads git.*, for a workload that runs other code than ours.
void read_git(Settings& settings, LoadedRecipe& loaded);

// For Purpose::kPlan: before to_job(), and after describe_job().
void allow_absent_inputs(Settings& settings);
void describe_plan(Settings& settings, LoadedRecipe& loaded);

}  // namespace braise
