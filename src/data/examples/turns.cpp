// The columns around the turns: history, system prompt, tools, reasoning, template variables and preferences.
#include "data/examples/turns.h"

#include "base/strings.h"
#include "data/examples/leftovers.h"
#include "data/examples/messages.h"
#include "data/readers/names.h"
#include "text/chat/chat.h"

namespace braise {
namespace {

constexpr std::string_view kHumanLabel = "\n\nHuman:";
constexpr std::string_view kAssistantLabel = "\n\nAssistant:";

class TurnsReader {
 public:
  TurnsReader(Members& members, Example& example) : members_(members), example_(example) {}

  void read(const ColumnSet& set) {
    read_history();
    if (set.is_preference) {
      read_preference(set);
      if (example_.shape == Example::Shape::kText) return;
    } else if (set.shape == Example::Shape::kPair) {
      const Field answer = members_.require({set.second});
      read_prompt(members_.require({set.first}), set.takes_context);
      read_answer(answer);
    } else {
      read_chat(members_.require({set.first}));
    }
    read_reasoning();
    read_label();
    read_system();
    read_tools();
    read_variables();
  }

 private:
  // Nothing if it is used already, or is an empty cell.
  std::optional<Field> take_filled(std::string_view name) {
    if (!members_.is_unused(name)) return std::nullopt;
    std::optional<Field> field = members_.take({name});
    return field && !holds_nothing(*field->value) ? field : std::nullopt;
  }

  // Alpaca's [[question, answer], ...], whose answers LLaMA-Factory learns too; or messages.
  void read_history() {
    const std::optional<Field> found = members_.find({"history"});
    if (!found || !(found->value->is_array() ||
                    (found->value->is_string() && found->value->get<std::string>().starts_with('['))))
      return;
    const std::optional<Field> history = take_filled("history");
    if (!history) return;
    example_.shape = Example::Shape::kChat;
    if (history->list().front().is_object()) return append_messages(*history, true, example_);
    for (size_t index = 0; index < history->list().size(); ++index) {
      const Field exchange = history->item(index);
      if (exchange.list().size() != 2) exchange.reject_kind("a question and its answer");
      append_turn("user", exchange.item(0).take_text(), false, example_);
      append_turn("assistant", exchange.item(1).take_text(), true, example_);
    }
  }

  void read_prompt(const Field& prompt, bool always_adds_context) {
    if (prompt.value->is_array()) {
      example_.shape = Example::Shape::kChat;
      return append_messages(prompt, false, example_);
    }
    std::string text = prompt.take_text();
    if (example_.from_preference && text.ends_with(kAssistantLabel) && text.starts_with(kHumanLabel))
      return read_transcript(std::string_view(text).substr(0, text.size() - kAssistantLabel.size()));
    for (const char* name : {"input", "context"}) {
      const std::optional<Field> field = take_filled(name);
      const std::string context = field ? field->take_text() : "";
      if (field && (always_adds_context || text.find(trimmed(context)) == std::string::npos))
        text += "\n\n" + context;
    }
    append_turn("user", std::move(text), false, example_);
  }

  // A list of bare strings is several answers, not a chat.
  void read_answer(const Field& answer) {
    if (answer.value->is_object() && (answer.value->contains("role") || answer.value->contains("from")))
      *answer.value = Json::array({*answer.value});
    if (!answer.value->is_array() || answer.value->empty() || !answer.value->front().is_object())
      return append_turn("assistant", answer.take_text(), true, example_);
    example_.shape = Example::Shape::kChat;
    append_messages(answer, true, example_);
  }

  // A list of messages, or as in The Cauldron a list of {user, assistant}.
  void read_chat(const Field& field) {
    const size_t first = example_.messages.size();
    const Json& list = field.list();
    if (list.empty() || !list.front().contains("user") || !list.front().contains("assistant")) {
      append_messages(field, true, example_);
      return read_loss_mask(first);
    }
    for (size_t index = 0; index < list.size(); ++index) {
      Members exchange = members_of(field.item(index));
      append_turn("user", exchange.require({"user"}).take_text(), false, example_);
      append_turn("assistant", exchange.require({"assistant"}).take_text(), true, example_);
    }
  }

  // verl's flag for each message.
  void read_loss_mask(size_t first) {
    const std::optional<Field> mask = take_filled("loss_mask");
    if (!mask) return;
    if (mask->list().size() != example_.messages.size() - first) mask->reject_kind("a flag for each message");
    for (size_t index = 0; index < mask->list().size(); ++index) {
      const bool wanted = read_loss_flag("loss_mask", mask->item(index)).value_or(true);
      if (wanted && example_.messages[first + index]["role"] != "assistant")
        mask->item(index).reject_kind("0, since only the assistant's messages are learned");
      example_.learned[first + index] = example_.learned[first + index] && wanted;
    }
  }

