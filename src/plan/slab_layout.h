#pragma once

#include <cstdint>
#include <vector>

#include "plan/state_layout.h"

namespace tokenmill {

// Names a page among those of its kind. It is logical: ranks agree on ids, not on bytes.
using PageId = std::int32_t;
constexpr PageId kNoPage = -1;

// How one pool serves every kind of state: it is a row of equal slabs, and a slab holds pages of
// one kind at a time. Page `id` of a kind is number `id % per_slab` of slab `id / per_slab`.
class SlabLayout {
 public:
  explicit SlabLayout(const StateLayout& state);

  const StateLayout& state() const { return state_; }
  const StateKind& kind(int index) const { return state_.kinds()[index]; }
  int kind_count() const { return static_cast<int>(per_slab_.size()); }
  int page_tokens() const { return state_.page_tokens(); }
  std::int64_t slab_bytes() const { return slab_bytes_; }
  int pages_per_slab(int kind) const { return per_slab_[kind]; }
  // A page's share of its slab: the unit in which the pool's capacity is counted.
  std::int64_t page_cost(int kind) const { return cost_[kind]; }
  // The cost of one page of every paged kind.
  std::int64_t block_cost() const;
  // The most slabs whose pages a `PageId` can name.
  std::int64_t max_slabs() const;

  std::int64_t offset(int kind_index, PageId page) const {
    const int per_slab = per_slab_[kind_index];
    if (per_slab == 1) return page * slab_bytes_;
    return page / per_slab * slab_bytes_ + page % per_slab * kind(kind_index).page_bytes;
  }

  // The fewest pages, or slabs, with which one sequence can compute this many positions.
  int least_pages(int kind, int positions) const;
  std::int64_t least_slabs(int positions) const;
  // Slabs that keep `tokens` positions of every paged kind, and `sequences` fixed states.
  std::int64_t slabs_for(std::int64_t tokens, int sequences) const;

 private:
  StateLayout state_;
  std::int64_t slab_bytes_ = 0;
  std::vector<int> per_slab_;
  std::vector<std::int64_t> cost_;
};

}  // namespace tokenmill
