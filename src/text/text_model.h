// A tokenizer with its special tokens and chat template: all that turns text into ids and back.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/chat.h"

namespace braise {

class Tokenizer;
struct TextFiles;

struct LabelledTokens {
  std::vector<int32_t> ids;
  std::vector<bool> learned;  // Aligned with the ids.
  bool thinks = false;        // As in ChatRow.
};

// What a recipe changes about a tokenizer.
struct TextChanges {
  std::string chat_template;  // "chatml", a file or a model's folder. Empty: the tokenizer's own.
  Json chat_template_kwargs = Json::object();
  std::vector<std::string> added_tokens;
};

// Every method is thread-safe.
class TextModel {
 public:
  // "bytes" (256 bytes, then start, end and pad), or a Hugging Face folder.
  explicit TextModel(const std::string& name_or_folder, const TextChanges& changes = {});
  TextModel(TextFiles files, const TextChanges& changes);
  ~TextModel();

  const Tokenizer& tokenizer() const;
  const TextFiles& files() const;

  int64_t vocabulary_size() const;  // One more than the largest id.
  int64_t size_before_changes() const;
  std::optional<int32_t> start_id() const;
  std::optional<int32_t> end_id() const;
  std::optional<int32_t> pad_id() const;
  // What ends generation: the end token, generation_config.json's own, and the chat template's terminators.
  const std::vector<int32_t>& stop_ids() const;
  bool has_chat_template() const;
  // Whether the chat template may read a field of a message that has this name.
  bool template_reads_field(std::string_view name) const;
  // What the template writes to open an answer, such as "<|im_start|>assistant". Empty if that is unknown.
  std::string_view answer_opening() const;
  // The ids of the template's own marks within an answer, each with what stands for it in the answer's text.
  std::map<std::vector<int32_t>, std::string_view> answer_marks() const;
  std::string fingerprint() const;  // Of everything that decides the ids.

  // The ids of a message's text, in which a special token's spelling stays text. Refuses invalid UTF-8.
  std::vector<int32_t> encode(std::string_view text) const;
  // The ids of plain text, in which special tokens are tokens, as in transformers.
  std::vector<int32_t> encode_plain(std::string_view text) const;
  // Whether those two differ.
  bool spells_special_token(std::string_view text) const;
  // What the tokenizer's post-processor puts before a text, such as a start token. What it puts after
  // one is not used, because every document ends with end_id().
  const std::vector<int32_t>& prefix_ids() const;

  // The raw bytes, which may end inside a character. SentencePiece-style tokenizers drop a leading space.
  std::string decode(std::span<const int32_t> ids, bool skip_special) const;

  // One row, or several where the template rewrites earlier turns; see chat_rows(). These two refuse if there
  // is no template, or it cannot render the chat.
  std::vector<LabelledTokens> encode_chat(const Chat& chat) const;
  std::vector<int32_t> encode_prompt(const Chat& chat) const;

  // File name -> content, for an export that transformers loads: the tokenizer, tokenizer_config.json, the
  // template, and a generation_config.json with stop_ids(). With `thinks`, the template asks for reasoning by
  // default.
  std::map<std::string, std::string> export_files(bool thinks = false) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace braise
