#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <mutex>

#include "base/dtype.h"
#include "base/error.h"
#include "device/cuda/cuda_stream.h"

namespace tokenmill {

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  int shared = 0;   // dynamic bytes
  int cluster = 1;  // blocks along x; Hopper only
  // Lets the kernel start before the one ahead of it has ended. It must then call
  // `wait_for_previous_kernel` before it touches anything that earlier kernels read or write.
  bool pdl = false;
};

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, a kernel launched with PDL may start.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel's limit on shared memory is the whole process's, and engines may ask for different ones.
inline std::mutex shared_memory_limits;

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const LaunchShape& shape, CudaStream& stream,
            const Args&... args) {
  if (shape.blocks.x == 0 || shape.blocks.y == 0 || shape.blocks.z == 0) return;
  std::unique_lock limit(shared_memory_limits, std::defer_lock);
  if (shape.shared > 32 * 1024) {  // static shared memory counts towards the default 48 KiB too
    cudaFuncAttributes needs{};
    if (stream.gpu().shared_bytes <= kLeastSharedBytes) {
      check_cuda(cudaFuncGetAttributes(&needs, kernel), "reading a kernel's attributes");
    }
    const int bytes = shape.shared + static_cast<int>(needs.sharedSizeBytes);
    require<DeviceError>(bytes <= stream.gpu().shared_bytes,
                         "a kernel needs {} bytes of shared memory, and this GPU gives a block {}",
                         bytes, stream.gpu().shared_bytes);
    limit.lock();
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared),
        "raising a kernel's shared memory");
  }
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.pdl && stream.gpu().pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
#if CUDART_VERSION >= 13000  // CUDA 12 also runs on drivers from before this attribute
    // An SM divides its memory anew only when it is idle. So a small kernel gives up the L1 cache,
    // and the GEMM after it can move in early. A large one needs the cache for its loads in flight.
    const std::int64_t blocks = std::int64_t{shape.blocks.x} * shape.blocks.y * shape.blocks.z;
    if (blocks <= 4 * stream.gpu().sms) {
      attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
      attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
#endif
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared;
  config.stream = stream.handle();
  config.attrs = attributes;
  config.numAttrs = count;
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

inline void require_half_type(DType dtype, const char* op) {
  require(dtype == DType::kBF16 || dtype == DType::kF16,
          "{}: the GPU runs bfloat16 and float16, not {}", op, name_of(dtype));
}

// Calls `body(T{})` with the GPU's 16-bit type for `dtype`.
template <class Body>
void with_half_type(DType dtype, const char* op, const Body& body) {
  require_half_type(dtype, op);
  if (dtype == DType::kBF16) return body(__nv_bfloat16{});
  body(__half{});
}

// The same, or with FP8.
template <class Body>
void with_operand_type(DType dtype, const char* op, const Body& body) {
  if (dtype == DType::kFp8) return body(__nv_fp8_e4m3{});
  with_half_type(dtype, op, body);
}

}  // namespace tokenmill
