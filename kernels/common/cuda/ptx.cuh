#pragma once

// Instructions that CUDA C++ does not spell. Shared memory is addressed by 32-bit offsets. Those
// for the Hopper GEMMs' clusters and tensor maps are in sm90/hopper.cuh.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "base/dtype.h"

namespace tokenmill::ptx {

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline uint4 load_shared(std::uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}
__device__ inline float load_shared_float(std::uint32_t address) {
  float value = 0;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}
__device__ inline std::uint32_t load_shared_word(std::uint32_t address) {
  std::uint32_t word = 0;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
__device__ inline std::uint32_t load_shared_byte_pair(std::uint32_t address) {
  std::uint32_t bytes = 0;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bytes) : "r"(address) : "memory");
  return bytes;
}
__device__ inline void store_shared(std::uint32_t address, const uint4& words) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}
__device__ inline void store_shared(std::uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

// Waits until `threads` threads, whole warps, have met or passed the named barrier `id`.
__device__ inline void meet(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void pass(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define TM_POLL_BARRIER "mbarrier.try_wait.parity.shared.b64"
#else
#define TM_POLL_BARRIER "mbarrier.test_wait.parity.shared.b64"
#endif

// A barrier in shared memory, at `Place::address()`, whose phases alternate between parity 0 and 1.
template <class Place>
struct BarrierAt : Place {
  using Place::address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  // Arrives once this thread's earlier calls of `copy_16` have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  // On Hopper: arrives, and holds the phase open until bulk copies have brought this many bytes.
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  // Returns once the phase of this parity has ended; at once for parity 1 of a new barrier.
  // Unbounded: with a trap here, ptxas gives every role of a kernel the same register limit.
  __device__ void wait(int parity) const {
    asm volatile("{.reg .pred p; again: " TM_POLL_BARRIER " p, [%0], %1; @!p bra again;}"
                 :
                 : "r"(address()), "r"(parity)
                 : "memory");
  }
};

struct OwnPlace {
  __device__ std::uint32_t address() const { return shared_address(&state); }
  std::uint64_t state;
};
struct Barrier : BarrierAt<OwnPlace> {
  // Behind a branch inside the asm, ptxas takes attention's ring out of the uniform registers.
  __device__ void wait(int parity) const {
    for (int done = 0; done == 0;) {
      asm volatile("{.reg .pred p; " TM_POLL_BARRIER " p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(address()), "r"(parity)
                   : "memory");
    }
  }
};

// A place in a ring of buffers, and the parity of the lap.
struct RingCursor {
  int slot = 0;
  int parity = 0;

  __device__ void advance(int slots) {
    if (++slot == slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// Starts a copy of 16 bytes to shared memory; of zeros, with nothing read, unless `real`.
__device__ inline void copy_16(std::uint32_t to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}
// Lines that are read once leave L2 before any others, which keeps code and activations there.
__device__ inline std::uint64_t cache_policy(bool read_once) {
  std::uint64_t first = 0;
  std::uint64_t normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}
__device__ inline void copy_4(std::uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
__device__ inline void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPendingGroups>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

#if __CUDA_ARCH__ >= 900
// Orders ordinary accesses to shared memory before those of wgmma and the copy engine.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <class Place>
__device__ void copy_bulk(std::uint32_t to, const void* from, int bytes,
                          const BarrierAt<Place>& landed, bool read_once = false) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(landed.address()), "l"(cache_policy(read_once))
      : "memory");
}

__device__ inline void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
#endif

__device__ inline float fast_exp2(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Two values in one word, the first in its low bits.
template <class T>
__device__ std::uint32_t pack(float low, float high) {
  std::uint32_t word = 0;
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    word = __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  }
  return word;
}

__device__ inline std::uint32_t pack(float low, float high, DType dtype) {
  return dtype == DType::kBF16 ? pack<__nv_bfloat16>(low, high) : pack<__half>(low, high);
}

// As FP16, saturated.
__device__ inline std::uint32_t pack_finite_fp16(float low, float high) {
  std::uint32_t word = 0;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

__device__ inline float2 unpack(std::uint32_t word, DType dtype) {
  if (dtype == DType::kBF16) return {__uint_as_float(word << 16), __uint_as_float(word & ~0xffffU)};
  return {__half2float(__ushort_as_half(word & 0xffff)),
          __half2float(__ushort_as_half(word >> 16))};
}

__device__ inline float4 widen_4(uint2 words, DType dtype) {
  const float2 low = unpack(words.x, dtype);
  const float2 high = unpack(words.y, dtype);
  return {low.x, low.y, high.x, high.y};
}

// Stores four values as elements `index` to `index + 3` of an array of `dtype`.
__device__ inline void store_4(void* array, std::int64_t index, DType dtype, float4 x) {
  if (dtype == DType::kFp8) {
    static_cast<std::uint32_t*>(array)[index >> 2] =
        pack<__nv_fp8_e4m3>(x.x, x.y) | pack<__nv_fp8_e4m3>(x.z, x.w) << 16;
  } else {
    static_cast<uint2*>(array)[index >> 2] =
        dtype == DType::kBF16 ? uint2{pack<__nv_bfloat16>(x.x, x.y), pack<__nv_bfloat16>(x.z, x.w)}
                              : uint2{pack<__half>(x.x, x.y), pack<__half>(x.z, x.w)};
  }
}

// FP8 is multiplied as FP16, whatever the activations are: widening it takes one instruction.
template <class Stored>
using MathType = std::conditional_t<sizeof(Stored) == 1, __half, Stored>;

// Four FP8 values as FP16, exactly.
__device__ inline uint2 widen_fp8(std::uint32_t word) {
  uint2 out{};
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(out.x), "=r"(out.y)
      : "r"(word));
#else
  // Moved into FP16's fields, a code is its value over 256.
  const auto widen = [](std::uint32_t codes) {
    std::uint32_t pair = (codes & 0x80008000U) | (codes >> 1 & 0x3f803f80U);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00U));
    return pair;
  };
  out = {widen(__byte_perm(word, 0, 0x1404)), widen(__byte_perm(word, 0, 0x3424))};
#endif
  return out;
}

// Two BF16 values as FP16, saturated.
__device__ inline std::uint32_t bf16_to_fp16(std::uint32_t word) {
  const float2 pair = unpack(word, DType::kBF16);
  return pack_finite_fp16(pair.x, pair.y);
}
__device__ inline uint4 bf16_to_fp16(const uint4& x) {
  return {bf16_to_fp16(x.x), bf16_to_fp16(x.y), bf16_to_fp16(x.z), bf16_to_fp16(x.w)};
}

// Four 8 x 8 matrices of 16-bit values from shared memory, as fragments of mma.m16n8k16. Lane l
// gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ void load_fragments(std::uint32_t (&words)[4], std::uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

// c[16, 8] += a[16, 16] b[16, 8], in the fragments of mma.m16n8k16.
template <class T>
__device__ void mma(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                    std::uint32_t b1) {
#define TM_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    TM_MMA("f16");
  } else {
    TM_MMA("bf16");
  }
#undef TM_MMA
}

}  // namespace tokenmill::ptx
