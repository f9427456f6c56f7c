#pragma once

#include "kernels/gemm/gemv.h"
#include "kernels/moe/experts.h"
#include "kernels/q4/layout.h"

// Products with 4-bit weights, which stay packed. They equal those with the dequantised weights but
// for the order of the sums, and on a GPU one rounding of each weight to x's type.
//
// x is 16-bit, or FP32 on the CPU. `out` has x's type, or FP32 under kStore. On a GPU their rows
// start at multiples of 16 bytes. Every device has every epilogue, and rounds as the separate ops
// do, so fusing changes no bit.

namespace tokenmill {

// out = x * weight^T + bias.
struct Q4Gemm {
  static constexpr const char* kName = "q4_gemm";
  GemvInput x{};      // [rows, inputs]; on a GPU it may have a norm only if `prefers_q4_gemv`
  Q4Weight weight{};  // constant once the model is loaded
  Matrix bias{};      // [1, outputs] of x's type, or absent
  Matrix out{};       // [rows, outputs], or half as wide under kGlu
  Epilogue epilogue = Epilogue::kStore;
  Activation activation{};  // of kGlu; see `has_q4_glu`

  Cost cost() const {
    return {static_cast<double>(x.values.bytes() + q4_bytes(weight) + out.bytes()),
            2.0 * static_cast<double>(x.values.rows * weight.outputs * weight.inputs)};
  }
};

// As `ExpertGemm`.
struct Q4ExpertGemm {
  static constexpr const char* kName = "q4_expert_gemm";
  Routes routes{};
  Matrix x{};           // [pairs, inputs]
  bool gather = false;  // x is [rows, inputs] instead, and is read at each place's source
  Q4Weight weight{};    // of the held experts
  Matrix bias{};        // [1, held experts * outputs] of x's type, or absent
  Matrix out{};         // [pairs, outputs], or half as wide under kGlu
  Epilogue epilogue = Epilogue::kStore;  // not kAdd
  Activation activation{};
  // Another `Q4ExpertGemm` has run over these routes, so a GPU may read them, and start on the
  // weights, while the op ahead runs.
  bool routes_settled = false;

  // For rows that choose their experts at random.
  Cost cost() const;
};

// The x of a weight that has an order: out[row, k] = x[row, order[k]], or 0 for -1. With routes it
// writes the places in use, each in its expert's order, and the GEMM after it does not gather.
struct PermuteInputs {
  static constexpr const char* kName = "permute_inputs";
  Matrix x{};
  const std::int32_t* order = nullptr;  // the weight's
  Matrix out{};                         // [rows or pairs, the weight's inputs], of x's type
  Routes routes{};                      // for a dense layer, one of no rows
  bool gather = false;                  // as in `Q4ExpertGemm`

  Cost cost() const { return {2.0 * static_cast<double>(out.bytes()), 0}; }

  struct Move {
    int from = 0;
    int to = 0;
    const std::int32_t* order = nullptr;  // null if there is nothing to move
  };
  // `item` is a row, or a pair.
  TM_PORTABLE Move move(int item) const {
    if (routes.rows == 0) return {item, item, order};
    const int place = routes.places[item];
    if (place < 0) return {};
    return {gather ? item / routes.choices : place, place,
            order + (routes.chosen[item] - routes.first_expert) * out.cols};
  }
};

namespace q4 {

// Whether a GEMV can keep this many rows of x, or of a norm's weight, in shared memory.
inline bool fit_shared(std::int64_t rows, std::int64_t inputs) {
  return rows * round_up(inputs, kChunkInputs) <= 27 * 1024;
}

}  // namespace q4

// Whether the GEMMs can have this gate as their epilogue.
inline bool has_q4_glu(const Q4Weight& weight, const Activation& activation) {
  return weight.outputs % q4::kStripRows == 0 && activation.is_sigmoidal();
}

// Whether a `Q4Gemm` with this many rows runs as a GEMV, which also normalises x faster than a
// `NormOp` would. Never on the CPU, or on a deterministic stream.
bool prefers_q4_gemv(std::int64_t rows, const Q4Weight& weight, Stream& stream);
bool prefers_q4_gemv_cuda(std::int64_t rows, const Q4Weight& weight, const CudaStream& stream);

void validate(const Q4Gemm& op);
void run_cpu(const Q4Gemm& op, ThreadPool& pool);
void run_cuda(const Q4Gemm& op, CudaStream& stream);
void validate(const Q4ExpertGemm& op);
void run_cpu(const Q4ExpertGemm& op, ThreadPool& pool);
void run_cuda(const Q4ExpertGemm& op, CudaStream& stream);
void validate(const PermuteInputs& op);
void run_cpu(const PermuteInputs& op, ThreadPool& pool);
void run_cuda(const PermuteInputs& op, CudaStream& stream);

}  // namespace tokenmill
