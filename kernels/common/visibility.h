#pragma once

#include "base/portable.h"

namespace tokenmill {

// Which of its sequence's cached tokens a row attends to, as a range of cache indices. Kernels ask
// this and nothing else: neither a row's position nor its rotation decides what it sees.
struct Visibility {
  int window = 0;  // a row sees this many tokens, ending with its own; 0 is all up to its own
  int chunk = 0;   // a power of two: it sees nothing before the last multiple of this; 0 is none

  // For the row whose own keys and values are at `cache_index`. Both ascend with it.
  TM_PORTABLE int begin(int cache_index) const {
    const int chunk_begin = cache_index & -chunk;
    return window > 0 && cache_index - window >= chunk_begin ? cache_index - window + 1
                                                             : chunk_begin;
  }
  TM_PORTABLE static int end(int cache_index) { return cache_index + 1; }
};

}  // namespace tokenmill
