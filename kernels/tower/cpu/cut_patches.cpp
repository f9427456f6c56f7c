#include "kernels/tower/cut_patches.h"

#include "kernels/common/cpu/rows.h"

namespace tokenmill {

void run_cpu(const CutPatches& op, ThreadPool& pool) {
  for_each_matrix_row(op.out, pool, [&](std::int64_t row, float* values) {
    const std::uint8_t* corner = op.corner_of(static_cast<int>(row));
    for (int col = 0; col < op.out.cols; ++col) values[col] = op.value_of(corner, col);
    store_row(values, {op.out}, row, op.out.dtype);
  });
}

}  // namespace tokenmill
