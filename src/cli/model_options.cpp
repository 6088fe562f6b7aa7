#include "cli/model_options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/terminal.h"
#include "data/hub.h"

namespace braise {

std::vector<Option> with_model_options(std::vector<Option> own, bool computes) {
  own.push_back({"--tokenizer", "NAME", "A folder, a Hub name or `bytes`, instead of the model's own"});
  own.push_back({"--base-model", "NAME", "The base of an adapter or a LoRA run, if it has moved"});
  if (computes) {
    own.push_back({"--accelerator", "KIND", "auto, cpu or gpu"});
    own.push_back(
        {"--precision", "KIND", "fp32 or bf16 (default: the run's; else bf16 on a GPU, fp32 on a CPU)"});
  }
  return own;
}

size_t choice_of(const Invocation& invocation, const std::string& name,
                 const std::vector<std::string>& choices) {
  const std::string& value = invocation.options.at(name);
  const auto found = std::ranges::find(choices, value);
  if (found == choices.end()) refuse("{} must be {}, not '{}'", name, fmt::join(choices, " or "), value);
  return found - choices.begin();
}

SavedModel model_of(const Invocation& invocation) {
  if (invocation.words.empty() || invocation.words.front().empty())
    refuse("name a run or a model. {}", kModelHelp);
  if (invocation.words.size() > 1) {
    refuse(
        "one run or model is expected, and {} words were given; this command takes options, not overrides "
        "(see --help)",
        invocation.words.size());
  }
  SavedModel model = find_saved_model(invocation.words.front(), invocation.text("--base-model", ""));
  Job& job = model.job;
  if (invocation.has("--accelerator")) {
    constexpr std::array kKinds = {Accelerator::kAuto, Accelerator::kCpu, Accelerator::kGpu};
    job.compute.accelerator = kKinds[choice_of(invocation, "--accelerator", {"auto", "cpu", "gpu"})];
  }
  if (invocation.has("--precision")) {
    constexpr std::array kKinds = {Precision::kFloat32, Precision::kBFloat16};
    job.compute.precision = kKinds[choice_of(invocation, "--precision", {"fp32", "bf16"})];
  }
  if (invocation.has("--tokenizer")) {
    const std::string& name = invocation.options.at("--tokenizer");
    job.data.tokenizer =
        name == "bytes" ? name : find_model(name, ModelFiles::kTokenizer, "", show_status).string();
    clear_status();
  }
  return model;
}

}  // namespace braise
