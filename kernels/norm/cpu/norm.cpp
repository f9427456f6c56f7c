#include "kernels/norm/norm.h"

#include <cmath>

#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

void subtract_mean(float* values, std::int64_t count) {
  simd::dispatch([=]<class V>() {
    V sums;
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      sums = sums + simd::load_first<V>(values + i, count - i);
    }
    const V mean = V::splat(sum(sums) / static_cast<float>(count));
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      simd::store_first(simd::load_first<V>(values + i, count - i) - mean, values + i, count - i);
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

}  // namespace

void run_cpu(const NormOp& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t hidden = op.residual.cols;
  const DType dtype = op.residual.dtype;
  for_each_matrix_row(op.out.values, pool, [&](std::int64_t row, float* values) {
    const std::int64_t source = op.gather != nullptr ? op.gather[row] : row;
    const auto store = [&] {
      store_row(values, op.out, row, dtype);
      if (op.quantised.values.present()) store_row(values, op.quantised, row, dtype);
    };
    if (source < 0) {
      std::fill_n(values, hidden, 0.0F);
      return store();
    }
    float* other = values + hidden;
    load_row({op.residual}, source, values);
    if (op.delta.present()) {
      load_row({op.delta}, source, other);
      add_values(values, other, hidden);
      round_values(values, hidden, dtype);
      if (op.gather == nullptr) store_row(values, {op.residual}, row, dtype);
    }
    if (op.layer_norm) subtract_mean(values, hidden);
    load_row({op.weight}, 0, other);
    normalise_values(values, other, hidden, op.epsilon);
    if (op.bias.present()) {
      load_row({op.bias}, 0, other);
      add_values(values, other, hidden);
    }
    store();
  });
}

void run_cpu(const AddNormed& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t hidden = op.residual.cols;
  const DType dtype = op.residual.dtype;
  for_each_matrix_row(op.residual, pool, [&](std::int64_t row, float* sum) {
    float* other = sum + hidden;
    const auto normalise = [&](float* values, const RmsNorm& norm) {
      if (!norm.weight.present()) return;
      float* gains = thread_floats(ScratchUse::kWeights, hidden + simd::kLanes);
      load_row({norm.weight}, 0, gains);
      normalise_values(values, gains, hidden, norm.epsilon);
      round_values(values, hidden, dtype);
    };
    const auto add = [&](const Matrix& part, const RmsNorm& norm) {
      load_row({part}, row, other);
      normalise(other, norm);
      add_values(sum, other, hidden);
      round_values(sum, hidden, dtype);
    };
    load_row({op.parts[0]}, row, sum);
    normalise(sum, op.norms[0]);
    if (op.parts[1].present()) add(op.parts[1], op.norms[1]);
    normalise(sum, op.of_sum);
    add(op.residual, {});
    for (std::int64_t i = 0; op.factor != nullptr && i < hidden; ++i) sum[i] *= *op.factor;
    store_row(sum, {op.residual}, row, dtype);
  });
}

}  // namespace tokenmill
