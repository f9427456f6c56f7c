#pragma once

#include <algorithm>

#include "kernels/q4/cpu/codes.h"
#include "kernels/q4/layout.h"

// The core of the CPU's 4-bit GEMM. A vector's lanes are a strip's 16 slots. A group's sum is that
// of code * x in the inputs' order, less the codes' offset and zero point times the sum of x. It is
// then scaled, and added to those before it. So the tile's shape changes no bit.

namespace tokenmill::q4 {

constexpr int kPanelStrips = 4;
constexpr int kWordInputs = 8;

// A code's float is 2^-130 times its value, so x is raised to keep the products normal, and all
// sums are in units of `kSumUnit`. That suits activations up to 2^48.
constexpr float kInputFactor = 0x1p80F;
constexpr float kSumUnit = 0x1p-50F;

// Some rows of packed activations against `kPanelStrips` strips.
struct Panel {
  Q4Format format;
  Layout layout;
  const std::byte* strips[kPanelStrips];
  // A row has its values times `kInputFactor`, zeros to the end of the chunk, and then each group's
  // sum times -`kSumUnit`.
  const float* x;
  std::int64_t x_stride;
  float* sums;  // [rows, kPanelStrips, 16 slots]
};

// Calls `body` with a function that loads the scales of `group` from a chunk.
template <class V, class Body>
void with_scales(const Q4Format& format, int group, const Body& body) {
  const auto bits = [=](const std::byte* chunk, int shift) {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(chunk);
    return simd::Bytes<V>::bits(bytes + group * kStripRows, shift);
  };
  if (format.codes == Q4Codes::kNvFp4) {
    body([&](const std::byte* chunk) { return bits(chunk, 20) * V::splat(0x1p120F); });
  } else if (format.codes == Q4Codes::kMxFp4) {
    body([&](const std::byte* chunk) { return bits(chunk, 23); });
  } else {
    simd::with_element(format.scales, [&]<class T>(T) {
      body([&](const std::byte* chunk) {
        return V::load(reinterpret_cast<const T*>(chunk) + group * kStripRows);
      });
    });
  }
}

// Adds one word of each slot of `kStrips` strips. `sums` is [kRows, kStrips].
template <int kRows, int kStrips, class V>
void add_words(V* sums, const simd::CodeTable& table, const std::byte* const* strips,
               std::int64_t offset, const float* x, std::int64_t x_stride) {
  using Bytes = simd::Bytes<V>;
  TM_UNROLL for (int high = 0; high < 2; ++high) {
    auto codes = simd::zeros<Bytes, kStrips>();
    TM_UNROLL for (int s = 0; s < kStrips; ++s) {
      codes[s] = Bytes::of_codes(strips[s] + offset, high == 1, table.bytes);
    }
    TM_UNROLL for (int place = 0; place < 4; ++place) {
      auto weights = simd::zeros<V, kStrips>();
      TM_UNROLL for (int s = 0; s < kStrips; ++s) weights[s] = codes[s].place(place);
      TM_UNROLL for (int r = 0; r < kRows; ++r) {
        const V value = V::splat(x[r * x_stride + 2 * place + high]);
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
  const std::byte* strips[kStrips];
  TM_UNROLL for (int s = 0; s < kStrips; ++s) strips[s] = panel.strips[first + s];
  const float* group_sums = panel.x + layout.chunks * kChunkInputs;
  const bool integers = format.codes == Q4Codes::kInteger;
  const simd::CodeTable& table = integers ? simd::kIntegers : simd::kFp4;
  const float fixed_offset = table.offset + (integers && !format.zeros ? kSymmetricZero : 0.0F);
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
      const auto group_sum = [&](int i) { return group_sums[i / kStrips * panel.x_stride]; };
      TM_UNROLL for (int i = 0; i < kRows * kStrips; ++i) {
        sums[i] = V::splat(fixed_offset * group_sum(i));
      }
      const int end = std::min(input + format.group, inputs);
      for (; input < end; input += kWordInputs, offset += kWordsBytes) {
        TM_UNROLL for (int s = 0; s < kStrips; ++s) {
          const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(strips[s] + offset) + ahead;
          // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weights
          __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
        }
        add_words<kRows, kStrips>(sums.data(), table, strips, offset, panel.x + input,
                                  panel.x_stride);
      }
      auto scales = simd::zeros<V, kStrips>();
      with_scales<V>(format, group, [&](const auto& load) {
        TM_UNROLL for (int s = 0; s < kStrips; ++s) scales[s] = load(strips[s] + chunk);
      });
      if (format.zeros) {
        TM_UNROLL for (int s = 0; s < kStrips; ++s) {
          const std::byte* zeros = strips[s] + chunk + layout.zeros_at + group * kStripRows;
          const V zero = simd::Bytes<V>::values(reinterpret_cast<const std::uint8_t*>(zeros));
          TM_UNROLL for (int i = s; i < kRows * kStrips; i += kStrips) {
            sums[i] = fma(zero, V::splat(group_sum(i)), sums[i]);
          }
        }
      }
      TM_UNROLL for (int i = 0; i < kRows * kStrips; ++i) {
        fma(scales[i % kStrips], sums[i], V::load(total(i))).store(total(i));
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
