#pragma once

// The main loop of Hopper's prefill kernels. Two warpgroups take 64 query rows each and use the
// tensor cores in turns, so that one's softmax runs under the other's products. The schedule is
// that of FlashAttention-3 (Shah et al., 2024).
//
// A warpgroup's softmax must still fit between its own turns, and looking for each row's largest
// score would take a quarter of that time. So a tile is first weighed under the peaks so far, with
// its scores kept. Only if the weights' sum shows that one is too large is it weighed again.

#include "kernels/attention/cuda/sm90/wgmma.cuh"
#include "kernels/attention/cuda/softmax.cuh"

namespace tokenmill::attention {

constexpr int kWarpgroup = 128;
constexpr int kConsumerWarps = 8;  // they follow the warpgroup that loads
constexpr int kTurnBarrier = 2;    // and the next: named barriers, one for each warpgroup

// Rings of key tiles and of value tiles, in panels of `kTokens` rows by 128 bytes.
template <int kTokens, int kKeyBytes, int kValueBytes, int kBufferCount>
struct KvRing {
  static constexpr int kBuffers = kBufferCount;
  static constexpr int kTileTokens = kTokens;
  static constexpr int kKeyRowBytes = kKeyBytes;
  static constexpr int kValueDim = kValueBytes / 2;
  static constexpr int kTilePanelBytes = kTokens * 128;

  std::byte keys[kBuffers][kTokens * kKeyBytes];
  std::byte values[kBuffers][kTokens * kValueBytes];
  Barrier full[2][kBuffers];  // keys, values
  Barrier empty[2][kBuffers];

  __device__ std::byte* tile(int half, int slot) { return half == 0 ? keys[slot] : values[slot]; }
  __device__ void init(int key_writers, int value_writers) {
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      full[0][buffer].init(key_writers);
      full[1][buffer].init(value_writers);
      empty[0][buffer].init(kConsumerWarps);
      empty[1][buffer].init(kConsumerWarps);
    }
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// 2 to the power x * scale - peak, within 0.008%, and held between 2^-80 and 2^48. It uses only the
// FMA units, where `fast_exp2` would wait for the unit that tanh needs too.
__device__ inline float exp2_by_fma(float x, float scale, float peak) {
  constexpr float kLeast = -80;
  constexpr float kRange = 128;
  constexpr float kRounder = 0x1.8p23F + kLeast;  // leaves a sum's integer in its low bits
  const float share = __saturatef(fmaf(x, scale / kRange, (-kLeast - peak) / kRange));
  const float rounded = fmaf(share, kRange, kRounder);
  const float rest = fmaf(share, kRange, kRounder - rounded);
  const float power =
      fmaf(fmaf(fmaf(0.05517155F, rest, 0.24261136F), rest, 0.69326102F), rest, 0.99992806F);
  return __uint_as_float(__float_as_uint(power) + (__float_as_uint(rounded) << 23));
}

// A warpgroup's rows. Queries and keys are of type `Key`, and values of type `Value`. A thread has
// the rows `row(0)` and `row(1)` of the block's 128. Without `kOverlaps` there are no turns, and
// each product is waited for. That takes fewer registers, for blocks that share an SM.
template <class Key, class Value, class Ring, bool kOverlaps = true>
class FlashRows {
 public:
  static constexpr int kTokens = Ring::kTileTokens;

  __device__ FlashRows(Ring& ring, int warpgroup) : ring_(ring), warpgroup_(warpgroup) {
    if (warpgroup_ == 1) end_turn();
  }

  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int first_row() { return (threadIdx.x - kWarpgroup) / 32 * 16; }  // the warp's
  static __device__ int row(int half) { return first_row() + 8 * half + lane() / 4; }
  static __device__ void release(Barrier& barrier) {
    if (lane() == 0) barrier.arrive();
  }

  __device__ void clear() {
    softmax = {};
#pragma unroll
    for (int i = 0; i < Ring::kValueDim / 2; ++i) outputs[i / 4][i % 4] = 0;
  }

