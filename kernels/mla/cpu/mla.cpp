// The CPU twins of MLA's ops.

#include "kernels/mla/mla.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <span>

#include "kernels/common/cpu/rows.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/mla/prefill.h"

namespace tokenmill {
namespace {

// sums += factor * values
template <class T>
void add_multiple(float* sums, float factor, const T* values, std::int64_t count) {
  simd::dispatch([=]<class V>() {
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const std::int64_t left = count - i;
      simd::store_first(fma(V::splat(factor), simd::load_first<V>(values + i, left),
                            simd::load_first<V>(sums + i, left)),
                        sums + i, left);
    }
  });
}

void rotate_pairs(const CacheLatent& op, const float* angles, const void* from, void* to,
                  float factor = 1) {
  const int half = op.shape.rope_dim / 2;
  float in[kMaxLatentRopeDim];
  float out[kMaxLatentRopeDim];
  simd::widen(from, op.latent.dtype, in, op.shape.rope_dim);
  for (int i = 0; i < half; ++i) {
    const float low = in[op.interleaved ? 2 * i : i];
    const float high = in[op.interleaved ? 2 * i + 1 : i + half];
    out[i] = low * angles[i] - high * angles[i + half];
    out[i + half] = high * angles[i] + low * angles[i + half];
  }
  for (int i = 0; i < op.shape.rope_dim; ++i) out[i] *= factor;
  simd::narrow(out, to, op.latent.dtype, op.shape.rope_dim);
}

void cache_latent_row(const CacheLatent& op, std::int64_t row) {
  const Batch& batch = op.batch;
  const MlaShape& shape = op.shape;
  const int cache_index = batch.cache_index[row];
  if (cache_index < 0) return;
  const DType dtype = op.latent.dtype;
  std::byte* line = op.cache.line(batch, batch.spans[batch.row_spans[row]],
                                  op.cache.line_bytes(shape, dtype), cache_index);
  float values[kMaxLatentRank];
  float gains[kMaxLatentRank];
  simd::widen(op.latent.at(row), dtype, values, shape.rank);
  simd::widen(op.norm.data, dtype, gains, shape.rank);
  const float squares = dot_product(values, values, shape.rank);
  float scale = 1 / std::sqrt(squares / static_cast<float>(shape.rank) + op.epsilon);
  if (op.cache.fp8()) scale /= op.cache.fp8_scale;
  for (int i = 0; i < shape.rank; ++i) values[i] = values[i] * scale * gains[i];
  simd::narrow(values, line, op.cache.latent_type(dtype), shape.rank);

  const float* angles = op.angles.at<float>(row);
  rotate_pairs(op, angles, op.latent.at(row, shape.rank),
               line + op.cache.latent_bytes(shape, dtype));
  const std::int64_t head_width = op.projected.cols / shape.heads;
  const float factor = op.temperature.scale != 0 ? op.temperature.at(batch.positions[row]) : 1;
  for (int head = 0; head < shape.heads; ++head) {
    rotate_pairs(op, angles, op.projected.at(row, (head + 1) * head_width - shape.rope_dim),
                 op.queries.at(row, head * shape.line() + shape.rank), factor);
    if (factor == 1) continue;
    const std::int64_t rest = head_width - shape.rope_dim;
    float* scaled = thread_floats(ScratchUse::kRow, head_width);
    simd::widen(op.projected.at(row, head * head_width), dtype, scaled, rest);
    for (std::int64_t i = 0; i < rest; ++i) scaled[i] *= factor;
    simd::narrow(scaled, op.projected.at(row, head * head_width), dtype, rest);
  }
}

template <class T>
void multiply_head_row(const HeadGemm& op, int head, std::int64_t row) {
  const Matrix weight = op.weight[head];
  const std::int64_t inputs = op.x.first.cols;
  const std::int64_t outputs = op.out.first.cols;
  float* x = thread_floats(ScratchUse::kRow, inputs + outputs);
  float* sums = x + inputs;
  load_row({op.x[head]}, row, x);
  if (op.transposed) {
    std::fill_n(sums, outputs, 0.0F);
    for (std::int64_t i = 0; i < inputs; ++i) add_multiple(sums, x[i], weight.at<T>(i), outputs);
  } else {
    for (std::int64_t i = 0; i < outputs; ++i) sums[i] = dot_product(x, weight.at<T>(i), inputs);
  }
  store_row(sums, {op.out[head]}, row, weight.dtype);
}

// A line of an FP8 cache, in the activations' type.
void widen_line(const LatentCache& cache, const MlaShape& shape, const std::byte* line, DType dtype,
                void* out) {
  float values[kMaxLatentRank + kMaxLatentRopeDim];
  simd::widen(line, DType::kFp8, values, shape.rank);
  for (int i = 0; i < shape.rank; ++i) values[i] *= cache.fp8_scale;
  simd::widen(line + shape.rank, dtype, values + shape.rank, shape.rope_dim);
  simd::narrow(values, out, dtype, shape.line());
}

template <class T>
void attend_absorbed_head(const AttendAbsorbed& op, std::int64_t row, int head) {
  const Batch& batch = op.batch;
  const MlaShape& shape = op.shape;
  const int cache_index = batch.cache_index[row];
  if (cache_index < 0) return;
  const BatchSpan& span = batch.spans[batch.row_spans[row]];
  const int first = shape.visibility.begin(cache_index);
  const int count = Visibility::end(cache_index) - first;
  const int line_bytes = op.cache.line_bytes(shape, op.out.dtype);
  T widened[kMaxLatentRank + kMaxLatentRopeDim];
  const auto line = [&](int i) -> const T* {
    const std::byte* stored = op.cache.line(batch, span, line_bytes, first + i);
    if (!op.cache.fp8()) return reinterpret_cast<const T*>(stored);
    widen_line(op.cache, shape, stored, op.out.dtype, widened);
    return widened;
  };
  float query[kMaxLatentRank + kMaxLatentRopeDim];
  simd::widen(op.queries.at(row, head * shape.line()), op.out.dtype, query, shape.line());
  float* scores = thread_floats(ScratchUse::kRow, round_up(count, 1024));
  for (int i = 0; i < count; ++i) scores[i] = dot_product(query, line(i), shape.line());
  const float largest = *std::max_element(scores, scores + count);
  float sums[kMaxLatentRank] = {};
  float mass = 0;
  for (int i = 0; i < count; ++i) {
    const float weight = std::exp((scores[i] - largest) * op.softmax_scale);
    mass += weight;
    add_multiple(sums, weight, line(i), shape.rank);
  }
  for (int i = 0; i < shape.rank; ++i) sums[i] /= mass;
  simd::narrow(sums, op.out.at(row, head * shape.rank), op.out.dtype, shape.rank);
}

// Calls `visit(span, offset)` for each wide span; its position 0 is that row of the chunk.
template <class Visit>
void for_each_wide_span(const Batch& batch, int first, const Visit& visit) {
  int offset = -first;
  for (const BatchSpan& span : std::span(batch.spans, batch.span_count)) {
    const int room = WideSpans::context_of(span.start, span.tokens);
    if (room > 0) visit(span, offset);
    offset += room;
  }
}

template <class T>
void attend_expanded_head(const AttendExpanded& op, std::int64_t row, int head, int offset) {
  const int begin = std::max(offset, 0);
  const int end = std::min(offset + Visibility::end(op.batch.cache_index[row]),
                           static_cast<int>(op.keys_values.rows));
  if (begin >= end) return;
  const DType dtype = op.out.dtype;
  float query[kExpandedKeyDim];
  float rotated[kExpandedRopeDim];
  simd::widen(op.queries[head].at(row), dtype, query, kExpandedKeyDim);
  simd::widen(op.rotated_queries[head].at(row), dtype, rotated, kExpandedRopeDim);
  const int column = head * (kExpandedKeyDim + kExpandedValueDim);
  float* scores = thread_floats(ScratchUse::kRow, end);
  for (int i = begin; i < end; ++i) {
    scores[i] = (dot_product(query, op.keys_values.at<T>(i, column), kExpandedKeyDim) +
                 dot_product(rotated, op.rotated_keys.at<T>(i), kExpandedRopeDim)) *
                op.softmax_scale * std::numbers::log2e_v<float>;
  }
  float& log_sum = *op.log_sums.at<float>(row, head);
  void* out = op.out.at(row, head * kExpandedValueDim);
  const float earlier = offset < 0 ? log_sum : -INFINITY;
  const float largest = std::max(earlier, *std::max_element(scores + begin, scores + end));
  float mass = std::exp2(earlier - largest);
  float sums[kExpandedValueDim] = {};
  if (offset < 0) add_multiple(sums, mass, static_cast<const T*>(out), kExpandedValueDim);
  for (int i = begin; i < end; ++i) {
    const float weight = std::exp2(scores[i] - largest);
    mass += weight;
    add_multiple(sums, weight, op.keys_values.at<T>(i, column + kExpandedKeyDim),
                 kExpandedValueDim);
  }
  for (float& sum : sums) sum /= mass;
  simd::narrow(sums, out, dtype, kExpandedValueDim);
  log_sum = largest + std::log2(mass);
}

}  // namespace

