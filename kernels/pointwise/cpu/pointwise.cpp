#include "kernels/pointwise/pointwise.h"

#include "kernels/common/cpu/rows.h"

namespace tokenmill {

void run_cpu(const Pointwise& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t cols = op.out.cols;
  pool.for_each(op.out.rows, [&](std::int64_t row, int /*thread*/) {
    float* values = thread_floats(ScratchUse::kRow, 2 * cols);
    float* others = op.other.present() ? values + cols : values;
    load_row({op.in}, row, values);
    if (op.other.present()) load_row({op.other}, row, others);
    for (std::int64_t i = 0; i < cols; ++i) values[i] = op.apply(values[i], others[i]);
    store_row(values, {op.out}, row, op.out.dtype);
  });
}

}  // namespace tokenmill
