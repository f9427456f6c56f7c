#pragma once

#include <cstdint>
#include <cstring>

#include "base/dtype.h"

#define TM_UNROLL _Pragma("GCC unroll 32")

namespace tokenmill::simd {

constexpr int kLanes = 16;

struct Half {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

// The vector of simd.h for any processor, as four of the compiler's 128-bit vectors.
struct Generic {
  using Floats = float __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Shorts = std::uint16_t __attribute__((vector_size(8)));
  static constexpr int kRegisters = 4;

  Floats part[4] = {};

  template <class Body>
  [[gnu::flatten, gnu::noinline]] static auto enter(const Body& body) {
    return body.template operator()<Generic>();
  }

  template <class Make>
  static Generic of(const Make& make) {
    return {{make(0), make(1), make(2), make(3)}};
  }
  static Generic splat(float x) {
    return of([=](int) { return Floats{x, x, x, x}; });
  }
  static Generic load(const float* source) {
    return of([=](std::int64_t i) {
      Floats values;
      std::memcpy(&values, source + 4 * i, sizeof(values));
      return values;
    });
  }
  static Generic load(const BFloat16* source) {
    return of(
        [=](std::int64_t i) { return reinterpret_cast<Floats>(codes(source + 4 * i) << 16); });
  }
  static Generic load(const Half* source) {
    return of([=](std::int64_t i) {
      const Words code = codes(source + 4 * i);
      const Words magnitude = (code & 0x7fff) << 13;
      const auto finite = reinterpret_cast<Words>(reinterpret_cast<Floats>(magnitude) * 0x1p112F);
      const auto special = reinterpret_cast<Words>((code & 0x7c00) == 0x7c00) & 0x7f800000;
      return reinterpret_cast<Floats>(finite | special | (code & 0x8000) << 16);
    });
  }
  void store(float* destination) const { std::memcpy(destination, part, sizeof(part)); }
  void store(BFloat16* destination) const { store_as(destination, DType::kBF16); }
  void store(Half* destination) const { store_as(destination, DType::kF16); }

 private:
  static Words codes(const void* source) {
    Shorts values;
    std::memcpy(&values, source, sizeof(values));
    return __builtin_convertvector(values, Words);
  }
  void store_as(void* destination, DType dtype) const {
    float lanes[kLanes];
    store(lanes);
    tokenmill::narrow(lanes, destination, dtype, kLanes);
  }
};

inline Generic operator+(const Generic& a, const Generic& b) {
  return Generic::of([&](int i) { return a.part[i] + b.part[i]; });
}
inline Generic operator-(const Generic& a, const Generic& b) {
  return Generic::of([&](int i) { return a.part[i] - b.part[i]; });
}
inline Generic operator*(const Generic& a, const Generic& b) {
  return Generic::of([&](int i) { return a.part[i] * b.part[i]; });
}
inline Generic operator/(const Generic& a, const Generic& b) {
  return Generic::of([&](int i) { return a.part[i] / b.part[i]; });
}
// Rounds twice: a processor at this level may have no fused instruction.
inline Generic fma(const Generic& a, const Generic& b, const Generic& c) { return a * b + c; }
inline Generic if_less(const Generic& a, const Generic& b, const Generic& yes, const Generic& no) {
  return Generic::of([&](int i) { return a.part[i] < b.part[i] ? yes.part[i] : no.part[i]; });
}
inline Generic max(const Generic& a, const Generic& b) { return if_less(b, a, a, b); }
inline Generic min(const Generic& a, const Generic& b) { return if_less(a, b, a, b); }
inline Generic low_bits_as_exponent(const Generic& a) {
  return Generic::of([&](int i) {
    return reinterpret_cast<Generic::Floats>(reinterpret_cast<Generic::Words>(a.part[i]) << 23);
  });
}
inline float sum(const Generic& a) {
  const Generic::Floats four = (a.part[0] + a.part[2]) + (a.part[1] + a.part[3]);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
inline float largest(const Generic& a) {
  const auto larger = [](auto x, auto y) { return x > y ? x : y; };
  const Generic::Floats four = larger(larger(a.part[0], a.part[2]), larger(a.part[1], a.part[3]));
  return larger(larger(four[0], four[2]), larger(four[1], four[3]));
}

}  // namespace tokenmill::simd
