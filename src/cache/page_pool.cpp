#include "cache/page_pool.h"

namespace tokenmill {

PagePool::PagePool(const SlabLayout& layout, std::int64_t slabs)
    : layout_(layout), slab_limit_(slabs), open_slabs_(layout.kind_count()) {}

PageId PagePool::allocate(int kind) {
  std::set<int>& open = open_slabs_[kind];
  int index = 0;
  if (!open.empty()) {
    index = *open.begin();
  } else if (!free_slabs_.empty()) {
    index = free_slabs_.back();
    free_slabs_.pop_back();
  } else if (std::ssize(slabs_) < slab_limit_) {
    index = static_cast<int>(slabs_.size());
    slabs_.emplace_back();
  } else {
    return kNoPage;
  }
  Slab& slab = slabs_[index];
  int number = 0;
  if (slab.freed.empty()) {
    number = slab.untouched++;
  } else {
    number = slab.freed.back();
    slab.freed.pop_back();
  }
  if (++slab.used == layout_.pages_per_slab(kind)) {
    open.erase(index);
  } else {
    open.insert(index);
  }
  used_ += layout_.page_cost(kind);
  return index * layout_.pages_per_slab(kind) + number;
}

void PagePool::free(int kind, PageId page) {
  const int index = page / layout_.pages_per_slab(kind);
  Slab& slab = slabs_[index];
  used_ -= layout_.page_cost(kind);
  if (--slab.used == 0) {
    slab = {};
    open_slabs_[kind].erase(index);
    free_slabs_.push_back(index);
  } else {
    slab.freed.push_back(page % layout_.pages_per_slab(kind));
    open_slabs_[kind].insert(index);
  }
}

}  // namespace tokenmill
