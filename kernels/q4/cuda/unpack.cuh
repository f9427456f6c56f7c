#pragma once

// From the words of a block to the left operand of a tensor-core instruction, in registers.

#include "kernels/common/cuda/values.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/q4/layout.h"

namespace tokenmill::q4 {

using Fragment = std::uint32_t[4];

__device__ inline int lane() { return threadIdx.x % 32; }

// Keeps a value in a register. ptxas would work it out again in each round of a loop, where few
// warps are there to hide that. The whole warp must call it.
template <class T>
__device__ T pinned(T value) {
  return __shfl_sync(kAllLanes, value, lane());
}

struct BarrierPlace {
  __device__ std::uint32_t address() const { return at; }
  std::uint32_t at;
};
using BarrierAt = ptx::BarrierAt<BarrierPlace>;

// FP4 is multiplied at a fraction of its value, which saves an instruction for each pair. This
// makes up for it.
inline float sum_factor(Q4Codes codes, DType x) {
  if (codes == Q4Codes::kInteger) return 1;
  if (x == DType::kBF16) return 0x1p64F;
  return codes == Q4Codes::kNvFp4 ? 0x1p7F : 1;
}

// Calls `body.template operator()<kCodes>()`.
template <class Body>
__device__ void with_codes(Q4Codes codes, const Body& body) {
  if (codes == Q4Codes::kInteger) return body.template operator()<Q4Codes::kInteger>();
  if (codes == Q4Codes::kMxFp4) return body.template operator()<Q4Codes::kMxFp4>();
  body.template operator()<Q4Codes::kNvFp4>();
}

// Where in a chunk a lane finds its part.
struct LanePlaces {
  __device__ LanePlaces(const Q4Format& format, const Layout& layout)
      : codes(pinned(layout.codes_at + 16 * lane())),
        scales(pinned(lane() / 4 * 2 * size_of(format.scales))),
        zeros(pinned(format.zeros ? layout.zeros_at + lane() / 4 * 2 : 0)),
        step_shift(format.group >> 6) {}

  int codes;
  int scales;
  int zeros;  // 0 if there are none
  int step_shift;
};

// A lane's view of chunks in shared memory. A step is 32 inputs, and so two words.
template <class T, Q4Codes kCodes>
class Unpacker {
  static constexpr bool kBf16 = std::is_same_v<T, __nv_bfloat16>;
  using Pair = std::conditional_t<kBf16, __nv_bfloat162, __half2>;

 public:
  // Of the lane's two rows.
  struct Scales {
    Pair words[2];  // for each of the step's
    Pair zeros[2];  // for each row
  };

  __device__ explicit Unpacker(const LanePlaces& places) : at_(places) {}

  __device__ uint4 block(std::uint32_t chunk, int index) const {
    return ptx::load_shared(chunk + at_.codes + index * kBlockBytes);
  }

  __device__ Scales scales(std::uint32_t chunk, int step) const {
    Scales scales;
    if constexpr (kCodes == Q4Codes::kInteger) {
      const int group = step >> at_.step_shift;
      scales.words[0] = scales.words[1] =
          pair(ptx::load_shared_word(chunk + at_.scales + 32 * group));
      std::uint32_t zeros = kSymmetricZero * 0x101;
      if (at_.zeros != 0)
        zeros = ptx::load_shared_byte_pair(chunk + at_.zeros + kStripRows * group);
      scales.zeros[0] = pair(__byte_perm(zeros, kInteger, 0x5050));
      scales.zeros[1] = pair(__byte_perm(zeros, kInteger, 0x5151));
    } else if constexpr (kCodes == Q4Codes::kMxFp4) {
      const std::uint32_t bytes = spread_bytes(chunk, step);
      scales.words[0] = scales.words[1] = pair(
          kBf16 ? bytes * 128 + twice(62 << 7)
                : ptx::pack<T>(__uint_as_float(bytes << 23), __uint_as_float(bytes >> 16 << 23)));
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pair moved = pair(spread_bytes(chunk, 2 * step + i) << (kBf16 ? 4 : 7));
        scales.words[i] =
            kBf16 ? __hmul2(__hmul2(moved, power(91)), power(91)) : __hmul2(moved, power(15));
      }
    }
    return scales;
  }

  // Word `index` of a step. Integers may leave their scales to the sums.
  template <bool kScaled = true>
  __device__ static void unpack(std::uint32_t word, const Scales& scales, int index,
                                Fragment& out) {
    const Pair both = scales.words[index];
#pragma unroll
    for (int nibble = 0; nibble < 4; ++nibble) {
      const int row = nibble / 2;
      Pair values;
      if constexpr (kCodes == Q4Codes::kInteger) {
        values = __hsub2(pair(as_integers(word, nibble)), scales.zeros[row]);
      } else {
        // The sign goes to the top, and the rest to where the exponent meets the fraction. That is
        // the value times 2^-126 in BF16, and times 2^-14 in FP16.
        const int place = nibble % 2 * 4;
        const std::uint32_t codes = word >> 8 * row & twice(15 << place);
        values = pair(kBf16 ? codes * (0x1040 >> place) & twice(0x81c0)
                            : ((codes << (9 - place)) + twice(0x7000)) & twice(0x8e00));
        if (!kBf16 && kCodes == Q4Codes::kMxFp4) values = __hmul2(values, power(14));
      }
      if (kScaled) values = __hmul2(values, row == 0 ? Pair{both.x, both.x} : Pair{both.y, both.y});
      out[nibble % 2 * 2 + row] = reinterpret_cast<const std::uint32_t&>(values);
    }
  }

  // Integers with neither zero points nor scales: `kRawUnit` * (code + an offset).
  static constexpr float kRawUnit = kBf16 ? 1 : 0x1p-24F;
  __device__ static void unpack_raw(std::uint32_t word, Fragment& out) {
#pragma unroll
    for (int nibble = 0; nibble < 4; ++nibble) {
      out[nibble % 2 * 2 + nibble / 2] =
          kBf16 ? as_integers(word, nibble) : word >> 4 * nibble & twice(15);
    }
  }
  // A row's zero point plus that offset.
  __device__ static float raw_zero(const Scales& scales, int row) {
    return static_cast<float>(scales.zeros[row].x) - (kBf16 ? 0 : 1024);
  }

 private:
  // The power of two whose last bit counts 1, twice.
  static constexpr std::uint32_t kInteger = kBf16 ? 0x43004300 : 0x64006400;

  __device__ static constexpr std::uint32_t twice(std::uint32_t half) { return half * 0x10001; }
  __device__ static std::uint32_t as_integers(std::uint32_t word, int nibble) {
    std::uint32_t codes = 0;  // (word & mask) | kInteger
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
        : "=r"(codes)
        : "r"(word >> 4 * nibble), "r"(kInteger));
    return codes;
  }
  __device__ static Pair pair(std::uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  __device__ static Pair power(int exponent) {
    return pair(twice(kBf16 ? (127 + exponent) << 7 : (15 + exponent) << 10));
  }
  // The two rows' scales, one in each half.
  __device__ std::uint32_t spread_bytes(std::uint32_t chunk, int group) const {
    return __byte_perm(ptx::load_shared_byte_pair(chunk + at_.scales + kStripRows * group), 0,
                       0x4140);
  }

  LanePlaces at_;
};

}  // namespace tokenmill::q4
