#include "cache/state_cache.h"

#include "base/error.h"
#include "base/portable.h"
#include "cache/retention.h"

namespace tokenmill {

StateCache::StateCache(const SlabLayout& layout, const KvCacheConfig& config,
                       const PoolSizes& sizes, int slots)
    : layout_(layout),
      page_tokens_(layout.page_tokens()),
      lookahead_(layout.state().lookahead()),
      partial_reuse_(config.partial_reuse),
      copy_held_pages_(config.copy_on_partial_reuse),
      store_(layout, config, sizes, slots),
      holdings_(slots) {
  for (int kind = 0; kind < layout.kind_count(); ++kind) {
    if (!layout.kind(kind).paged) {
      fixed_kind_ = kind;
    } else if (layout.kind(kind).window == 0) {
      round_cost_ += layout.page_cost(kind);
    } else {
      has_windows_ = true;
    }
  }
}

int StateCache::first_block_read(int kind, int position) const {
  const int window = layout_.kind(kind).window;
  return window == 0 ? 0 : std::max(position - window + 1, 0) / page_tokens_;
}

// Empty if the tokens that it needs are not all known.
BlockKey StateCache::key_of(const BlockKey& tokens, int block, int length) const {
  const int begin = block * page_tokens_;
  if (begin + length + lookahead_ > tokens.size()) return {};
  return tokens.subspan(begin, length + lookahead_);
}

// The longest partial block below `parent` that has a snapshot, and whose key begins `tokens`.
PrefixNode* StateCache::find_reply_end(const PrefixNode& parent, const BlockKey& tokens) const {
  if (parent.children.empty()) return nullptr;
  const int longest = std::min<int>(page_tokens_ - 1 + lookahead_, tokens.size());
  const bool only_child = parent.children.size() == 1;  // as nearly all are
  for (int size = longest; size > lookahead_; --size) {
    if (only_child && size != (*parent.children.begin())->key().size()) continue;
    PrefixNode* node = PrefixTree::find_child(parent, tokens.first(size));
    if (node == nullptr || !node->pages[fixed_kind_].present()) continue;
    if (copy_held_pages_ || node->pages[0].holders == 0) return node;
  }
  return nullptr;
}

PrefixMatch StateCache::find(const std::string& scope, const BlockKey& tokens, int limit) const {
  PrefixMatch match;
  PrefixNode* parent = scope.empty() ? nullptr : store_.tree().find_root(scope);
  std::array<int, kMaxStateKinds> present_from{};  // per kind: no block is missing from here on
  // Whether a sequence could resume at `position`, inside or at the end of `node`.
  const auto resumes = [&](const PrefixNode& node, int position) {
    for (int kind = 0; kind < layout_.kind_count(); ++kind) {
      if (!node.pages[kind].present()) return false;
      if (kind != fixed_kind_ && first_block_read(kind, position) < present_from[kind])
        return false;
    }
    return true;
  };
  int promised_to = 0;
  PrefixNode* reply_end = nullptr;  // the partial block, if `match.tokens` ends with one's snapshot
  for (int block = 0; parent != nullptr && block * page_tokens_ < limit; ++block) {
    const int begin = block * page_tokens_;
    const int end = begin + page_tokens_;
    PrefixNode* node = end <= limit
                           ? PrefixTree::find_child(*parent, key_of(tokens, block, page_tokens_))
                           : nullptr;
    if (node != nullptr && node->promises > 0) promised_to = end;
    if (fixed_kind_ >= 0) {
      const auto usable = tokens.first(std::min(tokens.size(), limit + lookahead_));
      if (PrefixNode* found = find_reply_end(*parent, usable.subspan(begin))) {
        const int position = begin + found->key().size() - lookahead_;
        if (resumes(*found, position)) {
          match.tokens = position;
          reply_end = found;
        }
      }
    }
    if (node == nullptr || !node->pages[0].present()) {
      if (fixed_kind_ >= 0) break;
      const auto [closest, shared] = PrefixTree::closest_child(*parent, tokens.subspan(begin));
      const int position = std::min({begin + shared - lookahead_, limit, end - 1});
      if (partial_reuse_ && position > begin && resumes(*closest, position) &&
          (copy_held_pages_ || closest->pages[0].holders == 0)) {
        match.tokens = position;
        match.blocks.push_back(closest);
      }
      break;
    }
    match.blocks.push_back(node);
    match.branch = end;
    if (resumes(*node, end)) match.tokens = end;
    for (int kind = 0; kind < layout_.kind_count(); ++kind) {
      if (!node->pages[kind].present()) present_from[kind] = block + 1;
    }
    parent = node;
  }
  match.blocks.resize(ceil_div(match.tokens, page_tokens_));
  if (reply_end != nullptr && match.tokens % page_tokens_ != 0) match.blocks.back() = reply_end;
  match.promised = promised_to > match.tokens;
  return match;
}

void StateCache::move_pin(PrefixNode*& pinned, PrefixNode* node) {
  if (node != nullptr) ++node->pins;
  PrefixNode* old = std::exchange(pinned, node);
  if (old == nullptr) return;
  --old->pins;
  store_.tree().prune(old);
}

void StateCache::open(int slot, const CacheClient& client, const BlockKey& tokens,
                      const PrefixMatch& match) {
  Holding& holding = holdings_[slot];
  holding.client = client;
  holding.known = tokens.size();
  holding.hit = match.tokens;
  holding.branch = match.branch;
  holding.published = match.tokens / page_tokens_;
  if (client.beams > 1) {
    holding.beam_pages =
        std::make_unique<BeamPages>(layout_, store_, slot, client.beams, holding.known);
  }
  if (client.scope.empty()) return;
  holding.replays = match.tokens > 0 && match.blocks.back()->has_drafts;
  move_pin(holding.last, holding.published > 0 ? match.blocks[holding.published - 1]
                                               : &store_.tree().make_root(client.scope));
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    Table& table = holding.tables[kind];
    if (match.tokens > 0 && (kind == fixed_kind_ || match.tokens % page_tokens_ != 0)) {
      table.source = &match.blocks.back()->pages[kind];
      store_.hold(slot, *table.source);
    }
    if (kind == fixed_kind_) continue;
    table.first = first_block_read(kind, match.tokens);
    table.pages.assign(holding.published, kNoPage);
    table.cached.assign(holding.published, nullptr);
    for (int block = table.first; block < holding.published; ++block) {
      table.cached[block] = &match.blocks[block]->pages[kind];
      store_.hold(slot, *table.cached[block]);
    }
  }
}

