#pragma once

#include "base/matrix.h"
#include "kernels/common/op.h"

namespace tokenmill {

// An RMS norm of each group of columns and a product with silu(gate), in FP32. All matrices have
// one type, and rows that start at multiples of 16 bytes.
struct GatedNorm {
  static constexpr const char* kName = "gated_norm";
  Matrix in{};              // [rows, width]
  Matrix gate{};            // [rows, width]
  Matrix weight{};          // [1, width], or [1, group] for all groups alike
  int group = 0;            // a multiple of 8 that divides the width
  bool gate_first = false;  // the norm is of the product
  float epsilon = 0;
  Matrix out{};  // [rows, width]; it may be `in`
  // For one group that ranks share equally: [ranks, rows] FP32, each one's sums of squares. Without
  // `out` it has this rank's row alone, and writing that is all the op does.
  Matrix squares{};

  TM_PORTABLE float shared_mean_square(std::int64_t row) const {
    float sum = 0;
    for (int rank = 0; rank < squares.rows; ++rank) sum += *squares.at<float>(rank, row);
    return sum / static_cast<float>(squares.rows * group);
  }

  Cost cost() const { return {3.0 * static_cast<double>(in.bytes()), 0}; }
};

void validate(const GatedNorm& op);
void run_cpu(const GatedNorm& op, ThreadPool& pool);
void run_cuda(const GatedNorm& op, CudaStream& stream);

}  // namespace tokenmill
