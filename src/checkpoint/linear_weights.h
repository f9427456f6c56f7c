#pragma once

#include <string>
#include <utility>
#include <vector>

#include "checkpoint/weight_loader.h"

namespace tokenmill {

// Dummy activations stay below this, so static scales made from it fit them.
constexpr float kDummyActivationScale = 16 / kFp8Max;

struct LinearPart {
  std::string module{};  // such as "model.layers.0.self_attn.q_proj"
  Slice outputs{};
  // If positive, it is stored as [stacked, outputs / stacked, inputs], and its bias as `module` +
  // "_bias". If it is also transposed or has a step, it lies within one of those matrices.
  int stacked = 0;
  const char* suffix = ".weight";  // from the module's name to the tensor's
  bool transposed = false;         // stored as [inputs, outputs], like transformers' Conv1D
  int step =
      1;  // from one of its outputs to the next, among the stored ones: 2 if gate and up alternate
  bool flat = false;  // the first two dimensions of a stacked tensor are stored as one
  // If transformers splits the module as it loads it: the piece that adapters may name, and
  // `outputs` within that.
  std::string piece{};
  Slice piece_outputs{};

  // Of the stored matrix, or of each of the stacked ones.
  std::int64_t stored_rows() const { return stacked > 0 ? outputs.total / stacked : outputs.total; }
  Shape stored_shape(std::int64_t rows, std::int64_t cols) const {
    if (transposed) std::swap(rows, cols);
    if (stacked == 0) return {rows, cols};
    return flat ? Shape{stacked * rows, cols} : Shape{stacked, rows, cols};
  }
};

// Stored layers that read the same input, fused by stacking their rows.
struct LinearSpec {
  std::vector<LinearPart> parts{};
  Slice inputs{};
  bool bias = false;
  bool keep_wide = false;           // quantised only if it is stored so
  bool always_dequantise = false;   // even if it is stored quantised
  std::int64_t expert_outputs = 0;  // if it is for `ExpertGemm`: of each projection of each expert
  bool caller_sums = false;         // the parts of the result, if ranks split its inputs
  float dummy_gain = 1;             // the deviation of its dummy outputs, for inputs of deviation 1
  int experts = 1;                  // that share the parts' rows equally
  int padding = 0;  // more inputs, which it multiplies by zero; only with `always_dequantise`

  std::int64_t outputs() const {
    std::int64_t rows = 0;
    for (const LinearPart& part : parts) rows += part.outputs.count;
    return rows;
  }
};

// A linear layer as this device will multiply it.
struct LinearWeights {
  Weight weight{};
  Matrix bias{};  // [1, outputs]; of ranks that split the inputs, only the first has it
};

inline Weight plain_weight(const Matrix& values) {
  return {{values.dtype}, values.rows, values.cols, values.data};
}

// FP8 stays FP8 where the device and the shapes allow, and 4 bits stay packed if all parts have one
// format. The rest is dequantised to `dtype`.
LinearWeights load_linear_weights(const LinearSpec& spec, DType dtype, WeightLoader& loader);

// `spec` alone, or runs of its parts if only some of them can share a 4-bit weight.
std::vector<LinearSpec> split_by_format(const LinearSpec& spec, WeightLoader& loader);

}  // namespace tokenmill
