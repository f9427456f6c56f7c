#pragma once

// What Hopper's 4-bit kernels for few rows share. As in kernels/gemm/cuda/sm90/gemv.cuh, x stays in
// shared memory, one thread fills a ring without waiting for the kernel ahead, and a block takes
// half an SM. A block takes a strip at a time, whose bytes are consecutive. A buffer has up to
// eight chunks of it, one for each warp that multiplies.

#include <algorithm>
#include <bit>

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/pointwise/cuda/gate.cuh"
#include "kernels/q4/cuda/chunk_product.cuh"
#include "kernels/q4/cuda/kernels.h"

namespace tokenmill::q4 {

constexpr int kGemvWarps = kMaxGemvRows;  // that multiply; each can also finish one token
constexpr int kGemvConsumers = 32 * kGemvWarps;
constexpr int kGemvThreads = kGemvConsumers + 32;
constexpr int kMostGemvBuffers = 24;
constexpr int kTokenSums = kGemvWarps * kStripRows + 4;  // padded, to spread tokens over the banks

// Dynamic shared memory: the ring, two sets of sums, `x_rows` rows of x, any norm's weight, and the
// sum of x over each chunk of each row.
struct GemvShape {
  GemvShape(const Q4Weight& weight, DType x, std::int64_t token_count, std::int64_t x_rows,
            bool normalises, const GemvPlan& plan)
      : layout(weight),
        sum_factor(q4::sum_factor(weight.format.codes, x)),
        one_group(weight.format.group == kChunkInputs),
        tokens(static_cast<int>(token_count)),
        buffer_chunks(ceil_div(layout.chunks, ceil_div(layout.chunks, kGemvWarps))),
        buffer_bytes(buffer_chunks * layout.chunk_bytes),
        x_stride(row_bytes(weight.inputs)) {
    const int sums_bytes = 2 * 4 * tokens * kTokenSums;
    const int x_bytes = static_cast<int>(x_rows + (normalises ? 1 : 0)) * x_stride;
    const int rest = sums_bytes + x_bytes + 4 * static_cast<int>(x_rows) * layout.chunks;
    buffers = std::min(std::min(plan.shared_bytes - rest, plan.ring_bytes) / buffer_bytes,
                       kMostGemvBuffers);
    sums_at = buffers * buffer_bytes;
    x_at = sums_at + sums_bytes;
    x_sums_at = x_at + x_bytes;
    bytes = sums_at + rest;
  }

  // Whole chunks, and padding as above.
  static int row_bytes(std::int64_t inputs) {
    return 2 * round_up(static_cast<int>(inputs), kChunkInputs) + 16;
  }

  Layout layout;
  float sum_factor;
  bool one_group;  // for each chunk
  int tokens;
  int buffer_chunks;
  int buffer_bytes;
  int x_stride;
  int buffers;
  int sums_at;
  int x_at;
  int x_sums_at;
  int bytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ inline int gemv_warp() { return threadIdx.x / 32; }
__device__ inline void meet_gemv_consumers() { ptx::meet(1, kGemvConsumers); }

struct GemvRing {
  // A barrier of the whole block must follow.
  __device__ void init() {
    if (threadIdx.x >= kMostGemvBuffers) return;
    full[threadIdx.x].init(1);
    empty[threadIdx.x].init(kGemvWarps);
    linear::publish_barriers();
  }

  ptx::Barrier full[kMostGemvBuffers];
  ptx::Barrier empty[kMostGemvBuffers];
};

// For the first lane of the warp after the consumers.
class StripLoader {
 public:
  __device__ StripLoader(const Q4Weight& weight, const GemvShape& shape, GemvRing& ring,
                         std::byte* shared)
      : data_(weight.data), shape_(shape), ring_(ring), shared_(ptx::shared_address(shared)) {}

  // `strip` counts those of all experts.
  __device__ void load(int strip) {
    const int bytes = shape_.layout.strip_bytes;
    const std::byte* from = data_ + std::int64_t{strip} * bytes;
#pragma unroll 1
    for (int done = 0; done < bytes; done += shape_.buffer_bytes, at_.advance(shape_.buffers)) {
      const int count = min(shape_.buffer_bytes, bytes - done);
      ring_.empty[at_.slot].wait(at_.parity ^ 1);
      ring_.full[at_.slot].arrive_expecting(count);
      ptx::copy_bulk(shared_ + at_.slot * shape_.buffer_bytes, from + done, count,
                     ring_.full[at_.slot], true);
    }
  }

 private:
  const std::byte* data_;
  const GemvShape& shape_;
  GemvRing& ring_;
  std::uint32_t shared_;
  ptx::RingCursor at_;
};

// The warps that multiply what a `StripLoader` loads.
template <class T>
class StripConsumer {
 public:
  // Entry 2 * h + e is of the lane's row in half h, and of token 2 * (lane % 4) + e.
  using Sums = float[4];

