// What the dialects of HyperPod's second generation, llmft and verl, have in common.
#pragma once

#include "recipe/dialects/dialect.h"

namespace braise {

// For keys that tune only how AWS's trainer computes.
inline constexpr std::string_view kInternals = "Tunes the other trainer's internals; the result is the same";

void add_fine_tuner_keys(Dialect& dialect);

// Whether the recipe's instance_types has the one in use, on which upstream says that it runs.
bool is_on_listed_instance(const ConfigValue& root);

// The run's folder follows the dialect's key for it, unless that is unset or the folder is SageMaker's own.
// On a listed instance, the file's count of GPUs gives way to what a node has.
void rewrite_fine_tuner_keys(ConfigValue& root, const std::string& cluster_type,
                             std::vector<std::string>& notes);

// The starting weights, MLflow, and the share that is held out, from the share `ratio_key` that trains.
void translate_fine_tuner_keys(Settings& settings, const std::string& ratio_key);

// peft's "all-linear" takes no stack of experts, unless `parameters_key` names them. Both keys may be unset.
void translate_lora_exclusions(Settings& settings, const std::string& exclude_key,
                               const std::string& parameters_key);

}  // namespace braise
