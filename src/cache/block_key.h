#pragma once

#include <algorithm>
#include <compare>
#include <span>
#include <vector>

#include "base/sha256.h"
#include "tokenmill/request.h"

namespace tokenmill {

// Stands for all of a segment, its length included, at its first position. Later positions need
// none, because a block is found only through those before it.
struct SegmentKey {
  int position = 0;
  Sha256 digest{};
};

// A view of a run of positions, with all that decides their state: tokens, and segments' contents.
// Keys are in the order of their first position that differs.
class BlockKey {
 public:
  BlockKey() = default;
  // `segments` ascend, and count their positions from the first token.
  BlockKey(std::span<const Token> tokens, std::span<const SegmentKey> segments)
      : tokens_(tokens), segments_(segments) {}

  int size() const { return static_cast<int>(tokens_.size()); }
  bool empty() const { return tokens_.empty(); }
  std::span<const Token> tokens() const { return tokens_; }
  // Counted from its own first token.
  std::vector<SegmentKey> segments() const;

  BlockKey subspan(int begin, int count) const;
  BlockKey subspan(int begin) const { return subspan(begin, size() - begin); }
  BlockKey first(int count) const { return subspan(0, count); }

  struct Comparison {
    int shared;  // leading positions that are the same
    std::strong_ordering order;
  };
  Comparison compare(const BlockKey& other) const;

 private:
  std::span<const Token> tokens_;
  std::span<const SegmentKey> segments_;  // those that begin in it
  int origin_ = 0;                        // its first token's position, as they count
};

}  // namespace tokenmill
