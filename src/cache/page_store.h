#pragma once

#include <array>
#include <deque>
#include <utility>

#include "cache/page_pool.h"
#include "cache/prefix_tree.h"
#include "plan/plan.h"
#include "tokenmill/config.h"
#include "tokenmill/statistics.h"

namespace tokenmill {

struct PoolSizes {
  std::int64_t device_slabs = 0;
  std::int64_t host_slabs = 0;
};

// Where every page is and who holds it: the two pools, eviction, and moves between device and host.
// A page is private to a slot until it is published; then any number of slots may hold it.
// Amounts are in page costs (`SlabLayout::page_cost`).
class PageStore {
 public:
  PageStore(const SlabLayout& layout, const KvCacheConfig& config, const PoolSizes& sizes,
            int slots);

  PrefixTree& tree() { return tree_; }
  const PrefixTree& tree() const { return tree_; }

  // Evicts if it must. Returns `kNoPage` if all is held, or if what could go must first move to the
  // host: then `missing` pages of the kind are noted as wanted, for `make_room`.
  PageId allocate(int slot, int kind, int missing = 1);
  void free(int slot, int kind, PageId page);
  // Turns a slot's private page into `cached`, which is absent or evictable: that copy is freed.
  // The slot still holds it.
  void publish(int slot, CachedPage& cached, PageId page);
  void hold(int slot, CachedPage& cached);
  void release(int slot, CachedPage& cached);
  // Raises a block's priority; for one without pages, which is about to get some, sets it.
  void retain(PrefixNode& node, const Retention& retention);
  // Drops all that nobody holds below `root`, or everywhere.
  void drop_unheld(PrefixNode* root = nullptr) { drop_unheld(tree_.list(root)); }
  void drop_unheld(const std::vector<PrefixNode*>& nodes);

  void begin_plan(TimePoint now);
  // Starts moving a held page to the device, if there is room there and in the plan.
  bool onboard(CachedPage& cached, StepPlan& plan);
  // Starts moving pages to the host: what was wanted, and enough to keep `headroom` free. Returns
  // whether pages came free at once.
  bool make_room(std::int64_t headroom, StepPlan& plan);
  void finish_transfers(const StepPlan& plan);

  std::int64_t capacity() const { return device_.capacity(); }
  // Free, or evictable sooner or later.
  std::int64_t available() const { return device_.capacity() - held_; }
  // Device pages that this slot alone holds.
  int own_pages(int slot, int kind) const { return own_[slot][kind]; }
  // Grows whenever a page that one slot held gains a second holder.
  std::int64_t sharings() const { return sharings_; }

  KvCacheStats stats() const;
  std::vector<KvCacheEvent> take_events() { return std::exchange(events_, {}); }
  // Throws unless the pools hold exactly the tree's pages and `private_cost`.
  void audit(std::int64_t private_cost) const;

 private:
  // Least recently used first, per priority.
  using Queues = std::array<std::list<CachedPage*>, 101>;

  static CachedPage* next_victim(const Queues& queues);
  template <class Change>
  void update(CachedPage& cached, const Change& change);
  void count(const CachedPage& cached, int sign);
  PageId take_device_page(int kind, int missing);
  PageId take_host_page(const CachedPage& coming);
  bool goes_to_host(const CachedPage& cached) const;
  void free_copies(CachedPage& cached);
  void drop(CachedPage& cached);
  void set_priority(PrefixNode& node, int priority, std::optional<TimePoint> expiry);
  void report(KvCacheEvent::Kind kind, const CachedPage& cached, int old_level, int old_priority);

  const SlabLayout& layout_;
  int offload_min_priority_;
  bool reports_;
  int main_kind_ = 0;  // whose pages count as blocks in statistics and events
  PagePool device_;
  PagePool host_;
  PrefixTree tree_;
  Queues device_queues_;
  Queues host_queues_;
  std::multimap<TimePoint, PrefixNode*> expiries_;
  std::deque<CachedPage*> leaving_;  // in the order of the plans that move them
  std::deque<CachedPage*> arriving_;
  std::vector<std::array<int, kMaxStateKinds>> own_;
  std::int64_t held_ = 0;
  std::int64_t leaving_cost_ = 0;
  std::int64_t wanted_ = 0;     // in this plan
  std::int64_t onboarded_ = 0;  // in this plan
  std::int64_t sharings_ = 0;
  TimePoint now_{};
  KvCacheStats totals_;
  std::vector<KvCacheEvent> events_;
  std::uint64_t next_event_ = 0;
};

}  // namespace tokenmill
