// Tokenizes what a model is asked, exactly as training would have up to the answer.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "job/job.h"
#include "text/text_model.h"

namespace braise {

// How a lone question reaches a model. Anything more needs the chat template.
struct PromptStyle {
  bool chat = false;
  std::string separator;  // Without `chat`: what ends a prompt. Empty: it is plain text to continue.
  std::optional<std::string> system;  // For chats that have no system message.
};

// That of the job's own training pairs.
PromptStyle style_in_training(const Job& job, const TextModel& tokenizer);

struct EncodedPrompt {
  std::vector<int32_t> ids;
  bool chat = false;
  std::string text;  // Without `chat`: what the answer continues.
};

// `chat` has `images` image parts, if the style is a chat's.
EncodedPrompt encode_prompt(Chat chat, size_t images, const PromptStyle& style, const TextModel& tokenizer,
                            const Job& job);

// The most tokens that a prompt may have.
int64_t context_of(const Job& job);
void check_fits_context(const EncodedPrompt& prompt, const Job& job);

// Whether the job is GRPO, and its limits on length drop this prompt.
bool leaves_out(const Job& job, const EncodedPrompt& prompt);

// Turns an answer's ids into text as they come, in time that does not grow with the answer.
class AnswerDecoder {
 public:
  AnswerDecoder(const TextModel& tokenizer, const EncodedPrompt& prompt);

  // Each returns whole characters, without special tokens. Reasoning stands in <think> tags, whatever marks
  // the template has for it.
  std::string add(int32_t id);
  std::string finish();

 private:
  bool is_text(int32_t id) const;
  void release_first();

  const TextModel& tokenizer_;
  std::vector<int32_t>
      recent_;  // Some decoders drop the space that begins a text, so each id follows others.
  std::map<std::vector<int32_t>, std::string_view> marks_;
  std::vector<int32_t> held_;  // They may yet become a mark.
  std::string pending_;
};

// The same for a whole answer.
std::string text_of_answer(const std::vector<int32_t>& ids, const EncodedPrompt& prompt,
                           const TextModel& tokenizer);

}  // namespace braise
