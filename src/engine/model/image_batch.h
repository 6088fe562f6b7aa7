// The images of a micro-batch, and which tokens attend to which of them.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/model/linear.h"
#include "formats/tokens/token_shards.h"
#include "image/tiles.h"

namespace braise {

// The projector's output, [images x max_tiles x tokens of a tile, H], which every cross-attention layer
// reads.
inline const std::string kImageStates = std::string(kCarried) + "image states";

// Attention wants each document's keys side by side. Where documents share keys, they get copies.
struct KeyRanges {
  Tensor gather(const Tensor& rows) const;
  // The backward of gather(). It adds in one fixed order.
  void add_back_(const Tensor& rows, const Tensor& gathered) const;

  std::vector<Range> ranges;
};

// The masks of transformers' mllama become documents of attention without a causal mask.
struct ImageBatch {
  int64_t count() const { return std::ssize(tilings); }

  std::vector<Tiling> tilings;
  // [images x max_tiles x patches of a tile, values of a patch], on the first pipeline stage.
  Tensor patches;

  // An image's tokens in the tower are each tile's class token and patches, and then each tile's padding.
  // Those of unused tiles, and the padding, see only the real ones; the real ones see all.
  MicroBatch tower;
  KeyRanges tower_keys;

  MicroBatch states;  // Only token_numbers.

  // Readers are this rank's tokens in the documents that have images. A token sees the real tiles of the
  // latest image, and of those that come directly before that. Text before the first image sees every tile of
  // every image.
  MicroBatch readers;
  KeyRanges reader_keys;
  Tensor reader_rows;  // int64: where they are in the micro-batch.
  Tensor after_image;  // [readers, 1]: 0 before a document's first image, else 1.
};

// Null if the rows have no images. `places` says which of the rows' tokens this rank has, with -1 for
// padding. `token_numbers` are those of all the rows' tokens.
std::shared_ptr<const ImageBatch> make_image_batch(std::span<const Row> rows, std::span<const int64_t> places,
                                                   std::span<const int64_t> token_numbers,
                                                   const VisionTower& tower, const ComputeTarget& target);

// How many image keys the last token of a prompt sees. Each token that is generated after it sees the same.
int64_t last_token_image_keys(const ImageBatch& prompt);

// For one generated token in each of `slots`, with that many `image_keys`. It has no images, since the layers
// have cached their keys. Null if no token sees any.
std::shared_ptr<const ImageBatch> make_cached_image_batch(std::span<const int64_t> slots,
                                                          std::span<const int64_t> image_keys,
                                                          const ComputeTarget& target);

// The same pass, for linear layers that act on other rows than the micro-batch's tokens.
inline Pass pass_over(const MicroBatch& rows, const Pass& pass) {
  return {
      .batch = rows, .training = pass.training, .keep_gate_up = pass.keep_gate_up, .decoding = pass.decoding};
}

// The rows of images and of readers come in any number, which FP8's products do not take.
inline ModelContext without_fp8(ModelContext context) {
  context.fp8 = nullptr;
  return context;
}

}  // namespace braise
