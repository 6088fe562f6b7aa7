// What a layer keeps between the passes of generation, for many sequences at once.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "engine/kernels/kernels.h"

namespace braise {

// Where a pass's tokens go in the pages of a cache. All layers number their pages alike.
struct PagePlaces {
  int64_t pool_pages = 0;          // How many each layer must have.
  Tensor places;                   // As for Kernels::store_in_pages_().
  std::optional<PageTable> table;  // Nothing for a prefill, whose documents have all their keys with them.
};

// A layer keeps each sequence's state in a slot, which may be any number and starts empty, or each token's
// in a page. See MicroBatch::slots and pages.
class LayerCache {
 public:
  virtual ~LayerCache() = default;

  // Afterwards the two grow apart.
  virtual void copy(int64_t /*from*/, int64_t /*to*/) {}
  virtual void copy_page(int64_t /*from*/, int64_t /*to*/) {}
  virtual void clear(int64_t /*slot*/) {}
};

// Self-attention's keys and values, in the pool of a PageTable.
class PagedKvCache : public LayerCache {
 public:
  void copy_page(int64_t from, int64_t to) override;

  // Takes a view [tokens, 2 x KV heads, D], and returns the pool.
  const Tensor& store(const Tensor& keys_values, const PagePlaces& pages, const Kernels& kernels);

 private:
  void grow(int64_t pages);

  Tensor pool_;
};

// Cross-attention's keys and values, side by side as [tokens, 2 x KV heads, D]. They never change.
class KvCache : public LayerCache {
 public:
  void copy(int64_t from, int64_t to) override;
  void clear(int64_t slot) override { slots_.erase(slot); }

  void set(int64_t slot, const Tensor& keys_values) { slots_[slot] = keys_values; }
  // The slots' tokens end to end, as Documents expects them. A view for one slot, and a copy for several.
  Tensor read(std::span<const int64_t> slots) const;

 private:
  std::map<int64_t, Tensor> slots_;
};

}  // namespace braise