void run_cpu(const CacheLatent& op, ThreadPool& pool) {
  validate(op);
  pool.for_each(op.batch.rows,
                [&](std::int64_t row, int /*thread*/) { cache_latent_row(op, row); });
}

void run_cpu(const HeadGemm& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t rows = op.x.first.rows;
  simd::with_element(op.x.first.dtype, [&]<class T>(T) {
    pool.for_each(op.heads * rows, [&](std::int64_t task, int /*thread*/) {
      multiply_head_row<T>(op, static_cast<int>(task / rows), task % rows);
    });
  });
}

void run_cpu(const PlanMla& /*op*/, ThreadPool& /*pool*/) {}

void run_cpu(const AttendAbsorbed& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t heads = op.shape.heads;
  simd::with_element(op.out.dtype, [&]<class T>(T) {
    pool.for_each(op.out.rows * heads, [&](std::int64_t task, int /*thread*/) {
      attend_absorbed_head<T>(op, task / heads, static_cast<int>(task % heads));
    });
  });
}

void run_cpu(const GatherLatents& op, ThreadPool& /*pool*/) {
  validate(op);
  const auto rows = static_cast<int>(op.lines.rows);
  const DType dtype = op.lines.dtype;
  const std::int64_t bytes = op.lines.cols * size_of(dtype);
  const int line_bytes = op.cache.line_bytes(op.shape(), dtype);
  for (int row = 0; row < rows; ++row) std::memset(op.lines.at(row), 0, bytes);
  for_each_wide_span(op.batch, op.first, [&](const BatchSpan& span, int offset) {
    for (int row = std::max(offset, 0); row < std::min(offset + span.start + span.tokens, rows);
         ++row) {
      const std::byte* line = op.cache.line(op.batch, span, line_bytes, row - offset);
      if (op.cache.fp8()) {
        widen_line(op.cache, op.shape(), line, dtype, op.lines.at(row));
      } else {
        std::memcpy(op.lines.at(row), line, bytes);
      }
    }
  });
}

void run_cpu(const AttendExpanded& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t heads = op.heads;
  simd::with_element(op.out.dtype, [&]<class T>(T) {
    for_each_wide_span(op.batch, op.first, [&](const BatchSpan& span, int offset) {
      pool.for_each(span.tokens * heads, [&](std::int64_t task, int /*thread*/) {
        attend_expanded_head<T>(op, span.first_row + task / heads, static_cast<int>(task % heads),
                                offset);
      });
    });
  });
}

}  // namespace tokenmill
