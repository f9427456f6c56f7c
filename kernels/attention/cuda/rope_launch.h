#pragma once

#include "kernels/attention/rope.h"

namespace tokenmill::attention {

// `value_epsilon` is as in `HeadRules`, and needs an op that has norms.
void launch_rope_and_cache(const RopeAndCache& op, float value_epsilon, CudaStream& stream);

}  // namespace tokenmill::attention
