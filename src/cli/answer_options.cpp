// Reads the options of prompts and sampling, and drives the engine through a list of questions.
#include "cli/answer_options.h"

#include "base/strings.h"
#include "base/terminal.h"
#include "hub/hub.h"
#include "recipe/buckets.h"

namespace braise {
namespace {

constexpr int64_t kMostSamples = 4096;
constexpr const char* kColumnForms =
    "text=NAME, messages=NAME, prompt=NAME,completion=NAME or prompt=NAME,chosen=NAME,rejected=NAME";
constexpr auto kBetweenLooks = std::chrono::milliseconds(20);

ColumnNames parse_columns(const std::string& text, bool prompts_suffice) {
  ColumnNames columns;
  for (const std::string& pair : split(text, ',')) {
    if (pair.empty()) continue;
    const size_t equals = pair.find('=');
    columns[pair.substr(0, equals)] = equals == std::string::npos ? "" : pair.substr(equals + 1);
  }
  const auto named = [&](const char* role) { return columns.contains(role) && !columns[role].empty(); };
  const bool single =
      columns.size() == 1 && (named("text") || named("messages") || (prompts_suffice && named("prompt")));
  const bool pair = columns.size() == 2 && named("prompt") && named("completion");
  const bool sides = named("chosen") && named("rejected") && columns.size() == (named("prompt") ? 3 : 2);
  if (!columns.empty() && !single && !pair && !sides)
    refuse("--columns must be {}, not '{}'", kColumnForms, text);
  return columns;
}

}  // namespace

std::vector<Option> with_answer_options(std::vector<Option> own, const AnswerSettings& usual) {
  const std::vector<Option> shared = {
      {"--columns", "ROLE=NAME,...", kColumnForms},
      {"--ignore-fields", "NAME,...", "Fields of the records that the model need not see"},
      {"--max-records", "N", "Read only the first N records"},
      {"--system", "TEXT", "A system message for the chat template"},
      {"--chat", "", "Use the chat template (the default, unless the run was on plain text)"},
      {"--raw", "", "Continue the prompt as plain text"},
      {"--samples", "N", "Answers to each prompt (default 1)"},
      {"--max-new-tokens", "N",
       fmt::format("Stop after this many tokens (default {})", usual.max_new_tokens)},
      {"--temperature", "T",
       fmt::format("0 always takes the likeliest token (default {})",
                   usual.temperature == 0
                       ? "0"
                       : fmt::format("for an answer: the model's own; else {:g}", usual.temperature))},
      {"--top-k", "K", "Draw from the K likeliest tokens (default 0: all)"},
      {"--top-p", "P", "Draw from the likeliest tokens that add up to P (default 1)"},
      {"--seed", "N", "The same seed gives the same text (default 0)"},
      {"--batch-size", "N", "Rows or answers computed at once"}};
  own.insert(own.end(), shared.begin(), shared.end());
  return with_model_options(std::move(own), /*computes=*/true);
}

AnswerSettings answer_settings(const Invocation& invocation, AnswerSettings usual) {
  usual.samples = invocation.integer("--samples", usual.samples, 1);
  if (usual.samples > kMostSamples)
    refuse("--samples is {}, and the limit is {}", usual.samples, kMostSamples);
  usual.max_new_tokens =
      std::min<int64_t>(invocation.integer("--max-new-tokens", usual.max_new_tokens, 1), INT32_MAX);
  usual.temperature = invocation.number("--temperature", usual.temperature, 0);
  usual.top_k = invocation.integer("--top-k", usual.top_k, 0);
  usual.top_p = invocation.number("--top-p", usual.top_p, 0);
  if (usual.top_p == 0 || usual.top_p > 1)
    refuse("--top-p must be above 0 and at most 1, not {}", usual.top_p);
  usual.seed = invocation.integer("--seed", usual.seed, 0);
  usual.batch_size = invocation.integer("--batch-size", usual.batch_size, 1);
  if (invocation.has("--raw") && (invocation.has("--chat") || invocation.has("--system")))
    refuse("--raw leaves out the chat template, so it cannot go with --chat or --system");
  return usual;
}

Respondent respondent_of(const SavedModel& model, const Invocation& invocation) {
  const bool is_chosen = invocation.has("--raw") || invocation.has("--chat");
  Respondent respondent(
      model, is_chosen ? std::optional(invocation.has("--chat")) : std::nullopt,
      invocation.has("--system") ? std::optional(invocation.options.at("--system")) : std::nullopt);
  apply_record_options(invocation, respondent.job.data, /*prompts_suffice=*/true);
  return respondent;
}

void apply_record_options(const Invocation& invocation, DataSpec& data, bool prompts_suffice) {
  if (invocation.has("--columns"))
    data.columns = parse_columns(invocation.options.at("--columns"), prompts_suffice);
  std::ranges::copy(split(invocation.text("--ignore-fields", ""), ','),
                    std::back_inserter(data.ignored_fields));
}

std::string data_path(const Invocation& invocation) {
  const std::string& name = invocation.options.at("--data");
  if (name.empty()) refuse("--data needs a path");
  return names_hub_data(name) ? find_data_set(name, /*for_training=*/false, "", show_status)
                              : fs::absolute(name);
}

std::string in_option_words(std::string message, const Invocation& invocation) {
  constexpr std::string_view kIgnore = "set model.data.ignored_fields=[";
  if (message.find(kIgnore) != std::string::npos && message.ends_with(']')) message.pop_back();
  constexpr std::string_view kAsked = "which model.data.columns asks for";
  if (!invocation.has("--columns") && message.find(kAsked) != std::string::npos) {
    message = with_replacements(message, {{kAsked, "which the run trained on"}}) +
              ". Name this file's own with --columns prompt=NAME,completion=NAME";
  }
  return with_replacements(message,
                           {{kIgnore, "add --ignore-fields "},
                            {"model.data.columns.prompt=NAME model.data.columns.completion=NAME",
                             "--columns prompt=NAME,completion=NAME"},
                            {"model.data.columns.prompt and model.data.columns.completion", "--columns"},
                            {"model.data.columns.", "--columns "},
                            {"model.data.columns", "--columns"},
                            {"model.data.val_dir", "--data"},
                            {"to train on", "to read"}});
}

std::vector<Question> questions_of(const Invocation& invocation, const Respondent& model, bool with_choices) {
  Job job = model.job;
  const QuestionRules rules{job, *model.tokenizer, model.style, with_choices};
  const int64_t limit = invocation.integer("--max-records", 0, 1);
  try {
    if (!invocation.has("--data")) return read_validation_questions(rules, limit);
    job.data.skip_bad_records = false;  // Each record is owed an answer.
    return read_questions(data_path(invocation), rules, limit);
  } catch (const InputError& error) {
    throw InputError(in_option_words(error.what(), invocation));
  }
}

void run_answering(const Respondent& model, Answering& answering, Scorer* scorer) {
  EngineSession engine(model.job, {.arguments = {"generate"},
                                   .more_input = [&] { return answering.next_request(); },
                                   .on_event = [&](const Json& event) { answering.on_event(event); }});
  while (!answering.is_done()) {
    const std::string total = format_count(std::ssize(answering.answers()));
    show_status(answering.answered() == 0
                    ? fmt::format("Working on {}", count_of(std::ssize(answering.answers()), "answer"))
                    : fmt::format("Answered {} of {}", format_count(answering.answered()), total));
    engine.watch(kBetweenLooks);
    if (scorer != nullptr) scorer->wait(kBetweenLooks / 4, /*all_submitted=*/false);
  }
  if (scorer != nullptr) scorer->close();
  while (scorer != nullptr && !scorer->wait(kBetweenLooks, /*all_submitted=*/true)) {
    show_status("Waiting for the reward command");
    engine.watch(std::chrono::milliseconds(1));
  }
  engine.finish();
}

}  // namespace braise
