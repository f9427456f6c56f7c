#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"
#include "kernels/pointwise/activation.h"

namespace tokenmill {

enum class Epilogue : std::uint8_t {
  kStore,
  kAdd,  // out += the result
  kGlu,  // the weight is gate rows, then up rows; out = activate(gate, up), [rows, outputs / 2]
};

// out = x * weight^T + bias, summed in FP32. `inputs` is a multiple of 8, and of 16 for FP8; rows
// of every matrix start at multiples of 16 bytes. FP8 pairs (x, weight): (kTensor, kTensor),
// (kTensor, kRow), (kRow, kTensor), (kRow, kRow), (kGroup, kBlock).
struct Gemm {
  static constexpr const char* kName = "gemm";
  Operand x{};       // [rows, inputs]
  Operand weight{};  // [outputs, inputs], of x's type; constant once the model is loaded
  Matrix bias{};     // [1, outputs] of out's type, or absent
  // [rows, outputs], 16-bit or FP32. Under kGlu it may be FP8 with a static scale.
  Operand out{};
  Epilogue epilogue = Epilogue::kStore;
  // What gate and up would be stored as. On a GPU kGlu may round them to it, and on a deterministic
  // stream it does.
  DType activations = DType::kBF16;
  // The weight of the GEMM that is expected next, or absent. It changes no result.
  Matrix next_weight{};
  Activation activation{};  // of kGlu; a sigmoidal one

  Cost cost() const {
    return {static_cast<double>(x.values.bytes() + weight.values.bytes() + out.values.bytes()),
            2.0 * static_cast<double>(x.values.rows * weight.values.rows * weight.values.cols)};
  }
};

// Whether a kernel has this op's epilogue built in. `kStore` always is. It looks at no pointer's
// target, and is false wherever the unfused ops are faster.
bool can_fuse(const Gemm& op, Stream& stream);
bool can_fuse_cuda(const Gemm& op, CudaStream& stream);

// Throws `DeviceError` with the reason if cuBLASLt, which GEMMs on a GPU need, cannot be loaded.
void require_gemm_library();

void validate(const Gemm& op);
void run_cpu(const Gemm& op, ThreadPool& pool);
void run_cuda(const Gemm& op, CudaStream& stream);

}  // namespace tokenmill
