// The binary files of a shard folder, with a checksum for each row.
#include "formats/tokens/token_shards.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/numbers.h"
#include "formats/tokens/corpus_blend.h"
#include "formats/tokens/row_attachments.h"
#include "formats/tokens/shard_mix.h"

namespace braise {

static_assert(std::endian::native == std::endian::little, "token shards are little-endian");

constexpr std::string_view kFormat = "braise-token-shards";
constexpr int kTextVersion = 1;
constexpr int kImagesVersion = 2;  // So that an older Braise does not train on the text alone.
constexpr int kRecordsVersion = 3;
constexpr int64_t kLargestInt32 = std::numeric_limits<int32_t>::max();

// One entry of rows.bin. A row starts where the one before it ends.
struct RowEntry {
  uint64_t token_end = 0;
  uint64_t document_end = 0;
  uint64_t sum = 0;  // Of its ids and targets as stored.
};

// In targets.bin, all bits set stands for kNoTarget.
template <typename Word>
constexpr Word kStoredNoTarget = std::numeric_limits<Word>::max();

template <typename Value>
std::string_view bytes_of(std::span<const Value> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

[[noreturn]] void refuse_damage(const fs::path& folder, std::string_view what) {
  refuse("the token shards in {} are damaged: {}. Delete that folder and prepare the data again",
         folder.string(), what);
}

class BufferedFile {
 public:
  explicit BufferedFile(const fs::path& path) : file_(path) {}

  template <typename Value>
  void append(std::span<const Value> values) {
    buffer_ += bytes_of(values);
    if (buffer_.size() >= size_t{1} << 18) flush();
  }

  void commit() {
    flush();
    file_.commit();
  }

 private:
  void flush() {
    file_.write(buffer_);
    buffer_.clear();
  }

  AtomicFile file_;
  std::string buffer_;
};

namespace {

// Returns the sum of what it stored.
template <typename Word>
uint64_t append_words(BufferedFile& file, const std::vector<int32_t>& values) {
  std::vector<Word> words(values.size());
  std::ranges::transform(values, words.begin(), [](int32_t value) {
    return value == kNoTarget ? kStoredNoTarget<Word> : static_cast<Word>(value);
  });
  file.append<Word>(words);
  return std::accumulate(words.begin(), words.end(), uint64_t{0});
}

Json read_shards_json(const fs::path& folder) {
  Json manifest = read_json(folder / "shards.json");
  if (!manifest.is_object() || !manifest.contains("format") || manifest["format"] != kFormat) {
    refuse_damage(folder, "shards.json does not describe token shards");
  }
  if (manifest["version"] != kTextVersion && manifest["version"] != kImagesVersion &&
      manifest["version"] != kRecordsVersion) {
    refuse(
        "the token shards in {} have format version {}, and this Braise reads up to {}; prepare the data "
        "again",
        folder.string(), json_text(manifest["version"]), kRecordsVersion);
  }
  if (!manifest["fingerprint"].is_string()) refuse_damage(folder, "shards.json has no fingerprint");
  return manifest;
}

}  // namespace

struct TokenShards::Files {
  explicit Files(fs::path folder) : folder(std::move(folder)) {}

  uint64_t number(const char* key, uint64_t minimum, uint64_t maximum) const {
    const auto found = manifest.find(key);
    if (found == manifest.end() || !found->is_number_unsigned() || found->get<uint64_t>() < minimum ||
        found->get<uint64_t>() > maximum) {
      refuse_damage(folder, fmt::format("`{}` in shards.json is missing or out of range", key));
    }
    return found->get<uint64_t>();
  }

  void check_size(const MappedFile& file, const char* name, uint64_t expected) const {
    if (file.bytes().size() == expected) return;
    refuse_damage(folder, fmt::format("{} has {} bytes, not {}", name, file.bytes().size(), expected));
  }

  // False if a value is out of range or the sum is wrong.
  template <typename Word>
  bool read_tokens(uint64_t first, uint64_t expected_sum, uint64_t largest_id, uint64_t largest_target,
                   Row& row) const {
    uint64_t sum = 0;
    for (size_t at = 0; at < row.ids.size(); ++at) {
      const Word id = load_value<Word>(ids.bytes(), first + at);
      const Word target = load_value<Word>(targets.bytes(), first + at);
      const bool has_target = target != kStoredNoTarget<Word>;
      if (id > largest_id || (has_target && target > largest_target)) return false;
      row.ids[at] = static_cast<int32_t>(id);
      row.targets[at] = has_target ? static_cast<int32_t>(target) : kNoTarget;
      sum += uint64_t{id} + target;
    }
    return sum == expected_sum;
  }

  fs::path folder;
  Json manifest = read_shards_json(folder);
  MappedFile ids{folder / "ids.bin"}, targets{folder / "targets.bin"};
  MappedFile documents{folder / "documents.bin"}, entries{folder / "rows.bin"};
  uint64_t id_bytes = 0, token_count = 0, document_count = 0;
  std::optional<RowAttachments> images, records;
};

TokenShards::TokenShards(const fs::path& folder) {
  if (fs::exists(folder / kBlendFile)) {
    blend_ = std::make_shared<CorpusBlend>(folder / kBlendFile);
    rows_ = blend_->plan().rows();
    longest_row_ = blend_->plan().row_length;
    largest_id_ = largest_target_ = static_cast<int32_t>(blend_->plan().vocabulary - 1);
    fingerprint_ = blend_->plan().fingerprint;
    return;
  }
  if (fs::exists(folder / kMixFile)) {
    mix_ = std::make_shared<ShardMix>(folder / kMixFile);
    fingerprint_ = mix_->fingerprint();
    for (size_t source = 0; source < mix_->sources().size(); ++source) {
      const TokenShards& part = mix_->shards(source);
      rows_ += part.rows_;
      images_ += part.images_;
      longest_row_ = std::max(longest_row_, part.longest_row_);
      largest_id_ = std::max(largest_id_, part.largest_id_);
      largest_target_ = std::max(largest_target_, part.largest_target_);
    }
    return;
  }
  files_ = std::make_unique<Files>(folder);
  constexpr uint64_t kLargestCount = uint64_t{1} << 56;  // Keeps the sizes below from overflowing.
  Files& files = *files_;
  files.id_bytes = files.number("id_bytes", 2, 4);
  if (files.id_bytes == 3) refuse_damage(folder, "`id_bytes` in shards.json is neither 2 nor 4");
  rows_ = files.number("rows", 1, kLargestCount);
  files.token_count = files.number("tokens", 1, kLargestCount);
  files.document_count = files.number("documents", 1, kLargestCount);
  longest_row_ = files.number("longest_row", 1, kLargestInt32);
  largest_id_ = largest_target_ = files.number("largest_id", 0, kLargestInt32);
  fingerprint_ = files.manifest["fingerprint"];
  files.check_size(files.ids, "ids.bin", files.token_count * files.id_bytes);
  files.check_size(files.targets, "targets.bin", files.token_count * files.id_bytes);
  files.check_size(files.documents, "documents.bin", files.document_count * sizeof(int32_t));
  files.check_size(files.entries, "rows.bin", rows_ * sizeof(RowEntry));
  const auto last = load_value<RowEntry>(files.entries.bytes(), rows_ - 1);
  if (last.token_end != files.token_count || last.document_end != files.document_count) {
    refuse_damage(folder, "the last row in rows.bin does not end where the tokens do");
  }
  if (files.manifest["version"] == kRecordsVersion && !files.records.emplace(folder, "record").holds(rows_))
    refuse_damage(folder, "records.bin or record_index.bin has the wrong size");
  if (files.manifest["version"] != kImagesVersion) return;
  largest_target_ = files.number("largest_target", 0, largest_id_);
  images_ = files.number("images", 1, kLargestCount);
  if (!files.images.emplace(folder, "image").holds(images_))
    refuse_damage(folder, "images.bin or image_index.bin has the wrong size");
}

TokenShards::~TokenShards() = default;

Row TokenShards::row(int64_t index) const {
  if (blend_) return blend_->row(index);
  if (mix_) return mix_->row(index);
  const Files& files = *files_;
  if (index < 0 || index >= rows())
    fail("row {} is not among the {} in {}", index, rows(), files.folder.string());
  const auto check = [&](bool valid, const char* part) {
    if (!valid) refuse_damage(files.folder, fmt::format("the {} of row {} are wrong", part, index));
  };
  const RowEntry before = index == 0 ? RowEntry{} : load_value<RowEntry>(files.entries.bytes(), index - 1);
  const auto entry = load_value<RowEntry>(files.entries.bytes(), index);
  const uint64_t length = entry.token_end - before.token_end;
  check(before.token_end < entry.token_end && entry.token_end <= files.token_count &&
            std::cmp_less_equal(length, longest_row_) && before.document_end < entry.document_end &&
            entry.document_end <= files.document_count && entry.document_end - before.document_end <= length,
        "offsets");

  Row row{.ids = std::vector<int32_t>(length), .targets = std::vector<int32_t>(length)};
  const auto read_tokens =
      files.id_bytes == 2 ? &Files::read_tokens<uint16_t> : &Files::read_tokens<uint32_t>;
  check((files.*read_tokens)(before.token_end, entry.sum, largest_id_, largest_target_, row), "tokens");
  uint64_t covered = 0;
  for (uint64_t document = before.document_end; document < entry.document_end; ++document) {
    row.document_lengths.push_back(load_value<int32_t>(files.documents.bytes(), document));
    check(row.document_lengths.back() > 0, "document lengths");
    covered += row.document_lengths.back();
  }
  check(covered == length, "document lengths");
  if (files.images) check(files.images->read(index, row.images), "images");
  if (files.records) {
    std::vector<std::string> records;
    check(files.records->read(index, records) && records.size() == 1, "record's bytes");
    row.record = std::move(records.front());
  }
  return row;
}

struct TokenShardWriter::Files {
  Files(fs::path folder, int64_t vocabulary_size)
      : folder(std::move(folder)), vocabulary_size(vocabulary_size) {}

  fs::path folder;
  int64_t vocabulary_size;
  bool narrow = vocabulary_size <= kStoredNoTarget<uint16_t>;
  BufferedFile ids{folder / "ids.bin"}, targets{folder / "targets.bin"};
  BufferedFile documents{folder / "documents.bin"}, entries{folder / "rows.bin"};
  Hasher content;
  RowEntry last;
  int64_t rows = 0;
  size_t longest_row = 0;
  int32_t largest_id = 0;
  int32_t largest_target = 0;
  std::optional<RowAttachmentWriter> images, records;
};

TokenShardWriter::TokenShardWriter(const fs::path& folder, int64_t vocabulary_size)
    : files_(std::make_unique<Files>(folder, vocabulary_size)) {}

TokenShardWriter::~TokenShardWriter() = default;

void TokenShardWriter::add(const Row& row) {
  Files& files = *files_;
  const std::vector<int32_t>& lengths = row.document_lengths;
  bool valid = !row.ids.empty() && row.targets.size() == row.ids.size() &&
               std::ranges::all_of(lengths, [](int32_t length) { return length > 0; }) &&
               std::cmp_equal(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}), row.ids.size());
  for (size_t at = 0; valid && at < row.ids.size(); ++at) {
    valid = row.ids[at] >= 0 && (row.targets[at] >= 0 || row.targets[at] == kNoTarget);
    files.largest_id = std::max({files.largest_id, row.ids[at], row.targets[at]});
    files.largest_target = std::max(files.largest_target, row.targets[at]);
  }
  if (!valid || files.largest_id >= files.vocabulary_size) {
    fail("row {} for {} is malformed", files.rows, files.folder.string());
  }

