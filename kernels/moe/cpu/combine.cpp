#include <algorithm>
#include <cmath>

#include "kernels/common/cpu/rows.h"
#include "kernels/moe/experts.h"

namespace tokenmill {

void run_cpu(const WeighInputs& op, ThreadPool& pool) {
  validate(op);
  const Routes& routes = op.routes;
  for_each_matrix_row(op.out, pool, [&](std::int64_t pair, float* values) {
    if (routes.places[pair] < 0) return;
    load_row({op.x}, pair / routes.choices, values);
    for (std::int64_t i = 0; i < op.x.cols; ++i) values[i] *= routes.weights[pair];
    store_row(values, {op.out}, routes.places[pair], op.out.dtype);
  });
}

void run_cpu(const CombineExperts& op, ThreadPool& pool) {
  validate(op);
  const Routes& routes = op.routes;
  const std::int64_t hidden = op.out.cols;
  pool.for_each(routes.rows, [&](std::int64_t row, int /*thread*/) {
    float* sums = thread_floats(ScratchUse::kRow, 2 * hidden);
    float* values = sums + hidden;
    const auto add = [&](const Matrix& matrix, std::int64_t index, float weight) {
      load_row({matrix}, index, values);
      for (std::int64_t i = 0; i < hidden; ++i) sums[i] += weight * values[i];
    };
    std::fill_n(sums, hidden, 0.0F);
    for (std::int64_t pair = row * routes.choices; pair < (row + 1) * routes.choices; ++pair) {
      if (routes.places[pair] < 0) continue;
      add(op.values, routes.places[pair], op.weighs ? routes.weights[pair] : 1);
    }
    if (op.shared.present()) {
      const bool gated = op.shared_gate.present();
      add(op.shared, row,
          op.shared_scale / (gated ? 1 + std::exp(-*op.shared_gate.at<float>(row)) : 1));
    }
    store_row(sums, {op.out}, row, op.out.dtype);
  });
}

}  // namespace tokenmill
