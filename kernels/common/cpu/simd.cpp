#include "kernels/common/cpu/simd.h"

namespace tokenmill::simd {
namespace {

template <class From, class To>
void cast_values(const From* source, To* destination, std::int64_t count) {
  dispatch([=]<class V>() {
    std::int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) V::load(source + i).store(destination + i);
    if (i < count) store_first(load_first<V>(source + i, count - i), destination + i, count - i);
  });
}

}  // namespace

[[gnu::noinline]] void widen(const void* source, DType dtype, float* destination,
                             std::int64_t count) {
  if (dtype == DType::kFp8) return tokenmill::widen(source, dtype, destination, count);
  with_element(dtype,
               [&]<class T>(T) { cast_values(static_cast<const T*>(source), destination, count); });
}

[[gnu::noinline]] void narrow(const float* source, void* destination, DType dtype,
                              std::int64_t count) {
  if (dtype == DType::kFp8) return tokenmill::narrow(source, destination, dtype, count);
  with_element(dtype,
               [&]<class T>(T) { cast_values(source, static_cast<T*>(destination), count); });
}

}  // namespace tokenmill::simd
