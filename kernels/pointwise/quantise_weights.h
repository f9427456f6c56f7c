#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// Rounds a weight to FP8 with a scale per row. FP8's grid repeats at each power of two, so any
// scale from the least that fits to twice that is as fine as any other: each row takes the
// candidate that happens to leave it the least squared error.
struct QuantiseWeights {
  static constexpr const char* kName = "quantise_weights";
  static constexpr int kCandidates = 32;
  // With y = x * kSplitter, y - (y - x) is x rounded to FP8's four significant bits.
  static constexpr float kSplitter = (1 << 20) + 1;

  Matrix in{};    // [outputs, inputs], not FP8
  Operand out{};  // the same shape, with kRow

  TM_PORTABLE static float candidate(float largest, int index) {
    return largest / kFp8Max * (1 + static_cast<float>(index) / kCandidates);
  }
  Cost cost() const { return {static_cast<double>(in.bytes() + out.values.bytes()), 0}; }
};

void validate(const QuantiseWeights& op);
void run_cpu(const QuantiseWeights& op, ThreadPool& pool);
void run_cuda(const QuantiseWeights& op, CudaStream& stream);

}  // namespace tokenmill
