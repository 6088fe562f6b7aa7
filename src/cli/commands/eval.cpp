// `braise eval`: prepares validation rows, and has the engine measure a model's loss on them.
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "cli/accuracy.h"
#include "data/prepare.h"
#include "data/tokenized_example.h"

namespace braise {
namespace {

// Other files would hold out other records, some of which the model has learned.
void check_run_has_validation(const SavedModel& model, const fs::path& scratch) {
  const DataSpec& data = model.job.data;
  const bool held_out = data.validation.empty();
  if (data.synthetic || (held_out && !data.corpora && (data.train.empty() || data.held_out_share == 0)))
    refuse("{} has no validation data; name some with --data PATH", display_path(model.folder));
  if (!held_out) return;
  Job again = model.job;
  prepare_data(again, scratch, show_status);
  if (again.data.fingerprint == data.fingerprint) return;
  refuse(
      "the training files of {} have changed, so the records that it held out cannot be found again; name "
      "other "
      "data with --data PATH",
      display_path(model.folder));
}

void print_description(const PreparedData& prepared) {
  for (const std::string& line : describe(prepared)) print_message(line);
}

// Leaves the rows to score in job.data.validation_shards. True if those are the chosen sides of pairs.
bool prepare_rows(SavedModel& model, const Invocation& invocation, const fs::path& scratch) {
  DataSpec& data = model.job.data;
  const bool as_trained =
      std::ranges::none_of(std::array{"--data", "--columns", "--row-length", "--no-packing", "--tokenizer",
                                      "--ignore-fields", "--max-records"},
                           [&](const char* name) { return invocation.has(name); });
  const bool is_held_out = !invocation.has("--data") && data.validation.empty();
  if (is_held_out && model.job.objective.grpo)
    refuse("{} held out prompts, which have no loss; add --reward, or name other data with --data PATH",
           display_path(model.folder));
  if (as_trained && !model.job.objective.grpo && fs::exists(data.validation_shards)) return false;
  if (!is_held_out) model.job.objective = {};

  if (invocation.has("--data")) {
    data.validation = {data_path(invocation)};
    data.weights.clear();
    data.max_records = 0;  // The run's limit was for its own files.
    data.synthetic = false;
    data.corpora.reset();
  }
  check_run_has_validation(model, scratch);
  if (!data.validation.empty()) {
    data.max_records = invocation.integer("--max-records", data.max_records, 1);
    data.train.clear();
    data.corpora.reset();
  }
  if (!model.is_from_training) {
    data.pair_separator = pair_separator(model.job);
    data.template_pairs = data.pair_separator.empty();
  }
  apply_record_options(invocation, data, /*prompts_suffice=*/false);
  data.row_length = invocation.integer("--row-length", data.row_length, 2);
  if (invocation.has("--row-length")) {
    data.truncate = true;
  } else if (!model.is_from_training || !data.truncate) {
    choose_rows_from_data(model.job,
                          {.fits_rows = true, .longest_row = model.job.model.architecture.max_positions},
                          show_status);
  }
  if (invocation.has("--no-packing")) data.packing = false;

  PreparedData prepared = prepare_data(model.job, scratch, show_status);
  clear_status();
  if (data.validation_shards.empty()) {
    refuse("{} had too few records to hold any out; name some data with --data PATH",
           display_path(model.folder));
  }
  // That advice is for training, and would mislead here.
  const bool has_pairs = std::erase_if(prepared.warnings, [](const std::string& warning) {
                           return warning.find(kOnlyChosenIsLearned) != std::string::npos;
                         }) > 0;
  // Named pairs are described when both their sides have been read.
  if (!has_pairs || data.validation.empty()) print_description(prepared);
  for (const std::string& warning : prepared.warnings) print_warning(warning);
  return has_pairs;
}

Json run_evaluation(const Job& job) {
  Json result;
  const auto on_event = [&](const Json& event) {
    if (event["event"] == "eval") result = event;
  };
  show_status("Evaluating");
  run_engine_on(job, {.arguments = {"eval"}, .on_event = on_event});
  if (result.is_null()) fail("the engine ended without a result");
  result.erase("event");
  return result;
}

// Reads the job's validation data again, with both sides. The loss stands even if that fails.
Json compare_sides(Job job, const fs::path& scratch) {
  job.objective = {.name = ObjectiveKind::kSimpo, .beta = 1};
  job.guide.reset();
  job.data.packing = false;
  Json found = Json::object();
  const std::string obstacle = refusal_of([&] {
    if (job.model.architecture.vision) refuse("the model has a vision tower");
    if (!job.data.truncate)
      choose_rows_from_data(job, {.fits_rows = true, .longest_row = job.model.architecture.max_positions},
                            show_status);
    const PreparedData prepared = prepare_data(job, scratch, show_status);
    clear_status();
    print_description(prepared);
    const Json result = run_evaluation(job);
    found = {{"pairs", result.at("pairs")}, {"chosen_likelier", result.at("chosen_likelier")}};
  });
  if (!obstacle.empty()) print_warning("the sides of the pairs are not compared, since " + obstacle);
  return found;
}

std::string describe_loss(const Json& result) {
  const double loss = result["loss"].is_number() ? result["loss"].get<double>() : std::nan("");
  std::string text =
      fmt::format("loss {:.4f}  perplexity {:.2f}  over {} labelled tokens in {}, in {}\n", loss,
                  std::exp(loss), format_count(result.at("labelled_tokens")),
                  count_of(result.at("rows"), "row"), result.at("precision").get<std::string>());
  if (result.contains("pairs")) {
    text += fmt::format("the chosen answer is the likelier, per token, in {:.4f} of {}\n",
                        result["chosen_likelier"].get<double>(), count_of(result["pairs"], "pair"));
  }
  return text;
}

int evaluate(const Invocation& invocation) {
  if (invocation.has("--data") && invocation.options.at("--data").empty()) refuse("--data needs a path");
  const bool scores = invocation.has("--reward");
  for (const char* name :
       {"--compare", "--answers", "--reward-timeout", "--system", "--chat", "--raw", "--samples",
        "--max-new-tokens", "--temperature", "--top-k", "--top-p", "--seed"}) {
    if (!scores && invocation.has(name)) refuse("{} is about answers, so it needs --reward", name);
  }
  SavedModel model = model_of(invocation);
  say_if_quantized(model);
  ValidationSpec& validation = model.job.validation;
  validation.share = 1;
  validation.max_batches = invocation.integer("--max-batches", 0, 1);
  if (!scores) validation.micro_rows = invocation.integer("--batch-size", validation.micro_rows, 1);
  const ScratchFolder scratch;
  if (scores && !invocation.has("--data")) check_run_has_validation(model, scratch.path());
  const Accuracy accuracy = scores ? measure_accuracy(model, invocation) : Accuracy{Json::object()};

  const bool has_only_prompts =
      model.job.objective.grpo && (invocation.has("--data") || !model.job.data.validation.empty());
  // A file that can be answered need not have anything to learn from.
  bool has_chosen_sides = false;
  const std::string obstacle =
      refusal_of([&] { has_chosen_sides = prepare_rows(model, invocation, scratch.path()); });
  if (!scores && !obstacle.empty())
    refuse("{}{}", invocation.has("--data") ? in_option_words(obstacle, invocation) : obstacle,
           has_only_prompts ? "\nPrompts have no loss; to score the model's answers, add --reward" : "");
  Json result = obstacle.empty() ? run_evaluation(model.job) : Json::object();
  // Other records would be held out of pairs than were of their chosen sides.
  if (has_chosen_sides && !model.job.data.validation.empty())
    result.update(compare_sides(model.job, scratch.path()));
  if (has_chosen_sides || result.contains("pairs")) print_message("The loss is that of the chosen answers.");
  const std::string text = obstacle.empty() ? describe_loss(result) : "";
  result["weights"] = model.weights.string();
  result.update(accuracy.fields);
  invocation.print(result, text + accuracy.text);
  return 0;
}

}  // namespace

Command eval_command() {
  return {
      "eval", "RUN_OR_MODEL", fmt::format("Measure a model's loss, and how well it answers\n{}", kModelHelp),
      with_answer_options(
          {{"--data", "PATH",
            "A file, folder, glob or Hub data set (default: all of the run's validation data)"},
           {"--row-length", "N", "Tokens in a row (default: the run's; else 2048, or what the records need)"},
           {"--no-packing", "", "Start a new row for each record"},
           {"--max-batches", "N", "Stop the loss after this many batches"},
           {"--reward", "NAME_OR_COMMAND",
            "Score answers: exact, contains, json, gsm8k, math, choice, a command, a URL or a Lambda's ARN"},
           {"--reward-timeout", "SECONDS", "How long the command may take for its next reply (default 300)"},
           {"--compare", "RUN_OR_MODEL", "Score another model on the same records"},
           {"--answers", "FILE", "Where each answer goes (default: results/answers-TIME.jsonl)"}},
          kScoredAnswers),
      evaluate};
}

}  // namespace braise
