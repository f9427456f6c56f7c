#include "kernels/attention/heads.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

float mean_square_of(const float* values, std::int64_t count) {
  float squares = 0;
  for (std::int64_t i = 0; i < count; ++i) squares += values[i] * values[i];
  return count > 0 ? squares / static_cast<float>(count) : 0;
}

float mean_square_of(const Matrix& part, std::int64_t row) {
  if (part.cols == 0) return 0;
  float* values = thread_floats(ScratchUse::kRow, part.cols);
  simd::widen(part.at(row), part.dtype, values, part.cols);
  return mean_square_of(values, part.cols);
}

// One row of `PrepareHeads`, a head at a time.
class PreparedRow {
 public:
  PreparedRow(const PrepareHeads& op, std::int64_t row) : op_(op), base_(op.base), row_(row) {
    for (int i = 0; i < 2 && op.rules.norms_span_heads; ++i) {
      mean_squares_[i] = op.mean_squares.present() ? *op.mean_squares.at<float>(row, i)
                                                   : mean_square_of(op.normed_part(i), row);
    }
  }

  void prepare(int head) {
    const bool is_value = head >= base_.shape.heads + base_.shape.kv_heads;
    size_ = is_value ? op_.value_dim : op_.key_dim;
    simd::widen(base_.qkv.at(row_, op_.column_of(head)), base_.qkv.dtype, x_.data(), size_);
    std::fill(x_.begin() + size_, x_.begin() + base_.shape.head_dim, 0.0F);
    if (!is_value && !op_.rules.norms_follow_rope) normalise(head);
    for (int i = 0; i < size_ && op_.rules.clip > 0; ++i) {
      x_[i] = std::clamp(x_[i], -op_.rules.clip, op_.rules.clip);
    }
    if (!is_value) {
      rotate();
      if (op_.rules.norms_follow_rope) normalise(head);
    } else if (op_.rules.value_epsilon > 0) {
      scale(1 / std::sqrt(mean_square_of(x_.data(), size_) + op_.rules.value_epsilon));
    }
    store(head, is_value);
  }

 private:
  void scale(float factor) {
    for (int i = 0; i < size_ && factor != 1; ++i) x_[i] *= factor;
  }

  void normalise(int head) {
    const bool is_key = head >= base_.shape.heads;
    const Matrix& weight = is_key ? base_.key_norm : base_.query_norm;
    if (!weight.present()) return;
    if (op_.rules.layer_norm) {
      const float sum = std::accumulate(x_.begin(), x_.begin() + size_, 0.0F);
      for (int i = 0; i < size_; ++i) x_[i] -= sum / static_cast<float>(size_);
    }
    const float mean_square = op_.rules.norms_span_heads ? mean_squares_[is_key ? 1 : 0]
                                                         : mean_square_of(x_.data(), size_);
    const float factor = 1 / std::sqrt(mean_square + base_.epsilon);
    const int line = weight.rows == 1 ? 0 : head - (is_key ? base_.shape.heads : 0);
    float stored[kMaxHeadDim];
    simd::widen(weight.at(line), weight.dtype, stored, size_);
    for (int i = 0; i < size_; ++i) x_[i] = x_[i] * factor * stored[i];
    const Matrix& bias = is_key ? op_.key_bias : op_.query_bias;
    if (!bias.present()) return;
    simd::widen(bias.at(line), bias.dtype, stored, size_);
    for (int i = 0; i < size_; ++i) x_[i] += stored[i];
  }

  void rotate() {
    const float* angles = base_.angles.at<float>(row_);
    const std::int64_t half = base_.angles.cols / 2;
    for (std::int64_t i = 0; i < half; ++i) {
      float& first = x_[op_.rules.interleaved ? 2 * i : i];
      float& second = x_[op_.rules.interleaved ? 2 * i + 1 : i + half];
      const float low = first;
      const float high = second;
      first = low * angles[i] - high * angles[i + half];
      second = high * angles[i] + low * angles[i + half];
    }
  }

  void store(int head, bool is_value) {
    const Batch& batch = base_.batch;
    const std::int64_t width = base_.shape.head_dim;
    if (head < base_.shape.heads) {
      if (op_.rules.temperature.scale != 0) scale(op_.rules.temperature.at(batch.positions[row_]));
      return simd::narrow(x_.data(), op_.queries.at(row_, head * width), op_.queries.dtype, width);
    }
    const KvCache& cache = base_.cache;
    if (cache.dtype == DType::kFp8) scale(1 / (is_value ? cache.value_scale : cache.key_scale));
    const int cache_index = batch.cache_index[row_];
    auto* page = batch.page<std::byte>(batch.spans[batch.row_spans[row_]], cache.state,
                                       cache_index >> batch.page_shift);
    const std::int64_t line = (std::int64_t{head - base_.shape.heads} << batch.page_shift) +
                              (cache_index & (batch.page_tokens() - 1));
    simd::narrow(x_.data(), page + line * width * size_of(cache.dtype), cache.dtype, width);
  }

  const PrepareHeads& op_;
  const RopeAndCache& base_;
  std::int64_t row_;
  std::array<float, 2> mean_squares_{};  // of all queries and of all keys
  std::array<float, kMaxHeadDim> x_{};
  int size_ = 0;
};

}  // namespace

void run_cpu(const PrepareHeads& op, ThreadPool& pool) {
  validate(op);
  pool.for_each(op.base.batch.rows, [&](std::int64_t row, int /*thread*/) {
    if (op.base.batch.cache_index[row] < 0) return;
    PreparedRow prepared(op, row);
    for (int head = 0; head < op.head_count(); ++head) prepared.prepare(head);
  });
}

void run_cpu(const MeanSquares& op, ThreadPool& pool) {
  pool.for_each(op.out.rows, [&](std::int64_t row, int /*thread*/) {
    for (int i = 0; i < 2; ++i) {
      *op.out.at<float>(row, i) = op.factor * mean_square_of(op.parts[i], row);
    }
  });
}

void run_cpu(const FinishHeads& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t size = op.out.cols / op.heads;
  for_each_matrix_row(op.out, pool, [&](std::int64_t row, float* values) {
    float* other = values + op.out.cols;
    for (int head = 0; head < op.heads; ++head) {
      simd::widen(op.in.at(row, head * op.in.cols / op.heads), op.in.dtype, values + head * size,
                  size);
    }
    const float factor = op.row_factor(row);
    for (std::int64_t i = 0; i < op.out.cols; ++i) values[i] *= factor;
    if (op.weight.present()) {
      simd::widen(op.weight.data, op.weight.dtype, other, op.out.cols);
      for (std::int64_t i = 0; i < op.out.cols; ++i) values[i] *= other[i];
    }
    if (op.gate.present()) {
      simd::widen(op.gate.at(row), op.gate.dtype, other, op.gate.cols);
      const bool per_head = op.gate.cols == op.heads;
      for (std::int64_t i = 0; i < op.out.cols; ++i) {
        values[i] = op.gated(values[i], other[per_head ? i / size : i]);
      }
    }
    simd::narrow(values, op.out.at(row), op.out.dtype, op.out.cols);
  });
}

}  // namespace tokenmill
