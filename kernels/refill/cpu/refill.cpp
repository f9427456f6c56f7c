#include "kernels/refill/refill.h"

#include <atomic>
#include <cmath>
#include <cstring>

#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

template <class Element>
void transpose_band(const Transpose& op, std::int64_t first, std::int64_t count) {
  for (std::int64_t row = 0; row < op.out.rows; ++row) {
    for (std::int64_t col = first; col < first + count; ++col) {
      *op.out.at<Element>(row, col) = *op.in.at<const Element>(col, row * op.step);
    }
  }
}

}  // namespace

void run_cpu(const RaiseToLargest& op, ThreadPool& pool) {
  for_each_matrix_row(op.in, pool, [&](std::int64_t row, float* values) {
    load_row({op.in}, row, values);
    for (std::int64_t first = 0; first < op.in.cols; first += kScaleBlock) {
      float most = 0;
      for (std::int64_t col = first; col < std::min(first + kScaleBlock, op.in.cols); ++col) {
        most = std::max(most, std::abs(values[col]));
      }
      const std::atomic_ref<float> entry(op.largest.values[op.largest.index(row, first)]);
      for (float seen = entry; seen < most && !entry.compare_exchange_weak(seen, most);) {
      }
    }
  });
}

void run_cpu(const DivideToFp8& op, ThreadPool& pool) {
  for_each_matrix_row(op.in, pool, [&](std::int64_t row, float* values) {
    load_row({op.in}, row, values);
    for (std::int64_t first = 0; first < op.in.cols; first += kScaleBlock) {
      const float scale = op.scales.values[op.scales.index(row, first)];
      for (std::int64_t col = first; col < std::min(first + kScaleBlock, op.in.cols); ++col) {
        values[col] = scale > 0 ? values[col] / scale : 0;
      }
    }
    simd::narrow(values, op.out.at(row), DType::kFp8, op.in.cols);
  });
}

void run_cpu(const CopyRows& op, ThreadPool& pool) {
  pool.for_each(op.in.rows, [&](std::int64_t row, int /*thread*/) {
    std::memcpy(op.out.at(row), op.in.at(row), op.in.cols * size_of(op.in.dtype));
  });
}

// Some columns at a time, so that each line of the cache is written whole.
void run_cpu(const Transpose& op, ThreadPool& pool) {
  const int element = size_of(op.in.dtype);
  const std::int64_t band = 64 / element;
  pool.for_each(ceil_div(op.out.cols, band), [&](std::int64_t task, int /*thread*/) {
    const std::int64_t count = std::min(band, op.out.cols - task * band);
    if (element == 1) return transpose_band<std::uint8_t>(op, task * band, count);
    if (element == 2) return transpose_band<std::uint16_t>(op, task * band, count);
    transpose_band<std::uint32_t>(op, task * band, count);
  });
}

}  // namespace tokenmill
