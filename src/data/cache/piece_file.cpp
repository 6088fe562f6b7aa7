// A piece is its examples, its PieceSpan, and a checksum of its name and all that. Numbers are LEB128.
#include "data/cache/piece_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/numbers.h"
#include "formats/tokens/token_shards.h"

namespace braise {
namespace {

constexpr size_t kPieceBufferBytes = size_t{1} << 18;
constexpr size_t kIdsAtOnce = size_t{1} << 15;
constexpr int64_t kChecksumBytes = 32;
constexpr int64_t kPieceEndBytes = sizeof(PieceSpan) + kChecksumBytes;

// Reads the first `size` bytes of a file in order.
class PieceInput {
 public:
  PieceInput(const fs::path& path, int descriptor, int64_t size)
      : path_(path), descriptor_(descriptor), size_(size) {}

  bool is_at_end() const { return rest_.empty() && offset_ == size_; }

  // Between 1 and `most` bytes.
  std::string_view some(size_t most) {
    while (rest_.empty()) {
      const size_t wanted = std::min<size_t>(buffer_.size(), size_ - offset_);
      const ssize_t count = ::pread(descriptor_, buffer_.data(), wanted, offset_);
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) fail("cannot read {} in the cache; run the command again", path_.string());
      offset_ += count;
      rest_ = {buffer_.data(), static_cast<size_t>(count)};
    }
    const std::string_view taken = rest_.substr(0, most);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void bytes(size_t size, std::string& text) {
    text.clear();
    while (text.size() < size) text += some(size - text.size());
  }

  uint64_t number() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<unsigned char>(some(1)[0]);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    return value;
  }

  std::string text() {
    std::string text;
    bytes(number(), text);
    return text;
  }

  std::string message(const SourceFile& file) {
    const bool names_file = number() != 0;
    return names_file ? file.path.string() + text() : text();
  }

  template <typename Word>
  void words(std::span<int32_t> ids) {
    for (size_t first = 0; first < ids.size(); first += kIdsAtOnce) {
      const size_t count = std::min(kIdsAtOnce, ids.size() - first);
      bytes(count * sizeof(Word), words_);
      const std::string_view stored = words_;
      for (size_t at = 0; at < count; ++at)
        ids[first + at] = static_cast<int32_t>(load_value<Word>(stored, static_cast<int64_t>(at)));
    }
  }

  void labels(const std::vector<int32_t>& ids, std::vector<int32_t>& labels) {
    const size_t size = number();
    labels.reserve(size);
    while (labels.size() < size) {
      labels.insert(labels.end(), number(), kNoTarget);
      const auto same = std::span(ids).subspan(labels.size()).first(number());
      labels.insert(labels.end(), same.begin(), same.end());
      for (uint64_t others = number(); others > 0; --others) labels.push_back(static_cast<int32_t>(number()));
    }
  }

 private:
  const fs::path& path_;
  int descriptor_;
  int64_t size_;
  int64_t offset_ = 0;
  std::string buffer_ = std::string(kPieceBufferBytes, '\0');
  std::string_view rest_;
  std::string words_;
};

}  // namespace

PieceWriter::PieceWriter(const fs::path& path, std::span<const SourceFile> files, PieceDetail detail)
    : file_(path), files_(files), detail_(detail) {
  checksum_.update_field(path.filename().native());
}

void PieceWriter::flush() {
  checksum_.update(buffer_);
  file_.write(buffer_);
  buffer_.clear();
}

void PieceWriter::put(std::string_view bytes) {
  buffer_ += bytes;
  if (buffer_.size() >= kPieceBufferBytes) flush();
}

void PieceWriter::put_number(uint64_t number) {
  for (; number >= 0x80; number >>= 7) buffer_ += static_cast<char>(number | 0x80);
  buffer_ += static_cast<char>(number);
}

void PieceWriter::put_text(std::string_view text) {
  put_number(text.size());
  put(text);
}

// Without the path that it starts with, since the file may have moved when the piece is read.
void PieceWriter::put_message(std::string_view message, const SourceFile& file) {
  const bool names_file = message.starts_with(file.path.native());
  put_number(names_file ? 1 : 0);
  put_text(message.substr(names_file ? file.path.native().size() : 0));
}

template <typename Word>
void PieceWriter::put_words(std::span<const int32_t> ids) {
  put_number(sizeof(Word));
  for (size_t first = 0; first < ids.size(); first += kIdsAtOnce) {
    const auto part = ids.subspan(first, std::min(kIdsAtOnce, ids.size() - first));
    const std::vector<Word> words(part.begin(), part.end());
    put({reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Word)});
  }
}

// As runs of no target, of labels that equal their ids, and of others, in turn.
void PieceWriter::put_labels(std::span<const int32_t> labels, std::span<const int32_t> ids) {
  if (labels.size() > ids.size()) fail("an example has more labels than ids");
  put_number(labels.size());
  for (size_t at = 0; at < labels.size();) {
    const auto put_run = [&](const auto& belongs) {
      const size_t first = at;
      while (at < labels.size() && belongs()) ++at;
      put_number(at - first);
      return labels.subspan(first, at - first);
    };
    put_run([&] { return labels[at] == kNoTarget; });
    put_run([&] { return labels[at] == ids[at]; });
    for (const int32_t label : put_run([&] { return labels[at] != kNoTarget && labels[at] != ids[at]; }))
      put_number(static_cast<uint32_t>(label));
  }
}

