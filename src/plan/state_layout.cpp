#include "plan/state_layout.h"

#include <algorithm>

#include "base/error.h"
#include "base/portable.h"

namespace tokenmill {

StateLayout::StateLayout(int page_tokens) : page_tokens_(page_tokens) {
  declare_paged(sizeof(std::int32_t));
}

StateRef StateLayout::declare_paged(std::int64_t bytes_per_token, int window) {
  return append({.paged = true, .window = window, .page_bytes = bytes_per_token * page_tokens_});
}

StateRef StateLayout::declare_fixed(std::int64_t bytes) {
  return append({.paged = false, .page_bytes = bytes});
}

void StateLayout::declare_lookahead(int tokens) { lookahead_ = std::max(lookahead_, tokens); }

void StateLayout::make_room_for(const StateLayout& other) {
  declare_lookahead(other.lookahead_);
  for (std::size_t kind = 0; kind < other.kinds_.size(); ++kind) {
    if (kind == kinds_.size()) kinds_.push_back(other.kinds_[kind]);
    kinds_[kind].page_bytes = std::max(kinds_[kind].page_bytes, other.kinds_[kind].page_bytes);
  }
}

StateRef StateLayout::append(const StateKind& part) {
  auto kind = std::ranges::find_if(kinds_, [&](const StateKind& other) {
    return other.paged == part.paged && other.window == part.window;
  });
  if (kind == kinds_.end()) {
    require(kinds_.size() < kMaxStateKinds,
            "the layers need more than {} kinds of state; use fewer distinct values in "
            "max_attention_window",
            kMaxStateKinds);
    kind = kinds_.insert(kind, {.paged = part.paged, .window = part.window});
  }
  const StateRef ref{static_cast<int>(kind - kinds_.begin()), kind->page_bytes};
  kind->page_bytes += round_up(part.page_bytes, kStateAlignment);
  return ref;
}

}  // namespace tokenmill
