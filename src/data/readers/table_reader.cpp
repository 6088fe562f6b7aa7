// Records from Parquet and Arrow files.
#include "data/examples/image_fields.h"
#include "data/examples/leftovers.h"
#include "data/readers/arrow_loader.h"
#include "data/readers/arrow_module.h"
#include "data/readers/names.h"
#include "data/readers/record.h"

namespace braise {
namespace {

class TableReader : public RecordReader {
 public:
  TableReader(const SourceFile& file, const std::function<bool(const std::string&, bool)>& is_wanted)
      : file_(file) {
    static auto* const open_table = load_from_arrow_module<decltype(braise_open_table)>(
        "braise_open_table", "the reader of Parquet and Arrow files");
    try {
      rows_.reset(open_table(file.path, file.format == FileFormat::kParquet, is_wanted));
    } catch (const std::exception& error) {
      refuse_damage(error);
    }
  }

  std::optional<Record> next() override {
    Record record{.location = {&file_, 0, records_ + 1}};
    try {
      if (!rows_->next(record.fields, record.bytes)) return std::nullopt;
    } catch (const std::exception& error) {
      refuse_damage(error);
    }
    if (record.bytes > kMaxRecordBytes) refuse_large_record(record.location);
    ++records_;
    return record;
  }

 private:
  [[noreturn]] void refuse_damage(const std::exception& error) const {
    refuse("{}: damaged or not {}{}: {}", file_.path.string(),
           file_.format == FileFormat::kParquet ? "Parquet" : "Arrow",
           records_ > 0 ? fmt::format(" after record {}", records_) : "", error.what());
  }

  const SourceFile& file_;
  std::unique_ptr<TableRows> rows_;
  int64_t records_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> read_table_records(const SourceFile& file, const DataSpec& data,
                                                 bool with_images) {
  const auto is_wanted = [&data, with_images](const std::string& name, bool is_nested) {
    const std::string plain = plain_name(name);
    const auto is_this = [&](const std::string& ignored) { return plain_name(ignored) == plain; };
    return std::ranges::none_of(data.ignored_fields, is_this) &&
           (is_nested || may_use_column(name, data.columns) || may_bear_on_meaning(plain) ||
            (with_images && is_image_column(name, data.columns)));
  };
  return std::make_unique<TableReader>(file, is_wanted);
}

std::unique_ptr<RecordReader> read_whole_table_records(const SourceFile& file) {
  return std::make_unique<TableReader>(file,
                                       [](const std::string& /*name*/, bool /*is_nested*/) { return true; });
}

}  // namespace braise
