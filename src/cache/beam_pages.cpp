#include "cache/beam_pages.h"

#include "base/portable.h"

namespace tokenmill {

BeamPages::BeamPages(const SlabLayout& layout, PageStore& store, int slot, int beams, int shared)
    : layout_(layout),
      store_(store),
      slot_(slot),
      followers_(beams - 1),
      page_tokens_(layout.page_tokens()),
      shared_blocks_(shared / page_tokens_) {
  for (int kind = 0; kind < layout.kind_count(); ++kind) {
    if (layout.kind(kind).paged) tables_[kind].first = shared_blocks_;
  }
}

BeamPages::~BeamPages() {
  for_each([&](int kind, PageId page) { store_.free(slot_, kind, page); });
}

std::int64_t BeamPages::least_slabs(const SlabLayout& layout, int beams, int shared,
                                    int positions) {
  const int blocks = ceil_div(positions, layout.page_tokens()) - shared / layout.page_tokens();
  std::int64_t slabs = 0;
  for (int kind = 0; kind < layout.kind_count(); ++kind) {
    const int leader = layout.least_pages(kind, positions);
    std::int64_t each = layout.kind(kind).paged ? std::min(leader, blocks) : 1;
    if (positions <= shared) each = 0;
    slabs += ceil_div(leader + (beams - 1) * each, layout.pages_per_slab(kind));
  }
  return slabs;
}

int BeamPages::missing(int kind, int positions) const {
  const Table& table = tables_[kind];
  const int end = layout_.kind(kind).paged ? ceil_div(positions, page_tokens_) : 1;
  return std::max((end - table.first) * followers_ - static_cast<int>(table.pages.size()), 0);
}

bool BeamPages::grow(int positions, std::int64_t& budget) {
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    const std::int64_t cost = layout_.page_cost(kind);
    for (int count = missing(kind, positions); count > 0; --count) {
      if (budget < cost) return false;
      const auto affordable = static_cast<int>(std::min<std::int64_t>(count, budget / cost));
      const PageId page = store_.allocate(slot_, kind, affordable);
      if (page == kNoPage) return false;
      budget -= cost;
      tables_[kind].pages.push_back(page);
    }
  }
  return true;
}

void BeamPages::write_tables(int beam, const Span& span, StepPlan& plan) const {
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    const Table& table = tables_[kind];
    const int end = table.first + static_cast<int>(table.pages.size()) / followers_;
    const int first = layout_.kind(kind).paged ? std::max(table.first, shared_blocks_) : 0;
    for (int block = first; block < end; ++block) {
      plan.pages[kind][span.table[kind] + block] =
          table.pages[(block - table.first) * followers_ + beam - 1];
    }
  }
}

void BeamPages::drop_below(int kind, int block) {
  for (Table& table = tables_[kind]; table.first < block; ++table.first) {
    for (int i = 0; i < followers_ && !table.pages.empty(); ++i) {
      store_.free(slot_, kind, table.pages.front());
      table.pages.pop_front();
    }
  }
}

void BeamPages::advance(int computed) {
  if (computed >= copies_until_) copies_until_ = 0;
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    const StateKind& of = layout_.kind(kind);
    if (of.paged && copies_until_ == 0) drop_below(kind, shared_blocks_);
    if (of.window > 0) drop_below(kind, std::max(computed - of.window + 1, 0) / page_tokens_);
  }
}

void BeamPages::share(int positions, int planned) {
  if (copies_until_ > 0 || positions / page_tokens_ <= shared_blocks_) return;
  shared_blocks_ = positions / page_tokens_;
  copies_until_ = planned;
}

}  // namespace tokenmill
