#include "kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace tokenmill {
namespace {

void attend_head(const PagedAttention& op, std::int64_t row, int head) {
  const Batch& batch = op.batch;
  const int position = batch.positions[row];
  if (position < 0) return;
  const BatchSpan& span = batch.spans[batch.row_spans[row]];
  const int size = op.shape.head_dim;
  const int kv_head = head / (op.shape.heads / op.shape.kv_heads);
  const int first = first_visible(position, op.shape.window);
  const bool fp8 = op.cache.dtype == DType::kFp8;
  float line[kMaxHeadDim];
  const auto read = [&](int part, int at) {
    const std::int64_t index =
        (std::int64_t{part} << batch.page_shift) + (at & (batch.page_tokens() - 1));
    widen(batch.page<std::byte>(span, op.cache.state, at >> batch.page_shift) +
              index * size * size_of(op.cache.dtype),
          op.cache.dtype, line, size);
  };
  float query[kMaxHeadDim];
  widen(op.queries.at(row, std::int64_t{head} * size), op.queries.dtype, query, size);
  std::vector<float> scores(position + 1 - first);
  for (int at = first; at <= position; ++at) {
    read(kv_head, at);
    float sum = 0;
    for (int i = 0; i < size; ++i) sum += query[i] * line[i];
    scores[at - first] = sum * op.softmax_scale * (fp8 ? op.cache.key_scale : 1);
  }
  const float peak = *std::ranges::max_element(scores);
  float total = 0;
  float out[kMaxHeadDim] = {};
  for (int at = first; at <= position; ++at) {
    read(op.shape.kv_heads + kv_head, at);
    const float weight = std::exp(scores[at - first] - peak);
    total += weight;
    for (int i = 0; i < size; ++i) out[i] += weight * line[i];
  }
  float scale = (fp8 ? op.cache.value_scale : 1) / total;
  if (op.out.scaling == Scaling::kTensor) scale /= *op.out.scales;
  for (int i = 0; i < size; ++i) out[i] *= scale;
  narrow(out, op.out.values.at(row, std::int64_t{head} * size), op.out.values.dtype, size);
}

}  // namespace

void run_cpu(const PlanAttention& /*op*/, ThreadPool& /*pool*/) {}

void run_cpu(const PagedAttention& op, ThreadPool& pool) {
  check_kv_cache(PagedAttention::kName, op.shape, op.cache, op.queries.dtype);
  pool.for_each(std::int64_t{op.batch.rows} * op.shape.heads, [&](std::int64_t task, int) {
    attend_head(op, task / op.shape.heads, static_cast<int>(task % op.shape.heads));
  });
}

}  // namespace tokenmill