void StateCache::confirm(int slot, const BlockKey& tokens) {
  Holding& holding = holdings_[slot];
  if (holding.last == nullptr) return;
  reused_blocks_ += ceil_div(holding.hit, page_tokens_);
  missed_blocks_ += ceil_div(holding.known, page_tokens_) - ceil_div(holding.hit, page_tokens_);
  PrefixNode* node = holding.last;
  for (int end = holding.published * page_tokens_; end > 0; end -= page_tokens_) {
    store_.retain(*node, retention_of(*holding.client.params, holding.client.prompt_length,
                                      end - page_tokens_, end));
    node = node->parent;
  }
  node = holding.last;
  for (holding.promised_blocks = holding.published;; ++holding.promised_blocks) {
    const BlockKey key = key_of(tokens, holding.promised_blocks, page_tokens_);
    if (key.empty()) break;
    node = &store_.tree().make_child(*node, key);
    ++node->promises;
  }
  move_pin(holding.promised, node);
}

void StateCache::release_block(int slot, int kind, int block) {
  const Table& table = holdings_[slot].tables[kind];
  if (table.cached[block] != nullptr) {
    store_.release(slot, *table.cached[block]);
  } else {
    store_.free(slot, kind, table.pages[block]);
  }
}

void StateCache::close(int slot) {
  Holding& holding = holdings_[slot];
  std::size_t blocks = 0;
  for (Table& table : holding.tables) {
    if (table.source != nullptr) store_.release(slot, *table.source);
    blocks = std::max(blocks, table.pages.size());
  }
  if (fixed_kind_ >= 0 && !holding.tables[fixed_kind_].pages.empty()) {
    release_block(slot, fixed_kind_, 0);  // a snapshot is of no use without the blocks before it
    holding.tables[fixed_kind_].pages.clear();
  }
  // Last block first, so that eviction shortens a cached sequence from its end.
  for (auto block = static_cast<int>(blocks) - 1; block >= 0; --block) {
    for (int kind = layout_.kind_count() - 1; kind >= 0; --kind) {
      const Table& table = holding.tables[kind];
      if (block >= table.first && block < std::ssize(table.pages)) release_block(slot, kind, block);
    }
  }
  for (const Snapshot& snapshot : holding.snapshots) store_.free(slot, fixed_kind_, snapshot.page);
  PrefixNode* node = holding.promised;
  for (int block = holding.promised_blocks; block > holding.published; --block) {
    --node->promises;
    node = node->parent;
  }
  move_pin(holding.promised, nullptr);
  move_pin(holding.last, nullptr);
  holding = {};
}

