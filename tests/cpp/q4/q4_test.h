#pragma once

#include <random>

#include "gemm/linear_test.h"
#include "kernels/q4/repack.h"

namespace tokenmill {

// A matrix as a quantiser leaves it, with a number for each code, scale and zero point.
struct Quantised {
  Q4Codes kind;
  int outputs;
  int inputs;
  int group;
  std::vector<int> codes{};     // [outputs, inputs]
  std::vector<float> scales{};  // [outputs, groups]; FP4's bytes
  std::vector<int> zeros{};     // likewise, or none

  int groups() const { return ceil_div(inputs, group); }

  float value(int output, int input, int own_group) const {
    const int code = codes[output * inputs + input];
    const int at = output * groups() + own_group;
    if (kind == Q4Codes::kInteger) return (code - (zeros.empty() ? 8 : zeros[at])) * scales[at];
    constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const auto byte = static_cast<std::uint8_t>(scales[at]);
    float scale = std::ldexp(1.0F, byte - 127);
    if (kind == Q4Codes::kNvFp4) widen(&byte, DType::kFp8, &scale, 1);
    return (code < 8 ? scale : -scale) * kSizes[code % 8];
  }
  float value(int output, int input) const { return value(output, input, input / group); }
};

class Q4Test : public LinearOpTest {
 protected:
  // Integers' scales have either sign and are exact in both 16-bit types. NVFP4's take all of E4M3.
  Quantised quantised(Q4Codes kind, int outputs, int inputs, int group, bool zeros) {
    Quantised matrix{kind, outputs, inputs, group};
    for (int i = 0; i < outputs * inputs; ++i) matrix.codes.push_back(below(16));
    for (int i = 0; i < outputs * matrix.groups(); ++i) {
      if (zeros) matrix.zeros.push_back(below(16));
      const int byte = kind == Q4Codes::kNvFp4 ? below(127) : 116 + below(14);
      matrix.scales.push_back(kind == Q4Codes::kInteger ? (below(400) - 200) / 8192.0F : byte);
    }
    return matrix;
  }

  Q4Weight zeroed(Q4Weight weight) {
    weight.data = static_cast<std::byte*>(poisoned(q4_bytes(weight)));
    stream().fill(weight.data, 0, q4_bytes(weight));
    if (weight.format != kNvFp4) return weight;
    std::vector<float> scales(weight.experts * weight.outputs);
    for (float& scale : scales) scale = std::ldexp(1.0F, -10 - below(3));
    weight.output_scales = upload(scales);
    return weight;
  }

  // All of a tensor of nibbles, from `values` [outputs, inputs].
  StoredQ4 stored(const std::vector<int>& values, int outputs, bool transposed, Q4Packing packing) {
    const int inputs = static_cast<int>(values.size()) / outputs;
    const bool along_inputs = packing == Q4Packing::kInputs;
    const int output_words = along_inputs ? outputs : ceil_div(outputs, 8);
    const int input_words = along_inputs ? ceil_div(inputs, 8) : inputs;
    constexpr int kAwqShifts[] = {0, 16, 4, 20, 8, 24, 12, 28};
    std::vector<std::uint32_t> words(output_words * input_words);
    for (int i = 0; i < outputs * inputs; ++i) {
      const int output = along_inputs ? i / inputs : i / inputs / 8;
      const int input = along_inputs ? i % inputs / 8 : i % inputs;
      const int place = (along_inputs ? i % inputs : i / inputs) % 8;
      words[transposed ? input * output_words + output : output * input_words + input] |=
          static_cast<std::uint32_t>(values[i])
          << (packing == Q4Packing::kAwqOutputs ? kAwqShifts[place] : 4 * place);
    }
    return {.data = upload(words),
            .stride = 4 * (transposed ? output_words : input_words),
            .transposed = transposed,
            .packing = packing,
            .outputs = outputs,
            .inputs = inputs};
  }

  StoredQ4 stored_scales(const Quantised& matrix, bool transposed, DType dtype = DType::kF16) {
    const int groups = matrix.groups();
    std::vector<float> scales = matrix.scales;
    for (int i = 0; i < std::ssize(scales) && transposed; ++i) {
      scales[i % groups * matrix.outputs + i / groups] = matrix.scales[i];
    }
    const bool bytes = matrix.kind != Q4Codes::kInteger;
    if (bytes) dtype = DType::kFp8;
    return {.data = bytes ? upload(std::vector<std::uint8_t>(scales.begin(), scales.end()))
                          : upload(scales, 1, dtype).data,
            .stride = size_of(dtype) * (transposed ? matrix.outputs : groups),
            .transposed = transposed,
            .dtype = dtype,
            .outputs = matrix.outputs,
            .inputs = groups};
  }

  // Runs `op` over each plane, stored as compressed-tensors does.
  void repack(const Quantised& matrix, RepackQ4 op) {
    op.stored_group = matrix.group;
    op.from = stored(matrix.codes, matrix.outputs, false, Q4Packing::kInputs);
    run(op, stream());
    op.plane = Q4Plane::kScales;
    op.from = stored_scales(matrix, false);
    run(op, stream());
    if (matrix.zeros.empty()) return;
    op.plane = Q4Plane::kZeros;
    op.from = stored(matrix.zeros, matrix.outputs, false, Q4Packing::kOutputs);
    run(op, stream());
  }

  Matrix dequantised(const Q4Weight& weight, DType dtype = DType::kF32, std::int64_t inputs = 0) {
    const Matrix out =
        poisoned(weight.experts * weight.outputs, inputs > 0 ? inputs : weight.inputs, dtype);
    run(DequantiseQ4{.in = weight, .out = out}, stream());
    return out;
  }

  static std::vector<Q4Format> formats(DType dtype) {
    return {{Q4Codes::kInteger, 128, true, dtype},
            {Q4Codes::kInteger, 64, false, dtype},
            {Q4Codes::kInteger, 32, true, dtype},
            kNvFp4,
            kMxFp4};
  }

  int below(int end) { return static_cast<int>(random_() % end); }

  std::mt19937 random_{22};
};

}  // namespace tokenmill
