#pragma once

#include "plan/slab_layout.h"
#include "tokenmill/request.h"

namespace tokenmill {

struct BeamLimits {
  int max_width = 1;
  SlabLayout layout{StateLayout()};
  std::int64_t slabs = 0;  // of the pool
};

// Throws `InvalidArgument` unless the request has no beam search, or one that the engine can run.
void validate_beams(const Request& request, const BeamLimits& limits, int max_seq_len);

// For a request that has passed that. One beam is greedy decoding, and a search that may run to
// `max_seq_len` stops where the pool would be full.
void settle_beams(Request& request, const BeamLimits& limits, int max_seq_len);

}  // namespace tokenmill
