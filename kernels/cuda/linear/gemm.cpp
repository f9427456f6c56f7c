#include "kernels/gemm.h"

#include "base/error.h"
#include "kernels/cuda/linear/gemm_routes.h"

namespace tokenmill {
namespace {

enum class GemmRoute : std::uint8_t { kLibrary, kStreaming, kTiled };

GemmRoute fastest_gemm_route(const Gemm& op, const GpuTraits& gpu) {
  if (!gpu.hopper) return GemmRoute::kLibrary;
  if (op.x.values.rows <= 128) return GemmRoute::kStreaming;
  if (!linear::suits_tiled_gemm(op)) return GemmRoute::kLibrary;
  if (op.epilogue == Epilogue::kSwiGlu) return GemmRoute::kTiled;
  return op.weight.scaling == Scaling::kRow ? GemmRoute::kTiled : GemmRoute::kLibrary;
}

void require_gpu_layout(const Gemm& op) {
  require(op.x.values.dtype != DType::kF32,
          "gemm: the GPU runs bfloat16, float16 and FP8, not float32");
  for (const Matrix& matrix : {op.x.values, op.weight.values, op.out.values}) {
    const auto stride = static_cast<std::uintptr_t>(matrix.stride * size_of(matrix.dtype));
    require((reinterpret_cast<std::uintptr_t>(matrix.data) | stride) % 16 == 0,
            "gemm: the rows of a [{}, {}] matrix do not start at multiples of 16 bytes",
            matrix.rows, matrix.cols);
  }
}

}  // namespace

bool can_fuse_cuda(const Gemm& op, CudaStream& stream) {
  return fastest_gemm_route(op, stream.gpu()) != GemmRoute::kLibrary;
}

void run_cuda(const Gemm& op, CudaStream& stream) {
  validate(op);
  require_gpu_layout(op);
  if (op.out.values.rows == 0 || op.out.values.cols == 0) return;
  const GemmRoute route = fastest_gemm_route(op, stream.gpu());
  if (route == GemmRoute::kTiled) return linear::run_tiled_gemm(op, stream);
  const bool plain = op.epilogue == Epilogue::kStore;
  if (route == GemmRoute::kLibrary && plain && linear::try_library_gemm(op, stream)) return;
  if (stream.gpu().hopper) {
    return linear::run_streaming_gemm(op, linear::plan_streaming_gemm(op, stream.gpu()), stream);
  }
  require(plain, "gemm: no kernel for this GPU has SwiGLU built in");
  require<DeviceError>(op.x.values.dtype == DType::kFp8,
                       "cuBLASLt cannot multiply [{}, {}] by {} outputs in {}", op.x.values.rows,
                       op.x.values.cols, op.weight.values.rows, name_of(op.x.values.dtype));
  linear::run_portable_fp8_gemm(op, stream);
}

}  // namespace tokenmill
