// Records from JSON Lines, an array of objects, or indented objects. They are parsed by RapidJSON, because
// nlohmann's parser cannot read the NaN that Python writes for a missing value.
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <algorithm>
#include <cmath>

#include "base/numbers.h"
#include "data/readers/names.h"
#include "data/readers/record.h"
#include "data/readers/text_stream.h"

namespace braise {
namespace {

constexpr size_t kMaxFields = 10000;

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): RapidJSON calls these through templates.
struct RecordEvents : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, RecordEvents> {
  bool Null() { return builder.add(nullptr); }
  bool Bool(bool value) { return builder.add(value); }
  bool String(const char* text, size_t size, bool) { return builder.add(std::string_view(text, size)); }
  bool StartObject() { return builder.open(Json::object()); }
  bool StartArray() { return builder.open(Json::array()); }
  bool EndObject(size_t) { return builder.close(); }
  bool EndArray(size_t) { return builder.close(); }
  bool Key(const char* text, size_t size, bool) {
    builder.key.assign(text, size);
    if (builder.depth() == 1) field = builder.key;
    return true;
  }
  // RapidJSON's own conversion may differ from Python's in the last digit, which a template would print.
  bool RawNumber(const char* text, size_t size, bool) {
    if (const auto whole = parse_number<uint64_t>({text, size})) return builder.add(*whole);
    if (const auto negative = parse_number<int64_t>({text, size})) return builder.add(*negative);
    const double real = parse_number<double>({text, size}).value_or(NAN);
    return builder.add(std::isfinite(real) ? Json(real) : Json());
  }

  JsonBuilder builder{kMaxFields, "; from pandas, save with orient=\"records\""};
  std::string field;  // The record's latest.
};

// Lets RapidJSON read on through the window, as far as a record may reach. To it, a zero byte is the end.
struct WindowStream : rapidjson::MemoryStream {
  explicit WindowStream(TextStream& window) : MemoryStream(nullptr, 0), text(window) {}

  char Peek() const { return static_cast<char>(offset > kMaxRecordBytes ? 0 : std::max(text.at(offset), 0)); }
  size_t Tell() const { return offset; }
  char Take() {
    const char letter = Peek();
    if (letter != '\0') ++offset;
    return letter;
  }

  TextStream& text;
  size_t offset = 0;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

// Text is not validated here, but where a field is used.
template <unsigned kFlags, typename Stream>
Json parse_value(Stream& stream) {
  constexpr unsigned kNumberFlags = rapidjson::kParseNanAndInfFlag | rapidjson::kParseNumbersAsStringsFlag;
  RecordEvents events;
  std::string cause;
  try {
    const rapidjson::ParseErrorCode code =
        rapidjson::Reader().Parse<kFlags | kNumberFlags>(stream, events).Code();
    if (code == rapidjson::kParseErrorNone) return std::move(events.builder.root);
    cause = rapidjson::GetParseError_En(code);
    if (code == rapidjson::kParseErrorStringInvalidEncoding)
      cause =
          "a string holds a tab, line break or other control character; write it as an escape, such as \\n";
    if (stream.Peek() == '\0') cause = "it is cut short";
  } catch (const InputError& error) {
    cause = error.what();
  }
  if (events.field.empty()) reject("not valid JSON: {}", cause);
  reject("not valid JSON in or after field `{}`: {}", events.field.substr(0, 80), cause);
}

class JsonReader : public RecordReader {
 public:
  explicit JsonReader(const SourceFile& file) : file_(file), text_(file.path) {
    skip_space();
    in_array_ = text_.at(0) == '[';
    if (in_array_) text_.consume(1);
    by_line_ = !in_array_ && !starts_with_indented_object();
  }

  std::optional<Record> next() override {
    skip_space();
    if (in_array_) skip_array_punctuation();
    if (text_.at(0) == TextStream::kEnd) return std::nullopt;
    ++records_;
    Record record{.form = by_line_ ? Record::Form::kJsonText : Record::Form::kFields, .location = location()};
    record.bytes = by_line_ ? text_.line_end(0, kMaxRecordBytes) : parse_next_value(record.fields);
    if (record.bytes > kMaxRecordBytes) refuse_large_record(location());
    if (by_line_) record.text = text_.peek(record.bytes).substr(0, record.bytes);
    text_.consume(record.bytes);
    return record;
  }

 private:
  RecordLocation location() const {
    return {&file_, text_.line(), in_array_ ? std::max<int64_t>(records_, 1) : 0};
  }

  // Files joined with `cat` have a byte-order mark where each starts.
  void skip_space() {
    for (;;) {
      const std::string_view start = text_.peek(3);
      const bool mark = start.starts_with("\xef\xbb\xbf");
      if (!mark && (start.empty() || !is_blank(start.substr(0, 1)))) return;
      text_.consume(mark ? 3 : 1);
    }
  }

  // The first line ends no object, and the next starts none. If it did, the first would be a damaged record.
  bool starts_with_indented_object() {
    size_t end = text_.line_end(0, kMaxRecordBytes);
    if (trimmed(text_.peek(end).substr(0, end)).ends_with('}')) return false;
    while (end < kMaxRecordBytes && text_.at(end) == '\n') ++end;
    return text_.at(end) != '{';
  }

  void skip_array_punctuation() {
    if (records_ > 0 && text_.at(0) == ',') {
      text_.consume(1);
      skip_space();
    } else if (records_ > 0 && text_.at(0) != ']' && text_.at(0) != TextStream::kEnd) {
      refuse("{}: not valid JSON: a comma or `]` must follow this record", location().text());
    }
    if (text_.at(0) == TextStream::kEnd) refuse("{}: the JSON array is cut short", location().text());
    if (text_.at(0) != ']') return;
    text_.consume(1);
    skip_space();
    if (text_.at(0) == TextStream::kEnd) return;
    refuse(
        "{}: more follows the JSON array. A file holds either one array of objects or one object a line, "
        "such as {{\"messages\": [...]}}",
        RecordLocation{&file_, text_.line()}.text());
  }

  // Returns its size. Only the parser can tell where such a record ends, so a broken one cannot be skipped.
  size_t parse_next_value(Json& value) {
    WindowStream stream(text_);
    try {
      value = parse_value<rapidjson::kParseStopWhenDoneFlag>(stream);
    } catch (const BadRecord& error) {
      if (stream.offset <= kMaxRecordBytes) refuse("{}: {}", location().text(), error.what());
    }
    return stream.offset;
  }

  const SourceFile& file_;
  TextStream text_;
  bool in_array_ = false;
  bool by_line_ = false;
  int64_t records_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> read_json_records(const SourceFile& file) {
  return std::make_unique<JsonReader>(file);
}

Json parse_record(std::string_view text) {
  // The parser takes a zero byte for the end of its input, and would lose what follows.
  if (text.find('\0') != std::string_view::npos) reject("not valid JSON: it holds a zero byte");
  rapidjson::MemoryStream stream(text.data(), text.size());
  return parse_value<rapidjson::kParseNoFlags>(stream);
}

}  // namespace braise
