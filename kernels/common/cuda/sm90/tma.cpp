#include "kernels/common/cuda/sm90/tma.h"

#include "base/error.h"
#include "device/cuda/cuda_stream.h"
#include "kernels/common/cuda/sm90/head_map.h"
#include "kernels/common/cuda/sm90/plain_map.h"
#include "kernels/common/cuda/sm90/run_map.h"

namespace tokenmill {
namespace {

decltype(&cuTensorMapEncodeTiled) find_map_encoder() {
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      find_driver_function("cuTensorMapEncodeTiled"));
}

struct MapShape {
  CUtensorMapDataType type;
  cuuint32_t rank;
  cuuint64_t extents[3];
  cuuint32_t box[3];
  CUtensorMapL2promotion promotion;
  cuuint64_t outer_stride;  // in bytes, of the third dimension
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
};

// The second dimension steps by one row of the matrix.
CUtensorMap encode_map(const Matrix& matrix, const MapShape& shape) {
  static const auto encode = find_map_encoder();
  const auto stride = static_cast<cuuint64_t>(matrix.stride * size_of(matrix.dtype));
  const cuuint64_t strides[] = {stride, shape.outer_stride};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, shape.type, shape.rank, matrix.data, shape.extents, strides,
                                 shape.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, shape.swizzle,
                                 shape.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(status == CUDA_SUCCESS, "the driver refused a [{}, {}] matrix: error {}",
                       matrix.rows, matrix.cols, static_cast<int>(status));
  return map;
}

CUtensorMap encode_slices(const Matrix& matrix, int box_rows, CUtensorMapDataType type, int unit,
                          CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  const auto units = static_cast<cuuint64_t>(matrix.cols * size_of(matrix.dtype) / unit);
  return encode_map(matrix, {.type = type,
                             .rank = 2,
                             .extents = {units, static_cast<cuuint64_t>(matrix.rows)},
                             .box = {static_cast<cuuint32_t>(kSliceBytes / unit),
                                     static_cast<cuuint32_t>(box_rows)},
                             .promotion = promotion,
                             .outer_stride = 0});
}

}  // namespace

CUtensorMap slice_map(const Matrix& matrix, int box_rows) {
  return encode_slices(matrix, box_rows, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1);
}

CUtensorMap run_map(const Matrix& matrix, int box_rows) {
  return encode_slices(matrix, box_rows, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

CUtensorMap typed_slice_map(const Matrix& matrix, int box_rows) {
  const bool half = matrix.dtype == DType::kF16;
  return encode_slices(matrix, box_rows,
                       half ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                       2);
}

CUtensorMap stacked_slice_map(const Matrix& matrix, int box_rows, int box_slices) {
  const auto slices = static_cast<cuuint64_t>(matrix.cols * size_of(matrix.dtype) / kSliceBytes);
  return encode_map(matrix, {.type = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                             .rank = 3,
                             .extents = {kSliceBytes, static_cast<cuuint64_t>(matrix.rows), slices},
                             .box = {kSliceBytes, static_cast<cuuint32_t>(box_rows),
                                     static_cast<cuuint32_t>(box_slices)},
                             .promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                             .outer_stride = kSliceBytes});
}

CUtensorMap sliding_map(const void* memory, std::int64_t bytes, int line_bytes, int row_bytes,
                        int box_rows) {
  const Matrix lines{const_cast<void*>(memory), DType::kF16, bytes / line_bytes, row_bytes / 2};
  const auto rows = static_cast<cuuint32_t>(box_rows);
  return encode_map(lines, {.type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                            .rank = 3,
                            .extents = {static_cast<cuuint64_t>(lines.cols), rows,
                                        static_cast<cuuint64_t>(lines.rows)},
                            .box = {kSliceBytes / 2, rows, 1},
                            .promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                            .outer_stride = static_cast<cuuint64_t>(line_bytes)});
}

CUtensorMap head_map(const Matrix& heads, int head_dim, int box_rows, int box_cols) {
  const auto rows = static_cast<cuuint32_t>(box_rows);
  const auto lines = static_cast<cuuint64_t>(heads.rows * heads.stride / kHeadLineValues);
  return encode_map(heads, {.type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                            .rank = 3,
                            .extents = {static_cast<cuuint64_t>(head_dim), rows, lines},
                            .box = {static_cast<cuuint32_t>(box_cols), rows, 1},
                            .promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                            .outer_stride = 2 * cuuint64_t{kHeadLineValues}});
}

CUtensorMap plain_map(const void* memory, const ByteMatrices& shape, int box_bytes, int box_rows) {
  const Matrix first{const_cast<void*>(memory), DType::kFp8, shape.rows, shape.row_bytes};
  return encode_map(
      first,
      {.type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
       .rank = 3,
       .extents = {static_cast<cuuint64_t>(shape.row_bytes / 8),
                   static_cast<cuuint64_t>(shape.rows), static_cast<cuuint64_t>(shape.count)},
       .box = {static_cast<cuuint32_t>(box_bytes / 8), static_cast<cuuint32_t>(box_rows), 1},
       .promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
       .outer_stride = static_cast<cuuint64_t>(first.bytes()),
       .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

}  // namespace tokenmill
