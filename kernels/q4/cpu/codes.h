#pragma once

#include "kernels/common/cpu/simd.h"

// Bytes and 4-bit codes as vectors of 16 floats. For a vector type V, `Bytes<V>` has:
//
//   Bytes::of_codes(words, high, table)  table[n] for the low or high nibble n of each of 64 bytes
//   bytes.place(p)                       byte p of each word, as bits 16 to 23 of a float
//   Bytes::values(source)                16 bytes as numbers
//   Bytes::bits(source, shift)           16 bytes, shifted left, as the bits of floats
//
// A byte b of 128 or more in that place is the normal float b * 2^-133. So the tables' bytes become
// floats in one shuffle, with no conversion.

namespace tokenmill::simd {

// A code's byte is 8 times the sum of its value and `offset`.
struct CodeTable {
  std::uint8_t bytes[16];
  float offset;
};

constexpr CodeTable kIntegers{
    {128, 136, 144, 152, 160, 168, 176, 184, 192, 200, 208, 216, 224, 232, 240, 248}, 16};
constexpr CodeTable kFp4{
    {176, 180, 184, 188, 192, 200, 208, 224, 176, 172, 168, 164, 160, 152, 144, 128}, 22};

template <class V>
struct Bytes;

template <>
struct Bytes<Generic> {
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Lanes = std::int8_t __attribute__((vector_size(16)));

  Ints part[4];

  // Only GCC can look up a table with these vectors, so this computes `kIntegers` or `kFp4`.
  static Bytes of_codes(const void* words, bool high, const std::uint8_t* table) {
    Bytes bytes{};
    std::memcpy(bytes.part, words, sizeof(part));
    TM_UNROLL for (Ints& four : bytes.part) {
      four = (high ? four >> 4 : four) & 0x0f0f0f0f;
      if (table[0] == kIntegers.bytes[0]) {
        four <<= 3;
      } else {
        const auto code = reinterpret_cast<Lanes>(four);
        const Lanes size = code & 7;
        const Lanes doubled = size + ((size - 4) & (size > 4)) + (2 & (size == 7));
        four = reinterpret_cast<Ints>(12 + (code > 7 ? -doubled : doubled)) << 2;
      }
      four |= ~0x7f7f7f7f;
    }
    return bytes;
  }
  Generic place(int p) const {
    return Generic::of(
        [&](int i) { return reinterpret_cast<Generic::Floats>((part[i] >> 8 * p & 255) << 16); });
  }
  static Generic values(const std::uint8_t* source) {
    return Generic::of(
        [=](int i) { return __builtin_convertvector(four(source, i), Generic::Floats); });
  }
  static Generic bits(const std::uint8_t* source, int shift) {
    return Generic::of(
        [=](int i) { return reinterpret_cast<Generic::Floats>(four(source, i) << shift); });
  }

 private:
  static Ints four(const std::uint8_t* source, int i) {
    return Ints{source[4 * i], source[4 * i + 1], source[4 * i + 2], source[4 * i + 3]};
  }
};

#ifdef __x86_64__
// The word of a byte shuffle's pattern that takes byte `index` of 16 to bits 16 to 23, among zeros.
constexpr int pick(int index) { return ~0x7fff7f7f | index << 16; }

template <>
struct Bytes<Avx2> {
  Avx2 words;

  TM_AVX2 static Bytes of_codes(const void* source, bool high, const std::uint8_t* table) {
    const auto* halves = static_cast<const __m256i*>(source);
    return {{look_up(halves, high, table), look_up(halves + 1, high, table)}};
  }
  TM_AVX2 Avx2 place(int p) const { return {place(words.low, p), place(words.high, p)}; }
  TM_AVX2 static Avx2 values(const std::uint8_t* source) {
    return {_mm256_cvtepi32_ps(eight(source)), _mm256_cvtepi32_ps(eight(source + 8))};
  }
  TM_AVX2 static Avx2 bits(const std::uint8_t* source, int shift) {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(eight(source), shift)),
            _mm256_castsi256_ps(_mm256_slli_epi32(eight(source + 8), shift))};
  }

 private:
  TM_AVX2 static __m256 look_up(const __m256i* source, bool high, const std::uint8_t* table) {
    const __m256i codes = _mm256_loadu_si256(source);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))),
        (high ? _mm256_srli_epi32(codes, 4) : codes) & _mm256_set1_epi8(15)));
  }
  TM_AVX2 static __m256 place(__m256 words, int p) {
    const __m256i bytes = _mm256_castps_si256(words);
    if (p == 2) return _mm256_castsi256_ps(bytes & _mm256_set1_epi32(0xff0000));
    const __m256i from = _mm256_setr_epi32(pick(p), pick(p + 4), pick(p + 8), pick(p + 12), pick(p),
                                           pick(p + 4), pick(p + 8), pick(p + 12));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(bytes, from));
  }
  TM_AVX2 static __m256i eight(const std::uint8_t* source) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
  }
};

template <>
struct Bytes<Avx512> {
  Avx512 words;

  TM_AVX512 static Bytes of_codes(const void* source, bool high, const std::uint8_t* table) {
    const __m512i codes = _mm512_loadu_si512(source);
    return {Avx512(_mm512_castsi512_ps(_mm512_shuffle_epi8(
        _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))),
        (high ? _mm512_srli_epi32(codes, 4) : codes) & _mm512_set1_epi8(15))))};
  }
  TM_AVX512 Avx512 place(int p) const {
    const __m512i from = _mm512_setr4_epi32(pick(p), pick(p + 4), pick(p + 8), pick(p + 12));
    return Avx512(_mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_castps_si512(words.all), from)));
  }
  TM_AVX512 static Avx512 values(const std::uint8_t* source) {
    return Avx512(_mm512_cvtepi32_ps(sixteen(source)));
  }
  TM_AVX512 static Avx512 bits(const std::uint8_t* source, int shift) {
    return Avx512(_mm512_castsi512_ps(_mm512_slli_epi32(sixteen(source), shift)));
  }

 private:
  TM_AVX512 static __m512i sixteen(const std::uint8_t* source) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
  }
};
#endif

}  // namespace tokenmill::simd
