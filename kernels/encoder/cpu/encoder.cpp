#include <algorithm>
#include <numeric>

#include "kernels/common/cpu/rows.h"
#include "kernels/encoder/head.h"
#include "kernels/encoder/inputs.h"

namespace tokenmill {
namespace {

const float* dense_input(const Dense& op, std::int64_t row) {
  const float* x = op.x.at<float>(row);
  if (op.norm_weight == nullptr) return x;
  const std::int64_t count = op.x.cols;
  const float mean = std::accumulate(x, x + count, 0.0F) / static_cast<float>(count);
  float squares = 0;
  for (std::int64_t i = 0; i < count; ++i) squares += (x[i] - mean) * (x[i] - mean);
  float* normed = thread_floats(ScratchUse::kRow, count);
  for (std::int64_t i = 0; i < count; ++i) {
    normed[i] = op.normed(x[i], i, mean, squares / static_cast<float>(count));
  }
  return normed;
}

}  // namespace

void run_cpu(const ReadEncoderInputs& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const CountPositions& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const ReportEncodings& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const Pool& op, ThreadPool& pool) {
  const std::int64_t width = op.out.cols;
  pool.for_each(op.out.rows, [&](std::int64_t index, int /*thread*/) {
    const LogitRow& row = op.rows[index];
    auto* out = op.out.at<float>(index);
    std::fill_n(out, width, row.span < 0 ? 0 : op.start());
    if (row.span < 0) return;
    float* state = thread_floats(ScratchUse::kRow, width);
    const Pool::Positions range = op.positions_of(row);
    for (int position = range.begin; position < range.end; ++position) {
      simd::widen(op.state_at(op.batch.spans[row.span], position), op.states.dtype, state, width);
      for (std::int64_t i = 0; i < width; ++i) out[i] = op.fold(out[i], state[i], position);
    }
    for (std::int64_t i = 0; i < width; ++i) out[i] /= op.divisor(range);
  });
}

void run_cpu(const Dense& op, ThreadPool& pool) {
  pool.for_each(op.out.rows, [&](std::int64_t row, int /*thread*/) {
    const float* x = dense_input(op, row);
    for (std::int64_t output = 0; output < op.out.cols; ++output) {
      *op.out.at<float>(row, output) =
          op.finish(dot_product(x, op.weight.at<float>(output), op.x.cols), output);
    }
  });
}

}  // namespace tokenmill
