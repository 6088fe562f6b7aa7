// Sets a record's answers aside, and reads the rest as training would.
#include "data/questions/question.h"

#include <algorithm>
#include <array>

#include "arch/vision.h"
#include "base/numbers.h"
#include "base/strings.h"
#include "data/examples/image_fields.h"
#include "data/examples/leftovers.h"
#include "data/passages.h"
#include "data/readers/names.h"
#include "image/image.h"

namespace braise {
namespace {

// A column of prompts, and the one that makes a pair with it.
constexpr auto kPromptColumns =
    std::to_array<std::pair<std::string_view, std::string_view>>({{"prompt", "completion"},
                                                                  {"instruction", "output"},
                                                                  {"question", "answer"},
                                                                  {"input", "output"},
                                                                  {"problem", "solution"},
                                                                  {"query", "response"}});

// In the order in which they are believed. A chat's own last answer comes between the two lists.
constexpr std::array kVerdictColumns = {"answer",           "answers",   "ground_truth",
                                        "reference_answer", "answerkey", "target"};
constexpr std::array kAnswerColumns = {"completion", "output", "response", "solution", "label"};
constexpr std::array kWorkingColumns = {"rationale", "reasoning", "reasoning_content", "cot", "complex_cot"};

// Removes it. Null if there is none.
Json take_column(Json& fields, std::string_view name) {
  for (auto field = fields.begin(); field != fields.end(); ++field) {
    if (plain_name(field.key()) != plain_name(name)) continue;
    Json value = std::move(*field);
    fields.erase(field);
    return value;
  }
  return nullptr;
}

bool is_message(const Json& value) {
  return value.is_object() && (value.contains("role") || value.contains("from"));
}

std::string as_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : json_text(value);
}

// A message that only calls tools is answered by those calls.
std::string text_of_answer(const Json& message) {
  const Json content = message.value("content", message.value("value", Json()));
  return holds_nothing(content) && message.contains("tool_calls") ? json_text(message["tool_calls"])
                                                                  : as_text(content);
}

class QuestionReader {
 public:
  QuestionReader(Json record, const RecordLocation& location, const QuestionRules& rules)
      : location_(location), rules_(rules), columns_(rules.job.data.columns), fields_(record) {
    question_.where = location.text();
    question_.record = std::move(record);
  }

  Question read() {
    Json choices;
    if (fields_.is_object()) {
      for (const char* name : {"choices", "options"}) {
        if (rules_.with_choices && choices.is_null()) choices = take_column(fields_, name);
      }
      set_answers_aside();
    }
    const Architecture& model = rules_.job.model.architecture;
    const ExampleRules example_rules{columns_, rules_.job.data.ignored_fields, embedding_rows(model),
                                     model.vision.has_value(), &rules_.tokenizer};
    Example example = read_example(fields_, example_rules);
    for (const ImageField& field : example.images) {
      LoadedImage image = load_image(field, location_.file->path.parent_path());
      if (const std::string damage = refusal_of([&] { decode_image(image.bytes); }); !damage.empty())
        reject("{} {}", image.name, damage);
      question_.images.push_back(std::move(image.bytes));
    }
    if (example.shape == Example::Shape::kTokenized)
      reject("it is tokenized already, and a prompt must be text or a chat");
    if (example.shape == Example::Shape::kText && example.from_preference)
      reject("it has a chosen answer, but no prompt apart from it; put that in a field `prompt`");
    example.shape == Example::Shape::kText ? ask_to_continue(example.text) : ask_to_answer(example);
    const Json& answer = verdict_.is_null() ? answer_ : verdict_;
    rules_.with_choices ? read_choices(std::move(choices), answer) : read_references(answer);
    return std::move(question_);
  }

