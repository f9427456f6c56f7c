#pragma once

// The core of the kernels for few tokens, whose limit is the number of instructions for each word.

#include "kernels/common/cuda/sm90/tma.h"
#include "kernels/q4/cuda/unpack.cuh"

namespace tokenmill::q4 {

// As `with_codes`, with a second argument that says whether a chunk is one group.
template <class Body>
__device__ void with_groups(const Q4Format& format, const Body& body) {
  if (format.group == kChunkInputs) return body.template operator()<Q4Codes::kInteger, true>();
  with_codes(format.codes, [&]<Q4Codes kCodes>() { body.template operator()<kCodes, false>(); });
}

// Adds the products of one chunk of each strip and `kOctets` times 8 tokens, with mma.sync. x must
// be zeros where a chunk has no second block. `load_x(i, b)` gives the fragments of x, four
// registers at a time, in the order [word, octet]. Entry [strip][4 * j + 2 * h + e] of the sums is
// of the lane's row in half h, and of token 8 * j + 2 * (lane % 4) + e.
template <class T, Q4Codes kCodes, bool kOneGroup, int kStrips, int kOctets, class LoadX>
__device__ void add_chunk(float (&sums)[kStrips][4 * kOctets], const LanePlaces& places,
                          std::uint32_t first_chunk, int chunk_bytes, const LoadX& load_x) {
  constexpr int kChains =
      kStrips * kOctets == 1 ? 2 : 1;  // so that an mma need not wait for the last
  const Unpacker<T, kCodes> unpacker(places);
  uint4 words[kStrips][2];
  typename Unpacker<T, kCodes>::Scales scales[kStrips];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    words[i % kStrips][i / kStrips] =
        unpacker.block(first_chunk + i % kStrips * chunk_bytes, i / kStrips);
  }
  float parts[kChains][kStrips][kOctets][4] = {};
  std::uint32_t b[4];
#pragma unroll
  for (int word = 0; word < 8; ++word) {
    if (word * kOctets % 2 == 0) load_x(word * kOctets / 2, b);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      if (kOneGroup ? word == 0 : word % 2 == 0) {
        scales[s] = unpacker.scales(first_chunk + s * chunk_bytes, word / 2);
      }
      const uint4& block = words[s][word / 4];
      const std::uint32_t four[4] = {block.x, block.y, block.z, block.w};
      Fragment a;
      unpacker.template unpack<!kOneGroup>(four[word % 4], scales[s], word % 2, a);
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        const int at = (word * kOctets + j) % 2 * 2;
        ptx::mma<T>(parts[word % kChains][s][j], a, b[at], b[at + 1]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kChains * kStrips * kOctets * 4; ++i) {
    const int s = i / (4 * kOctets) % kStrips;
    const float2 both =
        linear::widen_pair<T>(reinterpret_cast<const std::uint32_t&>(scales[s].words[0]));
    const float part = parts[i / (4 * kOctets * kStrips)][s][i / 4 % kOctets][i % 4];
    float& sum = sums[s][i % (4 * kOctets)];
    sum = kOneGroup ? fmaf(part, i % 4 < 2 ? both.x : both.y, sum) : sum + part;
  }
}

// In a swizzled slice of x, of the lane's row of the fragments of 16 tokens and the first word.
// Word w's is that xor 32 * w.
__device__ inline int fragment_place() {
  return pinned((lane() / 16 * 8 + lane() % 8) * kSliceBytes + 16 * (lane() / 8 % 2 ^ lane() % 8));
}

// `add_chunk` for 16 tokens, whose two slices follow each other. `x` is at the `fragment_place`.
template <class T, Q4Codes kCodes, bool kOneGroup, int kStrips>
__device__ void add_sliced_chunk(float (&sums)[kStrips][8], const LanePlaces& places,
                                 std::uint32_t first_chunk, int chunk_bytes, std::uint32_t x) {
  add_chunk<T, kCodes, kOneGroup, kStrips, 2>(
      sums, places, first_chunk, chunk_bytes, [&](int word, Fragment& b) {
        ptx::load_fragments(b, (x ^ word % 4 * 32) + word / 4 * 16 * kSliceBytes);
      });
}

// `add_chunk` for one strip of integers in one group, and 8 tokens. Given the sums of x over the
// chunk, for the lane's two tokens, it leaves the zero points to the end too.
template <class T, class LoadX>
__device__ void add_group(float (&sums)[4], const LanePlaces& places, std::uint32_t chunk,
                          float2 x_sums, const LoadX& load_x) {
  using Integers = Unpacker<T, Q4Codes::kInteger>;
  const Integers unpacker(places);
  const uint4 blocks[2] = {unpacker.block(chunk, 0), unpacker.block(chunk, 1)};
  Fragment b[4];
#pragma unroll
  for (int step = 0; step < 4; ++step) load_x(step, b[step]);
  const typename Integers::Scales scales = unpacker.scales(chunk, 0);
  float parts[2][4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    parts[1][i] = Integers::raw_zero(scales, i / 2) * -Integers::kRawUnit *
                  (i % 2 == 0 ? x_sums.x : x_sums.y);
  }
#pragma unroll
  for (int word = 0; word < 8; ++word) {
    const uint4& block = blocks[word / 4];
    const std::uint32_t four[4] = {block.x, block.y, block.z, block.w};
    Fragment a;
    Integers::unpack_raw(four[word % 4], a);
    ptx::mma<T>(parts[word % 2], a, b[word / 2][word % 2 * 2], b[word / 2][word % 2 * 2 + 1]);
  }
  const float2 both =
      linear::widen_pair<T>(reinterpret_cast<const std::uint32_t&>(scales.words[0]));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] =
        fmaf(parts[0][i] + parts[1][i], (i < 2 ? both.x : both.y) / Integers::kRawUnit, sums[i]);
  }
}

}  // namespace tokenmill::q4
