#pragma once

// `RopeAndCache` inside attention, for heads of 128 with norms. Four lanes share a head, and lane q
// of them has its chunks q, q + 4, q + 8 and q + 12, of 8 values. So each pair is in one lane.

#include "kernels/attention/cuda/plan.h"
#include "kernels/attention/cuda/rotate.cuh"
#include "kernels/attention/rope_attention.h"
#include "kernels/common/cuda/values.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill::attention {

constexpr int kRawHeadDim = 128;

void launch_short_kv(const Problem& problem, const RopeAndAttention& op, CudaStream& stream);

template <class T>
class RawHeads {
 public:
  using Chunks = uint4[4];

  // It reads only what is final before any layer starts.
  __device__ RawHeads(const RopeAndCache& op, int row) : epsilon_(op.epsilon) {
    const int quarter = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int col = 8 * (quarter + 4 * i);
      angles_[i] = linear::read_packed<8>(op.angles.at<float>(row, col));
      gains_[0][i] = linear::read_packed<8>(op.query_norm.at<T>(0, col));
      gains_[1][i] = linear::read_packed<8>(op.key_norm.at<T>(0, col));
    }
  }

  // The whole warp calls it.
  template <bool kKeys>
  __device__ void prepare(Chunks& chunks) const {
    float values[4][8];
    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      linear::unpack(Packed{{chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w}}, values[i]);
      float gains[8];
      linear::unpack(gains_[kKeys ? 1 : 0][i], gains);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        squares[i] += values[i][j] * values[i][j];
        values[i][j] *= gains[j];
      }
    }
    const float sum = quad_sum((squares[0] + squares[1]) + (squares[2] + squares[3]));
    const float scale = rsqrtf(sum * (1.0F / kRawHeadDim) + epsilon_);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      rotate(values[i / 8][i % 8], values[i / 8 + 2][i % 8],
             __uint_as_float(angles_[i / 8].words[i % 8]),
             __uint_as_float(angles_[i / 8 + 2].words[i % 8]));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (float& value : values[i]) value *= scale;
      const auto [words] = linear::pack<T>(values[i]);
      chunks[i] = {words[0], words[1], words[2], words[3]};
    }
  }

 private:
  using Packed = linear::Packed<T, 8>;

  linear::Packed<float, 8> angles_[4];
  Packed gains_[2][4];  // of queries, and of keys
  float epsilon_;
};

}  // namespace tokenmill::attention
