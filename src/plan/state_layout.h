#pragma once

#include <cstdint>
#include <vector>

namespace tokenmill {

constexpr int kMaxStateKinds = 6;
// Pages, and each layer's part of a page, start at multiples of this many bytes.
constexpr int kStateAlignment = 256;

// One kind of per-sequence state. All layers of a kind share its pages; the cache sees only bytes.
struct StateKind {
  bool paged = true;  // a page per `page_tokens` tokens; otherwise one page per sequence
  int window = 0;     // a token reads this many positions, its own included; 0 is all of them
  std::int64_t page_bytes = 0;
};

// One layer's part of each page of a kind.
struct StateRef {
  int kind = 0;
  std::int64_t offset = 0;
};

// Collects what layers declare while a model is built. Kind 0 is paged and whole, and starts with
// the token ids themselves, so a sequence's history is shared, copied and rolled back like its KV.
class StateLayout {
 public:
  static constexpr StateRef kHistory{0, 0};

  explicit StateLayout(int page_tokens = 1);

  StateRef declare_paged(std::int64_t bytes_per_token, int window = 0);
  StateRef declare_fixed(std::int64_t bytes);
  // Says that state at a position depends on this many later tokens too, as a drafter's KV does.
  void declare_lookahead(int tokens);
  // Says that this many tokens may have to run in one span, however few pages there are.
  void declare_whole_span(int tokens) { whole_span_ = tokens; }
  // Grows to hold another rank's needs too. Only the last stage can have kinds that others lack,
  // its drafter's, and those come last.
  void make_room_for(const StateLayout& other);

  int page_tokens() const { return page_tokens_; }
  int lookahead() const { return lookahead_; }
  int whole_span() const { return whole_span_; }
  const std::vector<StateKind>& kinds() const { return kinds_; }

 private:
  friend auto wire_members(StateLayout& value);
  StateRef append(const StateKind& part);

  int page_tokens_;
  int lookahead_ = 0;
  int whole_span_ = 1;
  std::vector<StateKind> kinds_;
};

}  // namespace tokenmill