  // One of two answers. It follows a prompt, or ends a whole chat or text of its own.
  void read_preference(const ColumnSet& set) {
    example_.from_preference = true;
    const Field chosen = members_.require({set.first});
    if (example_.rules->reads_both_answers) members_.require({set.second});
    if (chosen.value->is_array() && !chosen.value->empty() && !starts_with_answer(*chosen.value)) {
      example_.shape = Example::Shape::kChat;
      append_messages(chosen, true, example_);
      std::fill(example_.learned.begin(), example_.learned.end() - 1, false);
      return;
    }
    const ColumnNames& named = example_.rules->columns;
    const auto prompt =
        named.contains("prompt")
            ? members_.require({plain_name(named.at("prompt"))})
            : members_.take({"prompt", "instruction", "question", "messages", "conversations", "input"});
    // OpenAI's preference files.
    if (prompt && prompt->value->contains("messages")) {
      Members input = members_of(*prompt);
      if (const auto tools = input.take({"tools"}); tools && !holds_nothing(*tools->value))
        example_.tools = std::move(tools->list());
      read_prompt(input.require({"messages"}), false);
      return read_answer(chosen);
    }
    if (prompt) {
      read_prompt(*prompt, false);
      return read_answer(chosen);
    }
    std::string text = chosen.take_text();
    if (text.starts_with(kHumanLabel)) {
      read_transcript(text);
      example_.learned.back() = example_.messages.back()["role"] == "assistant";
      return;
    }
    example_.shape = Example::Shape::kText;
    example_.text = std::move(text);
  }

  // The turns of Anthropic's preference data, none of them learned. `text` starts with a label.
  void read_transcript(std::string_view text) {
    example_.shape = Example::Shape::kChat;
    while (!text.empty()) {
      const bool is_human = text.starts_with(kHumanLabel);
      text.remove_prefix((is_human ? kHumanLabel : kAssistantLabel).size());
      const std::string_view turn = text.substr(0, text.find(is_human ? kAssistantLabel : kHumanLabel));
      append_turn(is_human ? "user" : "assistant", trimmed(turn), false, example_);
      text.remove_prefix(turn.size());
    }
  }

  // A column of it belongs to the last answer. Some data sets have a switch or a level under these names.
  void read_reasoning() {
    if (example_.messages.empty() || example_.messages.back()["role"] != "assistant") return;
    for (const char* name : {"reasoning_content", "reasoning", "thinking", "cot", "complex_cot"}) {
      const std::optional<Field> found = members_.is_unused(name) ? members_.find({name}) : std::nullopt;
      if (!found || !found->value->is_string() || example_.messages.back().contains(kReasoningField) ||
          is_among(lower_case(found->value->get_ref<const std::string&>()),
                   {"on", "off", "true", "false", "low", "medium", "high"}) ||
          repeats_the_messages(*found->value, example_)) {
        continue;
      }
      example_.messages.back()[kReasoningField] = members_.require({name}).take_text();
    }
  }

  // KTO data says whether each answer is good. A number could as well be the class that the answer names.
  void read_label() {
    for (const char* name : {"label", "kto_tag"}) {
      const std::optional<Field> found = members_.is_unused(name) ? members_.find({name}) : std::nullopt;
      if (!found || found->value->is_structured()) continue;
      const std::string label = lower_case(
          found->value->is_string() ? trimmed(found->value->get<std::string>()) : json_text(*found->value));
      // The label of a yes-or-no question is its answer, and says nothing against that.
      const bool is_the_answer =
          !example_.messages.empty() &&
          lower_case(trimmed(example_.messages.back()["content"].get_ref<const std::string&>())) == label;
      if (is_the_answer) continue;
      if (is_among(label, {"0", "0.0", "-1", "bad", "rejected", "undesirable"})) {
        reject(
            "field `{}` is {}. If that marks an answer as bad, write false, and it is left out; otherwise {}",
            found->name, label, advice_to_ignore(name));
      }
      if (label != "true" && label != "false") continue;
      members_.require({name});
      example_.labelled_bad = example_.labelled_bad || label == "false";
    }
  }

  void read_system() {
    if (!example_.messages.empty() && example_.messages[0]["role"] == "system") return;
    const std::optional<Field> field = members_.take({"system", "system_prompt"});
    const std::string system = field ? read_text_parts(*field, example_) : "";
    if (is_blank(system)) return;
    example_.messages.insert(example_.messages.begin(), Json{{"role", "system"}, {"content", system}});
    example_.learned.insert(example_.learned.begin(), false);
    for (ImageField& image : example_.images) ++image.message;
  }

  void read_tools() {
    if (const std::optional<Field> tools = take_filled("tools")) example_.tools = std::move(tools->list());
    // OpenAI's older format.
    if (const std::optional<Field> functions =
            example_.tools.is_null() ? take_filled("functions") : std::nullopt) {
      for (Json& function : functions->list())
        example_.tools.push_back({{"type", "function"}, {"function", std::move(function)}});
    }
  }

  void read_variables() {
    if (const std::optional<Field> documents = take_filled("documents"))
      example_.variables["documents"] = std::move(documents->list());
    const std::optional<Field> kwargs = take_filled("chat_template_kwargs");
    if (!kwargs) return;
    if (kwargs->value->is_string()) *kwargs->value = parse_inner_json(*kwargs);
    Members given = members_of(*kwargs);
    given.forget(example_.rules->ignored_fields);
    for (const auto& [name, field] : given.leftovers()) {
      if (is_reserved_in_templates(name))
        reject("field `{}` has a name that Braise sets itself; remove it", field.name);
      example_.variables[field.name.substr(kwargs->name.size() + 1)] = std::move(*field.value);
    }
  }

  Members& members_;
  Example& example_;
};

}  // namespace

void read_turns(Members& members, const ColumnSet& set, Example& example) {
  TurnsReader(members, example).read(set);
}

}  // namespace braise
