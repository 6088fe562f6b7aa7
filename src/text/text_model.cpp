// Interprets tokenizer_config.json as transformers does, and a recipe's changes to it.
#include "text/text_model.h"

#include <fmt/ranges.h>

#include <cstdlib>
#include <ctime>

#include "base/error.h"
#include "base/hash.h"
#include "base/system/process.h"
#include "text/chat/chat_rows.h"
#include "text/chat/chosen_template.h"
#include "text/text_export.h"
#include "text/tokenizer.h"

namespace braise {
namespace {

// Part of every fingerprint. Raise it when the same files come to give other ids or labels.
constexpr std::string_view kEncodingVersion = "3";

// Templates see a fixed day, so that a run resumed tomorrow, or prepared on two nodes, has the same tokens.
// This is the day that Llama 3's templates fall back to without a clock.
constexpr const char* kDefaultChatDate = "2024-07-26";

std::string chat_date() {
  const std::string date = environment_variable("BRAISE_CHAT_DATE");
  return date.empty() ? kDefaultChatDate : date;
}

std::tm parse_date(const std::string& text) {
  std::tm date{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%d", &date);
  if (rest == nullptr || *rest != '\0')
    refuse("BRAISE_CHAT_DATE is {:?}, but must look like {}", text, kDefaultChatDate);
  return date;
}

// Runs `read`, and puts the file's name before any error.
template <typename Read>
auto with_file_name(const TextFiles& files, std::string_view name, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    refuse("{}: {}", (files.folder / name).string(), error.what());
  }
}

Tokenizer read_tokenizer(TextFiles& files) {
  if (const auto pieces = load_sentencepiece(files))
    return Tokenizer(describe_sentencepiece(*pieces, files), pieces);
  return with_file_name(files, "tokenizer.json",
                        [&] { return Tokenizer(parse_tokenizer_file(files.tokenizer)); });
}

Json as_list(const Json& value) {
  return value.is_array() || value.is_null() ? value : Json::array({value});
}

}  // namespace

struct TextModel::Parts {
  Parts(TextFiles text_files, TextChanges text_changes)
      : files(std::move(text_files)), changes(std::move(text_changes)), tokenizer(read_tokenizer(files)) {
    with_file_name(files, "tokenizer_config.json", [&] { read_special_tokens(); });
    size_before_changes = tokenizer.id_limit();
    apply_changes();
    read_chat_formats();
  }

  void read_special_tokens();
  void name_token(const std::string& key, const Json& setting);
  std::vector<int32_t> configured_ids(std::string_view key) const;
  void apply_changes();
  void read_chat_formats();
  const ChatFormat& format_for(const Chat& chat) const;

  std::optional<int32_t> named_id(const std::string& key) const {
    const auto found = named_tokens.find(key);
    return found == named_tokens.end() ? std::nullopt : tokenizer.find(found->second);
  }

