#include "text/tokenizer_file.h"

#include "base/error.h"

namespace braise {
namespace {

constexpr size_t kMaxKeys = 1000;

// Builds a TokenizerFile from the parser's events. A vocabulary held as Json would load in quadratic time.
class Reader final : public Json::json_sax_t {
 public:
  explicit Reader(TokenizerFile& file) : file_(file) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string&) override { return add(value); }
  bool binary(binary_t&) override { return false; }

  bool string(std::string& value) override {
    if (table_ == Table::kPair) {
      pair_.push_back(std::move(value));
    } else if (table_ != Table::kMerges) {
      add(std::move(value));
    } else if (!value.starts_with("#version")) {
      const size_t space = value.find(' ');
      if (space == std::string::npos || space != value.rfind(' ')) refuse_table();
      file_.merges.emplace_back(value.substr(0, space), value.substr(space + 1));
    }
    return true;
  }

  bool key(std::string& name) override {
    key_ = std::move(name);
    return true;
  }

  bool start_object(size_t) override {
    if (!enters("vocab", Table::kVocabulary)) open(Json::object());
    return true;
  }

  bool start_array(size_t) override {
    if (table_ == Table::kMerges) {
      table_ = Table::kPair;
    } else if (!enters("merges", Table::kMerges)) {
      open(Json::array());
    }
    return true;
  }

  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const std::string_view message = error.what();
    refuse("not valid JSON: {}", message.substr(message.find("] ") + 2, 300));
  }

 private:
  enum class Table { kNone, kVocabulary, kMerges, kPair };

  [[noreturn]] void refuse_table() const {
    if (table_ == Table::kVocabulary) refuse("model.vocab must map each token to its id");
    refuse("entry {} of model.merges is not a pair of tokens", file_.merges.size() + 1);
  }

  bool enters(std::string_view key, Table table) {
    if (table_ != Table::kNone || open_.size() != 2 || !in_model_ || key_ != key) return false;
    table_ = table;
    return true;
  }

  Json& place() {
    if (table_ != Table::kNone) refuse_table();
    if (open_.empty()) return file_.settings;
    Json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back();
    if (parent.size() >= kMaxKeys) refuse("an object has more than the limit of {} keys", kMaxKeys);
    return parent[key_];
  }

  bool add(Json value) {
    if (table_ == Table::kVocabulary) {
      file_.vocabulary.emplace_back(key_, token_id(value, "model.vocab"));
    } else {
      place() = std::move(value);
    }
    return true;
  }

  void open(Json container) {
    if (open_.size() >= kMaxJsonDepth)
      refuse("JSON is nested deeper than the limit of {} levels", kMaxJsonDepth);
    if (open_.size() == 1) in_model_ = key_ == "model" && container.is_object();
    open_.push_back(&(place() = std::move(container)));
  }

  bool close() {
    if (table_ == Table::kNone) open_.pop_back();
    if (table_ == Table::kPair) {
      if (pair_.size() != 2) refuse_table();
      file_.merges.emplace_back(std::move(pair_[0]), std::move(pair_[1]));
      pair_.clear();
    }
    table_ = table_ == Table::kPair ? Table::kMerges : Table::kNone;
    return true;
  }

  TokenizerFile& file_;
  std::vector<Json*> open_;
  std::string key_;
  bool in_model_ = false;
  Table table_ = Table::kNone;
  std::vector<std::string> pair_;
};

}  // namespace

TokenizerFile parse_tokenizer_file(std::string_view text) {
  TokenizerFile file;
  Reader reader(file);
  Json::sax_parse(text, &reader);
  return file;
}

const Json& member(const Json& object, std::string_view key) {
  static const Json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

const std::string& text_member(const Json& object, std::string_view key) {
  const Json& value = member(object, key);
  if (!value.is_string()) refuse("`{}` must be text in {:.100}", key, json_text(object));
  return value.get_ref<const std::string&>();
}

bool flag_member(const Json& object, std::string_view key, bool otherwise) {
  const Json& value = member(object, key);
  if (value.is_null()) return otherwise;
  if (!value.is_boolean()) refuse("`{}` must be true or false, not {:.100}", key, json_text(value));
  return value.get<bool>();
}

const Json& list_member(const Json& object, std::string_view key) {
  const Json& value = member(object, key);
  if (!value.is_array() && !value.is_null())
    refuse("`{}` must be a list, not {:.100}", key, json_text(value));
  return value;
}

int32_t token_id(const Json& value, std::string_view key) {
  if (!value.is_number_integer() || value.get<uint64_t>() >= kMaxTokenIds) {
    refuse("`{}` holds {:.100}, but must hold whole numbers from 0 to {}", key, json_text(value),
           kMaxTokenIds - 1);
  }
  return value.get<int32_t>();
}

}  // namespace braise