  __device__ StripConsumer(const Q4Format& format, const GemvShape& shape, GemvRing& ring,
                           std::byte* shared)
      : format_(format),
        shape_(shape),
        places_(format, shape.layout),
        full_(pinned(ptx::shared_address(ring.full))),
        chunk_(pinned(ptx::shared_address(shared) + gemv_warp() * shape.layout.chunk_bytes)),
        x_(pinned(ptx::shared_address(shared) + shape.x_at + gemv_warp() * 2 * kChunkInputs +
                  lane() / 8 * 16)),
        x_sums_(pinned(ptx::shared_address(shared) + shape.x_sums_at + 4 * gemv_warp())),
        own_chunks_(
            pinned(gemv_warp() < shape.buffer_chunks ? shape.layout.chunks - gemv_warp() : 0)),
        sums_(reinterpret_cast<float*>(shared + shape.sums_at)) {}

  // The products of the next strip and of the rows of x, where lane l names row `x_row` for token
  // l % 8.
  __device__ void multiply(Sums& totals, int x_row) {
    const std::uint32_t x = pinned(x_ + x_row * shape_.x_stride);
    float sums[1][4] = {};
    with_groups(format_, [&]<Q4Codes kCodes, bool kOneGroup>() {
      std::uint32_t x_sums[2] = {};
#pragma unroll
      for (int e = 0; e < 2 && kOneGroup; ++e) {
        x_sums[e] =
            __shfl_sync(kAllLanes, x_sums_ + 4 * x_row * shape_.layout.chunks, lane() % 4 * 2 + e);
      }
      int chunk = 0;
#pragma unroll 1
      do {
        const BarrierAt full{full_ + 8 * at_.slot};
        full.wait(at_.parity);
        const std::uint32_t own = chunk_ + at_.slot * shape_.buffer_bytes;
        const auto load_x = [&](int step, Fragment& b) {
          ptx::load_fragments(b, x + chunk * 2 * kChunkInputs + 64 * step);
        };
        if (chunk < own_chunks_) {
          if constexpr (kOneGroup) {
            const float2 both{__uint_as_float(ptx::load_shared_word(x_sums[0] + 4 * chunk)),
                              __uint_as_float(ptx::load_shared_word(x_sums[1] + 4 * chunk))};
            add_group<T>(sums[0], places_, own, both, load_x);
          } else {
            add_chunk<T, kCodes, false, 1, 1>(sums, places_, own, 0, load_x);
          }
        }
        __syncwarp();
        if (lane() == 0) BarrierAt{full.at + 8 * kMostGemvBuffers}.arrive();
        at_.advance(shape_.buffers);
        chunk += shape_.buffer_chunks;
      } while (chunk < shape_.layout.chunks);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] = sums[0][i] * shape_.sum_factor;
  }

  // The token that this warp gets from the next `finish`, if there are that many. Warps take turns.
  __device__ int token() const { return (gemv_warp() + turn_) % kGemvWarps; }

  // Ends a strip. Lanes r and r + 16 get the token's sum for row r % 8 of half r / 8, added in a
  // fixed order. Two sets of sums take turns, so one barrier is enough.
  __device__ float finish(const Sums& sums) {
    float* set = sums_ + turn_ % 2 * shape_.tokens * kTokenSums;
    const int own = token();
    ++turn_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = lane() % 4 * 2 + i % 2;
      if (token >= shape_.tokens) continue;
      set[token * kTokenSums + gemv_warp() * kStripRows + i / 2 * kHalfRows + lane() / 4] = sums[i];
    }
    meet_gemv_consumers();
    if (own >= shape_.tokens) return 0;
    const float* from = set + own * kTokenSums + lane();
    const float sum = (from[0] + from[32]) + (from[64] + from[96]);
    return sum + __shfl_xor_sync(kAllLanes, sum, kStripRows);
  }

