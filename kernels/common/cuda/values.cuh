#pragma once

#include <cuda_fp8.h>

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/operand.h"

// Runs of consecutive values, moved between memory of any type and FP32 registers.

namespace tokenmill::linear {

using Fp8 = __nv_fp8_e4m3;

// Whole words: with an array of T, the compiler would take each load apart at once, and so wait for
// it before it starts the next.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packed {
  std::uint32_t words[sizeof(T) * kCount / 4];
};

// From the codes of two values of 16 or 8 bits, the first in the low bits.
template <class T>
__device__ float2 widen_pair(std::uint32_t codes) {
  if constexpr (std::is_same_v<T, Fp8>) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes & 0xffffU, __NV_E4M3));
  } else {
    return ptx::unpack(codes, std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16);
  }
}

// The other way. FP8 saturates.
template <class T>
__device__ std::uint32_t narrow_pair(float2 pair) {
  return ptx::pack<T>(pair.x, pair.y);
}

template <class T, int kCount>
__device__ void unpack(const Packed<T, kCount> packed, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const std::uint32_t* word = packed.words + i * sizeof(T) / 4;
    float2 pair;
    if constexpr (sizeof(T) == 4) {
      pair = {__uint_as_float(word[0]), __uint_as_float(word[1])};
    } else {
      pair = widen_pair<T>(*word >> i * sizeof(T) % 4 * 8);
    }
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

template <class T, int kCount>
__device__ Packed<T, kCount> pack(const float (&values)[kCount]) {
  Packed<T, kCount> packed = {};
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    std::uint32_t* word = packed.words + i * sizeof(T) / 4;
    if constexpr (sizeof(T) == 4) {
      word[0] = __float_as_uint(values[i]);
      word[1] = __float_as_uint(values[i + 1]);
    } else {
      *word |= narrow_pair<T>({values[i], values[i + 1]}) << i * sizeof(T) % 4 * 8;
    }
  }
  return packed;
}

template <int kCount, class T>
__device__ Packed<T, kCount> read_packed(const T* source) {
  return *reinterpret_cast<const Packed<T, kCount>*>(source);
}

template <class T, int kCount>
__device__ void write_packed(const Packed<T, kCount>& packed, T* destination) {
  *reinterpret_cast<Packed<T, kCount>*>(destination) = packed;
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
      if (col + i < out.cols) destination[i] = reinterpret_cast<const T*>(packed.words)[i];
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

// With one special function instead of two. Its sigmoid is within 2^-12, which shows in FP8 only
// where the gate is so far below zero that the result is small.
__device__ inline float swiglu_for_fp8(float gate, float up) {
  const float half = 0.5F * gate;
  float tanh = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
  return fmaf(half, tanh, half) * up;
}

}  // namespace tokenmill::linear
