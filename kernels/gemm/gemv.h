#pragma once

#include "kernels/attention/rope.h"
#include "kernels/gemm/gemm.h"

// Products with so few rows that their time is that of reading the weight, plus the gaps between
// kernels. So these ops take in the small ones around them, and quantise no input: an FP8 weight is
// widened as it is read.

namespace tokenmill {

constexpr int kMaxGemvRows = 8;
constexpr int kMaxGemvInputs = 16384;  // of all rows, counted up to a power of 2
constexpr int kGemvSliceBytes = 128;   // a row of the weight is a multiple of this

// [rows, inputs], 16-bit. If `norm` is present, the input is their `NormOp` with that weight.
struct GemvInput {
  Matrix values{};
  Matrix norm{};
  float epsilon = 0;
};

// `Gemm`, for a weight of x's type with at least 16 rows, or of FP8 with a multiple of 16.
struct Gemv {
  static constexpr const char* kName = "gemv";
  GemvInput x{};
  Operand weight{};
  Matrix bias{};
  Operand out{};
  Epilogue epilogue = Epilogue::kStore;
  // Unless its `qkv` is absent, that is `out`, and the op is as a fused `GemmAndRope`.
  RopeAndCache rope{};
  // On a GPU, the next op does not start until all those before this one have ended.
  bool settles = false;
  Activation activation{};  // as in `Gemm`

  Cost cost() const {
    return {static_cast<double>(x.values.bytes() + weight.values.bytes() + out.values.bytes()),
            2.0 * static_cast<double>(x.values.rows * weight.values.rows * weight.values.cols)};
  }
};

// Whether the ops take these rows and this weight.
bool fits_gemv(std::int64_t rows, const Matrix& weight);
// It rotates whole heads that have no norm, and whose size is a multiple of 16.
bool fits_gemv(const RopeAndCache& rope);
// Whether this stream has fast kernels for the ops. A deterministic one has none.
bool has_gemv(Stream& stream);
bool has_gemv_cuda(const CudaStream& stream);
// Whether a `Gemv` is also faster than a `Gemm` and the ops around it.
bool prefers_gemv(std::int64_t rows, const Matrix& weight, Stream& stream);

void require_gemv_input(const GemvInput& x, const Operand& weight, const char* op);
void validate(const Gemv& op);
void run_cpu(const Gemv& op, ThreadPool& pool);
void run_cuda(const Gemv& op, CudaStream& stream);

}  // namespace tokenmill