  // Adds the ring's next `tiles` to the outputs, which must be zeros unless `kResumes`. `queries`
  // is in panels of 128 rows, and `scales` turn each row's products into base-2 logits.
  // `scored(tile)` is called once a tile's scores are known, and may `mask` them. Under `kCaps` it
  // returns whether it has left their `cap_scores(cap_factor)` to this loop, which is faster,
  // and makes `kByFma` in eight of those powers with `exp2_by_fma`.
  template <bool kResumes = false, bool kCaps = false, int kByFma = 0, class Scored>
  __device__ void attend(const std::byte* queries, int tiles, const float (&scales)[2],
                         const Scored& scored, float cap_factor = 0) {
    const auto needs_cap = [&](int tile) {
      if constexpr (kCaps) return scored(tile);
      scored(tile);
      return false;
    };
    const std::uint32_t own_queries = describe(queries + warpgroup_ * 64 * 128, kPanelBytes);
    if constexpr (!kOverlaps) {
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        ring_.full[0][at_.slot].wait(at_.parity);
        start_scores(own_queries, at_.slot);
        wait_for_products<0>();
        pin(scores_);
        release(ring_.empty[0][at_.slot]);
        if (needs_cap(tile)) cap_scores(cap_factor);
        softmax.weigh(scores_, scales, [&] { softmax.rescale(outputs); });
        pack_weights<0>(scores_);
        add_last_values();
      }
      return;
    }
    ring_.full[0][at_.slot].wait(at_.parity);
    start_scores(own_queries, at_.slot);
    wait_for_products<0>();
    pin(scores_);
    release(ring_.empty[0][at_.slot]);
    if (needs_cap(0)) cap_scores(cap_factor);
    softmax.weigh(scores_, scales, [&] {
      if constexpr (kResumes) softmax.rescale(outputs);
    });
    pack_weights<0>(scores_);
    if (tiles > 1) wait_for_next_keys();

#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      const RingCursor previous = at_;
      at_.advance(Ring::kBuffers);
      begin_turn();
      start_scores(own_queries, at_.slot);
      ring_.full[1][previous.slot].wait(previous.parity);
      start_outputs(previous.slot);
      end_turn();
      wait_for_products<1>();
      pin(scores_);
      release(ring_.empty[0][at_.slot]);
      const bool caps = needs_cap(tile);
      float sums[2] = {};
      float early[kEarly][4];
      if (caps) {
        weigh_under_peaks<0, true, kByFma>(scales, cap_factor, early, sums);
      } else {
        weigh_under_peaks<0>(scales, 0, early, sums);
      }
      pin(early);
      // Its branch also keeps ptxas from moving the next wait above those weights.
      if (tile + 1 < tiles) wait_for_next_keys();
      wait_for_products<0>();
      pin(outputs);
      release(ring_.empty[1][previous.slot]);
      pack_weights<0>(early);
      float late[kFragments - kEarly][4];
      if (caps) {
        weigh_under_peaks<kEarly, true, kByFma>(scales, cap_factor, late, sums);
        pack_weights<kEarly>(late);
      } else {
        weigh_under_peaks<kEarly>(scales, 0, late, sums);
        pack_weights<kEarly>(late);  // in each branch, so that it runs between the powers
      }
      if (__any_sync(kAllLanes, fmaxf(sums[0], sums[1]) > kLargestSum)) {
        if (caps) cap_scores(cap_factor);
        softmax.weigh(scores_, scales, [&] { softmax.rescale(outputs); });
        pack_weights<0>(scores_);
      } else {
        softmax.total[0] += sums[0];
        softmax.total[1] += sums[1];
      }
    }
    add_last_values();
  }

