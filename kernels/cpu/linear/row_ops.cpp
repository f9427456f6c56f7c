// The CPU twins of the ops that treat each row alone.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/convert.h"
#include "kernels/cpu/linear/rows.h"
#include "kernels/cpu/simd.h"
#include "kernels/embed.h"
#include "kernels/fill_random.h"
#include "kernels/quantise_weights.h"
#include "kernels/rms_norm.h"
#include "kernels/swiglu.h"

namespace tokenmill {
namespace {

// Calls `body(row, scratch)` for each row of `shape`, with room for two rows of floats and a
// vector's worth more.
template <class Body>
void for_each_matrix_row(const Matrix& shape, ThreadPool& pool, const Body& body) {
  if (shape.cols == 0) return;
  constexpr std::int64_t kValuesPerTask = 8192;
  const std::int64_t step = ceil_div(kValuesPerTask, shape.cols);
  pool.for_each(ceil_div(shape.rows, step), [&](std::int64_t task, int /*thread*/) {
    float* scratch = thread_floats(ScratchUse::kRow, 2 * shape.cols + simd::kLanes);
    const std::int64_t end = std::min((task + 1) * step, shape.rows);
    for (std::int64_t row = task * step; row < end; ++row) body(row, scratch);
  });
}

void add_values(float* values, const float* other, std::int64_t count) {
  simd::dispatch([=]<class V>() {
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const std::int64_t left = count - i;
      simd::store_first(
          simd::load_first<V>(values + i, left) + simd::load_first<V>(other + i, left), values + i,
          left);
    }
  });
}

void normalise_values(float* values, const float* gains, std::int64_t count, float epsilon) {
  simd::dispatch([=]<class V>() {
    V squares;
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const V value = simd::load_first<V>(values + i, count - i);
      squares = fma(value, value, squares);
    }
    const V factor = V::splat(1 / std::sqrt(sum(squares) / static_cast<float>(count) + epsilon));
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const std::int64_t left = count - i;
      const V value = simd::load_first<V>(values + i, left) * factor;
      simd::store_first(value * simd::load_first<V>(gains + i, left), values + i, left);
    }
  });
}

float squared_fp8_error(const float* values, std::int64_t count, float scale) {
  return simd::dispatch([=]<class V>() {
    const V inverse = V::splat(inverse_scale(scale));
    V squares;
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const V value = simd::load_first<V>(values + i, count - i) * inverse;
      const V split = value * V::splat(QuantiseWeights::kSplitter);
      const V error = split - (split - value) - value;
      squares = fma(error, error, squares);
    }
    return sum(squares) * scale * scale;
  });
}

}  // namespace

void run_cpu(const RmsNormOp& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t hidden = op.residual.cols;
  const DType dtype = op.residual.dtype;
  for_each_matrix_row(op.out.values, pool, [&](std::int64_t row, float* values) {
    const std::int64_t source = op.gather != nullptr ? op.gather[row] : row;
    if (source < 0) {
      std::fill_n(values, hidden, 0.0F);
      return store_row(values, op.out, row, dtype);
    }
    float* other = values + hidden;
    load_row({op.residual}, source, values);
    if (op.delta.present()) {
      load_row({op.delta}, source, other);
      add_values(values, other, hidden);
      round_values(values, hidden, dtype);
      if (op.gather == nullptr) store_row(values, {op.residual}, row, dtype);
    }
    load_row({op.weight}, 0, other);
    normalise_values(values, other, hidden, op.epsilon);
    store_row(values, op.out, row, dtype);
  });
}

void run_cpu(const SwiGlu& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t width = op.out.values.cols;
  for_each_matrix_row(op.out.values, pool, [&](std::int64_t row, float* values) {
    load_row({op.gate_up}, row, values);
    apply_swiglu(values, values + width, width);
    store_row(values, op.out, row, op.gate_up.dtype);
  });
}

void run_cpu(const Convert& op, ThreadPool& pool) {
  validate(op);
  for_each_matrix_row(op.out.values, pool, [&](std::int64_t row, float* values) {
    load_row(op.in, row, values);
    store_row(values, op.out, row, DType::kF32);
  });
}

void run_cpu(const QuantiseWeights& op, ThreadPool& pool) {
  validate(op);
  for_each_matrix_row(op.in, pool, [&](std::int64_t row, float* values) {
    load_row({op.in}, row, values);
    float largest = 0;
    for (std::int64_t i = 0; i < op.in.cols; ++i) largest = std::max(largest, std::abs(values[i]));
    std::array<float, QuantiseWeights::kCandidates> errors{};
    for (int i = 0; i < QuantiseWeights::kCandidates; ++i) {
      errors[i] = squared_fp8_error(values, op.in.cols, QuantiseWeights::candidate(largest, i));
    }
    const auto best = static_cast<int>(std::ranges::min_element(errors) - errors.begin());
    op.out.scales[row] = QuantiseWeights::candidate(largest, best);
    store_row(values, {op.out.values, Scaling::kTensor, op.out.scales + row}, row, DType::kF32);
  });
}

void run_cpu(const Embed& op, ThreadPool& /*pool*/) {
  validate(op);
  const std::int64_t bytes = op.out.cols * size_of(op.out.dtype);
  for (std::int64_t row = 0; row < op.out.rows; ++row) {
    if (op.ids[row] < 0) {
      std::memset(op.out.at(row), 0, bytes);
    } else {
      std::memcpy(op.out.at(row), op.table.at(op.ids[row]), bytes);
    }
  }
}

void run_cpu(const FillRandom& op, ThreadPool& pool) {
  const std::int64_t cols = op.out.cols;
  for_each_matrix_row(op.out, pool, [&](std::int64_t row, float* values) {
    const std::uint64_t key = op.row_key(row);
    for (std::int64_t quad = 0; 4 * quad < cols; ++quad) {
      FillRandom::draw(key, quad, values + 4 * quad);
    }
    for (std::int64_t i = 0; i < cols; ++i) values[i] = values[i] * op.spread + op.mean;
    simd::narrow(values, op.out.at(row), op.out.dtype, cols);
  });
}

}  // namespace tokenmill
