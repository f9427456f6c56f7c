#pragma once

#include "kernels/common/op.h"
#include "kernels/q4/layout.h"

// The ops that fill a `Q4Weight`, and read it back. Rows of a weight count the outputs of all its
// experts.

namespace tokenmill {

enum class Q4Plane : std::uint8_t { kCodes, kScales, kZeros };

// Which neighbours share a stored 32-bit word of nibbles, lowest first.
enum class Q4Packing : std::uint8_t {
  kInputs,
  kOutputs,
  kAwqOutputs,  // in the order 0, 2, 4, 6, 1, 3, 5, 7
};

// A rectangle of a checkpoint's tensor, copied as it is to the device's memory. Its "inputs" are
// groups, unless it holds codes. Along the packed side it starts at a whole word, or at a whole
// byte if that side is a stored row in plain order.
//
//   AWQ                 codes and zeros: transposed, kAwqOutputs; scales: transposed
//   GPTQ                codes: transposed, kInputs; zeros: transposed, kOutputs; scales: transposed
//   compressed-tensors  codes: kInputs; zeros: kOutputs
//   NVFP4, MXFP4        codes: kInputs
struct StoredQ4 {
  const void* data = nullptr;  // at a multiple of 4, like the stride if words span stored rows
  std::int64_t stride = 0;     // bytes from one stored row to the next
  bool transposed = false;     // stored rows are inputs
  Q4Packing packing = Q4Packing::kInputs;  // of codes and zeros
  DType dtype = DType::kFp8;               // of scales; FP4's are bytes
  std::int64_t first_output = 0;           // where in the tensor it lies
  std::int64_t outputs = 0;
  std::int64_t first_input = 0;
  std::int64_t inputs = 0;
};

// Copies one plane of some rows of `to` from a checkpoint's tensor. It writes only what the
// rectangle has, so a reader may cut the tensor anywhere, and run the same op over each piece.
struct RepackQ4 {
  static constexpr const char* kName = "repack_q4";
  Q4Plane plane = Q4Plane::kCodes;
  StoredQ4 from{};
  Q4Weight to{};
  // Row first_row + r is the stored output first_output + r * output_step.
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t first_output = 0;
  int output_step = 1;  // 2 where gate and up rows alternate
  // Column k is the stored input first_input + k, or first_input + to.order[expert, k].
  std::int64_t first_input = 0;
  // Group j of a row takes the stored group (first_input + j * to.format.group) / stored_group, or
  // the only one if that is 0.
  std::int64_t stored_group = 0;
  // If set, [ceil(to.inputs / to.format.group)]: the stored group that each takes instead.
  const std::int32_t* groups = nullptr;
  int zero_offset = 0;  // added to zero points modulo 16: GPTQ's first version stores one less
};

// Random codes and scales for some rows, the same on every device. Their values have a mean of 0
// and this deviation, where NVFP4's output scales are `kDummyOutputScale`.
struct FillQ4 {
  static constexpr const char* kName = "fill_q4";
  static constexpr float kDummyOutputScale = 1.0F / 1024;
  Q4Weight out{};
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::uint64_t seed = 0;
  float deviation = 1;
};

// The values of some rows, each rounded once, in the order of the layer's inputs.
struct DequantiseQ4 {
  static constexpr const char* kName = "dequantise_q4";
  Q4Weight in{};
  std::int64_t first_row = 0;
  Matrix out{};  // [rows, the layer's inputs], not FP8
};

void validate(const RepackQ4& op);
void run_cpu(const RepackQ4& op, ThreadPool& pool);
void run_cuda(const RepackQ4& op, CudaStream& stream);
void validate(const FillQ4& op);
void run_cpu(const FillQ4& op, ThreadPool& pool);
void run_cuda(const FillQ4& op, CudaStream& stream);
void validate(const DequantiseQ4& op);
void run_cpu(const DequantiseQ4& op, ThreadPool& pool);
void run_cuda(const DequantiseQ4& op, CudaStream& stream);

}  // namespace tokenmill
