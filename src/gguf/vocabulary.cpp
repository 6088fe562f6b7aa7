// llama.cpp has its own tokenizers, which a file picks by name. This finds the one that gives our ids.
#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "gguf/parts.h"
#include "text/text_files.h"
#include "text/tokenizer.h"

namespace braise {
namespace {

enum class TokenType : int32_t {
  kNormal = 1,
  kUnknown = 2,
  kControl = 3,
  kUserDefined = 4,
  kUnused = 5,
  kByte = 6
};

constexpr std::string_view kSpaceMark = "▁";
constexpr float kNeverMerged = -1e9F;

// A pre-tokenizer's steps in few words. Each splits the text further.
void spell_steps(const Json& step, std::string& words) {
  if (step.is_null()) return;
  const std::string& type = text_member(step, "type");
  if (type == "Sequence") {
    for (const Json& inner : list_member(step, "pretokenizers")) spell_steps(inner, words);
  } else if (type == "ByteLevel") {
    words += flag_member(step, "add_prefix_space") ? "<space>" : "";
    words += flag_member(step, "use_regex", true) ? "<gpt2>" : "";
  } else if (type == "Digits") {
    words += flag_member(step, "individual_digits") ? "<digit>" : "<digits>";
  } else if (type == "Split" && member(step, "behavior") == "Isolated" &&
             member(member(step, "pattern"), "Regex").is_string()) {
    words += text_member(member(step, "pattern"), "Regex");
  } else {
    words += fmt::format("<{} {}>", type, step.value("behavior", ""));
  }
}

const char* splitter_name(const TokenizerFile& file) {
  const std::string before_digits = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})";
  const std::string after_digits = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string cased =
      R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
      R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  // By the steps, and by whether a word of the vocabulary is taken whole.
  const std::map<std::pair<std::string, bool>, const char*> known = {
      {{"<gpt2>", false}, "gpt-2"},
      {{"<digit><gpt2>", false}, "smollm"},
      {{"<Punctuation Contiguous><gpt2><digits>[0-9][0-9][0-9]", false}, "falcon"},
      {{before_digits + after_digits, false}, "qwen2"},
      {{before_digits + "{1,3}" + after_digits, true}, "llama-bpe"},
      {{before_digits + "{1,3}" + after_digits, false}, "dbrx"},
      {{cased, true}, "tekken"}};
  std::string steps;
  spell_steps(member(file.settings, "pre_tokenizer"), steps);
  if (file.merges.empty() && steps.find("<space>") == std::string::npos)
    return "gpt-2";  // Each byte is a token.
  const auto found = known.find({steps, flag_member(member(file.settings, "model"), "ignore_merges")});
  const Json& normalizer = member(file.settings, "normalizer");
  const bool changes_text =
      !normalizer.is_null() && member(normalizer, "type") != "NFC" &&
      !(member(normalizer, "type") == "Sequence" && list_member(normalizer, "normalizers").empty());
  if (found == known.end() || changes_text) {
    refuse(
        "Braise knows no tokenizer of llama.cpp's that splits text as this model's does, so a GGUF file "
        "would give other ids. "
        "Export it without --format, and try llama.cpp's own converter");
  }
  return found->second;
}

void set_texts(gguf_context* file, const char* key, const std::vector<std::string>& texts) {
  std::vector<const char*> pointers;
  pointers.reserve(texts.size());
  for (const std::string& text : texts) pointers.push_back(text.c_str());
  gguf_set_arr_str(file, key, pointers.data(), pointers.size());
}

// llama.cpp joins the neighbours whose union has the highest score, so a token's is the rank of its merge.
std::vector<float> scores_of(const TextModel& text, const TokenizerFile& described, int64_t size) {
  std::vector<float> scores(size, kNeverMerged);
  TextFiles files = text.files();
  if (const std::shared_ptr<const SentencePiece> model = load_sentencepiece(files)) {
    for (int64_t id = 0; id < std::min(size, std::ssize(model->pieces)); ++id)
      scores[id] = model->pieces[id].score;
    if (!std::ranges::all_of(scores, [](float score) { return score == std::round(score); }))
      refuse(
          "the tokenizer is a unigram model, and llama.cpp would give other ids; export it without --format");
  }
  for (int64_t rank = std::ssize(described.merges) - 1; rank >= 0; --rank) {
    const std::optional<int32_t> id =
        text.tokenizer().find(described.merges[rank].first + described.merges[rank].second);
    if (id && *id < size) scores[*id] = -static_cast<float>(rank);
  }
  return scores;
}

