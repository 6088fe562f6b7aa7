// KINDs.bin holds the attachments end to end, and KIND_index.bin their rows and checksums.
#include "formats/tokens/row_attachments.h"

#include <algorithm>
#include <span>

#include "base/hash.h"

namespace braise {
namespace {

// One entry of the index. An attachment starts where the one before it ends.
struct Entry {
  uint64_t row;
  uint64_t end;
  uint64_t checksum;
};

uint64_t checksum_of(uint64_t row, std::string_view attachment) {
  return std::stoull(hash_hex(attachment).substr(0, 16), nullptr, 16) ^ row;
}

// A mapping starts on a page, so the entries are aligned.
std::span<const Entry> entries_in(const MappedFile& file) {
  return {reinterpret_cast<const Entry*>(file.bytes().data()), file.bytes().size() / sizeof(Entry)};
}

}  // namespace

RowAttachments::RowAttachments(const fs::path& folder, const std::string& kind)
    : bytes_(folder / (kind + "s.bin")), entries_(folder / (kind + "_index.bin")) {}

bool RowAttachments::holds(uint64_t count) const {
  return entries_.bytes().size() == count * sizeof(Entry) &&
         entries_in(entries_).back().end == bytes_.bytes().size();
}

bool RowAttachments::read(uint64_t row, std::vector<std::string>& attachments) const {
  const std::span<const Entry> entries = entries_in(entries_);
  for (auto entry = std::ranges::lower_bound(entries, row, {}, &Entry::row);
       entry != entries.end() && entry->row == row; ++entry) {
    const uint64_t begin = entry == entries.begin() ? 0 : std::prev(entry)->end;
    if (begin >= entry->end || entry->end > bytes_.bytes().size()) return false;
    const std::string_view attachment = bytes_.bytes().substr(begin, entry->end - begin);
    if (checksum_of(row, attachment) != entry->checksum) return false;
    attachments.emplace_back(attachment);
  }
  return true;
}

RowAttachmentWriter::RowAttachmentWriter(const fs::path& folder, const std::string& kind)
    : bytes_(folder / (kind + "s.bin")), entries_(folder / (kind + "_index.bin")) {}

void RowAttachmentWriter::add(uint64_t row, const std::vector<std::string>& attachments) {
  for (const std::string& attachment : attachments) {
    bytes_.write(attachment);
    end_ += attachment.size();
    const Entry entry{row, end_, checksum_of(row, attachment)};
    entries_.write({reinterpret_cast<const char*>(&entry), sizeof entry});
  }
  count_ += attachments.size();
  most_in_a_row_ = std::max<uint64_t>(most_in_a_row_, attachments.size());
}

void RowAttachmentWriter::commit() {
  bytes_.commit();
  entries_.commit();
}

}  // namespace braise
