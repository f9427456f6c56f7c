#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/common/cpu/rows.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/pointwise/cpu/glu.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace {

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

void run_cpu(const Pointwise& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t cols = op.out.cols;
  const bool is_gelu = op.formula == Formula::kActivate && is_plain_gelu(op.activation);
  pool.for_each(op.out.rows, [&](std::int64_t row, int /*thread*/) {
    if (is_gelu && op.out.dtype == DType::kF32 && op.in.data == op.out.data) {
      return apply_gelu(op.out.at<float>(row), cols);
    }
    float* values = thread_floats(ScratchUse::kRow, 2 * cols);
    float* others = op.other.present() ? values + cols : values;
    load_row({op.in}, row, values);
    if (op.other.present()) load_row({op.other}, row, others);
    if (is_gelu) {
      apply_gelu(values, cols);
    } else if (op.formula == Formula::kAdd) {
      add_values(values, others, cols);
    } else {
      for (std::int64_t i = 0; i < cols; ++i) values[i] = op.apply(values[i], others[i]);
    }
    store_row(values, {op.out}, row, op.out.dtype);
  });
}

void run_cpu(const Glu& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t width = op.out.values.cols;
  for_each_matrix_row(op.out.values, pool, [&](std::int64_t row, float* values) {
    load_row({op.gate_up}, row, values);
    apply_glu(op.activation, values, values + width, width);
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
    if (op.ids[row] < 0 || op.ids[row] >= op.table.rows) {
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
