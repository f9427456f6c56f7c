#pragma once

#include <string>
#include <vector>

#include "base/portable.h"
#include "plan/state_layout.h"

namespace tokenmill {

struct ByteRange {
  int offset = 0;
  int bytes = 0;
};

// What a model declares that it can report for each token, beside logits. A token's outputs form
// one entry of paged state, so they are shared, copied and rolled back with its keys and values.
// The scheduler and the ranks move entries as bytes.
struct OutputLayout {
  struct Output {
    std::string name{};
    ByteRange range{};  // of an entry
  };

  // All outputs come before `place`.
  ByteRange declare(std::string name, int bytes) {
    return outputs.emplace_back(Output{std::move(name), {4 * words(), bytes}}).range;
  }
  void place(StateLayout& layout) { state = layout.declare_paged(std::int64_t{4} * words()); }
  // Of an entry, in 32-bit words.
  int words() const {
    return outputs.empty() ? 0
                           : ceil_div(outputs.back().range.offset + outputs.back().range.bytes, 4);
  }

  std::vector<Output> outputs{};
  StateRef state{};
  std::vector<ByteRange> written{};  // by this pipeline stage
};

}  // namespace tokenmill
