#include "kernels/gemm/gemm.h"

#include "base/error.h"
#include "kernels/gemm/cuda/gemm_kernels.h"

namespace tokenmill {
namespace {

enum class GemmKernel : std::uint8_t { kLibrary, kSkinny, kTiled };

// Below this, cuBLASLt's choice of tile sizes gains more than our epilogues do.
constexpr double kLeastTiledOccupancy = 0.8;
constexpr double kLeastBiasedOccupancy = 0.9;
// The same, where cuBLASLt needs a second pass for the activation.
constexpr double kLeastActivatedOccupancy = 0.6;
// Below this, the skinny kernel's smaller tiles do.
constexpr double kLeastDeterministicOccupancy = 0.5;

GemmKernel fastest_gemm_kernel(const Gemm& op, const CudaStream& stream) {
  const DeviceProfile& gpu = stream.gpu();
  if (!gpu.wgmma) return GemmKernel::kLibrary;
  if (op.x.values.rows <= 64) return GemmKernel::kSkinny;
  // Our two kernels add a row's products in the same order. cuBLASLt's order depends on the rows.
  if (stream.deterministic()) {
    const bool tiled = linear::suits_tiled_gemm(op) &&
                       linear::tiled_gemm_occupancy(op, gpu) >= kLeastDeterministicOccupancy;
    return tiled ? GemmKernel::kTiled : GemmKernel::kSkinny;
  }
  // A router's logits, for which cuBLASLt's tiles leave most SMs idle.
  const Matrix& y = op.out.values;
  if (y.dtype == DType::kF32 && y.cols <= 512 && y.bytes() <= 512 << 10) return GemmKernel::kSkinny;
  const bool gated = op.epilogue == Epilogue::kGlu;
  if (!linear::suits_tiled_gemm(op)) return GemmKernel::kLibrary;
  const double least = op.bias.present() ? kLeastBiasedOccupancy : kLeastTiledOccupancy;
  return gated || linear::tiled_gemm_occupancy(op, gpu) >= least ? GemmKernel::kTiled
                                                                 : GemmKernel::kLibrary;
}

void require_gpu_layout(const Gemm& op) {
  require(op.x.values.dtype != DType::kF32,
          "gemm: the GPU runs bfloat16, float16 and FP8, not float32");
  for (const Matrix& matrix : {op.x.values, op.weight.values, op.out.values}) {
    require_aligned_rows(matrix, Gemm::kName);
  }
}

}  // namespace

bool linear::try_sharing_gemm(const Gemm& op, CudaStream& stream) {
  if (op.out.values.bytes() == 0 || fastest_gemm_kernel(op, stream) != GemmKernel::kSkinny) {
    return false;
  }
  validate(op);
  require_gpu_layout(op);
  run_skinny_gemm(op, plan_skinny_gemm(op, stream, true), stream);
  return true;
}

bool can_fuse_cuda(const Gemm& op, CudaStream& stream) {
  const GemmKernel kernel = fastest_gemm_kernel(op, stream);
  // With few rows the next norm adds for nothing, while the next GEMM's weights arrive.
  if (op.epilogue == Epilogue::kAdd) return stream.gpu().wgmma && kernel != GemmKernel::kSkinny;
  // Only the tiled kernel's gate can round as the separate ops do.
  return stream.deterministic() ? kernel == GemmKernel::kTiled : kernel != GemmKernel::kLibrary;
}

bool can_fuse_cuda(const GemmAndRope& op, CudaStream& stream) {
  const GemmKernel kernel = fastest_gemm_kernel(op.gemm, stream);
  if (kernel == GemmKernel::kSkinny) return linear::suits_skinny_gemm(op);
  return kernel == GemmKernel::kTiled && linear::suits_tiled_gemm(op);
}

void run_cuda(const GemmAndRope& op, CudaStream& stream) {
  validate(op.gemm);
  require_gpu_layout(op.gemm);
  check_kv_cache(GemmAndRope::kName, op.rope.shape, op.rope.cache, op.rope.qkv.dtype);
  require(can_fuse_cuda(op, stream), "gemm: no kernel for this shape has RoPE built in");
  if (linear::suits_skinny_gemm(op)) return linear::run_skinny_gemm(op, stream);
  linear::run_tiled_gemm(op, stream);
}

void run_cuda(const GemmAndActivation& op, CudaStream& stream) {
  validate(op.gemm);
  require_gpu_layout(op.gemm);
  const GemmKernel kernel = fastest_gemm_kernel(op.gemm, stream);
  if (!stream.deterministic() && stream.gpu().wgmma && kernel != GemmKernel::kSkinny) {
    if (kernel == GemmKernel::kLibrary && linear::try_library_gemm(op, stream)) return;
    if (linear::suits_tiled_gemm(op) &&
        linear::tiled_gemm_occupancy(op.gemm, stream.gpu()) >= kLeastActivatedOccupancy) {
      return linear::run_tiled_gemm(op, stream);
    }
  }
  run_cuda(op.gemm, stream);
  run_cuda(op.second(), stream);
}

void run_cuda(const Gemm& op, CudaStream& stream) {
  validate(op);
  require_gpu_layout(op);
  if (op.out.values.rows == 0 || op.out.values.cols == 0) return;
  const GemmKernel kernel = fastest_gemm_kernel(op, stream);
  if (kernel == GemmKernel::kTiled) return linear::run_tiled_gemm(op, stream);
  require(op.epilogue == Epilogue::kStore || stream.gpu().wgmma,
          "gemm: no kernel for this GPU has that epilogue built in");
  const bool gated = op.epilogue == Epilogue::kGlu;
  if (kernel == GemmKernel::kLibrary && !gated && linear::try_library_gemm(op, stream)) return;
  if (stream.gpu().wgmma) {
    return linear::run_skinny_gemm(op, linear::plan_skinny_gemm(op, stream), stream);
  }
  require<DeviceError>(op.x.values.dtype == DType::kFp8,
                       "cuBLASLt cannot multiply [{}, {}] by {} outputs in {}", op.x.values.rows,
                       op.x.values.cols, op.weight.values.rows, name_of(op.x.values.dtype));
  linear::run_portable_fp8_gemm(op, stream);
}

}  // namespace tokenmill
