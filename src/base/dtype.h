#pragma once

#include <cstdint>

#include "base/portable.h"

namespace tokenmill {

enum class DType : std::uint8_t { kF32, kF16, kBF16, kFp8 };  // kFp8 is E4M3FN

constexpr float kFp8Max = 448;

TM_PORTABLE constexpr int size_of(DType dtype) {
  if (dtype == DType::kF32) return 4;
  return dtype == DType::kFp8 ? 1 : 2;
}

const char* name_of(DType dtype);

// Host conversions of `count` values. Narrowing rounds to nearest even; FP8 saturates. They are
// exact and unhurried: hot CPU loops use kernels/common/cpu/simd.h.
void widen(const void* source, DType dtype, float* destination, std::int64_t count);
void narrow(const float* source, void* destination, DType dtype, std::int64_t count);

}  // namespace tokenmill
