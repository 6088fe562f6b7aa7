// `braise generate`: answers a prompt, a file of them, or a person at a terminal.
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "base/error.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "cli/answer_options.h"
#include "text/text_files.h"
#include "text/unicode.h"

namespace braise {
namespace {

constexpr size_t kMaxPromptBytes = size_t{16} << 20;

std::string read_prompt() {
  if (::isatty(STDIN_FILENO) != 0) print_message("Type the prompt, then press Ctrl-D on an empty line.");
  std::string bytes;
  for (int byte = std::getchar(); byte != EOF; byte = std::getchar()) {
    if (bytes.size() == kMaxPromptBytes)
      refuse("the prompt is longer than the limit of {} bytes", kMaxPromptBytes);
    bytes += static_cast<char>(byte);
  }
  std::string prompt = decode_text(bytes, "standard input");
  if (prompt.ends_with('\n')) prompt.pop_back();  // `echo` and editors add it.
  return prompt;
}

std::vector<std::string> images_of(const Invocation& invocation) {
  if (!invocation.has("--image")) return {};
  const std::vector<std::string>& paths = invocation.repeated.at("--image");
  if (std::ranges::count(paths, "") > 0) refuse("--image needs the name of a file");
  return paths;
}

Json answer_json(const Question& question, const Answer& answer, const SavedModel& saved) {
  return {{"text", answer.text},
          {"reason", answer.reason},
          {"prompt", question.prompt},
          {"chat", question.encoded.chat},
          {"prompt_ids", question.encoded.ids},
          {"ids", answer.ids},
          {"weights", saved.weights.string()}};
}

// The start of the prompt or of a chat's last message, as one line.
std::string gist_of(const Question& question) {
  constexpr size_t kLongest = 80;
  const Json& last = question.prompt.is_array() ? question.prompt.back().at("content") : question.prompt;
  const std::string whole = last.is_string() ? last.get<std::string>() : json_text(last);
  std::string start = whole.substr(0, std::min(kLongest, whole.find('\n')));
  const std::string gist = take_whole_characters(start, /*is_end=*/false);
  return gist.size() < whole.size() ? gist + "..." : gist;
}

// Plain text is printed as soon as all before it has been, so an interrupted run keeps what it has.
void answer_all(const Invocation& invocation, const SavedModel& saved, const Respondent& model,
                const std::vector<Question>& questions, const AnswerSettings& settings) {
  const bool as_json = invocation.has("--json");
  const auto samples = static_cast<size_t>(settings.samples);
  size_t printed = 0;
  Answering answering(
      questions, *model.tokenizer, settings, [&](const Question& /*question*/, Answer& /*answer*/) {
        const std::vector<Answer>& answers = answering.answers();
        for (; !as_json && printed < answers.size() && !answers[printed].reason.empty(); ++printed) {
          const std::string record =
              invocation.has("--data") ? fmt::format(" record {}", printed / samples + 1) : "";
          const std::string sample = samples > 1 ? fmt::format(" sample {}", printed % samples + 1) : "";
          clear_status();
          const std::string asked = record.empty() ? "" : ": " + gist_of(questions[printed / samples]);
          print_result(fmt::format("---{}{}{}\n{}\n", record, sample, asked,
                                   without_empty_thought(answers[printed].text, /*is_whole=*/true)));
        }
      });
  run_answering(model, answering);
  Json list = Json::array();
  for (size_t index = 0; as_json && index < answering.answers().size(); ++index)
    list.push_back(answer_json(questions[index / samples], answering.answers()[index], saved));
  invocation.print(list, "");
}

// A terminal gives a line at a time. One that ends with a backslash goes on in the next. Nothing after
// Ctrl-D.
std::optional<std::string> read_turn(Conversation& conversation) {
  constexpr int kMillisecondsBetweenLooks = 50;
  std::fputs("> ", stderr);
  std::string text;
  while (!text.ends_with('\n') || text.ends_with("\\\n")) {
    if (text.ends_with("\\\n")) text.erase(text.size() - 2, 1);
    for (pollfd input{STDIN_FILENO, POLLIN, 0}; ::poll(&input, 1, kMillisecondsBetweenLooks) <= 0;)
      conversation.idle();
    std::array<char, 4096> bytes{};
    const ssize_t count = ::read(STDIN_FILENO, bytes.data(), bytes.size());
    if (count <= 0) return text.empty() ? std::nullopt : std::optional(text);
    text.append(bytes.data(), count);
  }
  text.pop_back();
  return text;
}

// Leaves out the oldest turns, as far as the model's context demands.
Question question_after(Json& turns, const std::string& text, const std::vector<std::string>& images,
                        const Respondent& model) {
  while (!turns.empty() && images.empty()) {
    if (std::optional<Question> question =
            unless_refused([&] { return question_of(text, images, model, turns); }))
      return *std::move(question);
    question_of(text, images, model);  // A turn that is refused by itself must not cost the others.
    turns.erase(turns.begin(), turns.begin() + 2);
    print_message("The oldest turn no longer fits the model's context, and is left out.");
  }
  return question_of(text, images, model, turns);
}

void chat(const Invocation& invocation, const Respondent& model, const AnswerSettings& settings) {
  print_message(model.style.chat
                    ? "Type a message. Ctrl-D ends the chat, and /new starts another."
                    : "Type a prompt. This model has no chat, so each stands alone. Ctrl-D ends.");
  Conversation conversation(model, settings);
  Json turns = Json::array();
  while (const std::optional<std::string> text = read_turn(conversation)) {
    if (*text == "/new") turns.clear();
    if (*text == "/new" || trimmed(*text).empty()) continue;
    Question question;
    if (const std::string refusal =
            refusal_of([&] { question = question_after(turns, *text, images_of(invocation), model); });
        !refusal.empty()) {
      print_warning(refusal);
      continue;
    }
    const Answer answer = conversation.ask(question, print_result);
    print_result("\n");
    if (!model.style.chat) continue;
    turns = question.prompt;
    turns.push_back({{"role", "assistant"}, {"content", answer.text}});
  }
  std::fputs("\n", stderr);
}

// An answer is drawn as in transformers: by the model's generation_config.json, which is greedy unless it
// says otherwise. Plain text would then repeat itself, and some options make sense only with sampling.
AnswerSettings usual_settings(const Invocation& invocation, const Respondent& model) {
  const auto is_given = [&](const char* name) { return invocation.has(name); };
  if ((!model.style.chat && model.style.separator.empty()) || is_given("--temperature")) return {};
  const Json& config = model.tokenizer->files().generation_config;
  if (config.value("do_sample", Json()) != true) {
    const bool samples =
        std::ranges::any_of(std::array{"--samples", "--seed", "--top-k", "--top-p"}, is_given);
    return samples ? AnswerSettings() : AnswerSettings{.temperature = 0};
  }
  const auto setting = [&](const char* name, double usual, double most) {
    const Json value = config.value(name, Json(usual));
    if (value.is_null()) return usual;
    if (!value.is_number() || value < 0 || value > most)
      refuse("the model's generation_config.json has {} for {}; mend it, or give --temperature",
             json_text(value), name);
    return value.get<double>();
  };
  return {.temperature = setting("temperature", 1, INT32_MAX),
          .top_k = static_cast<int64_t>(setting("top_k", 50, INT32_MAX)),
          .top_p = setting("top_p", 1, 1)};
}

int generate(const Invocation& invocation) {
  answer_settings(invocation, {});  // A wrong option should not wait for a download.
  const bool has_data = invocation.has("--data");
  for (const char* name : {"--prompt", "--image"}) {
    if (has_data && invocation.has(name)) refuse("--data gives the prompts, so it cannot go with {}", name);
  }
  for (const char* name : {"--columns", "--ignore-fields", "--max-records"}) {
    if (!has_data && invocation.has(name)) refuse("{} is for the records of --data", name);
  }
  const std::vector<std::string> images = images_of(invocation);
  const SavedModel saved = model_of(invocation);
  say_if_quantized(saved);
  const Respondent model = respondent_of(saved, invocation);
  const AnswerSettings settings = answer_settings(invocation, usual_settings(invocation, model));
  const bool as_json = invocation.has("--json");
  if (has_data) {
    answer_all(invocation, saved, model, questions_of(invocation, model, /*with_choices=*/false), settings);
    return 0;
  }
  if (!invocation.has("--prompt") && !as_json && settings.samples == 1 && ::isatty(STDIN_FILENO) != 0) {
    chat(invocation, model, settings);
    return 0;
  }
  const Question question = question_of(
      invocation.has("--prompt") ? invocation.options.at("--prompt") : read_prompt(), images, model);
  if (invocation.has("--samples")) {
    answer_all(invocation, saved, model, {question}, settings);
    return 0;
  }
  const Answer answer = Conversation(model, settings).ask(question, [&](const std::string& text) {
    if (!as_json) print_result(text);
  });
  invocation.print(answer_json(question, answer, saved), "\n");
  return 0;
}

}  // namespace

Command generate_command() {
  return {"generate", "RUN_OR_MODEL",
          fmt::format("Answer a prompt or a file of them, or chat\n{}", kModelHelp),
          with_answer_options(
              {{"--prompt", "TEXT",
                "What to continue or answer (default: standard input, or on a terminal a chat)"},
               {"--image", "FILE", "A JPEG or PNG file for a vision model; may be repeated", "", true},
               {"--data", "PATH", "Answer each prompt or chat of a file, folder, glob or Hub data set"}},
              {}),
          generate};
}

}  // namespace braise
