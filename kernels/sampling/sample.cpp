#include "kernels/sampling/sample.h"

#include <algorithm>

#include "kernels/sampling/sample_rules.h"

namespace tokenmill {

std::int64_t sample_workspace_bytes(int max_rows, int vocab, DeviceKind device) {
  using namespace sampling;
  const std::int64_t row_bytes = scratch_words(vocab) * 4;
  if (device == DeviceKind::kCpu) return row_bytes * 3 * std::min(max_rows, kMaxCpuLanes);
  // The best token of each part of each row, then a scratch row per lane.
  return std::int64_t{max_rows} * kMaxRowParts * 8 + row_bytes * std::min(max_rows, kMaxCudaLanes);
}

}  // namespace tokenmill
