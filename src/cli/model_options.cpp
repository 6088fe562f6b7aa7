// Finds the model that a command names, and applies the shared options to its job.
#include "cli/model_options.h"

#include "base/error.h"
#include "base/terminal.h"
#include "data/vocabulary/job_tokenizer.h"
#include "hub/hub.h"
#include "job/parallel/layout.h"

namespace braise {
namespace {

void apply_device_options(const Invocation& invocation, Job& job) {
  if (invocation.has("--accelerator"))
    job.compute.accelerator =
        Json(invocation.choice("--accelerator", {"auto", "cpu", "gpu"})).get<Accelerator>();
  if (invocation.has("--precision"))
    job.compute.precision = Json(invocation.choice("--precision", {"fp32", "bf16"})).get<Precision>();
  constexpr int64_t kMostOnAMachine = 256;
  const auto degree = [&](const char* name, int64_t fallback) {
    const int64_t value = invocation.integer(name, fallback, 1);
    if (value > kMostOnAMachine) refuse("{} would be {}, and the limit is {}", name, value, kMostOnAMachine);
    return value;
  };
  ParallelSpec& layout = job.parallel;
  // A decoding step has too few tokens to divide.
  layout = {.pipeline = degree("--pipeline-parallel", 1),
            .tensor = degree("--tensor-parallel", 1),
            .sequence_parallel = false,
            .shard_degree = degree("--shard-degree", 1)};
  layout.devices = degree("--devices", layout.pipeline * layout.tensor * layout.shard_degree);
  Problems problems;
  check_layout(job, problems);
  if (problems.empty()) return;
  refuse("{}", with_replacements(problems.messages().front(),
                                 {{"model.tensor_model_parallel_degree", "--tensor-parallel"},
                                  {"model.pipeline_model_parallel_degree", "--pipeline-parallel"},
                                  {"model.shard_degree", "--shard-degree"},
                                  {"trainer.num_nodes x trainer.devices", "--devices"}}));
}

}  // namespace

std::string with_replacements(
    std::string text, std::initializer_list<std::pair<std::string_view, std::string_view>> replacements) {
  for (const auto& [old, wanted] : replacements) {
    for (size_t at = text.find(old); at != std::string::npos; at = text.find(old, at + wanted.size()))
      text.replace(at, old.size(), wanted);
  }
  return text;
}

std::vector<Option> with_model_options(std::vector<Option> own, bool computes) {
  own.push_back({"--tokenizer", "NAME", "A folder, a Hub name or `bytes`, instead of the model's own"});
  own.push_back({"--base-model", "NAME", "The base of an adapter or a LoRA run, if it has moved"});
  if (computes) {
    own.push_back({"--accelerator", "KIND", "auto, cpu or gpu"});
    own.push_back(
        {"--precision", "KIND", "fp32 or bf16 (default: the run's; else bf16 on a GPU, fp32 on a CPU)"});
    own.push_back(
        {"--devices", "N", "Use N GPUs or processes of this machine (default: as many as split one copy)"});
    own.push_back({"--tensor-parallel", "N", "Split each layer among N of them"});
    own.push_back({"--pipeline-parallel", "N", "Divide the layers among N of them"});
    own.push_back({"--shard-degree", "N", "Let N copies share their weights, and gather them for each pass"});
  }
  return own;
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
  apply_device_options(invocation, job);
  if (invocation.has("--tokenizer")) {
    const std::string& name = invocation.options.at("--tokenizer");
    job.data.tokenizer =
        name == "bytes" ? name : find_model(name, ModelFiles::kTokenizer, "", show_status).string();
    clear_status();
    check_tokenizer_belongs(job);
  }
  return model;
}

SavedModel other_model(const std::string& name, const Invocation& invocation) {
  SavedModel model = find_saved_model(name, "");
  apply_device_options(invocation, model.job);
  return model;
}

void say_if_quantized(const SavedModel& model) {
  if (model.job.lora && model.job.lora->quantize_base)
    print_message("Using the 4-bit base that training saw; to try the export, name the run's `model` folder");
}

}  // namespace braise
