// Records from CSV and TSV files. Arrow splits the rows; this file chooses the separator and the header line.
#include <algorithm>
#include <span>

#include "data/examples/example.h"
#include "data/questions/question.h"
#include "data/readers/arrow_loader.h"
#include "data/readers/arrow_module.h"
#include "data/readers/names.h"
#include "data/readers/record.h"
#include "data/readers/text_stream.h"

namespace braise {
namespace {

// The header must be within both limits. Blank lines do not count.
constexpr size_t kHeadLines = 50;
constexpr size_t kHeadBytes = size_t{256} << 10;
constexpr ptrdiff_t kLinesToLookAhead = 10;

// For a file with one column, where commas and semicolons are text. A TextStream never holds this character.
constexpr char kNoSeparator = '\r';

CsvRow split_row(std::string_view text, char separator, bool is_end = true) {
  static auto* const split_csv_row = load_from_arrow_module<decltype(braise_split_csv_row)>(
      "braise_split_csv_row", "the reader of CSV files");
  CsvRow row;
  split_csv_row(text, separator, is_end, row);
  return row;
}

size_t count_filled(const std::vector<std::string>& cells) {
  return cells.size() - std::ranges::count_if(cells, is_blank);
}

// Whether a space follows each separator, as in "prompt, completion".
bool is_spaced(const std::vector<std::string>& cells) {
  const auto starts_with_space = [](const std::string& cell) { return cell.starts_with(' '); };
  return !starts_with_space(cells[0]) && std::all_of(cells.begin() + 1, cells.end(), starts_with_space);
}

// A line near the start of the file, read as if it were the header.
struct HeadLine {
  std::string text;
  int64_t number = 0;
  std::vector<std::string> names;
  char separator = kNoSeparator;
  size_t usable = 0;  // How many of the names we can use. 0 unless they make a shape.

  // Up to the last name that is not blank.
  size_t width() const { return names.rend() - std::find_if_not(names.rbegin(), names.rend(), is_blank); }

  // As in files that were joined with `cat`.
  bool is_repeated_by(const std::vector<std::string>& cells) const {
    return names.size() > 1 && std::ranges::equal(cells, names, [](const auto& cell, const auto& name) {
             return cell.size() <= name.size() + 8 && plain_name(cell) == plain_name(name);
           });
  }
};

// Of the separators under which the line makes a shape, or else of all, takes the one that gives most
// columns.
HeadLine read_head_line(const std::string& text, int64_t number, const ColumnNames& columns,
                        bool prompts_suffice) {
  const auto is_prompt = [&](const std::string& name) { return is_prompt_column(name, columns); };
  const auto is_usable = [&](const std::string& name) { return may_use_column(name, columns); };
  HeadLine best;
  for (const char separator : {kNoSeparator, ',', ';', '\t', '|'}) {
    HeadLine line{text, number, split_row(text, separator).cells, separator};
    if (has_known_shape(line.names, columns)) line.usable = std::ranges::count_if(line.names, is_usable);
    if (prompts_suffice && line.usable == 0) line.usable = std::ranges::count_if(line.names, is_prompt);
    if (std::pair(line.usable > 0, line.names.size()) > std::pair(best.usable > 0, best.names.size()))
      best = line;
  }
  return best;
}

// A later line that could be the header instead of lines[0], or null. A data row may hold the word "text",
// but hardly more usable names than its header, or two of them.
const HeadLine* find_other_header(std::span<const HeadLine> lines) {
  const HeadLine& first = lines[0];
  for (const HeadLine& later : lines.subspan(1, std::min(std::ssize(lines) - 1, kLinesToLookAhead))) {
    if (std::ranges::count(later.text, '"') % 2 != 0) break;  // The next lines may be inside a field.
    const std::vector<std::string> cells = split_row(later.text, first.separator).cells;
    if (first.is_repeated_by(cells)) continue;
    const bool is_row = first.width() > 1 && cells.size() == first.names.size();
    const bool is_as_likely =
        later.usable > 0 && (later.width() > first.width() || later.usable > first.usable ||
                             (later.usable == first.usable && later.usable > 1));
    if (is_as_likely && (!is_row || later.separator == first.separator)) return &later;
    if (is_row) break;
  }
  return nullptr;
}

class CsvReader : public RecordReader {
 public:
  CsvReader(const SourceFile& file, const ColumnNames& columns, bool prompts_suffice)
      : file_(file), text_(file.path) {
    std::vector<HeadLine> lines;
    int64_t number = 0;
    for (const std::string& line : split(text_.peek(kHeadBytes).substr(0, kHeadBytes), '\n')) {
      ++number;
      if (lines.size() < kHeadLines && line.find_first_not_of(" ,;\t|\"") != std::string::npos)
        lines.push_back(read_head_line(line, number, columns, prompts_suffice));
    }
    if (lines.empty() && text_.at(kHeadBytes) == TextStream::kEnd) {
      text_.consume(kHeadBytes);
      return;
    }
    choose_header(lines, columns);
    while (text_.line() < header_.number) text_.consume(text_.line_end(0, kHeadBytes) + 1);
    header_.names = read_row();  // A name in quotes may hold a line break.
    strips_space_ = is_spaced(header_.names);
  }

