#include "kernels/cuda/linear/tensor_map.h"

#include "base/error.h"
#include "device/cuda/cuda_stream.h"

namespace tokenmill::linear {
namespace {

// Found through the runtime, so that nothing links the driver.
decltype(&cuTensorMapEncodeTiled) find_map_encoder() {
  void* function = nullptr;
  const char* name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check_cuda(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  require<DeviceError>(function != nullptr, "the NVIDIA driver has no {}", name);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap slice_map(const Matrix& matrix, int box_rows, int promotion) {
  static const auto encode = find_map_encoder();
  const int size = size_of(matrix.dtype);
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(matrix.cols * size),
                                static_cast<cuuint64_t>(matrix.rows)};
  const auto stride = static_cast<cuuint64_t>(matrix.stride * size);
  const cuuint32_t box[] = {kSliceBytes, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix.data, extents, &stride, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             static_cast<CUtensorMapL2promotion>(promotion), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(status == CUDA_SUCCESS, "the driver refused a [{}, {}] matrix: error {}",
                       matrix.rows, matrix.cols, static_cast<int>(status));
  return map;
}

}  // namespace tokenmill::linear
