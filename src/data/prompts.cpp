// Chooses between the chat template, a pair's separator and plain text.
#include "data/prompts.h"

#include <algorithm>

#include "base/strings.h"
#include "data/plain_text.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

namespace braise {
namespace {

constexpr size_t kRecentIds = 4;

// As training joins a pair that has no template.
std::string bare_prompt(const Chat& chat) {
  const Json& turns = chat.messages;
  const bool is_lone_question = turns.size() == 1 || (turns.size() == 2 && turns[0]["role"] == "system");
  if (!is_lone_question || !chat.tools.is_null() || !chat.variables.is_null())
    refuse("this is a chat, or has tools or documents, and only a chat template can give those to the model");
  std::string text = turns[0]["content"];
  if (turns.size() == 2) text += "\n\n" + turns[1]["content"].get<std::string>();
  return text;
}

}  // namespace

PromptStyle style_in_training(const Job& job, const TextModel& tokenizer) {
  return {tokenizer.has_chat_template() && job.data.template_pairs, job.data.pair_separator};
}

int64_t context_of(const Job& job) {
  const Architecture& model = job.model.architecture;
  return model.learned_positions ? model.max_positions : std::max(model.max_positions, job.data.row_length);
}

EncodedPrompt encode_prompt(Chat chat, size_t images, const PromptStyle& style, const TextModel& tokenizer,
                            const Job& job) {
  Json& turns = chat.messages;
  const bool is_rendered = turns.size() == 1 && !style.system && chat.tools.is_null() &&
                           turns[0]["content"].is_string() &&
                           is_rendered_prompt(turns[0]["content"].get<std::string>(), tokenizer);
  if (style.system && turns[0]["role"] != "system")
    turns.insert(turns.begin(), Json{{"role", "system"}, {"content", *style.system}});
  EncodedPrompt prompt{.chat = style.chat && !is_rendered};
  std::vector<int32_t>& ids = prompt.ids;
  if (prompt.chat) {
    ids = tokenizer.encode_prompt(chat);
  } else {
    // A pair's prompt is a message, in which a special token stays text.
    const bool is_pair = !style.separator.empty() && !is_rendered;
    prompt.text = bare_prompt(chat) + (is_pair ? style.separator : "");
    ids =
        with_prefix(tokenizer, is_pair ? tokenizer.encode(prompt.text) : tokenizer.encode_plain(prompt.text));
    if (ids.empty() && tokenizer.start_id()) ids.push_back(*tokenizer.start_id());
    if (ids.empty()) refuse("the prompt is empty, and this model has no start token to begin from");
  }
  if (const std::optional<VisionTower>& tower = job.model.architecture.vision) {
    // Without a chat template, images come before the start token.
    if (!prompt.chat) ids.insert(ids.begin(), images, static_cast<int32_t>(tower->image_token));
    if (std::cmp_not_equal(std::ranges::count(ids, tower->image_token), images)) {
      refuse(
          "the chat template does not write one image token for each image; use the vision model's own "
          "tokenizer, or --raw");
    }
  }
  return prompt;
}

void check_fits_context(const EncodedPrompt& prompt, const Job& job) {
  if (std::ssize(prompt.ids) <= context_of(job)) return;
  refuse("the prompt has {} tokens, but the context of the model holds only {}; shorten it",
         format_count(std::ssize(prompt.ids)), format_count(context_of(job)));
}

bool leaves_out(const Job& job, const EncodedPrompt& prompt) {
  const DataSpec& data = job.data;
  const int64_t length = std::ssize(prompt.ids);
  return job.objective.grpo && ((data.max_prompt_tokens > 0 && length > data.max_prompt_tokens) ||
                                (data.truncate && length >= data.row_length));
}

AnswerDecoder::AnswerDecoder(const TextModel& tokenizer, const EncodedPrompt& prompt)
    : tokenizer_(tokenizer) {
  if (prompt.chat) marks_ = tokenizer.answer_marks();
  for (auto id = prompt.ids.rbegin(); !prompt.chat && id != prompt.ids.rend() && recent_.size() < kRecentIds;
       ++id) {
    if (is_text(*id)) recent_.insert(recent_.begin(), *id);
  }
}

// A model's vocabulary may be padded past its tokenizer's.
bool AnswerDecoder::is_text(int32_t id) const {
  return id < tokenizer_.vocabulary_size() && !tokenizer_.tokenizer().is_special(id);
}

void AnswerDecoder::release_first() {
  const int32_t id = held_.front();
  held_.erase(held_.begin());
  if (!is_text(id)) return;
  if (recent_.size() > kRecentIds) recent_.erase(recent_.begin());
  const size_t before = tokenizer_.decode(recent_, true).size();
  recent_.push_back(id);
  const std::string bytes = tokenizer_.decode(recent_, true);
  pending_.append(bytes, std::min(before, bytes.size()));
}

std::string AnswerDecoder::add(int32_t id) {
  held_.push_back(id);
  while (!held_.empty()) {
    const auto mark = marks_.lower_bound(held_);
    if (mark == marks_.end() || std::ranges::mismatch(held_, mark->first).in1 != held_.end()) {
      release_first();
    } else if (mark->first == held_) {
      pending_ += mark->second;
      held_.clear();
    } else {
      break;
    }
  }
  return take_whole_characters(pending_, /*is_end=*/false);
}

std::string AnswerDecoder::finish() {
  while (!held_.empty()) release_first();
  return take_whole_characters(pending_, /*is_end=*/true);
}

std::string text_of_answer(const std::vector<int32_t>& ids, const EncodedPrompt& prompt,
                           const TextModel& tokenizer) {
  AnswerDecoder decoder(tokenizer, prompt);
  std::string text;
  for (const int32_t id : ids) text += decoder.add(id);
  return text + decoder.finish();
}

}  // namespace braise
