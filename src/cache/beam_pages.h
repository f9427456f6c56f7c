#pragma once

#include <array>
#include <deque>

#include "cache/page_store.h"

namespace tokenmill {

// The pages of a request's beams other than the leader, whose slot holds them all. Those beams read
// the leader's pages for the blocks on which all agree. Each has a page of its own for every later
// block, so that a fork on the device changes no page table.
class BeamPages {
 public:
  // `shared` is in positions, here and below.
  BeamPages(const SlabLayout& layout, PageStore& store, int slot, int beams, int shared);
  BeamPages(const BeamPages&) = delete;
  ~BeamPages();

  // The fewest slabs with which a search can compute `positions`, if its beams share `shared`.
  static std::int64_t least_slabs(const SlabLayout& layout, int beams, int shared, int positions);

  int beams() const { return 1 + followers_; }
  int shared() const { return shared_blocks_ * page_tokens_; }

  // Returns whether each beam now has pages for `positions`.
  bool grow(int positions, std::int64_t& budget);
  // How many more of a kind that would take.
  int missing(int kind, int positions) const;
  // Puts a beam's own pages into the leader's tables, which were just written for its span.
  void write_tables(int beam, const Span& span, StepPlan& plan) const;

  // Lets go of what no step from `computed` on reads.
  void advance(int computed);
  // The beams agree on these positions. Steps up to `planned` still read their own copies.
  void share(int positions, int planned);

  // `visit(kind, page)`
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int kind = 0; kind < layout_.kind_count(); ++kind) {
      for (const PageId page : tables_[kind].pages) visit(kind, page);
    }
  }

 private:
  struct Table {
    int first = 0;             // block; fixed state is block 0
    std::deque<PageId> pages;  // by block, then by beam
  };

  void drop_below(int kind, int block);

  const SlabLayout& layout_;
  PageStore& store_;
  int slot_;
  int followers_;
  int page_tokens_;
  int shared_blocks_;
  int copies_until_ = 0;  // positive while shared blocks have copies that a step in flight reads
  std::array<Table, kMaxStateKinds> tables_;
};

}  // namespace tokenmill
