#pragma once

#include "tokenmill/request.h"

namespace tokenmill {

// The retention of positions [begin, end) of a sequence. A block is useless without those before
// it, so it is kept at least as long as any later range asks, and where no range covers it, no
// longer than the range before it.
Retention retention_of(const CacheParams& params, int prompt_length, int begin, int end);

}  // namespace tokenmill