void StateCache::forget(const std::string& scope, const BlockKey& tokens) {
  std::vector<PrefixNode*> path;
  PrefixNode* parent = store_.tree().find_root(scope);
  for (int block = 0; parent != nullptr && block * page_tokens_ < tokens.size(); ++block) {
    PrefixNode* whole = PrefixTree::find_child(*parent, key_of(tokens, block, page_tokens_));
    const auto [closest, shared] =
        PrefixTree::closest_child(*parent, tokens.subspan(block * page_tokens_));
    if (whole != nullptr) path.push_back(whole);
    if (shared > 0 && closest != whole) path.push_back(closest);
    parent = whole;
  }
  store_.drop_unheld(path);
}

bool StateCache::append_page(int slot, int kind, int missing, std::int64_t& budget) {
  const std::int64_t cost = layout_.page_cost(kind);
  if (budget < cost) return false;
  const PageId page =
      store_.allocate(slot, kind, static_cast<int>(std::min<std::int64_t>(missing, budget / cost)));
  if (page == kNoPage) return false;
  budget -= cost;
  holdings_[slot].claim.reset();
  holdings_[slot].tables[kind].pages.push_back(page);
  holdings_[slot].tables[kind].cached.push_back(nullptr);
  return true;
}

bool StateCache::resume(int slot, std::int64_t& budget, StepPlan& plan) {
  Holding& holding = holdings_[slot];
  if (holding.resumed) return true;
  bool ready = true;
  const auto fetch = [&](CachedPage& cached) {
    const std::int64_t cost = layout_.page_cost(cached.kind);
    if (cached.device == kNoPage && budget >= cost && store_.onboard(cached, plan)) budget -= cost;
    ready = ready && cached.readable();
    return cached.device;
  };
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    Table& table = holding.tables[kind];
    const int shared = kind == fixed_kind_ ? 0 : holding.published;
    for (int block = table.first; block < shared; ++block) {
      table.pages[block] = fetch(*table.cached[block]);
    }
    if (table.source != nullptr) fetch(*table.source);
    if (std::ssize(table.pages) == shared && !append_page(slot, kind, 1, budget)) ready = false;
  }
  if (!ready) return false;
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    const Table& table = holding.tables[kind];
    if (table.source == nullptr) continue;
    plan.copies.push_back({slot, kind, table.source->device, table.pages.back()});
  }
  holding.covered = (holding.published + 1) * page_tokens_;
  holding.resumed = true;
  return true;
}

void StateCache::finish_copy(const PageCopy& copy) {
  store_.release(copy.slot, *std::exchange(holdings_[copy.slot].tables[copy.kind].source, nullptr));
}

int StateCache::grow(int slot, int positions, std::int64_t& budget) {
  Holding& holding = holdings_[slot];
  const int wanted = ceil_div(positions, page_tokens_);
  // Block by block, so that no kind takes pages that another kind cannot match.
  for (int block = holding.covered / page_tokens_; block < wanted; ++block) {
    for (int kind = 0; kind < layout_.kind_count(); ++kind) {
      const Table& table = holding.tables[kind];
      if (kind == fixed_kind_ || std::ssize(table.pages) > block) continue;
      if (holding.client.minimal_pages &&
          block - table.first >= layout_.least_pages(kind, holding.client.max_positions)) {
        return holding.covered;
      }
      if (!append_page(slot, kind, wanted - block, budget)) return holding.covered;
    }
    holding.covered += page_tokens_;
  }
  return holding.covered;
}

int StateCache::snapshot_position(int slot, int start, int end) const {
  const Holding& holding = holdings_[slot];
  if (fixed_kind_ < 0 || holding.last == nullptr) return 0;
  // Where it parts from what is cached, and the last place from which the same prompt can resume.
  for (const int position : {holding.branch, (holding.known - 1) / page_tokens_ * page_tokens_}) {
    if (position > start && position <= end) return position;
  }
  return 0;
}

bool StateCache::reserve_snapshot(int slot, int position, std::int64_t& budget) {
  if (budget < layout_.page_cost(fixed_kind_)) return false;
  const PageId page = store_.allocate(slot, fixed_kind_);
  if (page == kNoPage) return false;
  budget -= layout_.page_cost(fixed_kind_);
  holdings_[slot].snapshots.push_back({position, page});
  return true;
}

