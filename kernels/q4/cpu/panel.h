#pragma once

#include <algorithm>

#include "kernels/q4/cpu/codes.h"
#include "kernels/q4/layout.h"

// The core of the CPU's 4-bit GEMM. A vector's lanes are a strip's 16 slots. A group's sum is that
// of code * x in the inputs' order, less the zero point times the sum of x. It is then scaled, and
// added to those before it. So the tile's shape changes no bit.

namespace tokenmill::q4 {

constexpr int kPanelStrips = 4;
constexpr int kWordInputs = 8;

// A code is widened where it lies in its word, and x makes up for that with this factor.
constexpr float place_factor(std::int64_t input) {
  return 1.0F / static_cast<float>(1 << input % kWordInputs / 2 * 8);
}

// Some rows of packed activations against `kPanelStrips` strips.
struct Panel {
  Q4Format format;
  Layout layout;
  const std::byte* strips[kPanelStrips];
  // A row has its values times `place_factor`, zeros to the end of the chunk, and then the negated
  // sum of each group.
  const float* x;
  std::int64_t x_stride;
  float* sums;  // [rows, kPanelStrips, 16 slots]
};

template <class V>
V load_scales(const Q4Format& format, const std::byte* chunk, int group) {
  using Bytes = simd::Bytes<V>;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(chunk) + group * kStripRows;
  // FP4's are halved, because its codes are doubled.
  if (format.codes == Q4Codes::kMxFp4) return Bytes::bits(bytes, 23) * V::splat(0.5F);
  if (format.codes == Q4Codes::kNvFp4) return Bytes::bits(bytes, 20) * V::splat(0x1p119F);
  return simd::with_element(format.scales, [&]<class T>(T) {
    return V::load(reinterpret_cast<const T*>(chunk) + group * kStripRows);
  });
}

// Adds one word of each slot of `kStrips` strips. `sums` is [kRows, kStrips].
template <int kRows, int kStrips, class V>
void add_words(V* sums, const Panel& panel, const std::byte* const* strips, std::int64_t offset,
               const float* x) {
  using Bytes = simd::Bytes<V>;
  const std::uint8_t* table =
      panel.format.codes == Q4Codes::kInteger ? simd::kIntegers : simd::kFp4;
  TM_UNROLL for (int high = 0; high < 2; ++high) {
    auto codes = simd::zeros<Bytes, kStrips>();
    TM_UNROLL for (int s = 0; s < kStrips; ++s) {
      codes[s] = Bytes::of_codes(strips[s] + offset, high == 1, table);
    }
    TM_UNROLL for (int place = 0; place < 4; ++place) {
      auto weights = simd::zeros<V, kStrips>();
      TM_UNROLL for (int s = 0; s < kStrips; ++s) weights[s] = codes[s].place(place);
      TM_UNROLL for (int r = 0; r < kRows; ++r) {
        const V value = V::splat(x[r * panel.x_stride + 2 * place + high]);
        TM_UNROLL for (int s = 0; s < kStrips; ++s) {
          sums[r * kStrips + s] = fma(value, weights[s], sums[r * kStrips + s]);
        }
      }
    }
    // Keeps the compiler from holding weights in registers that the sums need.
    asm volatile("" ::: "memory");
  }
}

template <class V, int kRows, int kStrips>
void multiply_strips(const Panel& panel, int first) {
  constexpr int kWordsBytes = 4 * kStripRows;
  const Layout& layout = panel.layout;
  const Q4Format& format = panel.format;
  const std::byte* const* strips = panel.strips + first;
  const float* group_sums = panel.x + layout.chunks * kChunkInputs;
  const V fixed_zero =
      V::splat(format.codes == Q4Codes::kInteger ? kSymmetricZero : simd::kFp4Zero);
  const auto total = [&](int i) {
    return panel.sums + (i / kStrips * kPanelStrips + first + i % kStrips) * kStripRows;
  };
  const std::uintptr_t ahead = kStrips * static_cast<std::uintptr_t>(layout.strip_bytes);
  const int inputs = layout.blocks * kBlockInputs;
  TM_UNROLL for (int i = 0; i < kRows * kStrips; ++i) V().store(total(i));
  int input = 0;
  for (std::int64_t chunk = 0; input < inputs; chunk += layout.chunk_bytes) {
    std::int64_t offset = chunk + layout.codes_at;
    for (int group = 0; group < layout.groups && input < inputs; ++group, ++group_sums) {
      auto sums = simd::zeros<V, kRows * kStrips>();
      const int end = std::min(input + format.group, inputs);
      for (; input < end; input += kWordInputs, offset += kWordsBytes) {
        TM_UNROLL for (int s = 0; s < kStrips; ++s) {
          const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(strips[s] + offset) + ahead;
          // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weights
          __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
        }
        add_words<kRows, kStrips>(sums.data(), panel, strips, offset, panel.x + input);
      }
      TM_UNROLL for (int s = 0; s < kStrips; ++s) {
        const auto* zeros =
            reinterpret_cast<const std::uint8_t*>(strips[s] + chunk + layout.zeros_at);
        const V zero =
            format.zeros ? simd::Bytes<V>::values(zeros + group * kStripRows) : fixed_zero;
        const V scale = load_scales<V>(format, strips[s] + chunk, group);
        TM_UNROLL for (int r = 0; r < kRows; ++r) {
          const int i = r * kStrips + s;
          const V sum = fma(zero, V::splat(group_sums[r * panel.x_stride]), sums[i]);
          fma(scale, sum, V::load(total(i))).store(total(i));
        }
      }
    }
  }
}

template <class V, int kRows, int kStrips>
int multiply_panel(const Panel panel) {
  for (int first = 0; first < kPanelStrips; first += kStrips) {
    multiply_strips<V, kRows, kStrips>(panel, first);
  }
  return kRows;
}

}  // namespace tokenmill::q4
