#pragma once

#include "kernels/recurrent/scan.h"

namespace tokenmill::recurrent {

// Scans the plan's long spans on tensor cores. It does nothing, and returns false, if the batch can
// have none or no kernel takes the shape.
bool try_chunk_scan(const Scan& op, CudaStream& stream);

}  // namespace tokenmill::recurrent
