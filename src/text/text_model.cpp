#include "text/text_model.h"

#include "base/error.h"

namespace braise {

struct TextModel::Parts {
  std::vector<int32_t> prefix{256};
  std::vector<int32_t> suffix;
};

TextModel::TextModel(const std::string& name_or_folder) : parts_(std::make_unique<Parts>()) {
  if (name_or_folder != "bytes") refuse("{}: only the `bytes` tokenizer is supported", name_or_folder);
}
TextModel::~TextModel() = default;

int64_t TextModel::vocabulary_size() const {
  return 259;
}
std::optional<int32_t> TextModel::start_id() const {
  return 256;
}
std::optional<int32_t> TextModel::end_id() const {
  return 257;
}
std::optional<int32_t> TextModel::pad_id() const {
  return 258;
}
std::vector<int32_t> TextModel::stop_ids() const {
  return {257};
}
bool TextModel::has_chat_template() const {
  return false;
}
std::string TextModel::fingerprint() const {
  return "bytes";
}
const std::vector<int32_t>& TextModel::prefix_ids() const {
  return parts_->prefix;
}
const std::vector<int32_t>& TextModel::suffix_ids() const {
  return parts_->suffix;
}

std::vector<int32_t> TextModel::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  for (const char byte : text) ids.push_back(static_cast<unsigned char>(byte));
  return ids;
}

std::string TextModel::decode(std::span<const int32_t> ids, bool skip_special) const {
  const char* const specials[] = {"<s>", "</s>", "<pad>"};
  std::string text;
  for (const int32_t id : ids) {
    if (id < 256) text += static_cast<char>(id);
    if (id >= 256 && id < 259 && !skip_special) text += specials[id - 256];
  }
  return text;
}

LabelledTokens TextModel::encode_chat(const Json&, const Json&, bool) const {
  refuse("the `bytes` tokenizer has no chat template");
}

std::map<std::string, std::string> TextModel::export_files() const {
  return {};
}

}  // namespace braise
