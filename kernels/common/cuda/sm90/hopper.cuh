#pragma once

#include "kernels/common/cuda/sm90/tma.h"
#include "kernels/common/cuda/values.cuh"

// The Hopper instructions that the GEMMs use. Shared memory is named by 32-bit addresses.

namespace tokenmill::linear {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using ptx::shared_address;
using SharedAddress = std::uint32_t;

// The same place in another block of the cluster.
__device__ inline SharedAddress in_block(SharedAddress address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// After `init`, before other blocks or the copy engine use a barrier.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

struct OtherPlace {
  __device__ SharedAddress address() const { return at; }
  __device__ void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(at, rank))
                 : "memory");
  }
  SharedAddress at;
};
// Unlike `ptx::Barrier` it is only an address, and so a value.
using Barrier = ptx::BarrierAt<OtherPlace>;

// A place in a ring of buffers, each with a barrier for "filled" and one for "read".
struct RingCursor {
  SharedAddress barriers;  // 16 bytes per buffer
  int buffers;
  int buffer = 0;
  int parity = 0;

  __device__ Barrier filled() const { return {barriers + 16 * buffer}; }
  __device__ Barrier read() const { return {barriers + 16 * buffer + 8}; }
  __device__ void advance() {
    if (++buffer < buffers) return;
    buffer = 0;
    parity ^= 1;
  }
  __device__ void retreat() {
    if (buffer-- > 0) return;
    buffer = buffers - 1;
    parity ^= 1;
  }
  __device__ void init_all(int readers, int writers = 1) const {
    for (RingCursor at = *this; at.parity == 0; at.advance()) {
      at.filled().init(writers);
      at.read().init(readers);
    }
    publish_barriers();
  }
};

// Loads beyond what memory delivers queue up in L2, and hold up even those that would hit. So while
// attention runs, the GEMMs after it pause between buffers. `waiting` is 0 once it has ended.
__device__ inline void pause_while(const volatile int& waiting, int cycles) {
  if (cycles == 0) return;
  for (const auto until = clock64() + cycles; waiting != 0 && clock64() < until;) __nanosleep(50);
}

enum class CachePolicy : std::uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12f0000000000000,
};

struct Box {
  const CUtensorMap& map;
  int slice;
  int row;

  __device__ void load(SharedAddress to, Barrier filled,
                       CachePolicy policy = CachePolicy::kNormal) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(slice * kSliceBytes), "r"(row), "r"(filled.address()),
        "l"(static_cast<std::uint64_t>(policy))
        : "memory");
  }
  // To the same place, and the same barrier, in both blocks of a cluster.
  __device__ void load_to_pair(SharedAddress to, Barrier filled) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(slice * kSliceBytes), "r"(row), "r"(filled.address()), "h"(std::uint16_t{3})
        : "memory");
  }
  __device__ void store(SharedAddress from) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
        "r"(slice * kSliceBytes), "r"(row), "r"(from)
        : "memory");
  }
  // For a `typed_slice_map`.
  __device__ void add(SharedAddress from) const {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
            "l"(&map),
        "r"(slice * kSliceBytes / 2), "r"(row), "r"(from)
        : "memory");
  }
};

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#define TM_NAMES_4 "%0,%1,%2,%3"
#define TM_NAMES_8 \
  TM_NAMES_4       \
  ",%4,%5,%6,%7"
#define TM_NAMES_16 \
  TM_NAMES_8        \
  ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TM_NAMES_32 \
  TM_NAMES_16       \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TM_NAMES_64                                                  \
  TM_NAMES_32                                                        \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TM_NAMES_112                                                 \
  TM_NAMES_64                                                        \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TM_NAMES_128 \
  TM_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define TM_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define TM_SUMS_8(i) TM_SUMS_4(i), TM_SUMS_4((i) + 4)
#define TM_SUMS_16(i) TM_SUMS_8(i), TM_SUMS_8((i) + 8)
#define TM_SUMS_32(i) TM_SUMS_16(i), TM_SUMS_16((i) + 16)
#define TM_SUMS_64(i) TM_SUMS_32(i), TM_SUMS_32((i) + 32)
#define TM_SUMS_112(i) TM_SUMS_64(i), TM_SUMS_32((i) + 64), TM_SUMS_16((i) + 96)
#define TM_SUMS_128(i) TM_SUMS_64(i), TM_SUMS_64((i) + 64)

#define TM_WGMMA(shape, count, operands, add, tail)                              \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " add                       \
               ", 0;\nwgmma.mma_async.sync.aligned." shape " {" TM_NAMES_##count \
               "}, " operands ", add, 1, 1" tail ";\n}"                          \
               : TM_SUMS_##count(0)                                              \
               : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)))

#define TM_DEFINE_WGMMA(n, count, operands, add)                                                  \
  template <class T>                                                                              \
  __device__ void wgmma(float(&sums)[count], std::uint64_t a, std::uint64_t b, bool accumulate) { \
    if constexpr (std::is_same_v<T, Fp8>) {                                                       \
      TM_WGMMA("m64n" #n "k32.f32.e4m3.e4m3", count, operands, add, "");                          \
    } else if constexpr (std::is_same_v<T, __half>) {                                             \
      TM_WGMMA("m64n" #n "k16.f32.f16.f16", count, operands, add, ", 0, 0");                      \
    } else {                                                                                      \
      TM_WGMMA("m64n" #n "k16.f32.bf16.bf16", count, operands, add, ", 0, 0");                    \
    }                                                                                             \
  }

TM_DEFINE_WGMMA(8, 4, "%4, %5", "%6")
TM_DEFINE_WGMMA(16, 8, "%8, %9", "%10")
TM_DEFINE_WGMMA(32, 16, "%16, %17", "%18")
TM_DEFINE_WGMMA(64, 32, "%32, %33", "%34")
TM_DEFINE_WGMMA(128, 64, "%64, %65", "%66")
TM_DEFINE_WGMMA(224, 112, "%112, %113", "%114")
TM_DEFINE_WGMMA(256, 128, "%128, %129", "%130")

// Starts sums (+)= a * b^T over one slice, for a warpgroup: `a` has 64 rows and `b` 2 * kCount.
// Thread t holds, as sums[4 * j + 2 * h + e], row 16 * (t / 32) + t % 32 / 4 + 8 * h of `a` against
// row 8 * j + 2 * (t % 4) + e of `b`.
template <class T, int kCount>
__device__ void multiply_slice(float (&sums)[kCount], SharedAddress a, SharedAddress b,
                               bool accumulate) {
  // The 128-byte swizzle, with 1,024 bytes from one group of 8 rows to the next.
  constexpr std::uint64_t kLayout = 1ULL << 62 | 64ULL << 32 | 1ULL << 16;
  const std::uint64_t first_a = kLayout | (a & 0x3ffff) >> 4;
  const std::uint64_t first_b = kLayout | (b & 0x3ffff) >> 4;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4; ++i) wgmma<T>(sums, first_a + 2 * i, first_b + 2 * i, accumulate || i > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until all but the last `kPending` slices have been multiplied.
template <int kPending, int kCount>
__device__ void wait_for_slices(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  if constexpr (kPending == 0) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  }
}

#endif

}  // namespace tokenmill::linear
