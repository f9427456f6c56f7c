#pragma once

// `RopeAndCache` as the end of a product with few rows, and with its bits. A thread has one row,
// four columns of the first half of a head, and their partners in the second.

#include "kernels/attention/cuda/rotate.cuh"
#include "kernels/attention/rope.h"
#include "kernels/common/cuda/values.cuh"

namespace tokenmill::linear {

class RopeColumns {
 public:
  // May come before the wait for the previous kernel: see `rope_angles_kernel`.
  __device__ void find_line(const RopeAndCache& op, int row) {
    const Batch& batch = op.batch;
    row_ = row;
    const int cache_index = row < batch.rows ? batch.cache_index[row] : -1;
    if (cache_index < 0) return;
    const BatchSpan& span = batch.spans[batch.row_spans[row]];
    line_ = batch.page<std::byte>(span, op.cache.state, cache_index >> batch.page_shift) +
            (cache_index & (batch.page_tokens() - 1)) * op.shape.head_dim * size_of(op.cache.dtype);
    asm volatile("" : "+l"(line_));  // ties the look-up to this side of the wait
  }

  // `col` is the first of the four, in the GEMM's output.
  __device__ void load_angles(const RopeAndCache& op, int col) {
    if (line_ == nullptr) return;
    head_ = col / op.shape.head_dim;
    pair_ = col - head_ * op.shape.head_dim;
    const float* angles = op.angles.at<float>(row_, pair_);
    cosines_ = read_packed<4>(angles);
    sines_ = read_packed<4>(angles + op.shape.head_dim / 2);
  }

  // `low` and `high` are the GEMM's sums.
  __device__ void finish(const RopeAndCache& op, float (&low)[4], float (&high)[4]) const {
    if (line_ == nullptr) return;
    round_to(op.qkv.dtype, low);
    round_to(op.qkv.dtype, high);
    const int part = head_ - op.shape.heads;  // of the cache; negative for queries
    const bool is_value = part >= op.shape.kv_heads;
    if (!is_value) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        attention::rotate(low[i], high[i], __uint_as_float(cosines_.words[i]),
                          __uint_as_float(sines_.words[i]));
      }
    }
    const DType dtype = part < 0 ? op.qkv.dtype : op.cache.dtype;
    void* const to = part < 0 ? op.qkv.at<std::byte>(row_) : line_;
    const int first = (part < 0 ? head_ : part << op.batch.page_shift) * op.shape.head_dim + pair_;
    float scale = 1;
    if (dtype == DType::kFp8)
      scale = __frcp_rn(is_value ? op.cache.value_scale : op.cache.key_scale);
    const auto store = [&](int index, const float(&x)[4]) {
      ptx::store_4(to, index, dtype, {x[0] * scale, x[1] * scale, x[2] * scale, x[3] * scale});
    };
    store(first, low);
    store(first + op.shape.head_dim / 2, high);
  }

 private:
  __device__ static void round_to(DType dtype, float (&values)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 pair = ptx::unpack(ptx::pack(values[i], values[i + 1], dtype), dtype);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  std::byte* line_ = nullptr;  // the row's keys at the first KV head; null if the row is inert
  int row_;
  int head_;
  int pair_;
  Packed<float, 4> cosines_;
  Packed<float, 4> sines_;
};

}  // namespace tokenmill::linear
