#include "kernels/attention/rope.h"

#include <cmath>

#include "kernels/attention/heads.h"

namespace tokenmill {

void run_cpu(const RopeAngles& op, ThreadPool& pool) {
  const std::int64_t half = op.out.cols / 2;
  pool.for_each(op.batch.rows, [&](std::int64_t row, int /*thread*/) {
    if (op.batch.rope_position(row, 0) < 0) return;
    auto* out = op.out.at<float>(row);
    const bool is_long = op.is_long(row);
    const float* frequencies = is_long ? op.long_frequencies : op.frequencies;
    const float factor = is_long ? op.long_factor : op.factor;
    for (std::int64_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(op.position(row, i)) * frequencies[i];
      out[i] = std::cos(angle) * factor;
      out[i + half] = std::sin(angle) * factor;
    }
  });
}

void run_cpu(const RopeAndCache& op, ThreadPool& pool) {
  check_kv_cache(RopeAndCache::kName, op.shape, op.cache, op.qkv.dtype);
  run_cpu(PrepareHeads{op, op.shape.head_dim, op.shape.head_dim, op.qkv}, pool);
}

}  // namespace tokenmill
