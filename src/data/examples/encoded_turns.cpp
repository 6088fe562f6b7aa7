// Chooses between the chat template, a plain separator and a prompt that its author has rendered.
#include "data/examples/encoded_turns.h"

#include "data/examples/image_fields.h"
#include "data/passages.h"
#include "data/plain_text.h"
#include "data/readers/names.h"

namespace braise {
namespace {

constexpr const char* kChooseTemplate =
    "Set model.data.chat_template to `chatml`, to a Jinja file, or to a model whose template to borrow";

const std::string& content_of(const Json& message) {
  return message["content"].get_ref<const std::string&>();
}

void check_messages(const Example& example, const TextModel& tokenizer, const Job& job,
                    TokenizedExample& tokenized) {
  for (size_t index = 0; index < example.messages.size(); ++index) {
    const Json& message = example.messages[index];
    const std::string& content = content_of(message);
    if (tokenizer.spells_special_token(content)) {
      tokenized.warnings.push_back(
          "spelled out a special token inside a message, where it stays ordinary text. Braise writes the "
          "template's tokens itself, and model.data.added_tokens lists any that count inside messages");
    }
    if (job.model.architecture.vision && tokenized.images.empty() &&
        content.find("<image>") != std::string::npos)
      tokenized.warnings.push_back("spelled out `<image>` but had no image, so that stays ordinary text");
    if (example.learned[index] && !message.contains("tool_calls") && is_blank(content) &&
        !job.data.allow_empty_answers) {
      reject(
          "its answer is empty, which would teach the model to say nothing. If that is meant, set "
          "model.data.allow_empty_answers=true");
    }
  }
}

// A list in braces would copy it.
std::vector<LabelledTokens> as_only_row(LabelledTokens tokens) {
  std::vector<LabelledTokens> rows;
  rows.push_back(std::move(tokens));
  return rows;
}

LabelledTokens join_pair(const std::vector<int32_t>& prompt, std::vector<int32_t> answer) {
  LabelledTokens tokens{std::move(answer)};
  tokens.ids.insert(tokens.ids.begin(), prompt.begin(), prompt.end());
  tokens.learned.resize(prompt.size(), false);
  tokens.learned.resize(tokens.ids.size(), true);
  return tokens;
}

LabelledTokens encode_bare_pair(const Example& example, const TextModel& tokenizer,
                                const std::string& separator) {
  const Json& turns = example.messages;
  const char* lost = !example.tools.is_null()                 ? "`tools`"
                     : !example.variables.is_null()           ? "`documents` or `chat_template_kwargs`"
                     : turns.back().contains(kReasoningField) ? "reasoning"
                                                              : nullptr;
  if (lost != nullptr) {
    reject(
        "only a chat template can give the model this pair's {}. {}; or list that field in "
        "model.data.ignored_fields",
        lost, kChooseTemplate);
  }
  std::string prompt = content_of(turns[0]);
  if (turns.size() == 3) prompt += "\n\n" + content_of(turns[1]);
  prompt += separator;
  std::vector<int32_t> answer = encode_after(tokenizer, &TextModel::encode, prompt, content_of(turns.back()));
  answer.push_back(require_end_id(tokenizer));
  return join_pair(with_prefix(tokenizer, tokenizer.encode(prompt)), std::move(answer));
}

// Both sides are plain text. What follows the answer's stop, such as a line end, is never generated.
LabelledTokens encode_rendered_pair(const std::string& prompt, std::string_view text,
                                    const TextModel& tokenizer) {
  text = text.substr(0, text.find_last_not_of(kWhitespace) + 1);
  std::vector<int32_t> answer = encode_after(tokenizer, &TextModel::encode_plain, prompt, text);
  if (answer.empty() || std::ranges::count(tokenizer.stop_ids(), answer.back()) == 0)
    answer.push_back(require_end_id(tokenizer));
  return join_pair(with_prefix(tokenizer, tokenizer.encode_plain(prompt)), std::move(answer));
}

}  // namespace

std::vector<LabelledTokens> encode_turns(Example& example, const TextModel& tokenizer, const Job& job,
                                         TokenizedExample& tokenized) {
  const bool is_pair = example.shape == Example::Shape::kPair;
  if (!is_pair && !tokenizer.has_chat_template())
    refuse("{}: this is a chat, but the model has no chat template. {}", tokenized.location.text(),
           kChooseTemplate);
  if (example.labelled_bad)
    tokenized.warnings.push_back("had an answer that is labelled as bad, and so got left out");
  if (example.messages.empty() || example.labelled_bad) return {};
  const Json& turns = example.messages;
  const bool is_plain_pair = is_pair && turns.size() == 2 && example.images.empty() &&
                             example.tools.is_null() && example.variables.is_null() &&
                             !turns[1].contains(kReasoningField);
  if (is_plain_pair && !is_blank(content_of(turns[1])) && is_rendered_prompt(content_of(turns[0]), tokenizer))
    return as_only_row(encode_rendered_pair(content_of(turns[0]), content_of(turns[1]), tokenizer));

  check_messages(example, tokenizer, job, tokenized);
  tokenized.is_bare_pair = !tokenizer.has_chat_template() || (is_pair && !job.data.template_pairs);
  if (tokenized.is_bare_pair)
    return as_only_row(encode_bare_pair(example, tokenizer, job.data.pair_separator));
  try {
    std::vector<LabelledTokens> rows = tokenizer.encode_chat(
        {example.images.empty() ? std::move(example.messages) : messages_with_image_parts(example),
         std::move(example.tools), std::move(example.variables), std::move(example.learned)});
    tokenized.thinks = std::ranges::any_of(rows, &LabelledTokens::thinks);
    return rows;
  } catch (const InputError& error) {
    throw BadRecord(error.what());
  }
}

}  // namespace braise
