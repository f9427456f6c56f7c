#pragma once

// GCC before 13 warns about the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/common/cpu/simd_generic.h"

#define TM_AVX2 [[gnu::target("avx2,fma,f16c")]]
#define TM_AVX512 [[gnu::target("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq")]]

// The vectors of simd.h for x86. Their copy constructors are spelled out so that a call which is
// not inlined, as in a debug build, passes them in memory whatever level each side was built for.

namespace tokenmill::simd {

struct Avx2 {
  static constexpr int kRegisters = 8;

  __m256 low;
  __m256 high;

  TM_AVX2 Avx2() : low(_mm256_setzero_ps()), high(low) {}
  TM_AVX2 Avx2(__m256 first, __m256 second) : low(first), high(second) {}
  TM_AVX2 Avx2(const Avx2& other) : low(other.low), high(other.high) {}
  TM_AVX2 Avx2& operator=(const Avx2& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    low = other.low;
    high = other.high;
    return *this;
  }

  template <class Body>
  TM_AVX2 [[gnu::flatten, gnu::noinline]] static auto enter(const Body& body) {
    return body.template operator()<Avx2>();
  }

  TM_AVX2 static Avx2 splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
  TM_AVX2 static Avx2 load(const float* source) {
    return {_mm256_loadu_ps(source), _mm256_loadu_ps(source + 8)};
  }
  TM_AVX2 static Avx2 load(const Half* source) {
    return {_mm256_cvtph_ps(codes(source)), _mm256_cvtph_ps(codes(source + 8))};
  }
  TM_AVX2 static Avx2 load(const BFloat16* source) { return {widen(source), widen(source + 8)}; }
  TM_AVX2 void store(float* destination) const {
    _mm256_storeu_ps(destination, low);
    _mm256_storeu_ps(destination + 8, high);
  }
  TM_AVX2 void store(Half* destination) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(destination),
                        _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                         _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT)));
  }
  TM_AVX2 void store(BFloat16* destination) const {
    const __m256i packed = _mm256_packus_epi32(rounded(low), rounded(high));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(destination),
                        _mm256_permute4x64_epi64(packed, 0xd8));
  }

 private:
  TM_AVX2 static __m128i codes(const void* source) {
    return _mm_loadu_si128(static_cast<const __m128i*>(source));
  }
  TM_AVX2 static __m256 widen(const BFloat16* source) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(codes(source)), 16));
  }
  TM_AVX2 static __m256i rounded(__m256 values) {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i half = _mm256_set1_epi32(0x7fff);
    const __m256i code = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, half), odd), 16);
    const __m256 nan = _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
    return _mm256_blendv_epi8(code, half, _mm256_castps_si256(nan));
  }
};

TM_AVX2 inline Avx2 operator+(const Avx2& a, const Avx2& b) {
  return {a.low + b.low, a.high + b.high};
}
TM_AVX2 inline Avx2 operator-(const Avx2& a, const Avx2& b) {
  return {a.low - b.low, a.high - b.high};
}
TM_AVX2 inline Avx2 operator*(const Avx2& a, const Avx2& b) {
  return {a.low * b.low, a.high * b.high};
}
TM_AVX2 inline Avx2 operator/(const Avx2& a, const Avx2& b) {
  return {a.low / b.low, a.high / b.high};
}
TM_AVX2 inline Avx2 fma(const Avx2& a, const Avx2& b, const Avx2& c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
TM_AVX2 inline Avx2 max(const Avx2& a, const Avx2& b) {
  return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}
TM_AVX2 inline Avx2 min(const Avx2& a, const Avx2& b) {
  return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)};
}
TM_AVX2 inline Avx2 if_less(const Avx2& a, const Avx2& b, const Avx2& yes, const Avx2& no) {
  return {_mm256_blendv_ps(no.low, yes.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.high, yes.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}
TM_AVX2 inline Avx2 low_bits_as_exponent(const Avx2& a) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.low), 23)),
          _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.high), 23))};
}
TM_AVX2 inline float sum(const Avx2& a) {
  const __m256 eight = a.low + a.high;
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return _mm_cvtss_f32(two + _mm_movehdup_ps(two));
}
TM_AVX2 inline float largest(const Avx2& a) {
  const __m256 eight = _mm256_max_ps(a.low, a.high);
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ps(two, _mm_movehdup_ps(two)));
}

