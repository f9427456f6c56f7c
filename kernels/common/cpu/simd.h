#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "base/dtype.h"
#include "device/cpu_features.h"
#include "kernels/common/cpu/simd_generic.h"
#ifdef __x86_64__
#include "kernels/common/cpu/simd_x86.h"
#endif

// Vectors of 16 floats. Write a loop once, as a template over the vector type, and enter it through
// `dispatch`:
//
//   simd::dispatch([&]<class V>() { exp(V::load(in) * V::splat(2)).store(out); });
//
// A vector type V has, for T of float, Half or BFloat16 at any alignment:
//
//   V()                        zeros
//   V::splat(float), V::load(const T*), v.store(T*)   narrowing rounds to nearest even
//   + - * /, fma(a, b, c)      a * b + c
//   max(a, b), min(a, b)       b where either is NaN
//   if_less(a, b, yes, no)     a < b ? yes : no
//   sum(v), largest(v)         over the lanes: i with i + 8, then + 4, + 2, + 1
//   exp(v)
//   V::kRegisters              how many vectors the processor holds at once
//
// No file is compiled for a particular processor. `dispatch` inlines its whole body, with all that
// it calls, into one function per level, so no wide instruction can reach shared code. Keep the
// body to arithmetic: allocate, throw and use the thread pool outside it. Arrays of vectors stay in
// registers only if they come from `zeros` and their loops are marked TM_UNROLL.

namespace tokenmill::simd {

// GCC constructs a plain array in a loop that it does not unroll, and then keeps it in memory.
template <class V, int kCount>
std::array<V, kCount> zeros() {
  return []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<V, kCount>{(static_cast<void>(kIndex), V())...};
  }
  (std::make_index_sequence<kCount>());
}

// The first `count` lanes, at most 16; the others hold `rest`.
template <class V, class T>
V load_first(const T* source, std::int64_t count, float rest = 0) {
  if (count >= kLanes) return V::load(source);
  T lanes[kLanes];
  V::splat(rest).store(lanes);
  std::memcpy(lanes, source, count * sizeof(T));
  return V::load(lanes);
}

template <class V, class T>
void store_first(const V& value, T* destination, std::int64_t count) {
  if (count >= kLanes) return value.store(destination);
  T lanes[kLanes];
  value.store(lanes);
  std::memcpy(destination, lanes, count * sizeof(T));
}

// Within 2 units in the last place. Exactly 0 below -87, infinite above 88.4, and NaN for NaN.
template <class V, int = V::kRegisters>
V exp(const V& x) {
  const V least = V::splat(-87.0F);
  const V bounded = min(V::splat(89.0F), max(least, x));
  // Adding this rounds to an integer n, and leaves n + 127 in the low bits.
  const V rounder = V::splat(12582912.0F + 127);
  const V shifted = fma(bounded, V::splat(1.44269504F), rounder);
  const V n = shifted - rounder;
  const V r = fma(n, V::splat(2.12194440e-4F), fma(n, V::splat(-0.693359375F), bounded));
  V series = fma(r, V::splat(1.0F / 5040), V::splat(1.0F / 720));
  series = fma(series, r, V::splat(1.0F / 120));
  series = fma(series, r, V::splat(1.0F / 24));
  series = fma(series, r, V::splat(1.0F / 6));
  series = fma(series, r, V::splat(0.5F));
  series = fma(series, r, V::splat(1.0F));
  series = fma(series, r, V::splat(1.0F));
  return if_less(x, least, V(), series * low_bits_as_exponent(shifted));
}

// Calls `body.template operator()<V>()` with the vector type of `cpu_level()`.
template <class Body>
auto dispatch(const Body& body) {
#ifdef __x86_64__
  const CpuLevel level = cpu_level();
  if (level == CpuLevel::kAvx512) return Avx512::enter(body);
  if (level == CpuLevel::kAvx2) return Avx2::enter(body);
#endif
  return Generic::enter(body);
}

// Calls `body(T{})` with the element type of `dtype`, which is not FP8.
template <class Body>
auto with_element(DType dtype, const Body& body) {
  if (dtype == DType::kBF16) return body(BFloat16{});
  if (dtype == DType::kF16) return body(Half{});
  return body(float{});
}

// As the functions of base/dtype.h, at memory speed for all types but FP8. Call them outside
// `dispatch` or inside it.
void widen(const void* source, DType dtype, float* destination, std::int64_t count);
void narrow(const float* source, void* destination, DType dtype, std::int64_t count);

}  // namespace tokenmill::simd
