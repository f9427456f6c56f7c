#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "cache/block_key.h"
#include "plan/slab_layout.h"
#include "tokenmill/response.h"

namespace tokenmill {

struct PrefixNode;

// A block's published page of one kind; for fixed state, a snapshot at the block's end. It is on
// the device or on the host, and on both only while it moves.
struct CachedPage {
  enum class Move : std::uint8_t { kNone, kToHost, kToDevice };

  PrefixNode* node = nullptr;
  int kind = 0;
  PageId device = kNoPage;
  PageId host = kNoPage;
  Move move = Move::kNone;
  int holders = 0;
  std::int64_t holder_sum = 0;  // of their slots: with one holder, it says which
  // Set while it is neither held nor moving, and so can be evicted.
  std::list<CachedPage*>* queue = nullptr;
  std::list<CachedPage*>::iterator place{};

  bool present() const { return device != kNoPage || host != kNoPage; }
  bool readable() const { return device != kNoPage && move != Move::kToDevice; }
};

// One block of tokens after those of its ancestors.
struct PrefixNode {
  struct ByKey {
    using is_transparent = void;
    static const BlockKey& key(const BlockKey& tokens) { return tokens; }
    static BlockKey key(const std::unique_ptr<PrefixNode>& node) { return node->key(); }
    template <class A, class B>
    bool operator()(const A& a, const B& b) const {
      return std::is_lt(key(a).compare(key(b)).order);
    }
  };

  PrefixNode* parent = nullptr;
  std::vector<Token> tokens{};  // its own and the lookahead; fewer in a sequence's last block
  std::vector<SegmentKey> segments{};  // that begin among those
  std::set<std::unique_ptr<PrefixNode>, ByKey> children{};
  std::vector<CachedPage> pages{};  // per kind
  int pins = 0;                     // sequences that will publish below it
  int promises = 0;                 // running sequences that are yet to compute it
  bool has_drafts = false;          // its snapshot ends with accepted drafts, yet to be replayed
  int priority = 0;
  std::optional<std::multimap<TimePoint, PrefixNode*>::iterator> expiry{};
  std::uint64_t hash = 0;              // names it in events
  const std::string* scope = nullptr;  // of a root

  BlockKey key() const { return {tokens, segments}; }
  bool has_pages() const { return std::ranges::any_of(pages, &CachedPage::present); }
};

// Finds blocks by their keys. Those are compared, never hashed, so no chosen tokens can collide. A
// scope is everything but the keys that shaped the values or fences them off, such as the salt.
class PrefixTree {
 public:
  explicit PrefixTree(int kinds);
  PrefixTree(const PrefixTree&) = delete;
  ~PrefixTree();

  PrefixNode* find_root(const std::string& scope) const;
  PrefixNode& make_root(const std::string& scope);
  static PrefixNode* find_child(const PrefixNode& parent, const BlockKey& key);
  PrefixNode& make_child(PrefixNode& parent, const BlockKey& key);

  struct Overlap {
    PrefixNode* node = nullptr;
    int tokens = 0;
  };
  // The child with pages whose key shares most with the start of `tokens`.
  static Overlap closest_child(const PrefixNode& parent, const BlockKey& tokens);

  // Removes the node, and then each ancestor, if nothing is left in or below it.
  void prune(PrefixNode* node);

  // Parents come before their children. A null root lists the whole tree.
  std::vector<PrefixNode*> list(PrefixNode* root = nullptr) const;

 private:
  int kinds_;
  std::uint64_t hash_seed_;  // random, so that an event's hash says nothing about a salt
  std::map<std::string, std::unique_ptr<PrefixNode>> roots_;
};

}  // namespace tokenmill
