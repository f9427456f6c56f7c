#pragma once

#include <set>
#include <vector>

#include "plan/slab_layout.h"

namespace tokenmill {

// Hands out page ids. A slab goes to the kind that needs it, and comes back when its last page
// does. Freed slabs are reused before untouched ones, so memory is touched only as far as it is
// needed.
class PagePool {
 public:
  PagePool(const SlabLayout& layout, std::int64_t slabs);

  // Returns `kNoPage` if there is none.
  PageId allocate(int kind);
  void free(int kind, PageId page);

  // In page costs.
  std::int64_t capacity() const { return slab_limit_ * layout_.slab_bytes(); }
  std::int64_t used() const { return used_; }

 private:
  struct Slab {
    int used = 0;
    int untouched = 0;  // pages from this one on were never handed out
    std::vector<int> freed;
  };

  const SlabLayout& layout_;
  std::int64_t slab_limit_;
  std::int64_t used_ = 0;
  std::vector<Slab> slabs_;  // those touched so far
  std::vector<int> free_slabs_;
  std::vector<std::set<int>> open_slabs_;  // per kind: its slabs with room
};

}  // namespace tokenmill
