// What the ops of recurrent layers demand on every device.

#include "base/error.h"
#include "kernels/common/operand.h"
#include "kernels/recurrent/convolve.h"
#include "kernels/recurrent/gated_norm.h"
#include "kernels/recurrent/scan.h"

namespace tokenmill {
namespace {

void require_aligned_like(const Matrix& matrix, const Matrix& like, std::int64_t cols,
                          const char* op, const char* name) {
  require(matrix.rows == like.rows && matrix.cols == cols && matrix.dtype == like.dtype &&
              matrix.dtype != DType::kFp8,
          "{}: {} must be [{}, {}] of the input's type, which is not FP8", op, name, like.rows,
          cols);
  require(cols % 8 == 0 && has_aligned_rows(matrix),
          "{}: the rows of {} must hold a multiple of 8 values, and be aligned to 16 bytes", op,
          name);
}

void require_scan_shape(const ScanShape& shape, const Matrix& channels, const char* op) {
  require(shape.groups > 0 && shape.heads > 0 && shape.heads % shape.groups == 0,
          "{}: {} heads cannot form {} groups", op, shape.heads, shape.groups);
  require(shape.value_dim > 0 && shape.value_dim % 8 == 0 && shape.key_dim > 0 &&
              shape.key_dim % 8 == 0 && shape.key_dim <= kMaxScanKeyDim,
          "{}: a head's state cannot be [{}, {}]", op, shape.value_dim, shape.key_dim);
  require_aligned_like(channels, channels, shape.channels(), op, "the channels");
}

}  // namespace

void validate(const Convolve& op) {
  require(op.in.rows == op.batch.rows && op.in.data != op.out.data,
          "convolve: the input must have the batch's {} rows, and not be the output",
          op.batch.rows);
  require_aligned_like(op.in, op.in, op.in.cols, Convolve::kName, "in");
  require_aligned_like(op.out, op.in, op.in.cols, Convolve::kName, "out");
  if (!op.in_gate.present() && !op.out_gate.present()) {
    return require(op.taps == kConvolutionTaps, "convolve: without gates it has 4 taps");
  }
  require(op.taps >= 1 && op.taps <= kMostGatedTaps, "convolve: it cannot have {} taps", op.taps);
  require_aligned_like(op.in_gate, op.in, op.in.cols, Convolve::kName, "in_gate");
  require_aligned_like(op.out_gate, op.in, op.in.cols, Convolve::kName, "out_gate");
}

void validate(const MakeGates& op) {
  require_scan_shape(op.shape, op.channels, MakeGates::kName);
  const auto fits = [&](const Matrix& matrix) {
    return matrix.rows == op.channels.rows && matrix.cols == op.shape.heads &&
           (matrix.dtype == op.channels.dtype || matrix.dtype == DType::kF32);
  };
  require(fits(op.steps) && (!op.shape.delta || fits(op.strengths)),
          "scan_gates: steps and strengths must be [{}, {}]", op.channels.rows, op.shape.heads);
}

void validate(const Scan& op) {
  require_scan_shape(op.shape, op.channels, Scan::kName);
  require_aligned_like(op.out, op.channels, op.shape.value_width(), Scan::kName, "out");
  require(op.channels.rows == op.batch.rows && op.state.dtype != DType::kFp8,
          "scan: it takes the batch's {} rows, and no FP8 state", op.batch.rows);
}

void validate(const GatedNorm& op) {
  const std::int64_t width = op.in.cols;
  require(op.group > 0 && op.group % 8 == 0 && width % op.group == 0,
          "gated_norm: {} columns cannot form groups of {}", width, op.group);
  require(
      op.squares.present() ? op.group == width && op.squares.cols == op.in.rows : op.out.present(),
      "gated_norm: it needs an output, or one group with a sum of squares per row");
  for (const Matrix& matrix : {op.in, op.gate, op.out.present() ? op.out : op.in}) {
    require_aligned_like(matrix, op.in, width, GatedNorm::kName, "each matrix");
  }
  require_aligned_like(op.weight, op.in.row_range(0, 1), op.weight.cols == width ? width : op.group,
                       GatedNorm::kName, "the weight");
}

}  // namespace tokenmill
