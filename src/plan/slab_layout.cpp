#include "plan/slab_layout.h"

#include <algorithm>
#include <limits>

#include "base/portable.h"

namespace tokenmill {
namespace {

// The least multiple of the largest page in which no kind wastes more than an eighth.
std::int64_t choose_slab_bytes(const std::vector<StateKind>& kinds) {
  const std::int64_t largest = std::ranges::max(kinds, {}, &StateKind::page_bytes).page_bytes;
  for (std::int64_t bytes = largest;; bytes += largest) {
    const auto fits = [&](const StateKind& kind) { return bytes % kind.page_bytes * 8 <= bytes; };
    if (std::ranges::all_of(kinds, fits)) return bytes;
  }
}

}  // namespace

SlabLayout::SlabLayout(const StateLayout& state)
    : state_(state), slab_bytes_(choose_slab_bytes(state.kinds())) {
  for (const StateKind& kind : state.kinds()) {
    per_slab_.push_back(static_cast<int>(slab_bytes_ / kind.page_bytes));
    cost_.push_back(slab_bytes_ / per_slab_.back());
  }
}

std::int64_t SlabLayout::block_cost() const {
  std::int64_t cost = 0;
  for (int k = 0; k < kind_count(); ++k) cost += kind(k).paged ? page_cost(k) : 0;
  return cost;
}

std::int64_t SlabLayout::max_slabs() const {
  return std::numeric_limits<PageId>::max() / std::ranges::max(per_slab_);
}

int SlabLayout::least_pages(int kind_index, int positions) const {
  const StateKind& of = kind(kind_index);
  if (!of.paged) return 1;
  const int pages = ceil_div(positions, page_tokens());
  if (of.window == 0 || of.window >= positions) return pages;
  return std::min(pages, ceil_div(of.window + state_.whole_span() - 1, page_tokens()) + 1);
}

std::int64_t SlabLayout::least_slabs(int positions) const {
  std::int64_t slabs = 0;
  for (int k = 0; k < kind_count(); ++k) slabs += ceil_div(least_pages(k, positions), per_slab_[k]);
  return slabs;
}

std::int64_t SlabLayout::slabs_for(std::int64_t tokens, int sequences) const {
  std::int64_t slabs = 0;
  for (int k = 0; k < kind_count(); ++k) {
    slabs += ceil_div(kind(k).paged ? ceil_div(tokens, page_tokens()) : sequences, per_slab_[k]);
  }
  return slabs;
}

}  // namespace tokenmill
