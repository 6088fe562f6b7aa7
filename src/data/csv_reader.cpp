#include <algorithm>

#include "data/records.h"
#include "data/shapes.h"
#include "data/text_stream.h"
#include "data/words.h"

namespace braise {
namespace {

constexpr int kMaxTitleLines = 50;
constexpr size_t kMaxHeaderBytes = size_t{1} << 16;

// The separator of a file with one column, where commas and semicolons are text.
constexpr char kNoSeparator = '\n';

std::vector<std::string> split_line(std::string_view line, char separator, bool unquote) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (const char letter : line) {
    if (unquote && letter == '"') {
      quoted = !quoted;
    } else if (letter == separator && !quoted) {
      cells.emplace_back();
    } else {
      cells.back() += letter;
    }
  }
  return cells;
}

size_t count_filled(const std::vector<std::string>& cells) {
  return cells.size() - std::ranges::count_if(cells, is_blank);
}

class CsvReader : public RecordReader {
 public:
  CsvReader(const SourceFile& file, const ColumnNames& columns) : file_(file), text_(file.path) {
    find_header(columns);
  }

  std::optional<Record> next() override {
    while (text_.at(0) != TextStream::kEnd) {
      Record record{.place = place()};
      std::vector<std::string> cells = read_row();
      if (count_filled(cells) == 0 || repeats_header(cells) || (fenced_ && cells[0] == "```")) continue;
      while (cells.size() > header_.size() && is_blank(cells.back())) cells.pop_back();
      if (cells.size() > header_.size()) {
        record.problem =
            fmt::format("the row has {} fields and the header {}; put quotes around a field that holds {:?}",
                        cells.size(), header_.size(), separator_);
      }
      record.fields = Json::object();
      auto& fields = record.fields.get_ref<Json::object_t&>();
      for (size_t column = 0; column < header_.size(); ++column) {
        if (is_blank(header_[column])) continue;
        const bool present = column < cells.size();
        record.bytes += present ? cells[column].size() : 0;
        // Appending keeps two columns of one name apart, so that using either is refused.
        fields.emplace_back(header_[column], present ? Json(std::move(cells[column])) : Json());
      }
      return record;
    }
    return std::nullopt;
  }

 private:
  Place place() const { return {&file_, text_.line()}; }

  // The header is the first line that names usable columns under some separator; what is above it is a title.
  void find_header(const ColumnNames& columns) {
    std::vector<std::string> likeliest;
    Place likeliest_place = place();
    for (int line = 0; line < kMaxTitleLines && header_.empty() && text_.at(0) != TextStream::kEnd;) {
      const size_t end = text_.line_end(0, kMaxHeaderBytes);
      if (end > kMaxHeaderBytes) break;
      const std::string_view text = text_.peek(end).substr(0, end);
      for (const char separator : {',', ';', '\t', '|'}) {
        const std::vector<std::string> names = split_line(text, separator, true);
        if (count_filled(names) > count_filled(likeliest) && count_filled(likeliest) < 2) {
          likeliest = names;
          likeliest_place = place();
        }
        if (names.size() <= header_.size() || !has_known_shape(names, columns)) continue;
        header_ = names;
        separator_ = names.size() == 1 ? kNoSeparator : separator;
        spaced_ = std::all_of(names.begin() + 1, names.end(),
                              [](const std::string& name) { return name.starts_with(' '); }) &&
                  !text.starts_with(' ');
      }
      line += is_blank(text) ? 0 : 1;
      fenced_ = fenced_ || text.starts_with("```");
      text_.consume(end + 1);
    }
    if (!header_.empty() || (likeliest.empty() && text_.at(0) == TextStream::kEnd)) return;
    refuse("{}: no usable header in the first {} lines: {}", likeliest_place.text(), kMaxTitleLines,
           explain_unknown_columns(likeliest, columns));
  }

  // As in files joined with `cat`.
  bool repeats_header(const std::vector<std::string>& cells) const {
    return header_.size() > 1 && std::ranges::equal(cells, header_, [](const auto& cell, const auto& name) {
             return cell.size() <= name.size() + 8 && plain_name(cell) == plain_name(name);
           });
  }

  int letter_at(size_t offset) {
    if (offset > kMaxRecordBytes) refuse_large_record(place());
    return text_.at(offset);
  }

  bool ends_field(int letter) const {
    return letter == separator_ || letter == '\n' || letter == TextStream::kEnd;
  }

  size_t skip_spaces(size_t at) {
    while (letter_at(at) == ' ') ++at;
    return at;
  }

  std::vector<std::string> read_row() {
    std::vector<std::string> cells;
    for (size_t at = 0;; ++at) {
      std::string& cell = cells.emplace_back();
      if (const size_t start = skip_spaces(at); letter_at(start) == '"') {
        at = skip_spaces(read_quoted(start + 1, cell, cells.size() - 1));
        if (!ends_field(letter_at(at))) return read_row_without_quoting(cells.size() - 1);
      } else {
        if (spaced_ && cells.size() > 1 && letter_at(at) == ' ') ++at;
        for (; !ends_field(letter_at(at)); ++at) cell += static_cast<char>(letter_at(at));
      }
      if (letter_at(at) == '\n' || letter_at(at) == TextStream::kEnd) {
        text_.consume(at + 1);
        return cells;
      }
      // Blank cells past the header's are not kept, so a line of separators costs no memory.
      if (cells.size() > header_.size() && (is_blank(cell) || cells.size() > kMaxHeaderBytes))
        cells.pop_back();
    }
  }

  // Returns the offset after the closing quote.
  size_t read_quoted(size_t at, std::string& cell, size_t column) {
    for (;; ++at) {
      const int letter = letter_at(at);
      if (letter == TextStream::kEnd) refuse_quote(column, "is never closed");
      if (letter == '"' && letter_at(++at) != '"') return at;
      cell += static_cast<char>(letter);
    }
  }

  // Many tab-separated files know no quoting, so a field may simply start with a quote.
  std::vector<std::string> read_row_without_quoting(size_t column) {
    const size_t end = text_.line_end(0, kMaxRecordBytes);
    const std::string_view line = text_.peek(end).substr(0, end);
    if (end > kMaxRecordBytes || (separator_ != '\t' && file_.format != FileFormat::kTsv) ||
        std::cmp_not_equal(std::ranges::count(line, '\t') + 1, header_.size())) {
      refuse_quote(column, "closes before the field ends");
    }
    std::vector<std::string> cells = split_line(line, '\t', false);
    text_.consume(end + 1);
    return cells;
  }

  [[noreturn]] void refuse_quote(size_t column, std::string_view fault) const {
    refuse("{}: the quote that opens field `{}` {}; inside quotes, write a quote twice (\"\")",
           place().text(), column < header_.size() ? header_[column] : std::to_string(column + 1), fault);
  }

  const SourceFile& file_;
  TextStream text_;
  std::vector<std::string> header_;
  char separator_ = ',';
  bool spaced_ = false;  // The header has a space after each separator, so one there is no part of a field.
  bool fenced_ = false;  // The table was pasted with Markdown's code fence around it.
};

}  // namespace

std::unique_ptr<RecordReader> read_csv_records(const SourceFile& file, const ColumnNames& columns) {
  return std::make_unique<CsvReader>(file, columns);
}

}  // namespace braise