 private:
  // Afterwards a prompt has a stand-in for its answer, and so is a pair.
  void set_answers_aside() {
    const bool is_named = columns_.contains("prompt") && columns_.contains("completion");
    if (is_named) verdict_ = take_column(fields_, columns_.at("completion"));
    const auto take_first = [&](const auto& names, Json& kept) {
      for (const char* name : names) {
        const auto is_asked = [&](const auto& column) { return plain_name(column.second) == name; };
        Json value = std::ranges::any_of(columns_, is_asked) ? Json() : take_column(fields_, name);
        if (!kept.is_null() || value.is_null() || (value.is_string() && is_blank(value.get<std::string>())))
          continue;
        kept = std::move(value);
        lists_answers_ |= std::string_view(name) == "answers";
      }
    };
    // verl's rows.
    if (const Json rule = take_column(fields_, "reward_model");
        verdict_.is_null() && rule.contains("ground_truth"))
      verdict_ = rule["ground_truth"];
    Json working;
    take_first(kVerdictColumns, verdict_);
    take_first(kAnswerColumns, answer_);
    take_first(kWorkingColumns, working);
    if (columns_.contains("prompt") && !columns_.contains("chosen") && !columns_.contains("rejected")) {
      fields_[columns_.try_emplace("completion", "completion").first->second] = "?";
      return;
    }
    const Members members(fields_, "");
    const auto has = [&](std::string_view name) {
      const std::optional<Field> field = members.find({name});
      return field && !field->value->is_null();
    };
    if (columns_.size() > columns_.count("images") ||
        std::ranges::any_of(std::array{"messages", "conversations", "conversation", "chosen",
                                       "preferred_output", "pst_completion"},
                            has))
      return;
    const auto* pair =
        std::ranges::find_if(kPromptColumns, has, [](const auto& names) { return names.first; });
    if (pair == kPromptColumns.end()) return;
    if (is_among(pair->first, {"problem", "query"}))
      columns_.insert({{"prompt", std::string(pair->first)}, {"completion", std::string(pair->second)}});
    fields_[pair->second] = "?";
  }

  void ask_to_continue(const std::string& text) {
    question_.prompt = text;
    encode({Json::array({{{"role", "user"}, {"content", text}}})}, {});
  }

  void ask_to_answer(Example& example) {
    Json& turns = example.messages;
    if (!turns.empty() && turns.back()["role"] == "assistant") {
      if (turns.back()["content"] != "?") answer_ = text_of_answer(turns.back());
      while (!turns.empty() && turns.back()["role"] == "assistant") turns.erase(turns.size() - 1);
    }
    if (turns.empty() || turns.back()["role"] == "system") reject("it has no user's message to answer");
    if (!rules_.with_choices && turns.size() == 1 && example.images.empty() &&
        is_blank(turns[0]["content"].get<std::string>()))
      reject("its prompt is empty");
    const bool is_pair = example.shape == Example::Shape::kPair;
    question_.prompt = is_pair && turns.size() == 1 ? turns[0]["content"] : turns;
    PromptStyle style = rules_.style;
    style.chat |= !is_pair && rules_.tokenizer.has_chat_template();
    encode({style.chat && !example.images.empty() ? messages_with_image_parts(example) : turns, example.tools,
            example.variables},
           style);
  }

  void encode(Chat chat, const PromptStyle& style) {
    const std::string refusal = refusal_of([&] {
      question_.encoded =
          encode_prompt(std::move(chat), question_.images.size(), style, rules_.tokenizer, rules_.job);
      if (!rules_.filters || !leaves_out(rules_.job, question_.encoded))
        check_fits_context(question_.encoded, rules_.job);
    });
    if (!refusal.empty()) throw BadRecord(refusal);
  }

  void read_references(const Json& answer) {
    if (answer.is_null()) return;
    if (is_message(answer) || (answer.is_array() && !answer.empty() && is_message(answer.back()))) {
      question_.references = {text_of_answer(answer.is_array() ? answer.back() : answer)};
    } else if (const Json& list = answer.is_object() ? answer.value("text", Json()) : answer;
               lists_answers_ && list.is_array()) {
      for (const Json& one : list) question_.references.push_back(as_text(one));
    } else {
      question_.references = {as_text(answer)};
    }
  }

