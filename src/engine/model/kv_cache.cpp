// Keeps keys and values: self-attention's in a pool that grows, and cross-attention's as they came.
#include "engine/model/kv_cache.h"

#include <ATen/ATen.h>

namespace braise {

void PagedKvCache::copy_page(int64_t from, int64_t to) {
  pool_[to].copy_(pool_[from]);
}

const Tensor& PagedKvCache::store(const Tensor& keys_values, const PagePlaces& pages,
                                  const Kernels& kernels) {
  if (!pool_.defined())
    pool_ =
        at::empty({0, keys_values.size(1) / 2, 2, kPageTokens, keys_values.size(2)}, keys_values.options());
  if (pool_.size(0) < pages.pool_pages) grow(pages.pool_pages);
  kernels.store_in_pages_(pool_, keys_values, pages.places);
  return pool_;
}

void PagedKvCache::grow(int64_t pages) {
  std::vector<int64_t> shape = pool_.sizes().vec();
  shape[0] = pages;
  const Tensor larger = at::empty(shape, pool_.options());
  larger.narrow(0, 0, pool_.size(0)).copy_(pool_);
  pool_ = larger;
}

// A cross-attention layer has nothing for a sequence without images.
void KvCache::copy(int64_t from, int64_t to) {
  if (slots_.contains(from)) slots_[to] = slots_.at(from);
}

Tensor KvCache::read(std::span<const int64_t> slots) const {
  const std::vector<Tensor> parts = c10::fmap(slots, [&](int64_t slot) { return slots_.at(slot); });
  return parts.size() == 1 ? parts.front() : at::cat(parts);
}

}  // namespace braise
