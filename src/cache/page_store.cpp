#include "cache/page_store.h"

#include "base/error.h"
#include "base/portable.h"

namespace tokenmill {
namespace {

// A step is not committed before its transfers end, so they are kept to about a step's time.
constexpr std::int64_t kOnboardBytesPerStep = std::int64_t{256} << 20;

int level_of(const CachedPage& cached) { return cached.readable() ? 0 : 1; }

}  // namespace

PageStore::PageStore(const SlabLayout& layout, const KvCacheConfig& config, const PoolSizes& sizes,
                     int slots)
    : layout_(layout),
      offload_min_priority_(config.offload_min_priority),
      reports_(config.event_buffer_size > 0 && config.block_reuse),
      device_(layout, sizes.device_slabs),
      host_(layout, sizes.host_slabs),
      tree_(layout.kind_count()),
      own_(slots) {
  for (int kind = 1; kind < layout.kind_count(); ++kind) {
    if (layout.kind(kind).paged && layout.page_cost(kind) > layout.page_cost(main_kind_)) {
      main_kind_ = kind;
    }
  }
  totals_.tokens_per_block = layout.page_tokens();
  totals_.max_blocks = device_.capacity() / layout.block_cost();
  if (config.event_buffer_size > 0) {
    events_.push_back(
        {.id = next_event_++,
         .blocks_per_level = {totals_.max_blocks, host_.capacity() / layout.block_cost()}});
  }
}

// Every change to a cached page goes through here, which keeps the counts and the queues true.
template <class Change>
void PageStore::update(CachedPage& cached, const Change& change) {
  count(cached, -1);
  if (cached.queue != nullptr) std::exchange(cached.queue, nullptr)->erase(cached.place);
  change();
  count(cached, 1);
  if (cached.present() && cached.holders == 0 && cached.move == CachedPage::Move::kNone) {
    Queues& queues = cached.device != kNoPage ? device_queues_ : host_queues_;
    cached.queue = &queues[cached.node->priority];
    cached.place = cached.queue->insert(cached.queue->end(), &cached);
  }
}

void PageStore::count(const CachedPage& cached, int sign) {
  if (cached.device == kNoPage || cached.holders == 0) return;
  held_ += sign * layout_.page_cost(cached.kind);
  if (cached.holders == 1) own_[cached.holder_sum][cached.kind] += sign;
}

CachedPage* PageStore::next_victim(const Queues& queues) {
  for (const auto& queue : queues) {
    if (!queue.empty()) return queue.front();
  }
  return nullptr;
}

bool PageStore::goes_to_host(const CachedPage& cached) const {
  return host_.capacity() > 0 && cached.node->priority >= offload_min_priority_;
}

PageId PageStore::take_device_page(int kind, int missing) {
  for (;;) {
    const PageId page = device_.allocate(kind);
    if (page != kNoPage) return page;
    CachedPage* victim = next_victim(device_queues_);
    if (victim == nullptr || goes_to_host(*victim)) {
      wanted_ += missing * layout_.page_cost(kind);
      return kNoPage;
    }
    drop(*victim);
  }
}

PageId PageStore::take_host_page(const CachedPage& coming) {
  for (;;) {
    const PageId page = host_.allocate(coming.kind);
    CachedPage* victim = page == kNoPage ? next_victim(host_queues_) : nullptr;
    if (victim == nullptr || victim->node->priority > coming.node->priority) return page;
    drop(*victim);
  }
}

PageId PageStore::allocate(int slot, int kind, int missing) {
  const PageId page = take_device_page(kind, missing);
  if (page == kNoPage) return page;
  held_ += layout_.page_cost(kind);
  ++own_[slot][kind];
  if (kind == main_kind_) ++totals_.allocated_blocks;
  return page;
}

void PageStore::free(int slot, int kind, PageId page) {
  device_.free(kind, page);
  held_ -= layout_.page_cost(kind);
  --own_[slot][kind];
}

void PageStore::publish(int slot, CachedPage& cached, PageId page) {
  const bool replaces = cached.present();
  const int old_level = level_of(cached);
  if (replaces) free_copies(cached);
  cached.device = page;
  cached.holders = 1;
  cached.holder_sum = slot;
  if (!replaces) {
    report(KvCacheEvent::Kind::kStored, cached, 0, 0);
  } else if (old_level != 0) {
    report(KvCacheEvent::Kind::kUpdated, cached, old_level, cached.node->priority);
  }
}

void PageStore::hold(int slot, CachedPage& cached) {
  if (cached.holders == 1) ++sharings_;
  update(cached, [&] {
    ++cached.holders;
    cached.holder_sum += slot;
  });
}

void PageStore::release(int slot, CachedPage& cached) {
  update(cached, [&] {
    --cached.holders;
    cached.holder_sum -= slot;
  });
}

void PageStore::free_copies(CachedPage& cached) {
  update(cached, [&] {
    if (cached.device != kNoPage) device_.free(cached.kind, std::exchange(cached.device, kNoPage));
    if (cached.host != kNoPage) host_.free(cached.kind, std::exchange(cached.host, kNoPage));
  });
}

void PageStore::drop(CachedPage& cached) {
  report(KvCacheEvent::Kind::kRemoved, cached, 0, 0);
  if (cached.kind == main_kind_) ++totals_.evicted_blocks;
  free_copies(cached);
  if (cached.node->has_pages()) return;
  set_priority(*cached.node, 0, std::nullopt);
  tree_.prune(cached.node);
}

void PageStore::drop_unheld(const std::vector<PrefixNode*>& nodes) {
  // Listed first, because dropping prunes; a node lasts as long as one of its pages does.
  std::vector<CachedPage*> unheld;
  for (PrefixNode* node : nodes) {
    for (CachedPage& cached : node->pages) {
      if (cached.queue != nullptr) unheld.push_back(&cached);
    }
  }
  for (CachedPage* cached : unheld) drop(*cached);
}

void PageStore::retain(PrefixNode& node, const Retention& retention) {
  std::optional<TimePoint> expiry;
  if (retention.duration) expiry = now_ + *retention.duration;
  const bool outlasts = node.expiry && (!expiry || *expiry > (*node.expiry)->first);
  if (!node.has_pages() || retention.priority > node.priority ||
      (retention.priority == node.priority && outlasts)) {
    set_priority(node, retention.priority, expiry);
  }
}

void PageStore::set_priority(PrefixNode& node, int priority, std::optional<TimePoint> expiry) {
  if (node.expiry) expiries_.erase(*node.expiry);
  node.expiry.reset();
  if (expiry) node.expiry = expiries_.emplace(*expiry, &node);
  const int old_priority = std::exchange(node.priority, priority);
  if (old_priority == priority) return;
  for (CachedPage& cached : node.pages) {
    if (!cached.present()) continue;
    update(cached, [] {});
    report(KvCacheEvent::Kind::kUpdated, cached, level_of(cached), old_priority);
  }
}

void PageStore::begin_plan(TimePoint now) {
  now_ = now;
  wanted_ = 0;
  onboarded_ = 0;
  // Latest first, so that a chain queues up again with its deepest block ahead.
  for (auto end = expiries_.upper_bound(now); end != expiries_.begin();) {
    set_priority(*std::prev(end)->second, Retention::kDefaultPriority, std::nullopt);
  }
}

bool PageStore::onboard(CachedPage& cached, StepPlan& plan) {
  if (onboarded_ >= kOnboardBytesPerStep) return false;
  onboarded_ += layout_.page_cost(cached.kind);
  const PageId page = take_device_page(cached.kind, 1);
  if (page == kNoPage) return false;
  update(cached, [&] {
    cached.device = page;
    cached.move = CachedPage::Move::kToDevice;
  });
  arriving_.push_back(&cached);
  plan.onboards.push_back({cached.kind, page, cached.host});
  return true;
}

bool PageStore::make_room(std::int64_t headroom, StepPlan& plan) {
  if (host_.capacity() == 0) return false;
  std::int64_t freed = 0;
  while (freed + leaving_cost_ < wanted_ ||
         device_.capacity() - device_.used() + leaving_cost_ < headroom) {
    CachedPage* victim = next_victim(device_queues_);
    if (victim == nullptr) break;
    const PageId page = goes_to_host(*victim) ? take_host_page(*victim) : kNoPage;
    if (page != kNoPage) {
      update(*victim, [&] {
        victim->host = page;
        victim->move = CachedPage::Move::kToHost;
      });
      leaving_.push_back(victim);
      leaving_cost_ += layout_.page_cost(victim->kind);
      plan.offloads.push_back({victim->kind, victim->device, page});
    } else if (goes_to_host(*victim) && !(leaving_.empty() && arriving_.empty())) {
      break;  // the host has room again once those have moved
    } else {
      freed += layout_.page_cost(victim->kind);
      drop(*victim);
    }
  }
  return freed > 0;
}

void PageStore::finish_transfers(const StepPlan& plan) {
  const auto settle = [&](std::deque<CachedPage*>& moving, std::int64_t& moved_blocks) {
    CachedPage& cached = *moving.front();
    moving.pop_front();
    const int old_level = level_of(cached);
    update(cached, [&] {
      // A page that found a holder on its way out stays.
      if (cached.move == CachedPage::Move::kToHost && cached.holders == 0) {
        device_.free(cached.kind, std::exchange(cached.device, kNoPage));
      } else {
        host_.free(cached.kind, std::exchange(cached.host, kNoPage));
      }
      cached.move = CachedPage::Move::kNone;
    });
    if (level_of(cached) == old_level) return;
    if (cached.kind == main_kind_) ++moved_blocks;
    report(KvCacheEvent::Kind::kUpdated, cached, old_level, cached.node->priority);
  };
  for (const PageTransfer& transfer : plan.offloads) {
    leaving_cost_ -= layout_.page_cost(transfer.kind);
    settle(leaving_, totals_.offloaded_blocks);
  }
  for (std::size_t i = 0; i < plan.onboards.size(); ++i) {
    settle(arriving_, totals_.onboarded_blocks);
  }
}

void PageStore::report(KvCacheEvent::Kind kind, const CachedPage& cached, int old_level,
                       int old_priority) {
  const bool snapshot = !layout_.kind(cached.kind).paged;
  if (!reports_ || (cached.kind != main_kind_ && !snapshot)) return;
  const PrefixNode& node = *cached.node;
  KvCacheEvent event{.id = next_event_++,
                     .kind = kind,
                     .block_hash = node.hash,
                     .level = level_of(cached),
                     .priority = node.priority,
                     .old_level = old_level,
                     .old_priority = old_priority,
                     .snapshot = snapshot};
  if (kind == KvCacheEvent::Kind::kStored && !snapshot) {
    if (node.parent->parent != nullptr) event.parent_hash = node.parent->hash;
    event.tokens.assign(node.tokens.begin(), node.tokens.end() - layout_.state().lookahead());
  }
  events_.push_back(std::move(event));
}

KvCacheStats PageStore::stats() const {
  KvCacheStats stats = totals_;
  const std::int64_t block = layout_.block_cost();
  stats.used_blocks = std::min(ceil_div(held_, block), stats.max_blocks);
  stats.cached_blocks = (device_.used() - held_) / block;
  stats.host_blocks = host_.used() / block;
  return stats;
}

void PageStore::audit(std::int64_t private_cost) const {
  std::int64_t on_device = private_cost;
  std::int64_t held = private_cost;
  std::int64_t on_host = 0;
  for (const PrefixNode* node : tree_.list()) {
    require<Error>(node->pins > 0 || !node->children.empty() || node->has_pages(),
                   "audit: an empty block was not pruned");
    for (const CachedPage& cached : node->pages) {
      const std::int64_t cost = layout_.page_cost(cached.kind);
      if (cached.device != kNoPage) on_device += cost;
      if (cached.device != kNoPage && cached.holders > 0) held += cost;
      if (cached.host != kNoPage) on_host += cost;
      const bool evictable =
          cached.present() && cached.holders == 0 && cached.move == CachedPage::Move::kNone;
      require<Error>(evictable == (cached.queue != nullptr), "audit: a page is wrongly queued");
    }
  }
  require<Error>(on_device == device_.used() && on_host == host_.used() && held == held_,
                 "audit: found {} on the device, {} held and {} on the host; counted {}, {} and {}",
                 on_device, held, on_host, device_.used(), held_, host_.used());
}

}  // namespace tokenmill
