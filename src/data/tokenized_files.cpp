// One reader at a time feeds several tokenizing threads, whose results are put back in order.
#include "data/tokenized_files.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "base/hash.h"
#include "base/numbers.h"
#include "base/strings.h"
#include "data/examples/example.h"

namespace braise {
namespace {

int thread_count() {
  constexpr int kMostThreads = 32;  // One reader cannot feed more.
  if (const char* setting = std::getenv("BRAISE_DATA_THREADS")) {
    const std::string_view text = setting;
    const int count = parse_number<int>(text).value_or(0);
    if (count < 1 || count > 1024) {
      refuse("BRAISE_DATA_THREADS must be a number from 1 to 1024, but is {:?}", text);
    }
    return count;
  }
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return kMostThreads;
  return std::min(CPU_COUNT(&allowed), kMostThreads);
}

// Each thread reads a batch of records and takes a ticket, tokenizes the batch, and hands it over in ticket
// order. So memory holds one batch a thread, and examples and errors come in file order.
class OrderedTokenizer {
 public:
  OrderedTokenizer(std::span<const SourceFile> files, const Job& job, const TextModel* tokenizer,
                   Extent extent, const std::function<bool(TokenizedExample&)>& consume)
      : files_(files), job_(job), tokenizer_(tokenizer), extent_(extent), consume_(consume) {}

  void run() {
    {
      std::vector<std::jthread> threads;
      for (int more = thread_count() - 1; more > 0; --more) threads.emplace_back([this] { work(); });
      work();
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct Batch {
    int64_t ticket = 0;
    std::vector<Record> records;
    std::vector<TokenizedExample> examples;
    std::exception_ptr error;  // Thrown once the examples before it are handed over.
  };

  void work() {
    while (std::optional<Batch> batch = read_batch()) {
      try {
        for (Record& record : batch->records)
          tokenize_record(record, job_, tokenizer_, extent_, batch->examples);
      } catch (...) {
        batch->error = std::current_exception();
      }
      hand_over(*batch);
    }
  }

  std::unique_ptr<RecordReader> open(const SourceFile& file) const {
    if (file.format == FileFormat::kText) return read_passages(file, require_tokenizer(tokenizer_, {&file}));
    if (file.format == FileFormat::kJson) return read_json_records(file);
    // A reward may read any column.
    const bool has_prompts = job_.objective.rows() == RowKind::kPrompt;
    if (file.format == FileFormat::kCsv) return read_csv_records(file, job_.data.columns, has_prompts);
    if (has_prompts) return read_whole_table_records(file);
    return read_table_records(file, job_.data, job_.model.architecture.vision.has_value());
  }

  std::optional<Batch> read_batch() {
    constexpr size_t kBatchBytes = size_t{1} << 17;
    const std::lock_guard lock(reading_);
    if (stopped_ || next_file_ == files_.size()) return std::nullopt;
    Batch batch{.ticket = tickets_++};
    try {
      for (size_t bytes = 0; bytes < kBatchBytes && next_file_ < files_.size();) {
        if (!reader_) reader_ = open(files_[next_file_]);
        if (std::optional<Record> record = reader_->next()) {
          // A short record may name large images.
          bytes += record->bytes + sizeof(Record) + (job_.model.architecture.vision ? kBatchBytes / 8 : 0);
          batch.records.push_back(std::move(*record));
        } else {
          reader_.reset();
          ++next_file_;
        }
      }
    } catch (...) {
      batch.error = std::current_exception();
      next_file_ = files_.size();
    }
    return batch;
  }

  void hand_over(Batch& batch) {
    std::unique_lock lock(handing_);
    turn_changed_.wait(lock, [&] { return turn_ == batch.ticket; });
    try {
      for (TokenizedExample& tokenized : batch.examples) {
        if (stopped_) break;
        if (!tokenized.problem.empty() && !job_.data.skip_bad_records) {
          constexpr const char* kAdvice =
              "\nTo leave out bad records and count them, set model.data.skip_bad_records=true.";
          refuse("{}{}", tokenized.problem, tokenized.skipping_helps ? kAdvice : "");
        }
        stopped_ = !consume_(tokenized);
      }
      if (!stopped_ && batch.error) std::rethrow_exception(batch.error);
    } catch (...) {
      error_ = std::current_exception();
      stopped_ = true;
    }
    ++turn_;
    turn_changed_.notify_all();
  }

  std::span<const SourceFile> files_;
  const Job& job_;
  const TextModel* tokenizer_;
  Extent extent_;
  const std::function<bool(TokenizedExample&)>& consume_;
  std::atomic<bool> stopped_ = false;

  std::mutex reading_;
  size_t next_file_ = 0;
  std::unique_ptr<RecordReader> reader_;
  int64_t tickets_ = 0;

  std::mutex handing_;
  std::condition_variable turn_changed_;
  int64_t turn_ = 0;
  std::exception_ptr error_;
};

}  // namespace

void check_columns_apply(const Job& job, const Sources& train) {
  const auto is_all_text = [](const Sources& sources) {
    return std::ranges::all_of(sources.files,
                               [](const SourceFile& file) { return file.format == FileFormat::kText; });
  };
  if (job.data.columns.empty() || !is_all_text(train)) return;
  if (!job.data.validation.empty() && !is_all_text(find_sources(job.data, DataSplit::kValidation))) return;
  refuse(
      "model.data.columns is set, but every data file, such as {}, is read as plain text, which has no "
      "columns. Name a table *.csv or *.tsv, and JSON *.jsonl or *.json; or remove the setting",
      train.files.front().path.string());
}

void for_each_example(std::span<const SourceFile> files, const Job& job, const TextModel* tokenizer,
                      const std::function<bool(TokenizedExample&)>& consume) {
  check_column_names(job.data.columns);
  OrderedTokenizer(files, job, tokenizer, Extent::kAll, consume).run();
}

std::string hash_images(std::span<const SourceFile> files, const Job& job,
                        const ShowProgress& show_progress) {
  check_column_names(job.data.columns);
  std::vector<SourceFile> tables(files.begin(), files.end());
  std::erase_if(tables, [](const SourceFile& file) { return file.format == FileFormat::kText; });
  Hasher hasher;
  int64_t bytes = 0;
  int64_t records = 0;
  const std::function<bool(TokenizedExample&)> consume = [&](TokenizedExample& tokenized) {
    hasher.update_field(std::to_string(tokenized.images.size()));
    for (const std::string& image : tokenized.images) {
      hasher.update_field(image);
      bytes += std::ssize(image);
    }
    show_progress("Reading the images: " + format_bytes(bytes));
    return ++records != job.data.max_records;
  };
  OrderedTokenizer(tables, job, nullptr, Extent::kImagesOnly, consume).run();
  return hasher.hex();
}

}  // namespace braise
