// What FP8 GEMMs need beside cuBLASLt, on every GPU.

#include "kernels/common/cuda/values.cuh"
#include "kernels/gemm/cuda/gemm_kernels.h"

namespace tokenmill::linear {
namespace {

// 16 values of a row as pairs of FP16, which holds every FP8 value; zeros outside the matrix.
__device__ void load_as_halves(const Matrix& matrix, std::int64_t row, std::int64_t col,
                               std::uint32_t (&pairs)[8]) {
  uint4 bits{};
  if (row < matrix.rows && col < matrix.cols) bits = *matrix.at<const uint4>(row, col);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(
        reinterpret_cast<const __nv_fp8x2_storage_t*>(&bits)[i], __NV_E4M3);
    pairs[i] = pair.x | std::uint32_t{pair.y} << 16;
  }
}

__device__ float scale_or_zero(const Operand& operand, std::int64_t row, std::int64_t col) {
  return row < operand.values.rows ? operand.scales[scale_index(operand, row, col)] : 0;
}

// A warp takes 16 rows of x and 32 of the weight straight from memory. A lane loads 16 consecutive
// inputs of both, which permutes the terms of each sum alike.
__global__ void __launch_bounds__(128) portable_fp8_gemm_kernel(const __grid_constant__ Gemm op) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const std::int64_t row = std::int64_t{blockIdx.y} * 64 + threadIdx.x / 32 * 16 + lane / 4;
  const std::int64_t first_output = std::int64_t{blockIdx.x} * 32;
  const auto output_of = [&](int tile) { return first_output + 8 * tile + lane % 4 * 2; };
  if (row - lane / 4 >= op.x.values.rows) return;
  float totals[4][4] = {};
  for (std::int64_t group = 0; group < op.x.values.cols; group += kScaleBlock) {
    float sums[4][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::int64_t col = group + half * 64 + lane % 4 * 16;
      std::uint32_t top[8];
      std::uint32_t bottom[8];
      load_as_halves(op.x.values, row, col, top);
      load_as_halves(op.x.values, row + 8, col, bottom);
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        std::uint32_t weights[8];
        load_as_halves(op.weight.values, first_output + 8 * tile + lane / 4, col, weights);
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
          asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "
              "{%8,%9}, {%0,%1,%2,%3};"
              : "+f"(sums[tile][0]), "+f"(sums[tile][1]), "+f"(sums[tile][2]), "+f"(sums[tile][3])
              : "r"(top[i]), "r"(bottom[i]), "r"(top[i + 1]), "r"(bottom[i + 1]), "r"(weights[i]),
                "r"(weights[i + 1]));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      totals[i / 4][i % 4] += sums[i / 4][i % 4] * scale_or_zero(op.x, row + i % 4 / 2 * 8, group) *
                              scale_or_zero(op.weight, output_of(i / 4) + i % 2, group);
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const std::int64_t out_row = row + i % 4 / 2 * 8;
    const std::int64_t output = output_of(i / 4) + i % 2;
    if (out_row >= op.out.values.rows || output >= op.out.values.cols) continue;
    const float value =
        totals[i / 4][i % 4] + (op.bias.present() ? load_value(op.bias, 0, output) : 0);
    with_element(op.out.values.dtype, [&]<class T>(T) {
      *op.out.values.at<T>(out_row, output) = static_cast<T>(value);
    });
  }
}

__global__ void scale_sums_kernel(const __grid_constant__ Gemm op, const Matrix sums) {
  const std::int64_t col = (std::int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * 4;
  if (col >= sums.cols) return;
  float values[4];
  float bias[4] = {};
  load_values(sums, blockIdx.x, col, values);
  if (op.bias.present()) load_values(op.bias, 0, col, bias);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i] =
        values[i] * row_scale(op.x, blockIdx.x) * scale_or_zero(op.weight, col + i, 0) + bias[i];
  }
  store_values(values, op.out.values, blockIdx.x, col);
}

__global__ void broadcast_kernel(const float* value, float* copies, std::int64_t count) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  if (i < count) copies[i] = *value;
}

}  // namespace

void run_portable_fp8_gemm(const Gemm& op, CudaStream& stream) {
  const Matrix& out = op.out.values;
  launch(portable_fp8_gemm_kernel,
         {.blocks = dim3(ceil_div(out.cols, 32), ceil_div(out.rows, 64)), .threads = 128}, stream,
         op);
}

void run_scale_sums(const Gemm& op, const Matrix& sums, CudaStream& stream) {
  launch(scale_sums_kernel, {.blocks = dim3(sums.rows, ceil_div(sums.cols, 1024)), .threads = 256},
         stream, op, sums);
}

void run_broadcast(const float* value, float* copies, std::int64_t count, CudaStream& stream) {
  launch(broadcast_kernel, {.blocks = dim3(ceil_div(count, 256)), .threads = 256, .pdl = true},
         stream, value, copies, count);
}

}  // namespace tokenmill::linear
