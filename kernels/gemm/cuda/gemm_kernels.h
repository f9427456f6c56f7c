#pragma once

#include "device/cuda/cuda_stream.h"
#include "kernels/gemm/gemm_activation.h"
#include "kernels/gemm/gemm_rope.h"

// The ways to run a GEMM on a GPU. gemm.cpp chooses among them; benchmarks compare them.

namespace tokenmill::linear {

// cuBLASLt, for `kStore` and `kAdd`. Returns false, having run nothing, if it has no kernel for the
// op.
bool try_library_gemm(const Gemm& op, CudaStream& stream);
// Of the activations it has tanh-GELU, in 16 bits.
bool try_library_gemm(const GemmAndActivation& op, CudaStream& stream);

// Any FP8 op with `kStore`, on any GPU, at a fraction of the speed of the others.
void run_portable_fp8_gemm(const Gemm& op, CudaStream& stream);
// out = sums * the row scales of x and of the weight + bias, where `sums` is FP32.
void run_scale_sums(const Gemm& op, const Matrix& sums, CudaStream& stream);
void run_broadcast(const float* value, float* copies, std::int64_t count, CudaStream& stream);

// Runs the op so that the next kernel starts only once all that came before the GEMM has ended. It
// may then skip its wait, and run beside the GEMM on any SM with room. Returns false, having run
// nothing, if the op's route cannot do that.
bool try_sharing_gemm(const Gemm& op, CudaStream& stream);

// Hopper, any op: streams the weights once per 128 rows, and is meant for few rows.
struct SkinnyPlan {
  int tokens = 0;    // rows of x in a tile: 8, 16, 32, 64 or 128
  int groups = 0;    // a tile has 64 rows of the weight for each
  int splits = 0;    // blocks that share a tile's inputs, as a cluster: 1, 2, 4 or 8
  int clusters = 0;  // as many as there are tiles if `splits` is above 1
  int slices = 0;    // 128-byte slices of the inputs in a buffer
  int buffers = 0;
  int pause = 0;         // cycles; see `pause_while`
  bool one_sum = false;  // FP8 stays in the tensor cores' sums to the end, as in the tiled kernel
  bool shares = false;   // see `try_sharing_gemm`
  bool prefetches = false;  // part of `Gemm::next_weight`
};
SkinnyPlan plan_skinny_gemm(const Gemm& op, const CudaStream& stream, bool shares = false);
void run_skinny_gemm(const Gemm& op, const SkinnyPlan& plan, CudaStream& stream);
// It rotates up to 16 rows, of whole heads that have no norm and whose size is a multiple of 64.
bool suits_skinny_gemm(const GemmAndRope& op);
void run_skinny_gemm(const GemmAndRope& op, CudaStream& stream);

// Hopper, for many rows: tiles of 128 x 256. It takes no block scales, stores FP32 only from 16-bit
// operands, and rotates only heads of 128 that have no norm. A bias or an activation needs 16 bits
// throughout, and no gate or RoPE.
bool suits_tiled_gemm(const Gemm& op);
bool suits_tiled_gemm(const GemmAndRope& op);
bool suits_tiled_gemm(const GemmAndActivation& op);
// The share of the SMs' time that the tiles fill, counting the last round as a whole one.
double tiled_gemm_occupancy(const Gemm& op, const DeviceProfile& gpu);
void run_tiled_gemm(const Gemm& op, CudaStream& stream);
void run_tiled_gemm(const GemmAndRope& op, CudaStream& stream);
void run_tiled_gemm(const GemmAndActivation& op, CudaStream& stream);

}  // namespace tokenmill::linear