  TextFiles files;
  TextChanges changes;
  Tokenizer tokenizer;
  int64_t size_before_changes = 0;
  std::map<std::string, std::string> named_tokens;  // "eos_token" -> "</s>".
  std::map<std::string, ChatFormat> chat_formats;
  // A template's error is kept until a chat needs it, so that plain text still trains.
  std::map<std::string, std::string> template_errors;
  std::vector<int32_t> stop_ids;
};

// transformers makes an added token of each token that tokenizer_config.json mentions.
void TextModel::Parts::read_special_tokens() {
  const Json& config = files.tokenizer_config;
  std::map<int64_t, AddedToken> by_id;
  for (const auto& entry : member(config, "added_tokens_decoder").items()) {
    by_id[std::strtoll(entry.key().c_str(), nullptr, 10)] = AddedToken::from_json(entry.value());
  }
  for (const auto& [id, token] : by_id) tokenizer.add(token);
  for (const auto& entry : config.items()) {
    if (entry.key().ends_with("_token")) name_token(entry.key(), entry.value());
    if (entry.key() != "additional_special_tokens" && entry.key() != "extra_special_tokens") continue;
    for (const auto& extra : entry.value().items()) {
      name_token(entry.value().is_object() ? extra.key() : "", extra.value());
    }
  }
  for (const std::string key : {"bos_token", "eos_token"}) {  // GPT-2 names them in config.json alone.
    const std::vector<int32_t> ids = configured_ids(key + "_id");
    if (!config.contains(key) && !ids.empty() && tokenizer.added().contains(ids[0])) {
      named_tokens[key] = tokenizer.token(ids[0]);
    }
  }
  for (const Json& token : list_member(config, kTokensInMessagesField)) {
    if (token.is_string()) tokenizer.add({.content = token, .special = true, .in_messages = true});
  }
}

void TextModel::Parts::name_token(const std::string& key, const Json& setting) {
  if (!setting.is_string() && !setting.is_object()) return;
  AddedToken token =
      setting.is_string() ? AddedToken{setting.get<std::string>()} : AddedToken::from_json(setting);
  token.special = true;
  const std::optional<int32_t> id = tokenizer.find(token.content);
  if (!id && !token.content.empty() && (key == "bos_token" || key == "eos_token")) {
    refuse("{} is {:?}, which is not in tokenizer.json", key, token.content);
  }
  if (id && !tokenizer.added().contains(*id)) tokenizer.add(token);
  if (id && !key.empty()) named_tokens[key] = token.content;
}

// The model's own setting, less any id that this tokenizer lacks.
std::vector<int32_t> TextModel::Parts::configured_ids(std::string_view key) const {
  const Json& for_generation = member(files.generation_config, key);
  std::vector<int32_t> ids;
  for (const Json& id :
       as_list(for_generation.is_null() ? member(files.model_config, key) : for_generation)) {
    if (id.is_number_unsigned() && id < tokenizer.id_limit()) ids.push_back(id.get<int32_t>());
  }
  return ids;
}

void TextModel::Parts::apply_changes() {
  if (!changes.chat_template.empty()) {
    std::vector<std::string> base_ends;
    for (const int32_t id : configured_ids("eos_token_id")) {
      if (tokenizer.is_special(id)) base_ends.emplace_back(tokenizer.token(id));
    }
    ChosenTemplate chosen = read_chosen_template(changes.chat_template, base_ends);
    files.chat_templates = std::move(chosen.templates);
    for (const AddedToken& token : chosen.tokens) {
      if (!tokenizer.added().contains(tokenizer.find(token.content).value_or(-1))) tokenizer.add(token);
    }
  }
  for (const std::string& token : changes.added_tokens) {
    // A message must not be able to forge the template's own tokens.
    const bool of_template = std::ranges::any_of(files.chat_templates, [&](const auto& entry) {
      return entry.second.source.find(token) != std::string::npos;
    });
    tokenizer.add({.content = token, .special = true, .in_messages = !of_template});
  }
}

void TextModel::Parts::read_chat_formats() {
  const auto add_stop = [&](int32_t id) {
    if (std::ranges::count(stop_ids, id) == 0) stop_ids.push_back(id);
  };
  if (const std::optional<int32_t> end = named_id("eos_token")) add_stop(*end);
  std::ranges::for_each(configured_ids("eos_token_id"), add_stop);
  ChatGlobals globals{named_tokens, parse_date(chat_date())};
  globals.variables.update(changes.chat_template_kwargs);
  for (const auto& [name, file] : files.chat_templates) {
    if (name != "default" && name != "tool_use") continue;
    try {
      const auto made = chat_formats.try_emplace(name, jinja::Template(file.source, file.origin), globals,
                                                 tokenizer, stop_ids);
      stop_ids = made.first->second.stops();
    } catch (const InputError& error) {
      if (!changes.chat_template.empty()) throw;
      template_errors[name] = error.what();
    }
  }
  for (const auto& [name, value] : changes.chat_template_kwargs.items()) {
    const auto reads = [&](const auto& entry) { return entry.second.source().mentions(name); };
    if (template_errors.empty() && std::ranges::none_of(chat_formats, reads))
      refuse("model.data.chat_template_kwargs has `{}`, which the chat template never reads; remove it",
             name);
  }
  // As in an instruct model, the end token is then the one that ends an answer: many programs stop only at
  // that.
  if (changes.chat_template.empty()) return;
  const ChatFormat& format = chat_formats.at("default");
  if (!format.source().mentions("eos_token") && !format.terminator(false).empty())
    files.tokenizer_config["eos_token"] = named_tokens["eos_token"] = format.terminator(false);
}

const ChatFormat& TextModel::Parts::format_for(const Chat& chat) const {
  const char* name =
      !chat.tools.is_null() && files.chat_templates.contains("tool_use") ? "tool_use" : "default";
  if (template_errors.contains(name)) refuse("{}", template_errors.at(name));
  if (!chat_formats.contains(name)) refuse("the tokenizer {} has no chat template", files.folder.string());
  return chat_formats.at(name);
}

TextModel::TextModel(const std::string& name_or_folder, const TextChanges& changes)
    : TextModel(name_or_folder == "bytes" ? bytes_text_files() : read_text_files(name_or_folder), changes) {}

TextModel::TextModel(TextFiles files, const TextChanges& changes)
    : parts_(std::make_unique<Parts>(std::move(files), changes)) {}

TextModel::~TextModel() = default;

const Tokenizer& TextModel::tokenizer() const {
  return parts_->tokenizer;
}
const TextFiles& TextModel::files() const {
  return parts_->files;
}
int64_t TextModel::size_before_changes() const {
  return parts_->size_before_changes;
}
int64_t TextModel::vocabulary_size() const {
  return parts_->tokenizer.id_limit();
}
std::optional<int32_t> TextModel::start_id() const {
  return parts_->named_id("bos_token");
}
std::optional<int32_t> TextModel::end_id() const {
  return parts_->named_id("eos_token");
}
std::optional<int32_t> TextModel::pad_id() const {
  return parts_->named_id("pad_token");
}
const std::vector<int32_t>& TextModel::stop_ids() const {
  return parts_->stop_ids;
}
bool TextModel::has_chat_template() const {
  return parts_->files.chat_templates.contains("default");
}
const std::vector<int32_t>& TextModel::prefix_ids() const {
  return parts_->tokenizer.prefix_ids();
}

std::vector<int32_t> TextModel::encode(std::string_view text) const {
  return parts_->tokenizer.encode(text);
}

std::vector<int32_t> TextModel::encode_plain(std::string_view text) const {
  return spells_special_token(text) ? tokenizer().encode(MarkedText(text)) : encode(text);
}

bool TextModel::spells_special_token(std::string_view text) const {
  for (auto match = tokenizer().find_spelling(text, 0); match;
       match = tokenizer().find_spelling(text, match->range.end)) {
    const AddedToken& token = tokenizer().added().at(match->id);
    if (token.special && !token.in_messages) return true;
  }
  return false;
}

bool TextModel::template_reads_field(std::string_view name) const {
  return std::ranges::any_of(parts_->chat_formats,
                             [&](const auto& entry) { return entry.second.source().mentions_field(name); });
}

std::map<std::vector<int32_t>, std::string_view> TextModel::answer_marks() const {
  std::map<std::vector<int32_t>, std::string_view> marks;
  if (const auto format = parts_->chat_formats.find("default"); format != parts_->chat_formats.end()) {
    for (const auto& [written, shown] : format->second.answer_marks()) marks[encode_plain(written)] = shown;
  }
  return marks;
}

std::string_view TextModel::answer_opening() const {
  const auto format = parts_->chat_formats.find("default");
  return format == parts_->chat_formats.end() ? std::string_view() : format->second.opening();
}

std::string TextModel::decode(std::span<const int32_t> ids, bool skip_special) const {
  return parts_->tokenizer.decode(ids, skip_special);
}

std::string TextModel::fingerprint() const {
  Hasher hasher;
  hasher.update_field(kEncodingVersion);
  hasher.update_field(files().sentencepiece ? *files().sentencepiece + json_text(files().tokenizer_config)
                                            : files().tokenizer);
  hasher.update_field(json_text(parts_->changes.chat_template_kwargs));
  hasher.update_field(fmt::format("{} {}", parts_->named_tokens, parts_->stop_ids));
  for (const auto& [id, token] : parts_->tokenizer.added()) {
    hasher.update_field(fmt::format("{} {} {} {} {} {} {} {}", id, token.special, token.in_messages,
                                    token.normalized, token.single_word, token.lstrip, token.rstrip,
                                    token.content));
  }
  for (const auto& [name, file] : parts_->files.chat_templates) {
    hasher.update_field(name);
    hasher.update_field(file.source);
    if (file.source.find("strftime_now") != std::string::npos) hasher.update_field(chat_date());
  }
  return hasher.hex();
}

std::vector<LabelledTokens> TextModel::encode_chat(const Chat& chat) const {
  std::vector<LabelledTokens> rows;
  for (const ChatRow& row : chat_rows(parts_->format_for(chat), chat)) {
    std::vector<size_t> cuts;
    for (const ByteRange& answer : row.answers) cuts.insert(cuts.end(), {answer.begin, answer.end});
    LabelledTokens& tokens = rows.emplace_back(tokenizer().encode(row.text, cuts));
    tokens.learned.resize(tokens.ids.size());
    tokens.thinks = row.thinks;
    for (size_t at = 0; at < cuts.size(); at += 2) {
      // A tokenizer's settings can keep a token from forming, as `single_word` does beside a letter.
      if (cuts[at + 1] == 0 || std::ranges::count(stop_ids(), tokens.ids[cuts[at + 1] - 1]) == 0) {
        refuse(
            "the tokenizer ({}) splits the token that ends an answer, so the model would never stop; check "
            "that token's `single_word` and `normalized` in tokenizer.json",
            files().folder.string());
      }
      std::fill(tokens.learned.begin() + cuts[at], tokens.learned.begin() + cuts[at + 1], true);
    }
  }
  return rows;
}

std::vector<int32_t> TextModel::encode_prompt(const Chat& chat) const {
  const ChatFormat& format = parts_->format_for(chat);
  return tokenizer().encode(format.render({chat, format.style()}, chat.messages.size(), true).text);
}

std::map<std::string, std::string> TextModel::export_files(bool thinks) const {
  TextChanges changes = parts_->changes;
  for (const auto& [name, format] : parts_->chat_formats) {
    const Json switches = thinks ? format.switches_to_think() : Json::object();
    for (const auto& [variable, value] : switches.items())
      changes.chat_template_kwargs.emplace(variable, Json(value));
  }
  return text_export_files(*this, changes, parts_->named_tokens);
}

}  // namespace braise
