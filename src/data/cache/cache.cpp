// Hashes what decides an entry, and publishes entries whole.
#include "data/cache/cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>

#include "base/hash.h"
#include "base/strings.h"
#include "data/readers/text_stream.h"
#include "data/tokenized_files.h"
#include "formats/tokens/token_shards.h"

namespace braise {
namespace {

// Hashed in place of content that is not read. It includes ctime, because copying tools preserve mtime.
std::string file_identity(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) refuse("cannot read {}: {}", path.string(), std::strerror(errno));
  return fmt::format("{} {} {}.{} {}.{}", path.string(), status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

// `bytes` counts what has been read of all files.
std::string hash_file(const fs::path& path, int64_t max_records, int64_t& bytes,
                      const ShowProgress& show_progress) {
  // A few records, as for a rehearsal, are no reason to read a large file to its end.
  constexpr int64_t kFewRecords = 1000;
  constexpr int64_t kBytesForFewRecords = int64_t{64} << 20;
  const int64_t enough =
      max_records > 0 && max_records <= kFewRecords ? bytes + kBytesForFewRecords : INT64_MAX;
  Hasher content;
  ByteStream stream(path);
  for (std::string_view piece = stream.next(); !piece.empty(); piece = stream.next()) {
    if (bytes >= enough) {
      content.update_field(file_identity(path));
      break;
    }
    content.update(piece);
    bytes += std::ssize(piece);
    show_progress("Reading the data: " + format_bytes(bytes));
  }
  return content.hex();
}

// Every field of DataSpec is in the key unless it is named here, so a new one cannot be forgotten.
constexpr const char* kFieldsNotInKey[] = {
    // Paths. What they hold is hashed instead, so that moved data is not tokenized again.
    "train", "validation", "tokenizer", "vocab_file", "merge_file", "chat_template",
    // They weigh the entries, and change none.
    "weights",
    // What preparing adds.
    "train_shards", "validation_shards", "fingerprint", "validation_fingerprint", "reader_version"};

std::string cache_key(const std::vector<SourceFile>& files, const Job& job, const TextModel* tokenizer,
                      const ShowProgress& show_progress) {
  const DataSpec& data = job.data;
  Json settings = data;
  for (const char* field : kFieldsNotInKey) settings.erase(field);
  Hasher key;
  key.update_field(
      json_text(Json::array({kReaderVersion, settings, tokenizer != nullptr ? tokenizer->fingerprint() : "",
                             job.model.architecture.vocab, data.held_out_share > 0 ? job.seed : 0})));
  if (const ObjectiveSpec& objective = job.objective; objective.rows() != RowKind::kDocuments)
    key.update_field(
        fmt::format("{} {}", objective.row_noun(), objective.grpo ? objective.grpo->max_new_tokens : 0));
  int64_t bytes = 0;
  for (const SourceFile& file : files) {
    key.update_field(fmt::format("{} {}", static_cast<int>(file.format),
                                 hash_file(file.path, data.max_records, bytes, show_progress)));
  }
  if (job.model.architecture.learned_positions)
    key.update_field(std::to_string(job.model.architecture.max_positions));
  if (const auto& vision = job.model.architecture.vision) {
    key.update_field(fmt::format("{} {}", vision->image_token, hash_images(files, job, show_progress)));
  }
  return key.hex();
}

// Nothing if the entry is missing or damaged, so that it is built again.
std::optional<BuiltShards> read_entry(const fs::path& entry) {
  try {
    const auto built = read_json(entry / "report.json").get<BuiltShards>();
    const bool whole =
        TokenShards(entry / kRowsFolder).rows() == built.counts.rows &&
        (!built.held_out || TokenShards(entry / kHeldOutFolder).rows() == built.held_out->rows);
    return whole ? std::optional(built) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::vector<std::pair<uintmax_t, fs::file_time_type>> stamps(const std::vector<SourceFile>& files) {
  std::vector<std::pair<uintmax_t, fs::file_time_type>> all;
  all.reserve(files.size());
  for (const SourceFile& file : files)
    all.emplace_back(fs::file_size(file.path), fs::last_write_time(file.path));
  return all;
}

}  // namespace

CacheUpdate::CacheUpdate(fs::path cache_dir) : cache_dir_(std::move(cache_dir)) {
  std::error_code ignored;
  for (fs::path folder = cache_dir_; !fs::exists(folder, ignored) && folder.has_relative_path();) {
    missing_.push_back(std::exchange(folder, folder.parent_path()));
  }
}

CacheUpdate::~CacheUpdate() {
  staged_.clear();
  std::error_code not_empty;
  for (const fs::path& folder : missing_) fs::remove(folder, not_empty);
}

CacheUpdate::Entry CacheUpdate::find_or_build(const std::vector<SourceFile>& files, DataSplit split,
                                              const Job& job, const TextModel* tokenizer,
                                              const ShowProgress& show_progress) {
  const auto stamps_before = stamps(files);
  const fs::path folder = cache_dir_ / ("shards-" + cache_key(files, job, tokenizer, show_progress));
  if (std::optional<BuiltShards> built = read_entry(folder)) return {folder, *built, true};

  const fs::path staging = stage(folder, [folder] { return read_entry(folder).has_value(); });
  const BuiltShards built = build_shards(files, split, job, tokenizer, staging, show_progress);
  // Otherwise these rows would be stored under the key of other content.
  if (stamps(files) != stamps_before) {
    refuse("{}: a file changed while it was being read; run again once it is complete", recipe_key(split));
  }
  write_json(staging / "report.json", built);
  return {folder, built};
}

fs::path CacheUpdate::add_files(std::string_view kind, const std::map<std::string, std::string>& files) {
  Hasher key;
  for (const auto& [name, content] : files) {
    key.update_field(name);
    key.update_field(content);
  }
  fs::path folder = cache_dir_ / fmt::format("{}-{}", kind, key.hex());
  const auto is_there = [folder, files] {
    return std::ranges::all_of(files, [&](const auto& file) {
      return fs::exists(folder / file.first) && MappedFile(folder / file.first).bytes() == file.second;
    });
  };
  if (is_there()) return folder;
  const fs::path staging = stage(folder, is_there);
  for (const auto& [name, content] : files) write_file(staging / name, content);
  return folder;
}

// Two runs may still both publish. That is harmless, since they write the same bytes.
void CacheUpdate::commit() {
  for (const auto& [folder, is_there] : staged_) {
    if (!is_there()) folder->commit();
  }
}

const fs::path& CacheUpdate::stage(const fs::path& entry, std::function<bool()> is_there) {
  if (staged_.empty()) remove_abandoned();
  return staged_.emplace_back(std::make_unique<AtomicDirectory>(entry), std::move(is_there)).first->staging();
}

// Removes the staging folders of killed runs. A live run, even on another host, writes more often than
// daily.
void CacheUpdate::remove_abandoned() const {
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(24);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(cache_dir_, ignored)) {
    if (!entry.path().filename().string().starts_with(".shards-")) continue;
    fs::file_time_type newest = entry.last_write_time(ignored);
    if (newest > long_ago) continue;
    for (const auto& file : fs::recursive_directory_iterator(entry, ignored)) {
      newest = std::max(newest, file.last_write_time(ignored));
    }
    if (newest <= long_ago) fs::remove_all(entry, ignored);
  }
}

}  // namespace braise
