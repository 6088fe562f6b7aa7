// Record: one entry of a data file as it was read, and the readers that give them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "data/readers/sources.h"

namespace braise {

class TextModel;

inline constexpr size_t kMaxRecordBytes = size_t{64} << 20;

// model.data.columns: a role, such as "prompt" -> the user's name for that column.
using ColumnNames = std::map<std::string, std::string>;

// One record is wrong and the next may be fine, so skip_bad_records applies. The catcher adds the location.
class BadRecord : public InputError {
 public:
  using InputError::InputError;
};

// A fault that the file's other records probably share, such as its encoding. Skipping is no remedy for that.
class BadFile : public BadRecord {
 public:
  using BadRecord::BadRecord;
};

template <typename... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw BadRecord(fmt::format(format, std::forward<Args>(args)...));
}

struct RecordLocation {
  const SourceFile* file = nullptr;
  int64_t line = 0;    // From 1. 0: the file has no lines.
  int64_t record = 0;  // From 1. 0: the line says enough.

  // "my.jsonl, line 7001"
  std::string text() const {
    std::string where = file->path.string();
    if (line > 0) where += fmt::format(", line {}", line);
    if (record > 0) where += fmt::format(", record {}", record);
    return where;
  }
};

// JSON lines stay text here, so that the threads that tokenize can parse them in parallel.
struct Record {
  enum class Form { kJsonText, kFields, kPassage };

  Form form = Form::kFields;
  RecordLocation location;
  std::string text;     // kJsonText and kPassage
  Json fields;          // kFields: column -> value
  size_t bytes = 0;     // About how large it is.
  std::string problem;  // If set, it is a bad record.
  std::string title;    // On a CSV file's first record: the title that was skipped, with its location.

  // A text file is one record, but comes in passages of a few kilobytes.
  std::string context;  // The text just before this passage.
  bool first = true;
  bool last = true;
};

class RecordReader {
 public:
  virtual ~RecordReader() = default;
  virtual std::optional<Record> next() = 0;
};

// All arguments must outlive the reader. Damage that hides where the next record starts is refused.
std::unique_ptr<RecordReader> read_json_records(const SourceFile& file);
std::unique_ptr<RecordReader> read_csv_records(const SourceFile& file, const ColumnNames& columns,
                                               bool prompts_suffice = false);
std::unique_ptr<RecordReader> read_table_records(const SourceFile& file, const DataSpec& data,
                                                 bool with_images);
// With every column, and not only those that training may read.
std::unique_ptr<RecordReader> read_whole_table_records(const SourceFile& file);
// Passages end where `tokenizer` ends a token, whatever follows.
std::unique_ptr<RecordReader> read_passages(const SourceFile& file, const TextModel& tokenizer);

// Rejects broken JSON, naming the field in which it breaks.
Json parse_record(std::string_view text);

[[noreturn]] inline void refuse_large_record(const RecordLocation& location) {
  refuse(
      "{}: the record is larger than the limit of {} MiB. Look for a quote or bracket that is not closed, or "
      "save so long a text as a .txt file",
      location.text(), kMaxRecordBytes >> 20);
}

}  // namespace braise
