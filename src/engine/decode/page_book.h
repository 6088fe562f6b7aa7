// Which pages of the layers' caches are in use.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace braise {

// Page 0 belongs to no sequence: padding tokens write there.
class PageBook {
 public:
  explicit PageBook(int64_t budget) : budget_(budget) {}

  int32_t take() {
    if (free_.empty()) {
      free_.push_back(static_cast<int32_t>(holders_.size()));
      holders_.push_back(0);
    }
    const int32_t page = free_.back();
    free_.pop_back();
    return share(page);
  }

  int32_t share(int32_t page) {
    ++holders_[page];
    return page;
  }

  void give_back(int32_t page) {
    if (--holders_[page] == 0) free_.push_back(page);
  }

  // Pools double as they fill, and stop at the budget unless one prompt needs more than all of it.
  int64_t pool_pages() const {
    const auto doubled = static_cast<int64_t>(std::bit_ceil(holders_.size()));
    return std::ssize(holders_) <= budget_ + 1 ? std::min(doubled, budget_ + 1) : doubled;
  }

 private:
  int64_t budget_;
  std::vector<int64_t> holders_ = {1};
  std::vector<int32_t> free_;
};

}  // namespace braise
