#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// residual += delta, rounded to its type; out = x / rms(x) * weight + bias, in FP32. For RMSNorm x
// is the residual, and for LayerNorm that less its mean. `out` may be the residual itself.
struct NormOp {
  static constexpr const char* kName = "norm";
  Matrix residual{};  // [rows, hidden]
  Matrix delta{};     // [rows, hidden], or absent
  Matrix weight{};    // [1, hidden]
  float epsilon = 0;
  Operand out{};  // [rows, hidden], of the residual's type or FP8
  // If set, [out rows]: row i of `out` is made from this row of the inputs, or is zero for -1, and
  // the residual is left unchanged.
  const std::int32_t* gather = nullptr;
  bool layer_norm = false;
  Matrix bias{};  // [1, hidden], or absent; only for LayerNorm
  // Absent, or what `Convert` would make of a 16-bit `out`, for a second reader.
  Operand quantised{};

  Cost cost() const {
    const std::int64_t passes = delta.present() ? 3 : 1;
    return {static_cast<double>(out.values.bytes() + quantised.values.bytes() +
                                passes * residual.row_range(0, out.values.rows).bytes()),
            0};
  }
};

// The weight and epsilon of an RMSNorm. Without a weight there is no norm.
struct RmsNorm {
  Matrix weight{};  // [1, hidden]
  float epsilon = 0;
};

// residual = (residual + of_sum(norms[0](parts[0]) + norms[1](parts[1]))) * factor: the end of
// branches that are normed before they are added. Each norm, sum and product is rounded to the
// residual's type.
struct AddNormed {
  static constexpr const char* kName = "add_normed";
  Matrix residual{};  // [rows, hidden]
  Matrix parts[2]{};  // likewise; the second may be absent
  RmsNorm norms[2]{};
  RmsNorm of_sum{};
  const float* factor = nullptr;  // on the device; null is 1

  Cost cost() const {
    return {static_cast<double>(2 * residual.bytes() + parts[0].bytes() + parts[1].bytes()), 0};
  }
};

void validate(const AddNormed& op);
void run_cpu(const AddNormed& op, ThreadPool& pool);
void run_cuda(const AddNormed& op, CudaStream& stream);
void validate(const NormOp& op);
void run_cpu(const NormOp& op, ThreadPool& pool);
void run_cuda(const NormOp& op, CudaStream& stream);

}  // namespace tokenmill
