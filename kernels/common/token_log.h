#pragma once

#include "kernels/common/batch.h"

namespace tokenmill {

// Where a kernel writes one of a model's declared outputs: see `OutputLayout`.
struct TokenLog {
  StateRef state{};  // of a page's first token
  int stride = 0;    // bytes from one token to the next

  TM_PORTABLE bool present() const { return stride > 0; }
  template <class T>
  TM_PORTABLE T* entry(const Batch& batch, const BatchSpan& span, int cache_index) const {
    return reinterpret_cast<T*>(
        batch.page<std::byte>(span, state, cache_index >> batch.page_shift) +
        (cache_index & (batch.page_tokens() - 1)) * stride);
  }
};

}  // namespace tokenmill
