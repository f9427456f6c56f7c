#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/launch.cuh"
#include "kernels/operand.h"

// Runs of consecutive values, moved between memory of any type and FP32 registers.

namespace tokenmill::linear {

using Fp8 = __nv_fp8_e4m3;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packed {
  T values[kCount];
};

template <class T>
__device__ float2 widen_pair(const T* pair) {
  if constexpr (std::is_same_v<T, float>) {
    return {pair[0], pair[1]};
  } else if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(pair));
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(pair));
  } else {
    return static_cast<float2>(*reinterpret_cast<const __nv_fp8x2_e4m3*>(pair));
  }
}

// The codes of two values, the first in the low bits. FP8 saturates.
template <class T>
__device__ auto narrow_pair(float first, float second) {
  if constexpr (std::is_same_v<T, float>) {
    return float2{first, second};
  } else if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
  }
}

template <class T, int kCount>
__device__ void unpack(const Packed<T, kCount> packed, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 pair = widen_pair(packed.values + i);
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

template <class T, int kCount>
__device__ Packed<T, kCount> pack(const float (&values)[kCount]) {
  Packed<T, kCount> packed;
  auto* pairs = reinterpret_cast<decltype(narrow_pair<T>(0, 0))*>(packed.values);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) pairs[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
  return packed;
}

// The built-in type that moves a `Packed` in the widest accesses.
template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 4, std::uint32_t,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 16, uint4, Packed<uint4, 2>>>>;

template <int kCount, class T>
__device__ Packed<T, kCount> read_packed(const T* source) {
  const auto bits = *reinterpret_cast<const Bits<sizeof(T) * kCount>*>(source);
  return reinterpret_cast<const Packed<T, kCount>&>(bits);
}

template <class T, int kCount>
__device__ void write_packed(const Packed<T, kCount>& packed, T* destination) {
  using Raw = Bits<sizeof(T) * kCount>;
  *reinterpret_cast<Raw*>(destination) = reinterpret_cast<const Raw&>(packed);
}

template <class Body>
__device__ void with_element(DType dtype, const Body& body) {
  if (dtype == DType::kBF16) return body(__nv_bfloat16{});
  if (dtype == DType::kFp8) return body(Fp8{});
  if (dtype == DType::kF16) return body(__half{});
  body(float{});
}

template <int kCount, class T>
__device__ bool is_whole_run(const T* first, std::int64_t available) {
  return available >= kCount &&
         reinterpret_cast<std::uintptr_t>(first) % alignof(Packed<T, kCount>) == 0;
}

// At any alignment. Values past the end of the row are zero.
template <int kCount>
__device__ void load_values(const Matrix& in, std::int64_t row, std::int64_t col,
                            float (&values)[kCount]) {
  with_element(in.dtype, [&]<class T>(T) {
    const T* source = static_cast<const T*>(in.data) + row * in.stride + col;
    if (is_whole_run<kCount>(source, in.cols - col)) {
      return unpack(read_packed<kCount>(source), values);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = col + i < in.cols ? static_cast<float>(source[i]) : 0;
    }
  });
}

__device__ inline float load_value(const Matrix& in, std::int64_t row, std::int64_t col) {
  float value = 0;
  with_element(in.dtype, [&]<class T>(T) {
    value = static_cast<float>(static_cast<const T*>(in.data)[row * in.stride + col]);
  });
  return value;
}

// At any alignment. Values past the end of the row are dropped.
template <int kCount>
__device__ void store_values(const float (&values)[kCount], const Matrix& out, std::int64_t row,
                             std::int64_t col) {
  with_element(out.dtype, [&]<class T>(T) {
    T* destination = static_cast<T*>(out.data) + row * out.stride + col;
    const Packed<T, kCount> packed = pack<T>(values);
    if (is_whole_run<kCount>(destination, out.cols - col)) return write_packed(packed, destination);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (col + i < out.cols) destination[i] = packed.values[i];
    }
  });
}

// A scale that a whole row shares, and otherwise 1.
__device__ inline float row_scale(const Operand& operand, std::int64_t row) {
  if (operand.scaling == Scaling::kRow) return operand.scales[row];
  return operand.scaling == Scaling::kTensor ? *operand.scales : 1;
}

__device__ inline float swiglu(float gate, float up) {
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

}  // namespace tokenmill::linear
