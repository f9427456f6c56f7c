#include "ranks/ranks.h"

#include <algorithm>

namespace tokenmill {

void StateNeeds::add(const StateNeeds& other) {
  lookahead = std::max(lookahead, other.lookahead);
  for (std::size_t kind = 0; kind < other.kinds.size(); ++kind) {
    if (kind == kinds.size()) kinds.push_back(other.kinds[kind]);
    kinds[kind].page_bytes = std::max(kinds[kind].page_bytes, other.kinds[kind].page_bytes);
  }
}

StateLayout StateNeeds::layout() const {
  StateLayout state(page_tokens);
  state.declare_lookahead(lookahead);
  std::int64_t history_bytes = state.kinds().front().page_bytes;  // which it starts with
  for (const StateKind& kind : kinds) {
    const std::int64_t bytes = kind.page_bytes - std::exchange(history_bytes, 0);
    kind.paged ? state.declare_paged(bytes / page_tokens, kind.window) : state.declare_fixed(bytes);
  }
  return state;
}

}  // namespace tokenmill
