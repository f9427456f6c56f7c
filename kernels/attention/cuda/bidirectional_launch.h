#pragma once

#include "kernels/attention/bidirectional.h"

namespace tokenmill::attention {

// Hopper's kernel, for an op without a relative bias.
void launch_segments(const BidirectionalAttention& op, CudaStream& stream);

}  // namespace tokenmill::attention
