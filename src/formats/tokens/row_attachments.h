// What rows hold besides tokens: encoded images, or records; docs/formats.md gives the layout.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/files.h"

namespace braise {

class RowAttachments {
 public:
  // `kind` is "image" or "record".
  RowAttachments(const fs::path& folder, const std::string& kind);

  // Whether the files have the sizes that this many attachments need.
  bool holds(uint64_t count) const;
  // False if they are damaged.
  bool read(uint64_t row, std::vector<std::string>& attachments) const;

 private:
  MappedFile bytes_, entries_;
};

class RowAttachmentWriter {
 public:
  RowAttachmentWriter(const fs::path& folder, const std::string& kind);

  // Rows come in order.
  void add(uint64_t row, const std::vector<std::string>& attachments);
  void commit();

  uint64_t count() const { return count_; }
  uint64_t most_in_a_row() const { return most_in_a_row_; }

 private:
  AtomicFile bytes_, entries_;
  uint64_t end_ = 0, count_ = 0, most_in_a_row_ = 0;
};

}  // namespace braise