int StateCache::table_entries(int slot) const {
  int entries = fixed_kind_ < 0 ? 0 : 1;
  for (const Table& table : std::span(holdings_[slot].tables).first(layout_.kind_count())) {
    entries += static_cast<int>(table.pages.size()) - table.first;
  }
  return entries;
}

void StateCache::write_tables(int slot, Span& span, StepPlan& plan) const {
  const Holding& holding = holdings_[slot];
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    const Table& table = holding.tables[kind];
    std::vector<PageId>& pages = plan.pages[kind];
    span.table[kind] = static_cast<int>(pages.size()) - table.first;
    pages.insert(pages.end(), table.pages.begin() + table.first, table.pages.end());
  }
  if (span.snapshot_at > 0) plan.pages[fixed_kind_].push_back(holding.snapshots.back().page);
}

// This sequence's pages replace a copy that nobody uses, which could be evicted from under the
// blocks that follow. Where another sequence holds the block, they just stay private.
void StateCache::publish_block(int slot, PrefixNode& node, int block) {
  Holding& holding = holdings_[slot];
  const int begin = block * page_tokens_;
  const int end = begin + node.key().size() - lookahead_;
  store_.retain(node,
                retention_of(*holding.client.params, holding.client.prompt_length, begin, end));
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    Table& table = holding.tables[kind];
    if (kind == fixed_kind_ || block < table.first) continue;
    if (node.pages[kind].present() && node.pages[kind].queue == nullptr) continue;
    store_.publish(slot, node.pages[kind], table.pages[block]);
    table.cached[block] = &node.pages[kind];
  }
  if (holding.snapshots.empty() || holding.snapshots.front().position != end) return;
  const Snapshot snapshot = holding.snapshots.front();
  holding.snapshots.erase(holding.snapshots.begin());
  if (node.pages[fixed_kind_].present()) return store_.free(slot, fixed_kind_, snapshot.page);
  node.has_drafts = false;
  store_.publish(slot, node.pages[fixed_kind_], snapshot.page);
  store_.release(slot, node.pages[fixed_kind_]);
}

void StateCache::advance(int slot, const BlockKey& tokens, int computed) {
  Holding& holding = holdings_[slot];
  while (holding.last != nullptr && (holding.published + 1) * page_tokens_ <= computed) {
    const BlockKey key = key_of(tokens, holding.published, page_tokens_);
    if (key.empty()) break;
    PrefixNode& node = store_.tree().make_child(*holding.last, key);
    if (holding.published < holding.promised_blocks) --node.promises;
    publish_block(slot, node, holding.published++);
    move_pin(holding.last, &node);
  }
  for (int kind = 0; has_windows_ && kind < layout_.kind_count(); ++kind) {
    // Steps in flight start at `computed` or later.
    Table& table = holding.tables[kind];
    while (table.first < first_block_read(kind, computed)) release_block(slot, kind, table.first++);
  }
}

void StateCache::publish_tail(int slot, const BlockKey& tokens, int computed) {
  const Holding& holding = holdings_[slot];
  computed = std::min(computed, tokens.size() - lookahead_);  // beams agree on fewer tokens
  const int length = computed - holding.published * page_tokens_;
  if (fixed_kind_ >= 0) return;  // of no use without a snapshot
  if (holding.last == nullptr || !partial_reuse_ || computed <= holding.hit || length <= 0) return;
  const BlockKey key = key_of(tokens, holding.published, length);
  if (key.empty()) return;
  publish_block(slot, store_.tree().make_child(*holding.last, key), holding.published);
}

void StateCache::publish_final_state(int slot, const BlockKey& tokens, int computed,
                                     bool has_drafts) {
  Holding& holding = holdings_[slot];
  if (fixed_kind_ < 0 || holding.last == nullptr) return;
  // Within a block of the prompt's snapshot, another is not worth what it would evict.
  if (computed - (holding.known - 1) / page_tokens_ * page_tokens_ <= page_tokens_) return;
  PrefixNode* node = holding.last;
  if (const int length = computed - holding.published * page_tokens_; length > 0) {
    if (!partial_reuse_) return;
    node = &store_.tree().make_child(*node, key_of(tokens, holding.published, length));
    publish_block(slot, *node, holding.published);
  }
  CachedPage& snapshot = node->pages[fixed_kind_];
  if (snapshot.present()) return;
  Table& table = holding.tables[fixed_kind_];
  node->has_drafts = has_drafts;
  store_.publish(slot, snapshot, table.pages[0]);
  table.cached[0] = &snapshot;
}

