#include "kernels/recurrent/gated_norm.h"

#include <cmath>

#include "kernels/common/cpu/rows.h"

namespace tokenmill {

void run_cpu(const GatedNorm& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t width = op.in.cols;
  pool.for_each(op.in.rows, [&](std::int64_t row, int /*thread*/) {
    float* values = thread_floats(ScratchUse::kRow, 3 * width);
    float* gated = values + width;
    float* weights = gated + width;
    load_row({op.in}, row, values);
    load_row({op.gate}, row, gated);
    load_row({op.weight}, 0, weights);
    apply_swiglu(gated, values, width);
    const float* measured = op.gate_first ? gated : values;
    for (std::int64_t first = 0; first < width; first += op.group) {
      float squares = 0;
      for (int i = 0; i < op.group; ++i) squares += measured[first + i] * measured[first + i];
      if (!op.out.present()) {
        *op.squares.at<float>(0, row) = squares;
        return;
      }
      const float mean = op.squares.present() ? op.shared_mean_square(row)
                                              : squares / static_cast<float>(op.group);
      const float scale = 1 / std::sqrt(mean + op.epsilon);
      const float* gains = weights + first % op.weight.cols;
      for (int i = 0; i < op.group; ++i) gated[first + i] *= scale * gains[i];
    }
    store_row(gated, {op.out}, row, op.out.dtype);
  });
}

}  // namespace tokenmill
