#pragma once

#include "kernels/common/batch.h"

namespace tokenmill {

// The experts that each token went to. It is paged state, so it is shared, copied and rolled back
// with the keys and values that those experts shaped.
struct RouteLog {
  StateRef state{};
  int layers = 0;  // that have experts; 0 is no log
  int choices = 0;

  // A position's entry is [layers, choices] 16-bit ids, padded to this many 32-bit words.
  TM_PORTABLE int words() const { return ceil_div(layers * choices, 2); }
  TM_PORTABLE std::int16_t* entry(const Batch& batch, const BatchSpan& span, int position) const {
    return batch.page<std::int16_t>(span, state, position >> batch.page_shift) +
           (position & (batch.page_tokens() - 1)) * 2 * words();
  }
};

}  // namespace tokenmill
