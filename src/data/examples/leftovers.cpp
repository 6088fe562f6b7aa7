// Knows such fields by the names that other trainers give them, and by their structure whatever their name.
#include "data/examples/leftovers.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/strings.h"
#include "data/readers/names.h"

namespace braise {
namespace {

bool names_media(std::string_view name) {
  return is_among(name, {"image", "images", "image_path", "image_paths", "image_url", "image_urls", "video",
                         "videos", "audio", "audios"});
}

// What the answer depends on.
bool names_context(std::string_view name) {
  return is_among(name,
                  {"context", "contexts", "input", "instruction", "passage", "passages", "choices", "options",
                   "history", "system", "system_prompt", "tools", "functions", "toolconfig", "tool_config"});
}

// "b", "opc", "option_2", "choice1" and their like.
bool names_an_option(std::string_view name) {
  if (name.empty() || std::string_view("abcde012345").find(name.back()) == std::string_view::npos)
    return false;
  name.remove_suffix(name.size() > 2 && name[name.size() - 2] == '_' ? 2 : 1);
  return is_among(name, {"op", "option", "choice", "ending", "answer", "sol"});
}

// These may also be a record's own columns, so they count only beside the ones that Braise chose itself.
bool names_part_of_question(std::string_view name) {
  return names_an_option(name) ||
         is_among(name, {"a", "b", "c", "d", "question", "query", "problem", "prompt", "text", "body",
                         "story", "article", "document", "paragraph", "sentence", "premise", "hypothesis",
                         "schema", "table"});
}

bool names_an_answer(std::string_view name) {
  return is_among(name, {"answer", "response", "output", "completion", "target", "solution", "rationale",
                         "summary", "translation"});
}

bool names_loss_flag(std::string_view name) {
  return is_among(name,
                  {"weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight", "masked"});
}

bool names_media_file(const Json& value) {
  if (value.is_array()) return !value.empty() && names_media_file(value.front());
  if (value.is_object())
    return value.contains("bytes") && value.contains("path");  // As `datasets` stores them.
  if (!value.is_string()) return false;
  const std::string_view text = value.get_ref<const std::string&>();
  const std::string_view ending = text.substr(std::min(text.rfind('.'), text.size())).substr(0, 6);
  return text.starts_with("data:image/") ||
         is_among(lower_case(ending),
                  {".jpg", ".jpeg", ".png", ".webp", ".gif", ".mp4", ".wav", ".mp3", ".flac"});
}

// A list of messages, or of tools.
bool looks_like_turns_or_tools(const Json& value) {
  if (!value.is_array() || value.empty() || !value.front().is_object()) return false;
  const Json& first = value.front();
  return (first.contains("role") && first.contains("content")) ||
         (first.contains("from") && first.contains("value")) || first.contains("function") ||
         (first.contains("name") && first.contains("parameters"));
}

// A CSV file has numbers and flags as text.
std::optional<double> as_number(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  if (value.is_number()) return value.get<double>();
  if (!value.is_string() || value.get_ref<const std::string&>().size() > 32) return std::nullopt;
  const std::string text = lower_case(trimmed(value.get_ref<const std::string&>()));
  return text == "true" ? 1 : text == "false" ? 0 : parse_number<double>(text);
}

// A record's `loss` is usually a measured one, and its `train` the name of a split.
void check_record_weight(const std::string& name, const Field& field) {
  if (name == "loss" || (!names_loss_flag(name) && name != "sample_weight")) return;
  if (!field.value->is_array() &&
      as_number(*field.value).value_or(name == "masked" ? 0 : 1) == (name == "masked" ? 0 : 1))
    return;
  reject(
      "field `{}` weighs the record's loss, and Braise weighs all records alike. Leave out or repeat records "
      "yourself, or {}",
      field.name, advice_to_ignore(name));
}

// Whether it is the prompt in some format, as Alpaca's `text` is.
bool restates_a_question(const std::string& text, const Example& example) {
  return std::any_of(example.messages.begin(), example.messages.end(), [&](const Json& message) {
    const std::string content = trimmed(message["content"].get_ref<const std::string&>());
    return message["role"] == "user" && text.find(content.substr(0, content.find('\n'))) != std::string::npos;
  });
}

// Whether the record is probably of another shape than the one that its usual columns suggest.
bool belongs_to_the_example(std::string_view name, const Json& value, const Example& example) {
  if (!value.is_string() || example.rules->columns.size() > example.rules->columns.count("images"))
    return false;
  const auto& text = value.get_ref<const std::string&>();
  if (example.shape == Example::Shape::kText)
    return names_an_answer(name) && example.text.find(trimmed(text)) == std::string::npos;
  if (example.messages.empty()) return false;
  // Beside a whole chat, another answer is only a reference.
  const bool is_whole_chat =
      example.shape == Example::Shape::kChat && example.messages.back()["role"] == "assistant";
  const bool is_answer = names_an_answer(name) && !is_whole_chat && !example.from_preference;
  return (is_answer || (names_part_of_question(name) && !restates_a_question(text, example))) &&
         !repeats_the_messages(value, example);
}

}  // namespace

bool may_bear_on_meaning(std::string_view name) {
  return names_media(name) || names_context(name) || names_loss_flag(name) || names_part_of_question(name) ||
         names_an_answer(name) ||
         is_among(name, {"sample_weight", "label", "kto_tag", "chat_template_kwargs", "documents",
                         "reasoning", "reasoning_content", "thinking", "cot", "complex_cot"});
}

void check_leftovers(const Members& members, const Example& example, std::string_view other_answer) {
  const bool has_turns = example.shape == Example::Shape::kPair || example.shape == Example::Shape::kChat;
  for (const auto& [name, field] : members.leftovers()) {
    if (holds_nothing(*field.value)) continue;
    // A vision model's records may also name the files that their images came from.
    check_for_media(name, field, /*by_value=*/has_turns && example.images.empty());
    if (example.shape != Example::Shape::kText) check_record_weight(name, field);
    if (belongs_to_the_example(name, *field.value, example)) {
      reject(
          "field `{}` would never reach the model, and looks like part of the question or the answer. Join "
          "it to one "
          "of those, name them in model.data.columns.prompt and model.data.columns.completion, or {}",
          field.name, advice_to_ignore(name));
    }
    if (!has_turns || name == other_answer ||
        !(names_context(name) || looks_like_turns_or_tools(*field.value)))
      continue;
    if (repeats_the_messages(*field.value, example)) continue;
    reject(
        "field `{}` would never reach the model, and the answer may depend on it. Write it into the prompt, "
        "or {}",
        field.name, advice_to_ignore(name));
  }
}

void check_for_media(const std::string& name, const Field& field, bool by_value) {
  const bool can_hold_media = field.value->is_string() || field.value->is_structured();
  if (holds_nothing(*field.value) ||
      !((names_media(name) && can_hold_media) || (by_value && names_media_file(*field.value))))
    return;
  reject(
      "field `{}` holds an image, a video or a sound, which the model would never get. For images, choose a "
      "vision model and name their column in model.data.columns.images. To train on the text alone, {}",
      field.name, advice_to_ignore(name));
}

std::optional<bool> read_loss_flag(std::string_view name, const Field& field) {
  if (!names_loss_flag(name)) return std::nullopt;
  const double flag = as_number(*field.value).value_or(-1);
  if (flag != 0 && flag != 1) field.reject_kind("0, 1, false or true");
  return (flag == 1) != (name == "masked");
}

bool is_assistants_writing(std::string_view name, const Json& value) {
  constexpr int kSpacesInASentence = 3;
  if (is_among(name, {"refusal", "tool_plan", "thought", "thoughts", "analysis", "function_calls",
                      "reasoning_details"}))
    return true;
  return value.is_string() &&
         std::ranges::count(value.get_ref<const std::string&>(), ' ') >= kSpacesInASentence;
}

bool holds_nothing(const Json& value) {
  if (value.is_structured()) return std::all_of(value.begin(), value.end(), holds_nothing);
  if (!value.is_string()) return value.is_null();
  const auto& text = value.get_ref<const std::string&>();
  return is_blank(text) || text == "[]" || text == "{}";
}

bool repeats_the_messages(const Json& value, const Example& example) {
  if (value.is_string()) {
    const std::string text = trimmed(value.get_ref<const std::string&>());
    return std::any_of(example.messages.begin(), example.messages.end(), [&](const Json& message) {
      return message["content"].get_ref<const std::string&>().find(text) != std::string::npos;
    });
  }
  if (!value.is_structured()) return true;
  for (const auto& [key, element] : value.items()) {
    if (!is_among(key, {"role", "from", "type"}) && !repeats_the_messages(element, example)) return false;
  }
  return true;
}

std::string advice_to_ignore(std::string_view name) {
  return fmt::format("set model.data.ignored_fields=[{}]", name);
}

}  // namespace braise
