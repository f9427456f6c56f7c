#include "kernels/attention/rope.h"

#include <cmath>

#include "kernels/common/cpu/simd.h"

namespace tokenmill {
namespace {

void normalise_head(float* head, const Matrix& weights, int size, float epsilon) {
  float gains[kMaxHeadDim];
  simd::widen(weights.data, weights.dtype, gains, size);
  float squares = 0;
  for (int i = 0; i < size; ++i) squares += head[i] * head[i];
  const float scale = 1 / std::sqrt(squares / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; ++i) head[i] = head[i] * scale * gains[i];
}

void rotate_head(float* head, const float* angles, int half) {
  for (int i = 0; i < half; ++i) {
    const float low = head[i];
    const float high = head[i + half];
    head[i] = low * angles[i] - high * angles[i + half];
    head[i + half] = high * angles[i] + low * angles[i + half];
  }
}

void rope_and_cache_row(const RopeAndCache& op, std::int64_t row) {
  const Batch& batch = op.batch;
  const int cache_index = batch.cache_index[row];
  if (cache_index < 0) return;
  const int heads = op.shape.heads;
  const int size = op.shape.head_dim;
  auto* page = batch.page<std::byte>(batch.spans[batch.row_spans[row]], op.cache.state,
                                     cache_index >> batch.page_shift);
  for (int index = 0; index < heads + 2 * op.shape.kv_heads; ++index) {
    void* source = op.qkv.at(row, std::int64_t{index} * size);
    float head[kMaxHeadDim];
    simd::widen(source, op.qkv.dtype, head, size);
    const bool is_value = index >= heads + op.shape.kv_heads;
    if (!is_value) {
      const Matrix& norm = index < heads ? op.query_norm : op.key_norm;
      if (norm.present()) normalise_head(head, norm, size, op.epsilon);
      rotate_head(head, op.angles.at<float>(row), static_cast<int>(op.angles.cols / 2));
    }
    if (index < heads) {
      simd::narrow(head, source, op.qkv.dtype, size);
      continue;
    }
    if (op.cache.dtype == DType::kFp8) {
      const float inverse = 1 / (is_value ? op.cache.value_scale : op.cache.key_scale);
      for (int i = 0; i < size; ++i) head[i] *= inverse;
    }
    const std::int64_t line = (std::int64_t{index - heads} << batch.page_shift) +
                              (cache_index & (batch.page_tokens() - 1));
    simd::narrow(head, page + line * size * size_of(op.cache.dtype), op.cache.dtype, size);
  }
}

}  // namespace

void run_cpu(const RopeAngles& op, ThreadPool& pool) {
  const std::int64_t half = op.out.cols / 2;
  pool.for_each(op.batch.rows, [&](std::int64_t row, int /*thread*/) {
    const int position = op.batch.rope_positions[row];
    if (position < 0) return;
    auto* out = op.out.at<float>(row);
    for (std::int64_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(position) * op.frequencies[i];
      out[i] = std::cos(angle) * op.factor;
      out[i + half] = std::sin(angle) * op.factor;
    }
  });
}

void run_cpu(const RopeAndCache& op, ThreadPool& pool) {
  check_kv_cache(RopeAndCache::kName, op.shape, op.cache, op.qkv.dtype);
  pool.for_each(op.batch.rows,
                [&](std::int64_t row, int /*thread*/) { rope_and_cache_row(op, row); });
}

}  // namespace tokenmill