void PieceWriter::add(const TokenizedExample& tokenized) {
  // This does not compile unless it names every member. The image files are in the piece's key.
  const auto& [kind, location, ids, labels, images, image_files, document_starts, record, first, last,
               truncated, is_bare_pair, thinks, dropped, problem, skipping_helps, reading, title, warnings,
               split_hash] = tokenized;
  const bool has_new_reading = reading != reading_;
  uint64_t flags = 0;
  for (const bool flag :
       {thinks, has_new_reading, skipping_helps, dropped, is_bare_pair, truncated, last, first})
    flags = flags << 1 | (flag ? 1 : 0);
  put_number(flags);
  put_number(static_cast<uint64_t>(kind));
  put_number(location.file - files_.data());
  put_number(location.line);
  put_number(location.record);
  put_number(split_hash);
  if (has_new_reading) put_text(reading_ = reading);
  put_message(problem, *location.file);
  put_message(title, *location.file);
  put_number(warnings.size());
  for (const std::string& warning : warnings) put_text(warning);
  // Of a record that is left out, only the count and the cause matter.
  if (dropped || !problem.empty()) return;
  put_number(document_starts.size());
  for (const size_t start : document_starts) put_number(start);
  put_number(ids.size());
  if (detail_ == PieceDetail::kLengths) return;
  uint32_t all_bits = 0;
  for (const int32_t id : ids) all_bits |= static_cast<uint32_t>(id);
  all_bits <= UINT16_MAX ? put_words<uint16_t>(ids) : put_words<uint32_t>(ids);
  put_labels(labels, ids);
  put_number(images.size());
  for (const std::string& image : images) put_text(image);
  put_text(record);
}

void PieceWriter::commit(const PieceSpan& span) {
  put({reinterpret_cast<const char*>(&span), sizeof span});
  flush();
  file_.write(checksum_.hex());
  file_.commit();
}

std::shared_ptr<StoredPiece> StoredPiece::open(const fs::path& path) {
  auto piece = std::make_shared<StoredPiece>();
  piece->path_ = path;
  piece->descriptor_ = Descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (::fstat(piece->descriptor_.get(), &status) != 0 || status.st_size < kPieceEndBytes) return nullptr;
  piece->example_bytes_ = status.st_size - kPieceEndBytes;
  std::string end(kPieceEndBytes, '\0');
  if (::pread(piece->descriptor_.get(), end.data(), end.size(), piece->example_bytes_) != kPieceEndBytes)
    return nullptr;
  piece->span_ = load_value<PieceSpan>(end, 0);
  piece->checksum_ = end.substr(sizeof(PieceSpan));
  return piece;
}

bool StoredPiece::is_sound() const {
  Hasher checksum;
  checksum.update_field(path_.filename().native());
  try {
    for (PieceInput input(path_, descriptor_.get(), example_bytes_); !input.is_at_end();)
      checksum.update(input.some(kPieceBufferBytes));
  } catch (const std::runtime_error&) {
    return false;
  }
  checksum.update({reinterpret_cast<const char*>(&span_), sizeof span_});
  return checksum.hex() == checksum_;
}

bool StoredPiece::replay(std::span<const SourceFile> files, PieceDetail detail,
                         const TakeExample& consume) const {
  ::futimens(descriptor_.get(), nullptr);
  std::string reading;
  for (PieceInput input(path_, descriptor_.get(), example_bytes_); !input.is_at_end();) {
    TokenizedExample tokenized;
    bool has_new_reading = false;
    uint64_t flags = input.number();
    for (bool* flag : {&tokenized.first, &tokenized.last, &tokenized.truncated, &tokenized.is_bare_pair,
                       &tokenized.dropped, &tokenized.skipping_helps, &has_new_reading, &tokenized.thinks})
      *flag = (std::exchange(flags, flags >> 1) & 1) != 0;
    tokenized.kind = static_cast<TokenizedExample::Kind>(input.number());
    const SourceFile& file = files[input.number()];
    tokenized.location = {&file, static_cast<int64_t>(input.number()), static_cast<int64_t>(input.number())};
    tokenized.split_hash = input.number();
    if (has_new_reading) reading = input.text();
    tokenized.reading = reading;
    tokenized.problem = input.message(file);
    tokenized.title = input.message(file);
    for (uint64_t left = input.number(); left > 0; --left) tokenized.warnings.push_back(input.text());
    const bool is_used = !tokenized.dropped && tokenized.problem.empty();
    if (is_used) {
      for (uint64_t left = input.number(); left > 0; --left)
        tokenized.document_starts.push_back(input.number());
      tokenized.ids.resize(input.number());
    }
    if (is_used && detail == PieceDetail::kAll) {
      input.number() == sizeof(uint16_t) ? input.words<uint16_t>(tokenized.ids)
                                         : input.words<uint32_t>(tokenized.ids);
      input.labels(tokenized.ids, tokenized.labels);
      for (uint64_t left = input.number(); left > 0; --left) tokenized.images.push_back(input.text());
      tokenized.record = input.text();
    }
    if (!consume(tokenized)) return false;
  }
  return true;
}

}  // namespace braise
