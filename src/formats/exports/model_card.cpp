// Lists an export's base, data, settings and figures as Markdown.
#include "formats/exports/model_card.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "formats/adapter_folder.h"
#include "formats/run_names.h"
#include "formats/tokens/token_shards.h"

namespace braise {
namespace {

// Whatever the name holds, it stays text in one cell.
std::string code_span(const std::string& name) {
  std::string text = printable(name);
  std::ranges::replace_if(
      text, [](char letter) { return letter == '`' || letter == '|' || letter == '\n'; }, '_');
  return "`" + text + "`";
}

std::string last_name(const fs::path& path) {
  return (path.has_filename() ? path : path.parent_path()).filename();
}

bool names_hub_model(const ModelSpec& model) {
  const std::string& name = model.source;
  return std::ranges::count(name, '/') == 1 && model.weights_dir.find("/snapshots/") != std::string::npos &&
         !name.starts_with('.') && !name.starts_with('/');
}

// The Hub's model that the card in `folder` names as its base, if Braise wrote that card. Otherwise "".
std::string hub_ancestor(const fs::path& folder) {
  constexpr std::string_view kField = "\nbase_model: ";
  constexpr size_t kLargestCard = size_t{1} << 20;
  const std::string card =
      unless_refused([&] { return read_file(folder / kModelCard, kLargestCard); }).value_or("");
  const size_t field = card.find(kField);
  const size_t end = card.find("\ntags: [braise]\n");
  if (field == std::string::npos || end == std::string::npos || end < field + kField.size()) return "";
  const std::string written = card.substr(field + kField.size(), end - field - kField.size());
  const Json name = unless_refused([&] { return parse_json(written, "the card"); }).value_or(Json());
  return name.is_string() ? name.get<std::string>() : "";
}

// A run's link is named for the run too.
std::string name_of_folder(const fs::path& path) {
  const fs::path folder = path.has_filename() ? path : path.parent_path();
  return folder.filename() == kModelLink ? (folder.parent_path().filename() / kModelLink).string()
                                         : last_name(folder);
}

std::string file_names_of(const std::vector<std::string>& paths) {
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const std::string& path : paths) names.push_back(code_span(last_name(path)));
  return fmt::format("{}", fmt::join(names, ", "));
}

// A figure from one row deserves less trust than one from a thousand. The cache may be gone by now.
std::string size_of(const std::string& shards) {
  const std::optional<int64_t> rows = unless_refused([&] { return TokenShards(shards).rows(); });
  return rows ? fmt::format(" ({})", count_of(*rows, "row")) : "";
}

std::string describe_method(const Job& job) {
  if (!job.lora) return job.model.weights_dir.empty() ? "Pre-training" : "Full fine-tuning";
  const LoraSpec& lora = *job.lora;
  return fmt::format("{}{}, rank {}, alpha {:g}", lora.quantize_base ? "Q" : "", lora.dora ? "DoRA" : "LoRA",
                     lora.rank, static_cast<double>(lora.alpha));
}

// Commands and addresses are the user's own business.
std::string describe_reward(const RewardSpec& reward) {
  std::string text;
  for (const RewardPart& part : reward.parts) {
    text += text.empty() ? "" : " and ";
    text += !part.preset.empty()   ? part.preset
            : part.judge           ? "a judge"
            : part.command.empty() ? "a service"
                                   : "a command";
  }
  return text;
}

std::string describe_objective(const Job& job) {
  const ObjectiveSpec& objective = job.objective;
  std::string text = Json(objective.name);
  if (objective.name != ObjectiveKind::kNextToken) text += fmt::format(", beta {:g}", objective.beta);
  if (objective.nll_weight > 0) text += fmt::format(", NLL weight {:g}", objective.nll_weight);
  if (const auto& grpo = objective.grpo)
    text += fmt::format(", {} samples scored by {}", grpo->samples, describe_reward(grpo->reward));
  if (!job.guide) return text;
  const ModelSpec& guide = job.guide->model;
  return text + ", guided by " + code_span(names_hub_model(guide) ? guide.source : last_name(guide.source));
}

std::string training_table(const Job& job, const Outcome& outcome) {
  const DataSpec& data = job.data;
  std::vector<std::string> train = data.train;
  for (const WeightedCorpus& corpus : data.corpora.value_or(CorporaSpec()).train)
    train.push_back(corpus.prefix);
  const std::string validation =
      !data.validation.empty()  ? file_names_of(data.validation)
      : data.held_out_share > 0 ? fmt::format("about {:g}% of those, held out", 100 * data.held_out_share)
                                : "none";
  const std::pair<const char*, std::string> rows[] = {
      {"Method", describe_method(job)},
      {"Objective", describe_objective(job)},
      {"Training data", data.synthetic ? "random ids" : file_names_of(train) + size_of(data.train_shards)},
      {"Validation data", validation + size_of(data.validation_shards)},
      {"Step", outcome.chosen_by == Monitor::kStep
                   ? format_count(outcome.step)
                   : fmt::format("{}, the best of {} by {}", outcome.step, outcome.last_step,
                                 Json(outcome.chosen_by).get<std::string>())},
      {"Batch", fmt::format("{} of up to {} tokens",
                            count_of(job.batch.global_rows, job.objective.row_noun()), data.row_length)},
      {"Optimizer", fmt::format("{}, weight decay {:g}", Json(job.optimizer.name).get<std::string>(),
                                job.optimizer.weight_decay)},
      {"Learning rate",
       fmt::format("{:g}, {} decay after {} of warm-up", job.schedule.peak,
                   Json(job.schedule.kind).get<std::string>(), count_of(job.schedule.warmup_steps, "step"))},
      {"Precision", job.compute.fp8 ? "fp8" : Json(job.compute.precision).get<std::string>()},
      {"Seed", std::to_string(job.seed)}};
  std::string table = "\n## Training\n\n| Setting | Value |\n|---|---|\n";
  for (const auto& [name, value] : rows) table += fmt::format("| {} | {} |\n", name, value);
  return table;
}

std::string figures_table(const Job& job, const Outcome& outcome) {
  if (!has_held_out_figures(outcome.figures)) return "";
  std::string table = "\n## On the validation data\n\n| Figure | Untuned | This model |\n|---|---|---|\n";
  const auto add = [&](const std::string& title, const char* name) {
    const auto cell = [&](const Json& figures) {
      return figures.contains(name) ? fmt::format("{:.4f}", figures[name].get<double>()) : "-";
    };
    table += fmt::format("| {} | {} | {} |\n", title, cell(outcome.baseline), cell(outcome.figures));
  };
  if (outcome.figures.contains("val_loss")) add("Loss", "val_loss");
  if (outcome.figures.contains("val_accuracy")) add("Preference accuracy", "val_accuracy");
  if (const auto& reward = job.validation.reward; reward && outcome.figures.contains("val_reward")) {
    add(fmt::format("Mean reward ({}) over {}", describe_reward(*reward),
                    count_of(outcome.figures.value("val_records", 0), "record")),
        "val_reward");
  }
  if (outcome.quantized) table += "\nBoth were measured with the base's linear weights in 4 bits.\n";
  return table;
}

// By itself peft takes the base's class, config and stop tokens, and each may be wrong for an adapter.
std::string loading_code(const Job& job) {
  const Architecture& model = job.model.architecture;
  std::string code = fmt::format(
      "import peft\nimport transformers\n\n\ndef load(adapter):\n"
      "    name = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path\n");
  const bool has_own_config = changes_rotation(job.model);
  if (has_own_config)
    code += fmt::format("    config = transformers.AutoConfig.from_pretrained(f\"{{adapter}}/{}\")\n",
                        kBaseConfig);
  code += fmt::format("    base = transformers.AutoModelFor{}.from_pretrained(name{}{})\n",
                      model.vision || !model.wrapper.empty() ? "ImageTextToText" : "CausalLM",
                      has_own_config ? ", config=config" : "",
                      // Its usual attention leaves out the cap on scores, with which the model trained.
                      model.score_cap > 0 ? ", attn_implementation=\"eager\"" : "");
  if (model.vocab != stored_architecture(job.model).vocab)
    code += fmt::format("    base.resize_token_embeddings({})\n", model.vocab);
  if (!job.model.assets_dir.empty())
    code += "    base.generation_config = transformers.GenerationConfig.from_pretrained(adapter)\n";
  return fmt::format(
      "\n## Loading\n\nUse this folder's tokenizer, and:\n\n```python\n{}    return "
      "peft.PeftModel.from_pretrained(base, adapter)\n```\n",
      code);
}

}  // namespace

