#pragma once

#include <compare>

#include "base/portable.h"

namespace tokenmill {

// What the host knows of a step's prompt chunks, for layers that run those by another method than
// decoding. A step that is captured in a graph says nothing of them.
struct WideSpans {
  static constexpr int kLeastTokens = 64;
  static constexpr int kAlignment = 128;

  // The room that a wide span takes in `context`.
  static TM_PORTABLE int context_of(int start, int tokens) {
    return tokens >= kLeastTokens ? round_up(start + tokens, kAlignment) : 0;
  }

  int context = 0;      // all their positions from 0 on, laid end to end in the order of the spans
  int longest = 0;      // the most positions of one
  int narrow_rows = 0;  // no other span has a row from here on

  auto operator<=>(const WideSpans&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace tokenmill