  // A list of texts, or as in ARC an object with the lists `text` and `label`.
  void read_choices(Json choices, const Json& answer) {
    if (choices.is_null()) reject("the reward `choice` needs a field `choices`, with a list of texts");
    const Json labels = choices.is_object() ? choices.value("label", Json::array()) : Json::array();
    if (choices.is_object()) choices = choices.value("text", Json());
    const EncodedPrompt& prompt = question_.encoded;
    const bool needs_space =
        !prompt.chat && !prompt.text.empty() && !is_blank(prompt.text.substr(prompt.text.size() - 1));
    for (const Json& value : Field{"choices", &choices}.list()) {
      const std::string text = as_text(value);
      if (is_blank(text) || find_invalid_utf8(text) != std::string::npos)
        reject("field `choices` has a text that is empty, or is not UTF-8");
      const std::string following = needs_space && !text.starts_with(' ') ? " " + text : text;
      question_.choices.push_back(
          {text, prompt.chat ? rules_.tokenizer.encode(text)
                             : encode_after(rules_.tokenizer, &TextModel::encode, prompt.text, following)});
      if (std::ssize(prompt.ids) + std::ssize(question_.choices.back().ids) > context_of(rules_.job))
        reject("with a choice the prompt passes the model's context of {} tokens; shorten it",
               context_of(rules_.job));
    }
    if (question_.choices.size() < 2) reject("field `choices` needs at least two texts");
    question_.references = {question_.choices[right_choice(answer, labels)].text};
  }

  // A number counts from 0. A text is a label, a choice, a letter or such a number, in that order.
  size_t right_choice(const Json& answer, const Json& labels) const {
    const std::vector<Choice>& choices = question_.choices;
    const std::string text = trimmed(as_text(answer));
    const auto label = std::find(labels.begin(), labels.end(), answer);
    const auto same =
        std::ranges::find(choices, text, [](const Choice& choice) { return trimmed(choice.text); });
    int64_t index = parse_number<int64_t>(text).value_or(-1);
    if (label != labels.end()) {
      index = label - labels.begin();
    } else if (answer.is_string() && same != choices.end()) {
      index = same - choices.begin();
    } else if (text.size() == 1 && index < 0) {
      index = lower_case(text)[0] - 'a';
    }
    if (index < 0 || index >= std::ssize(choices)) {
      reject(
          "field `answer` must name one of the {} choices by its text, its letter or its number from 0, but "
          "is {}",
          choices.size(), json_text(answer).substr(0, 80));
    }
    return index;
  }

  const RecordLocation& location_;
  const QuestionRules& rules_;
  ColumnNames columns_;
  Json fields_;  // What is left for read_example().
  Json verdict_, answer_;
  bool lists_answers_ = false;
  Question question_;
};

}  // namespace

Question read_question(Json record, const RecordLocation& location, const QuestionRules& rules) {
  return QuestionReader(std::move(record), location, rules).read();
}

std::string last_message(const Question& question) {
  return as_text(question.prompt.is_array() ? question.prompt.back()["content"] : question.prompt);
}

Json without_binary(const Json& value) {
  if (value.is_binary() ||
      (value.is_string() && find_invalid_utf8(value.get_ref<const std::string&>()) != std::string::npos))
    return nullptr;
  if (!value.is_structured()) return value;
  Json copy = value;
  for (Json& inner : copy) inner = without_binary(inner);
  return copy;
}

bool is_prompt_column(const std::string& name, const ColumnNames& columns) {
  const std::string plain = plain_name(name);
  if (columns.size() > columns.count("images"))
    return columns.contains("prompt") && plain == plain_name(columns.at("prompt"));
  return std::ranges::any_of(kPromptColumns, [&](const auto& names) { return names.first == plain; });
}

}  // namespace braise