std::string model_card(const Job& job, const std::optional<Outcome>& outcome, bool is_adapter) {
  const ModelSpec& model = job.model;
  const bool has_base = !model.weights_dir.empty();
  const std::string base = names_hub_model(model) ? model.source : name_of_folder(model.source);
  const std::string ancestor = has_base && !names_hub_model(model) ? hub_ancestor(model.weights_dir) : "";
  std::string card =
      fmt::format("---\nlibrary_name: {}\npipeline_tag: {}\n", is_adapter ? "peft" : "transformers",
                  model.architecture.vision ? "image-text-to-text" : "text-generation");
  // An adapter fits only the very weights that it was trained on.
  if (names_hub_model(model) || (!ancestor.empty() && !is_adapter))
    card += fmt::format("base_model: {}\n", json_text(ancestor.empty() ? base : ancestor));
  card += fmt::format("tags: [braise]\n---\n\n# {}\n\n", code_span(outcome ? job.name : base));
  card += fmt::format("{} {} with Braise, from {}{}.{}\n", is_adapter ? "An adapter" : "A model",
                      outcome ? "trained" : "converted", has_base ? code_span(base) : "random weights",
                      ancestor.empty() ? "" : ", which comes from " + code_span(ancestor),
                      has_base ? " That model's licence applies." : "");
  if (is_adapter) card += loading_code(job);
  return outcome ? card + training_table(job, *outcome) + figures_table(job, *outcome) : card;
}

}  // namespace braise