 private:
  const Q4Format& format_;
  const GemvShape& shape_;
  LanePlaces places_;
  std::uint32_t full_;  // these two of the first buffer
  std::uint32_t chunk_;
  std::uint32_t x_;  // the lane's place in the first row
  std::uint32_t x_sums_;
  int own_chunks_;  // buffers that start before this chunk have one for this warp
  float* sums_;
  ptx::RingCursor at_;
  unsigned turn_ = 0;
};

// Brings rows of x to shared memory, and normalises them there. Only as many as there are warps can
// have a norm.
template <class T>
class GemvRows {
 public:
  // May come before the wait for the previous kernel.
  __device__ GemvRows(const GemvInput& x, const GemvShape& shape, std::byte* shared)
      : x_(x),
        shape_(shape),
        rows_(static_cast<int>(x.values.rows)),
        row_shift_(max(__clz(rows_ - 1) - 29, 0)),
        first_(threadIdx.x & ((32 << row_shift_) - 1)),
        parts_(static_cast<int>(x.values.cols) / 8),
        to_(shared + shape.x_at) {
    if (!x.norm.present() || threadIdx.x >= kGemvConsumers) return;
#pragma unroll 1
    for (int part = threadIdx.x; part < parts_; part += kGemvConsumers) {
      ptx::copy_16(ptx::shared_address(row_at(rows_) + part),
                   static_cast<const uint4*>(x.norm.data) + part);
    }
  }

  // It ends with a barrier.
  __device__ void load() const {
    const int own = gemv_warp() >> row_shift_;
#pragma unroll 1
    for (int row = own; row < rows_; row += kGemvWarps) {
      const auto* from = reinterpret_cast<const uint4*>(static_cast<const T*>(x_.values.data) +
                                                        row * x_.values.stride);
#pragma unroll 2
      for (int part = first_; part < shape_.layout.chunks * 16; part += 32 << row_shift_) {
        ptx::copy_16(ptx::shared_address(row_at(row) + part), from + min(part, parts_ - 1),
                     part < parts_);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (x_.norm.present()) normalise(own);
    if (shape_.one_group) sum_chunks(own);
    meet_gemv_consumers();
  }

 private:
  using Part = linear::Packed<T, 8>;

  __device__ Part* row_at(int row) const {
    return reinterpret_cast<Part*>(to_ + row * shape_.x_stride);
  }

  // Each thread reads only what it wrote.
  __device__ void sum_chunks(int first_row) const {
    const int chunks = shape_.layout.chunks;
    auto* sums = reinterpret_cast<float*>(to_ + (shape_.x_sums_at - shape_.x_at));
#pragma unroll 1
    for (int row = first_row; row < rows_; row += kGemvWarps) {
#pragma unroll 4
      for (int part = first_; part - lane() < 16 * chunks; part += 32 << row_shift_) {
        float v[8] = {};
        if (part < parts_) linear::unpack(row_at(row)[part], v);
        const float sum =
            lane_sum<16>(((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])));
        if (part % 16 == 0 && part < 16 * chunks) sums[row * chunks + part / 16] = sum;
      }
    }
  }

  __device__ void normalise(int row) const {
    __shared__ float warp_squares[kGemvWarps];
    const int end = row < rows_ ? parts_ : 0;
    float values[8];
    float squares[2] = {};
#pragma unroll 2
    for (int part = first_; part < end; part += 32 << row_shift_) {
      linear::unpack(row_at(row)[part], values);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[i % 2] += values[i] * values[i];
    }
    warp_squares[gemv_warp()] = lane_sum(squares[0] + squares[1]);
    meet_gemv_consumers();
    const int other = lane() % kGemvWarps;
    const float sum = lane_sum<kGemvWarps>(other >> row_shift_ == row ? warp_squares[other] : 0);
    const float scale = rsqrtf(__fdividef(sum, 8 * parts_) + x_.epsilon);
#pragma unroll 2
    for (int part = first_; part < end; part += 32 << row_shift_) {
      float gains[8];
      linear::unpack(row_at(row)[part], values);
      linear::unpack(row_at(rows_)[part], gains);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = values[i] * scale * gains[i];
      row_at(row)[part] = linear::pack<T>(values);
    }
  }

  const GemvInput& x_;
  const GemvShape& shape_;
  int rows_;
  int row_shift_;  // 1 << row_shift_ warps load each row
  int first_;      // these two count 8 values
  int parts_;
  std::byte* to_;
};

// What turns one output's sum into its value. Making it asks memory for that, and does not wait.
template <class T>
class OutputTerms {
 public:
  // `output` counts those of all experts.
  __device__ OutputTerms(const Q4Weight& weight, const void* biases, int output) {
    if (weight.output_scales != nullptr) scale_ = __ldg(weight.output_scales + output);
    if (biases != nullptr) bias_ = __ldg(static_cast<const std::uint16_t*>(biases) + output);
  }

  __device__ float operator()(float sum) const {
    std::uint32_t bits = bias_;
    asm volatile("" : "+r"(bits));
    return fmaf(sum, scale_, linear::widen_pair<T>(bits).x);
  }

 private:
  float scale_ = 1;
  std::uint32_t bias_ = 0;
};

template <class T>
__device__ float rounded(float value) {
  return static_cast<float>(static_cast<T>(value));
}

#endif

}  // namespace tokenmill::q4