  const auto append = files.narrow ? append_words<uint16_t> : append_words<uint32_t>;
  files.last.token_end += row.ids.size();
  files.last.document_end += lengths.size();
  files.last.sum = append(files.ids, row.ids) + append(files.targets, row.targets);
  files.documents.append<int32_t>(lengths);
  files.entries.append<RowEntry>({&files.last, 1});
  for (const auto* part : {&row.ids, &row.targets, &lengths})
    files.content.update_field(bytes_of<int32_t>(*part));
  if (!row.images.empty()) {
    if (!files.images) files.images.emplace(files.folder, "image");
    files.images->add(files.rows, row.images);
    for (const std::string& image : row.images) files.content.update_field(image);
  }
  if (!row.record.empty()) {
    if (!files.records) files.records.emplace(files.folder, "record");
    files.records->add(files.rows, {row.record});
    files.content.update_field(row.record);
  }
  files.longest_row = std::max(files.longest_row, row.ids.size());
  ++files.rows;
}

void TokenShardWriter::finish() {
  Files& files = *files_;
  for (BufferedFile* file : {&files.ids, &files.targets, &files.documents, &files.entries}) file->commit();
  Json manifest = {{"format", kFormat},
                   {"version", files.records  ? kRecordsVersion
                               : files.images ? kImagesVersion
                                              : kTextVersion},
                   {"id_bytes", files.narrow ? 2 : 4},
                   {"rows", files.rows},
                   {"tokens", files.last.token_end},
                   {"documents", files.last.document_end},
                   {"longest_row", files.longest_row},
                   {"largest_id", files.largest_id},
                   {"fingerprint", files.content.hex()}};
  if (files.records) files.records->commit();
  if (files.images) {
    files.images->commit();
    manifest["largest_target"] = files.largest_target;
    manifest["images"] = files.images->count();
    manifest["most_images_in_a_row"] = files.images->most_in_a_row();
  }
  write_json(files.folder / "shards.json", manifest);
}

}  // namespace braise
