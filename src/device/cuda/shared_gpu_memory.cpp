#include "device/shared_gpu_memory.h"

#include <cuda.h>

#include "device/cuda/cuda_stream.h"

namespace tokenmill {
namespace {

bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

}  // namespace

std::optional<SharedGpuAddress> share_gpu_address(const void* address) {
  static const auto get_attribute = reinterpret_cast<decltype(&cuPointerGetAttribute)>(
      find_driver_function("cuPointerGetAttribute"));
  // The runtime's query would make a context on this thread's GPU.
  const auto query = [&](void* value, CUpointer_attribute name) {
    return get_attribute(value, name, reinterpret_cast<CUdeviceptr>(address)) == CUDA_SUCCESS;
  };
  int gpu = 0;
  if (!query(&gpu, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)) return std::nullopt;
  select_gpu(gpu);
  std::byte* start = nullptr;
  cudaIpcMemHandle_t handle{};
  if (!query(static_cast<void*>(&start), CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) ||
      !succeeded(cudaIpcGetMemHandle(&handle, start))) {
    return std::nullopt;
  }
  return SharedGpuAddress{{handle.reserved, sizeof(handle.reserved)},
                          static_cast<const std::byte*>(address) - start};
}

Buffer map_shared_gpu_memory(const std::string& handle) {
  cudaIpcMemHandle_t given{};
  handle.copy(given.reserved, sizeof(given.reserved));
  void* start = nullptr;
  if (!succeeded(cudaIpcOpenMemHandle(&start, given, cudaIpcMemLazyEnablePeerAccess))) return {};
  return {start, 0, [](void* memory) { cudaIpcCloseMemHandle(memory); }};
}

}  // namespace tokenmill
