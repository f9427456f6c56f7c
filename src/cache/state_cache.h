#pragma once

#include <memory>
#include <span>

#include "cache/beam_pages.h"
#include "cache/page_store.h"

namespace tokenmill {

// What a sequence tells the cache when it takes a slot.
struct CacheClient {
  std::string scope{};                  // empty: it neither reuses nor publishes
  const CacheParams* params = nullptr;  // outlives the slot
  int prompt_length = 0;
  int max_positions = 0;  // the most it will ever compute
  // It never holds more than `SlabLayout::least_pages` of a kind, so a window's pages cannot spread
  // over slabs that another kind needs. Its chunks are then about a page long.
  bool minimal_pages = false;
  int beams = 1;  // that fork after its known tokens
};

// How much of a sequence is cached. It is valid until the cache next changes.
struct PrefixMatch {
  int tokens = 0;         // the longest position from which every kind of state can resume
  int branch = 0;         // whole blocks' worth that are paged in the cache, snapshot or not
  bool promised = false;  // a running sequence is about to publish more of it
  std::vector<PrefixNode*> blocks{};  // those that `tokens` reaches into
};

// What a slot is still to take from the pool, and what it would give back, in page costs.
struct Claim {
  std::int64_t soon = 0;  // for its known tokens, its windows and its fixed state
  int rounds = 0;         // after that, the blocks of unwindowed state that generating adds
  std::int64_t own = 0;
  int sequences = 1;  // that each add a block in a round
};

// The state of the running sequences, by slot: which pages they use, reuse and publish. It sees
// only bytes. Calls that take pages have a `budget`, in page costs, and reduce it by what they
// took.
class StateCache {
 public:
  StateCache(const SlabLayout& layout, const KvCacheConfig& config, const PoolSizes& sizes,
             int slots);

  PageStore& store() { return store_; }
  const PageStore& store() const { return store_; }

  // Looks for at most `limit` positions, which is below the number of tokens.
  PrefixMatch find(const std::string& scope, const BlockKey& tokens, int limit) const;
  // Holds the match. This takes no new page, and `close` undoes it.
  void open(int slot, const CacheClient& client, const BlockKey& tokens, const PrefixMatch& match);
  // Makes an opened slot's stay final: applies its retention, counts its hit, and promises the
  // blocks that it will compute, so that others wait for them.
  void confirm(int slot, const BlockKey& tokens);
  void close(int slot);
  bool has_hit(int slot) const { return holdings_[slot].hit > 0; }
  // Drops the blocks that these tokens would reuse, unless a slot holds them.
  void forget(const std::string& scope, const BlockKey& tokens);

  // Brings the match to the device and gives the slot its own copy of what it will write to.
  // Returns true once its spans can run; they may be in the same plan.
  bool resume(int slot, std::int64_t& budget, StepPlan& plan);
  void finish_copy(const PageCopy& copy);

  // How many positions the slot has pages for. `grow` tries to reach `positions` first.
  int covered(int slot) const { return holdings_[slot].covered; }
  int grow(int slot, int positions, std::int64_t& budget);
  // The first position in (start, end] at which the slot wants a snapshot, or 0.
  int snapshot_position(int slot, int start, int end) const;
  bool reserve_snapshot(int slot, int position, std::int64_t& budget);
  int table_entries(int slot) const;
  void write_tables(int slot, Span& span, StepPlan& plan) const;

  // Of a slot whose client has several beams.
  BeamPages& beam_pages(int slot) { return *holdings_[slot].beam_pages; }

  // Publishes the whole blocks below `computed`, and lets go of those behind a window.
  void advance(int slot, const BlockKey& tokens, int computed);
  // Publishes the last, partial block of a sequence that will compute no more.
  void publish_tail(int slot, const BlockKey& tokens, int computed);

  // Likewise, if there is fixed state and no step in flight changes it. The slot's own page becomes
  // the snapshot, so a reply's end costs no copy and no second page.
  void publish_final_state(int slot, const BlockKey& tokens, int computed, bool has_drafts);
  // Whether a span that starts here must first replay the drafts in the snapshot that it resumes.
  bool replays_at(int slot, int position) const {
    return holdings_[slot].replays && holdings_[slot].hit == position;
  }

  // Hints that a slot is about to be used; the second is worth giving some time after the first.
  void prefetch(int slot) const {
    __builtin_prefetch(&holdings_[slot]);
    __builtin_prefetch(&holdings_[slot].tables[0].pages);
  }
  void prefetch_tables(int slot) const {
    __builtin_prefetch(holdings_[slot].tables[0].pages.data());
  }

  Claim claim(int slot) const;
  // The cost of one of a claim's rounds.
  std::int64_t round_cost() const { return round_cost_; }
  std::int64_t largest_page_cost() const;
  int page_tokens() const { return page_tokens_; }
  int lookahead() const { return lookahead_; }
  std::int64_t block_cost() const { return layout_.block_cost(); }
  KvCacheStats stats() const;
  void audit() const;

 private:
  struct Table {
    int first = 0;  // blocks before it are behind the window
    std::vector<PageId> pages;
    std::vector<CachedPage*> cached;  // null where the page is private
    CachedPage* source = nullptr;     // held until it has been copied to the first private page
  };
  struct Snapshot {
    int position = 0;
    PageId page = kNoPage;
  };
  // What every step reads is in the first cache line.
  struct alignas(64) Holding {
    int covered = 0;
    int published = 0;  // blocks
    // Pinned: the last of those, or the root; null if it shares nothing.
    PrefixNode* last = nullptr;
    mutable std::optional<Claim> claim;  // remembered, apart from `own`, while its tables stand
    std::array<Table, kMaxStateKinds> tables;
    CacheClient client;
    int known = 0;  // tokens when it was opened
    int hit = 0;
    int branch = 0;
    bool resumed = false;
    bool replays = false;
    PrefixNode* promised = nullptr;  // pinned: the last block that it has promised
    int promised_blocks = 0;
    std::vector<Snapshot> snapshots;  // private until their steps commit
    std::unique_ptr<BeamPages> beam_pages;
  };

  int first_block_read(int kind, int position) const;
  BlockKey key_of(const BlockKey& tokens, int block, int length) const;
  PrefixNode* find_reply_end(const PrefixNode& parent, const BlockKey& tokens) const;
  Claim needs_of(int slot) const;
  bool append_page(int slot, int kind, int missing, std::int64_t& budget);
  void publish_block(int slot, PrefixNode& node, int block);
  void release_block(int slot, int kind, int block);
  void move_pin(PrefixNode*& pinned, PrefixNode* node);

  const SlabLayout& layout_;
  int page_tokens_;
  int lookahead_;
  bool partial_reuse_;
  bool copy_held_pages_;
  int fixed_kind_ = -1;
  std::int64_t round_cost_ = 0;
  bool has_windows_ = false;
  PageStore store_;
  std::vector<Holding> holdings_;
  std::int64_t reused_blocks_ = 0;
  std::int64_t missed_blocks_ = 0;
};

}  // namespace tokenmill
