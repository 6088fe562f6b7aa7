// What `eval`, `generate` and `export` share.
#pragma once

#include <vector>

#include "agent/engine.h"
#include "cli/command.h"
#include "runs/saved_model.h"

namespace braise {

inline constexpr const char* kModelHelp =
    "RUN_OR_MODEL is a run's folder, a run's name under ./results, a checkpoint, a model folder, a PEFT "
    "adapter\n"
    "or a Hub name.";

// `own`, then --tokenizer and --base-model, and if the command `computes`, those of the device and the
// layout.
std::vector<Option> with_model_options(std::vector<Option> own, bool computes);

// The model that the command's one word names, with those options applied.
SavedModel model_of(const Invocation& invocation);

// The same for another name. --tokenizer and --base-model are not about that one.
SavedModel other_model(const std::string& name, const Invocation& invocation);

// For messages that name a recipe's keys where a command has options.
std::string with_replacements(
    std::string text, std::initializer_list<std::pair<std::string_view, std::string_view>> replacements);

// A QLoRA run is evaluated on its 4-bit base, and its export is not quantized, so the user is told.
void say_if_quantized(const SavedModel& model);

}  // namespace braise
