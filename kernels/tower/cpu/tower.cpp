#include "kernels/tower/tower.h"

#include "kernels/common/cpu/rows.h"

namespace tokenmill {

void run_cpu(const BlendRows& op, ThreadPool& pool) {
  const std::int64_t cols = op.out.cols;
  for_each_matrix_row(op.out, pool, [&](std::int64_t row, float* sums) {
    float* values = sums + cols;
    std::fill_n(sums, cols, 0.0F);
    for (int tap = 0; tap < op.taps; ++tap) {
      if (op.id_of(row, tap) < 0) continue;
      load_row({op.table}, op.id_of(row, tap), values);
      const float weight = op.factor * op.weight_of(row, tap);
      for (std::int64_t col = 0; col < cols; ++col) sums[col] += weight * values[col];
    }
    if (op.adds) {
      load_row({op.out}, row, values);
      add_values(sums, values, cols);
    }
    store_row(sums, {op.out}, row, op.out.dtype);
  });
}

void run_cpu(const AdjustColumns& op, ThreadPool& pool) {
  for_each_matrix_row(op.out, pool, [&](std::int64_t row, float* values) {
    load_row({op.in}, row, values);
    for (std::int64_t col = 0; col < op.out.cols; ++col) values[col] = op.apply(values[col], col);
    store_row(values, {op.out}, row, op.out.dtype);
  });
}

}  // namespace tokenmill
