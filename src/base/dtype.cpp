#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace tokenmill {
namespace {

// A binary format narrower than FP32 in both its fields.
struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  std::uint32_t largest;   // the magnitude code of the largest finite value
  std::uint32_t overflow;  // what larger magnitudes become

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  std::uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  // The value of code 1.
  float tiniest() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(128 - bias() - mantissa_bits) << 23);
  }

  float decode(std::uint32_t code) const {
    const std::uint32_t magnitude = code & (sign_bit() - 1);
    float value = 0;
    if (magnitude > largest) {
      value = magnitude == overflow ? INFINITY : NAN;
    } else if (magnitude >> mantissa_bits == 0) {
      value = static_cast<float>(magnitude) * tiniest();
    } else {
      value = std::bit_cast<float>((magnitude << (23 - mantissa_bits)) + ((127U - bias()) << 23));
    }
    return (code & sign_bit()) != 0 ? -value : value;
  }

  std::uint32_t encode(float value) const {
    const std::uint32_t sign = std::signbit(value) ? sign_bit() : 0;
    if (std::isnan(value)) return sign | (sign_bit() - 1);
    const float magnitude = std::abs(value);
    if (magnitude < tiniest() * static_cast<float>(1 << mantissa_bits)) {
      return sign | static_cast<std::uint32_t>(std::nearbyint(magnitude / tiniest()));
    }
    const int shift = 23 - mantissa_bits;
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude) - ((127U - bias()) << 23);
    const std::uint32_t code = (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
    return sign | (code > largest ? overflow : code);
  }
};

constexpr SmallFloat kHalf{5, 10, 0x7bff, 0x7c00};
constexpr SmallFloat kE4M3{4, 3, 0x7e, 0x7e};

std::uint32_t encode_bf16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

// Codes go through memcpy because tensors in a file need not be aligned.
template <class Code, class Decode>
void decode_all(const void* source, float* destination, std::int64_t count, Decode decode) {
  for (std::int64_t i = 0; i < count; ++i) {
    Code code{};
    std::memcpy(&code, static_cast<const char*>(source) + i * sizeof(Code), sizeof(Code));
    destination[i] = decode(code);
  }
}

template <class Code, class Encode>
void encode_all(const float* source, void* destination, std::int64_t count, Encode encode) {
  std::transform(source, source + count, static_cast<Code*>(destination),
                 [&](float value) { return static_cast<Code>(encode(value)); });
}

}  // namespace

const char* name_of(DType dtype) {
  return std::array{"float32", "float16", "bfloat16", "fp8"}[static_cast<int>(dtype)];
}

void widen(const void* source, DType dtype, float* destination, std::int64_t count) {
  switch (dtype) {
    case DType::kF32:
      return decode_all<float>(source, destination, count, [](float value) { return value; });
    case DType::kF16:
      return decode_all<std::uint16_t>(source, destination, count,
                                       [](std::uint32_t code) { return kHalf.decode(code); });
    case DType::kBF16:
      return decode_all<std::uint16_t>(source, destination, count, [](std::uint32_t code) {
        return std::bit_cast<float>(code << 16);
      });
    case DType::kFp8:
      return decode_all<std::uint8_t>(source, destination, count,
                                      [](std::uint32_t code) { return kE4M3.decode(code); });
  }
}

void narrow(const float* source, void* destination, DType dtype, std::int64_t count) {
  switch (dtype) {
    case DType::kF32:
      return encode_all<float>(source, destination, count, [](float value) { return value; });
    case DType::kF16:
      return encode_all<std::uint16_t>(source, destination, count,
                                       [](float value) { return kHalf.encode(value); });
    case DType::kBF16:
      return encode_all<std::uint16_t>(source, destination, count, encode_bf16);
    case DType::kFp8:
      return encode_all<std::uint8_t>(source, destination, count,
                                      [](float value) { return kE4M3.encode(value); });
  }
}

}  // namespace tokenmill
