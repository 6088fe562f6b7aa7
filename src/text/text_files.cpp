#include "text/text_files.h"

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/syntax.h"
#include "text/tokenizer_file.h"
#include "text/unicode.h"

namespace braise {
namespace {

std::string read_text(const fs::path& path, size_t max_bytes) {
  return decode_text(read_file(path, max_bytes), path.string());
}

Json read_optional_object(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json object = read_json(path);
  if (!object.is_object()) refuse("{}: expected a JSON object", path.string());
  return object;
}

// As in transformers, template files win over tokenizer_config.json.
void read_chat_templates(TextFiles& files) {
  for (const auto& [name, file] : {std::pair{"default", "chat_template.jinja"},
                                   {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    const fs::path path = files.folder / file;
    if (fs::exists(path))
      files.chat_templates[name] = {read_text(path, jinja::kMaxTemplateBytes), path.string()};
  }
  const Json& inside = member(files.tokenizer_config, "chat_template");
  if (!files.chat_templates.empty() || inside.is_null()) return;
  const std::string config = (files.folder / "tokenizer_config.json").string();
  const Json named = inside.is_array() ? inside : Json::array({{{"name", "default"}, {"template", inside}}});
  for (const Json& entry : named) {
    if (!member(entry, "name").is_string() || !member(entry, "template").is_string()) {
      refuse("{}: chat_template must be text, or a list of objects with `name` and `template`", config);
    }
    files.chat_templates[text_member(entry, "name")] = {text_member(entry, "template"),
                                                        config + ", chat_template"};
  }
}

}  // namespace

TextFiles read_text_files(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    refuse("{}: no such folder; a tokenizer is a model's folder, a Hub name or `bytes`", folder.string());
  }
  if (!fs::exists(folder / "tokenizer.json")) {
    refuse(
        "{} has no tokenizer.json. Name another tokenizer with model.data.tokenizer_name; or, if it has "
        "tokenizer.model or vocab.json, load it with transformers' AutoTokenizer and call save_pretrained",
        folder.string());
  }
  TextFiles files{folder, read_text(folder / "tokenizer.json", kMaxJsonFileBytes),
                  read_optional_object(folder / "tokenizer_config.json"),
                  read_optional_object(folder / "generation_config.json"),
                  read_optional_object(folder / "config.json")};
  if (!files.tokenizer_config.contains("added_tokens_decoder")) {  // Saved by an old transformers.
    files.tokenizer_config.update(read_optional_object(folder / "special_tokens_map.json"));
  }
  read_chat_templates(files);
  return files;
}

TextFiles bytes_text_files() {
  Json tokenizer = Json::parse(R"({
    "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    "post_processor": {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "pair": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}},
               {"SpecialToken": {"id": "<s>", "type_id": 1}}, {"Sequence": {"id": "B", "type_id": 1}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}},
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    "model": {"type": "BPE", "vocab": {}, "merges": []}})");
  int id = 0;
  for (; id < 256; ++id) {
    std::string token;
    append_byte_characters(token, std::string(1, static_cast<char>(id)));
    tokenizer["model"]["vocab"][token] = id;
  }
  Json config = {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"pad_token", "<pad>"}};
  for (const Json& token : config) {
    tokenizer["added_tokens"].push_back({{"id", id++},
                                         {"content", token},
                                         {"single_word", false},
                                         {"lstrip", false},
                                         {"rstrip", false},
                                         {"normalized", false},
                                         {"special", true}});
  }
  config["clean_up_tokenization_spaces"] = false;
  return {"bytes", json_text(tokenizer, 2) + "\n", config, Json::object(), Json::object()};
}

}  // namespace braise