Claim StateCache::claim(int slot) const {
  const Holding& holding = holdings_[slot];
  Claim claim = holding.claim ? *holding.claim : needs_of(slot);
  if (!holding.claim && holding.resumed && !has_windows_ && !holding.beam_pages)
    holding.claim = claim;
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    claim.own += store_.own_pages(slot, kind) * layout_.page_cost(kind);
  }
  return claim;
}

Claim StateCache::needs_of(int slot) const {
  const Holding& holding = holdings_[slot];
  const int last_position = holding.client.max_positions;
  const int beams = holding.client.beams;
  Claim claim{.sequences = beams};
  const int soon_blocks =
      std::max(ceil_div(holding.known, page_tokens_), holding.covered / page_tokens_);
  claim.rounds = std::max(ceil_div(last_position, page_tokens_) - soon_blocks, 0);
  for (int kind = 0; kind < layout_.kind_count(); ++kind) {
    const Table& table = holding.tables[kind];
    const auto blocks = static_cast<int>(table.pages.size());
    const int least = layout_.least_pages(kind, last_position);
    int pages = 0;
    if (kind == fixed_kind_ || layout_.kind(kind).window == 0) {
      pages = (kind == fixed_kind_ ? 1 : soon_blocks) - blocks;
      if (beams > 1) {
        pages = std::max(pages, 0) + holding.beam_pages->missing(kind, soon_blocks * page_tokens_);
      }
    } else {
      // Only its own pages come back to it as the window moves on.
      const int recycled = store_.own_pages(slot, kind) - (table.source != nullptr ? 1 : 0);
      int to_come = ceil_div(last_position, page_tokens_) - blocks;
      if (beams > 1) to_come += holding.beam_pages->missing(kind, last_position);
      pages = std::min(beams * least - std::max(recycled, 0), to_come);
    }
    pages = std::max(pages, 0);
    if (!holding.resumed) {
      const auto on_host = [](const CachedPage* page) {
        return page != nullptr && page->device == kNoPage;
      };
      pages += static_cast<int>(std::ranges::count_if(table.cached, on_host));
      pages += on_host(table.source) ? 1 : 0;
    }
    claim.soon += pages * layout_.page_cost(kind);
  }
  return claim;
}

std::int64_t StateCache::largest_page_cost() const {
  return std::max(block_cost(), fixed_kind_ < 0 ? 0 : layout_.page_cost(fixed_kind_));
}

KvCacheStats StateCache::stats() const {
  KvCacheStats stats = store_.stats();
  stats.reused_blocks = reused_blocks_;
  stats.missed_blocks = missed_blocks_;
  return stats;
}

void StateCache::audit() const {
  std::int64_t private_cost = 0;
  std::map<const CachedPage*, int> holders;
  std::set<std::pair<int, PageId>> seen;
  const auto note = [&](int kind, PageId page) {
    require<Error>(seen.emplace(kind, page).second, "audit: page {} has two owners", page);
  };
  std::int64_t pins = 0;
  std::int64_t promises = 0;
  for (const Holding& holding : holdings_) {
    for (int kind = 0; kind < layout_.kind_count(); ++kind) {
      const Table& table = holding.tables[kind];
      if (table.source != nullptr) ++holders[table.source];
      for (std::size_t block = table.first; block < table.pages.size(); ++block) {
        if (table.cached[block] != nullptr) {
          ++holders[table.cached[block]];
          continue;
        }
        note(kind, table.pages[block]);
        private_cost += layout_.page_cost(kind);
      }
    }
    for (const Snapshot& snapshot : holding.snapshots) {
      note(fixed_kind_, snapshot.page);
      private_cost += layout_.page_cost(fixed_kind_);
    }
    if (holding.beam_pages) {
      holding.beam_pages->for_each([&](int kind, PageId page) {
        note(kind, page);
        private_cost += layout_.page_cost(kind);
      });
    }
    pins += (holding.last != nullptr ? 1 : 0) + (holding.promised != nullptr ? 1 : 0);
    promises += std::max(holding.promised_blocks - holding.published, 0);
  }
  for (const PrefixNode* node : store_.tree().list()) {
    pins -= node->pins;
    promises -= node->promises;
    for (const CachedPage& cached : node->pages) {
      if (cached.device != kNoPage) note(cached.kind, cached.device);
      require<Error>(cached.holders == holders[&cached], "audit: a page counts {} holders, not {}",
                     cached.holders, holders[&cached]);
    }
  }
  require<Error>(pins == 0 && promises == 0, "audit: {} pins and {} promises are unaccounted for",
                 -pins, -promises);
  store_.audit(private_cost);
}

}  // namespace tokenmill