  std::optional<Record> next() override {
    const std::vector<std::string>& names = header_.names;
    while (text_.at(0) != TextStream::kEnd) {
      Record record{.location = location_of(text_.line()), .fields = Json::object()};
      std::vector<std::string> cells = read_row();
      if (count_filled(cells) == 0 || header_.is_repeated_by(cells) || (fenced_ && cells[0] == "```"))
        continue;
      while (cells.size() > names.size() && is_blank(cells.back())) cells.pop_back();
      if (cells.size() > names.size()) {
        record.problem =
            fmt::format("the row has {} fields and the header {}; put quotes around a field that holds {:?}",
                        cells.size(), names.size(), header_.separator);
      }
      record.title = std::exchange(title_, "");
      auto& fields = record.fields.get_ref<Json::object_t&>();
      fields.reserve(names.size());
      for (size_t column = 0; column < names.size(); ++column) {
        if (is_blank(names[column])) continue;
        const bool present = column < cells.size();
        record.bytes += present ? cells[column].size() : 0;
        // Appending keeps two columns of one name apart, so that using either is refused.
        fields.emplace_back(names[column], present ? Json(std::move(cells[column])) : Json());
      }
      return record;
    }
    return std::nullopt;
  }

 private:
  RecordLocation location_of(int64_t line) const { return {&file_, line}; }

  // The header is the first line that names usable columns, and the lines above it are a title. Where another
  // line could be the header, the file is refused.
  void choose_header(std::span<const HeadLine> lines, const ColumnNames& columns) {
    auto header = std::ranges::find_if(lines, &HeadLine::usable);
    if (header == lines.end()) {
      // A title may hold a comma too, but the line below it then has another number of columns.
      auto wide = std::ranges::adjacent_find(lines, [](const HeadLine& line, const HeadLine& next) {
        return count_filled(line.names) > 1 &&
               split_row(next.text, line.separator).cells.size() == line.names.size();
      });
      if (wide == lines.end())
        wide = std::ranges::find_if(lines, [](const HeadLine& line) { return count_filled(line.names) > 1; });
      const HeadLine likeliest = wide != lines.end() ? *wide
                                 : lines.empty()     ? HeadLine{.number = 1}
                                                     : lines[0];
      refuse("{}: no usable header in the first {} lines or {} KiB: {}", location_of(likeliest.number).text(),
             kHeadLines, kHeadBytes >> 10, explain_unknown_columns(likeliest.names, columns));
    }
    // A title such as "Text" names a usable column too.
    for (; const HeadLine* other = find_other_header({header, lines.end()}); ++header) {
      if (other == &header[1] && header->width() == 1 && other->width() > 1 && !is_spaced(other->names))
        continue;
      refuse(
          "{}: both this line and line {} could be the header. Remove the title, or if that line is data, "
          "put quotes around its text and name the columns in model.data.columns",
          location_of(header->number).text(), other->number);
    }
    header_ = *header;
    // A line as full as the header may be the real header, with names that we do not know. But a space after
    // each comma, where the header has none, marks a sentence.
    const std::span<const HeadLine> titles(lines.begin(), header);
    for (const HeadLine& title : titles) {
      const std::vector<std::string> cells = split_row(title.text, header_.separator).cells;
      const bool is_title = count_filled(cells) < std::max<size_t>(count_filled(header_.names), 2) ||
                            (is_spaced(cells) && !is_spaced(header_.names));
      if (is_title && (header_.names.size() > 1 || titles.size() == 1)) continue;
      refuse(
          "{}: both this line and line {} could be the header. If this one is a title, remove it. If not, {}",
          location_of(title.number).text(), header_.number, explain_unknown_columns(cells, columns));
    }
    if (titles.empty()) return;
    fenced_ = titles.back().text.starts_with("```");
    if (titles.size() == 1 && (fenced_ || titles[0].text.starts_with("sep="))) return;  // Neither is a title.
    title_ = fmt::format("{}, above line {}: {:?}", file_.path.string(), header_.number,
                         titles[0].text.substr(0, 60));
  }

  // A wrong quote is refused and not skipped, because it hides where the next row starts.
  std::vector<std::string> read_row() {
    CsvRow row;
    for (size_t size = 8192; row.bytes == 0; size *= 2) {
      if (size > kMaxRecordBytes) refuse_large_record(location_of(text_.line()));
      const std::string_view window = text_.peek(size).substr(0, size);
      row = split_row(window, header_.separator, window.size() < size);
    }
    if (const std::optional<size_t> column = row.misquoted) {
      refuse(
          "{}: the quote that opens field `{}` does not enclose the whole field. Put quotes around all of "
          "it, with no space beside them, and write each quote inside them twice (\"\")",
          location_of(text_.line()).text(),
          *column < header_.names.size() ? trimmed(header_.names[*column]) : std::to_string(*column + 1));
    }
    for (size_t column = 1; strips_space_ && column < row.cells.size(); ++column) {
      if (!row.quoted[column] && row.cells[column].starts_with(' ')) row.cells[column].erase(0, 1);
    }
    text_.consume(row.bytes);
    return std::move(row.cells);
  }

  const SourceFile& file_;
  TextStream text_;
  HeadLine header_;
  std::string title_;          // Until the first record takes it.
  bool strips_space_ = false;  // A space after a separator is no part of a field.
  bool fenced_ = false;  // The title opens a Markdown code fence, so the line that closes it is no record.
};

}  // namespace

std::unique_ptr<RecordReader> read_csv_records(const SourceFile& file, const ColumnNames& columns,
                                               bool prompts_suffice) {
  return std::make_unique<CsvReader>(file, columns, prompts_suffice);
}

}  // namespace braise