struct Avx512 {
  static constexpr int kRegisters = 32;

  __m512 all;

  TM_AVX512 Avx512() : all(_mm512_setzero_ps()) {}
  TM_AVX512 explicit Avx512(__m512 values) : all(values) {}
  TM_AVX512 Avx512(const Avx512& other) : all(other.all) {}
  TM_AVX512 Avx512& operator=(const Avx512& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    all = other.all;
    return *this;
  }

  template <class Body>
  TM_AVX512 [[gnu::flatten, gnu::noinline]] static auto enter(const Body& body) {
    return body.template operator()<Avx512>();
  }

  TM_AVX512 static Avx512 splat(float x) { return Avx512(_mm512_set1_ps(x)); }
  TM_AVX512 static Avx512 load(const float* source) { return Avx512(_mm512_loadu_ps(source)); }
  TM_AVX512 static Avx512 load(const Half* source) {
    return Avx512(_mm512_cvtph_ps(codes(source)));
  }
  TM_AVX512 static Avx512 load(const BFloat16* source) {
    return Avx512(_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(codes(source)), 16)));
  }
  TM_AVX512 void store(float* destination) const { _mm512_storeu_ps(destination, all); }
  TM_AVX512 void store(Half* destination) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(destination),
                        _mm512_maskz_cvtps_ph(0xffff, all, _MM_FROUND_TO_NEAREST_INT));
  }
  TM_AVX512 void store(BFloat16* destination) const {
    const __m512i bits = _mm512_castps_si512(all);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i half = _mm512_set1_epi32(0x7fff);
    const __m512i code = _mm512_srli_epi32(_mm512_add_epi32(_mm512_add_epi32(bits, half), odd), 16);
    const __mmask16 nan = _mm512_cmp_ps_mask(all, all, _CMP_UNORD_Q);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(destination),
                        _mm512_cvtepi32_epi16(_mm512_mask_mov_epi32(code, nan, half)));
  }
  TM_AVX512 Avx2 halves() const {
    return {_mm512_castps512_ps256(all), _mm512_extractf32x8_ps(all, 1)};
  }

 private:
  TM_AVX512 static __m256i codes(const void* source) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(source));
  }
};

TM_AVX512 inline Avx512 operator+(const Avx512& a, const Avx512& b) {
  return Avx512(a.all + b.all);
}
TM_AVX512 inline Avx512 operator-(const Avx512& a, const Avx512& b) {
  return Avx512(a.all - b.all);
}
TM_AVX512 inline Avx512 operator*(const Avx512& a, const Avx512& b) {
  return Avx512(a.all * b.all);
}
TM_AVX512 inline Avx512 operator/(const Avx512& a, const Avx512& b) {
  return Avx512(a.all / b.all);
}
TM_AVX512 inline Avx512 fma(const Avx512& a, const Avx512& b, const Avx512& c) {
  return Avx512(_mm512_fmadd_ps(a.all, b.all, c.all));
}
TM_AVX512 inline Avx512 max(const Avx512& a, const Avx512& b) {
  return Avx512(_mm512_max_ps(a.all, b.all));
}
TM_AVX512 inline Avx512 min(const Avx512& a, const Avx512& b) {
  return Avx512(_mm512_min_ps(a.all, b.all));
}
TM_AVX512 inline Avx512 if_less(const Avx512& a, const Avx512& b, const Avx512& yes,
                                const Avx512& no) {
  return Avx512(_mm512_mask_mov_ps(no.all, _mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ), yes.all));
}
TM_AVX512 inline Avx512 low_bits_as_exponent(const Avx512& a) {
  return Avx512(_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.all), 23)));
}
TM_AVX512 inline float sum(const Avx512& a) { return sum(a.halves()); }
TM_AVX512 inline float largest(const Avx512& a) { return largest(a.halves()); }

}  // namespace tokenmill::simd