  // In place of `attend`, for a warpgroup that has no rows while the other has.
  __device__ void skip(int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, at_.advance(Ring::kBuffers)) {
      if (tile > 0) {
        begin_turn();
        end_turn();
      }
      for (int half = 0; half < 2; ++half) {
        ring_.full[half][at_.slot].wait(at_.parity);
        release(ring_.empty[half][at_.slot]);
      }
    }
  }

  // Leaves a row only the tile's keys `oldest` to `newest`. Either may lie outside the tile.
  __device__ void mask(int half, int oldest, int newest) {
    const unsigned age = 2 * (lane() % 4) - oldest;
    const unsigned visible = newest + 1 - oldest;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      if (age + i / 2 * 8 + i % 2 >= visible) scores_[i / 2][2 * half + i % 2] = -INFINITY;
    }
  }

  // Adds `slope` to a row's scores for each token that they lie after the tile's key `own`.
  __device__ void add_slope(int half, float slope, int own) {
    const auto first = static_cast<float>(2 * (lane() % 4) - own);
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      float& score = scores_[i / 2][2 * half + i % 2];
      score = fmaf(slope, first + static_cast<float>(i / 2 * 8 + i % 2), score);
    }
  }
  __device__ void cap_scores(float factor) { take_tanh(scores_, factor); }

  RunningSoftmax softmax;
  float outputs[Ring::kValueDim / 8][4];  // not yet divided by the softmax's totals

 private:
  static constexpr int kFragments = kTokens / 8;
  // That are weighed while the last tile's weights are still being read.
  static constexpr int kEarly = kFragments / 4;
  // Of a lane's weights in a row of a tile.
  static constexpr float kLargestSum = std::is_same_v<Value, __half> ? 0x1p15F : 0x1p40F;

  __device__ void begin_turn() const {
    if (kOverlaps) meet(kTurnBarrier + warpgroup_, 2 * kWarpgroup);
  }
  __device__ void end_turn() const {
    if (kOverlaps) pass(kTurnBarrier + 1 - warpgroup_, 2 * kWarpgroup);
  }

  __device__ void start_scores(std::uint32_t queries, int slot) {
    const std::uint32_t keys = describe(ring_.keys[slot], Ring::kTilePanelBytes);
    // The descriptors of a head of 512 are too many to keep from one tile to the next.
    if constexpr (Ring::kKeyRowBytes > 512) queries = __shfl_sync(kAllLanes, queries, 0);
    begin_products();
    multiply_transposed<Key, false>(scores_, queries, keys);
#pragma unroll
    for (int k = 1; k < Ring::kKeyRowBytes / 32; ++k) {
      multiply_transposed<Key, true>(scores_, queries + k / 4 * kPanelBytes / 16 + k % 4 * 2,
                                     keys + k / 4 * Ring::kTilePanelBytes / 16 + k % 4 * 2);
    }
    commit_products();
  }

  __device__ void start_outputs(int slot) {
    const std::uint32_t values = describe(ring_.values[slot], Ring::kTilePanelBytes);
    pin(outputs);
    begin_products();
#pragma unroll
    for (int k = 0; k < kTokens / 16; ++k) {
      multiply_add<Value>(outputs, weights_[k], values + k * 128, Ring::kTilePanelBytes);
    }
    commit_products();
  }

  // Of the tile whose weights were packed last.
  __device__ void add_last_values() {
    ring_.full[1][at_.slot].wait(at_.parity);
    start_outputs(at_.slot);
    wait_for_products<0>();
    pin(outputs);
    release(ring_.empty[1][at_.slot]);
    at_.advance(Ring::kBuffers);
  }

  __device__ void wait_for_next_keys() const {
    RingCursor next = at_;
    next.advance(Ring::kBuffers);
    ring_.full[0][next.slot].wait(next.parity);
  }

  // Of the fragments from `kFirst` on.
  template <int kFirst, bool kCaps = false, int kByFma = 0, int kCount>
  __device__ void weigh_under_peaks(const float (&scales)[2], float cap_factor,
                                    float (&weights)[kCount][4], float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const int half = i % 4 / 2;
      float score = scores_[kFirst + i / 4][i % 4];
      if constexpr (kCaps) score = fast_tanh(score * cap_factor);
      sums[half] += weights[i / 4][i % 4] =
          i * kByFma % 8 < kByFma ? exp2_by_fma(score, scales[half], softmax.peak[half])
                                  : fast_exp2(fmaf(score, scales[half], -softmax.peak[half]));
    }
  }

  template <int kFirst, int kCount>
  __device__ void pack_weights(const float (&weights)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      weights_[(2 * kFirst + i) / 4][(2 * kFirst + i) % 4] =
          pack<Value>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
    }
  }

  Ring& ring_;
  int warpgroup_;
  RingCursor at_;
  float scores_[kTokens / 8][4];
  std::uint32_t weights_[kTokens / 16][4];
};

#endif

}  // namespace tokenmill::attention