void describe_tokens(gguf_context* file, const Tokenizer& tokenizer, int64_t size, bool has_byte_tokens) {
  std::vector<std::string> tokens(size);
  std::vector<TokenType> types(size, TokenType::kNormal);
  for (int32_t id = 0; id < size; ++id) {
    std::string& token = tokens[id] = id < tokenizer.id_limit() ? tokenizer.token(id) : "";
    if (token.empty() || token.find('\0') != std::string::npos) {
      token = fmt::format("[PAD{}]", id);
      types[id] = TokenType::kUnused;
    } else if (has_byte_tokens && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) {
      types[id] = TokenType::kByte;
    } else if (tokenizer.added().contains(id)) {
      types[id] = has_byte_tokens && token == "<unk>" ? TokenType::kUnknown
                  : tokenizer.is_special(id)          ? TokenType::kControl
                                                      : TokenType::kUserDefined;
    }
  }
  set_texts(file, "tokenizer.ggml.tokens", tokens);
  gguf_set_arr_data(file, "tokenizer.ggml.token_type", GGUF_TYPE_INT32, types.data(), types.size());
}

void describe_special_tokens(gguf_context* file, const TextModel& text, int64_t size) {
  const auto set_id = [&](const char* name, std::optional<int32_t> id) {
    if (id && *id < size)
      gguf_set_val_u32(file, fmt::format("tokenizer.ggml.{}_token_id", name).c_str(), *id);
  };
  const std::vector<int32_t>& prefix = text.prefix_ids();
  if (prefix.size() > 1)
    refuse(
        "the tokenizer starts each text with several tokens, and llama.cpp with one at most; export it "
        "without --format");
  // A file that names none gets an ordinary token for each of these two.
  set_id("bos", !prefix.empty() ? prefix.front() : text.start_id() ? text.start_id() : text.end_id());
  set_id("eos", text.end_id());
  set_id("padding", text.pad_id());
  std::vector<int32_t> other_stops = text.stop_ids();
  std::erase(other_stops, text.end_id().value_or(-1));
  if (!other_stops.empty()) set_id("eot", other_stops.back());
  if (other_stops.size() > 1) set_id("eom", other_stops[other_stops.size() - 2]);
  gguf_set_val_bool(file, "tokenizer.ggml.add_bos_token", !prefix.empty());
  gguf_set_val_bool(file, "tokenizer.ggml.add_eos_token", false);
}

void describe_templates(gguf_context* file, const TextModel& text) {
  const std::map<std::string, std::string> files = text.export_files();
  if (files.contains("chat_template.jinja"))
    gguf_set_val_str(file, "tokenizer.chat_template", files.at("chat_template.jinja").c_str());
  const Json config = Json::parse(files.at("tokenizer_config.json"));
  std::vector<std::string> names;
  for (const Json& named : list_member(config, "chat_template")) {
    const std::string& name = text_member(named, "name");
    if (name != "default") names.push_back(name);
    gguf_set_val_str(file, ("tokenizer.chat_template" + (name == "default" ? "" : "." + name)).c_str(),
                     text_member(named, "template").c_str());
  }
  if (!names.empty()) set_texts(file, "tokenizer.chat_templates", names);
}

}  // namespace

void describe_vocabulary(gguf_context* file, const TextModel& tokenizer, int64_t size) {
  const TextFiles& files = tokenizer.files();
  const TokenizerFile described =
      files.sentencepiece ? TokenizerFile() : parse_tokenizer_file(files.tokenizer);
  const bool marks_spaces =
      files.sentencepiece || flag_member(member(described.settings, "model"), "byte_fallback");
  gguf_set_val_str(file, "tokenizer.ggml.model", marks_spaces ? "llama" : "gpt2");
  gguf_set_val_str(file, "tokenizer.ggml.pre", marks_spaces ? "default" : splitter_name(described));
  describe_tokens(file, tokenizer.tokenizer(), size, marks_spaces);
  if (marks_spaces) {
    if (!tokenizer.tokenizer().find("<0x0A>"))
      refuse("the tokenizer has no tokens for bytes, which llama.cpp needs; export it without --format");
    const std::vector<float> scores = scores_of(tokenizer, described, size);
    gguf_set_arr_data(file, "tokenizer.ggml.scores", GGUF_TYPE_FLOAT32, scores.data(), scores.size());
    gguf_set_val_bool(file, "tokenizer.ggml.add_space_prefix",
                      tokenizer.tokenizer().token(tokenizer.encode_plain("a").at(0)).starts_with(kSpaceMark));
  } else {
    std::vector<std::string> merges;
    merges.reserve(described.merges.size());
    for (const auto& [left, right] : described.merges) merges.push_back(fmt::format("{} {}", left, right));
    set_texts(file, "tokenizer.ggml.merges", merges);
  }
  describe_special_tokens(file, tokenizer, size);
  describe_templates(file, tokenizer);
}

}  // namespace braise
