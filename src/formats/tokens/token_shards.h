// Token shards: the prepared rows that `braise` writes and the engine reads.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"

namespace braise {

inline constexpr int32_t kNoTarget = -100;

// One or more documents, end to end, without padding. Attention and positions start afresh with each
// document.
struct Row {
  std::vector<int32_t> ids;
  // Already shifted: targets[i] is what position i must predict, or kNoTarget. The end of a document has
  // none, except where plain text is cut across rows: there it is the token that follows the cut.
  std::vector<int32_t> targets;
  std::vector<int32_t> document_lengths;  // All positive; they add up to ids.size().
  // The JPEG or PNG file of each image token, in order. In a synthetic row they are empty, and stand for
  // noise.
  std::vector<std::string> images;
  std::string record;  // Of a prompt: what its answers are scored by. Only the agent reads it.
};

class CorpusBlend;
class ShardMix;

// A memory-mapped folder of rows; docs/formats.md gives its layout. Opening it, or row(), refuses damage.
class TokenShards {
 public:
  explicit TokenShards(const fs::path& folder);
  ~TokenShards();

  int64_t rows() const { return rows_; }
  int64_t longest_row() const { return longest_row_; }
  int32_t largest_id() const { return largest_id_; }  // Among ids and targets.
  int32_t largest_target() const { return largest_target_; }
  int64_t images() const { return images_; }
  const std::string& fingerprint() const { return fingerprint_; }  // Of the rows' content.
  Row row(int64_t index) const;
  // Null unless the folder only points at Megatron corpora, which have an order of their own for training.
  const CorpusBlend* blend() const { return blend_.get(); }
  // Likewise, if it only points at other folders of shards.
  const ShardMix* mix() const { return mix_.get(); }

 private:
  struct Files;
  std::unique_ptr<Files> files_;
  std::shared_ptr<const CorpusBlend> blend_;
  std::shared_ptr<const ShardMix> mix_;
  int64_t rows_ = 0, longest_row_ = 0, images_ = 0;
  int32_t largest_id_ = 0, largest_target_ = 0;
  std::string fingerprint_;
};

// Writes such a folder in bounded memory. It cannot be opened before finish() has run.
class TokenShardWriter {
 public:
  // Every id and target must be below `vocabulary_size`, which sets the stored width.
  TokenShardWriter(const fs::path& folder, int64_t vocabulary_size);
  ~TokenShardWriter();

  void add(const Row& row);
  void finish();

 private:
  struct Files;
  std::unique_ptr<Files> files_;
};

}  // namespace braise
