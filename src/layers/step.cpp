#include "layers/step.h"

#include <algorithm>

#include "base/error.h"

namespace tokenmill {
namespace {

constexpr int kArenaAlignment = 256;

Matrix aligned_shape(std::int64_t rows, std::int64_t cols, DType dtype) {
  return {nullptr, dtype, rows, cols, round_up(cols, 16 / size_of(dtype))};
}

}  // namespace

void* Arena::push_scratch(std::int64_t bytes) {
  const std::int64_t offset = scratch_;
  scratch_ += round_up(bytes, kArenaAlignment);
  check();
  return memory_ + offset;
}

void* Arena::push_kept(std::int64_t bytes) {
  kept_ += round_up(bytes, kArenaAlignment);
  check();
  return memory_ + (bytes_ - kept_);
}

void Arena::check() {
  peak_ = std::max(peak_, scratch_ + kept_);
  require<OutOfMemory>(peak_ <= bytes_, "a step needs {} bytes of activations, and {} are reserved",
                       peak_, bytes_);
}

Matrix Step::weight_after(const Matrix& weight) {
  if (context_.weight_order == nullptr) return {};
  WeightOrder& order = *context_.weight_order;
  order.try_emplace(std::exchange(last_weight_, weight.data), weight);
  const auto next = order.find(weight.data);
  return next != order.end() ? next->second : Matrix{};
}

void Step::all_reduce(const Matrix& values) {
  communicate("all_reduce", values.bytes(),
              [&](Stream& stream) { context_.ranks.all_reduce(values, stream); });
}

void Step::all_gather(const Matrix& parts) {
  const std::int64_t bytes = parts.rows * parts.stride * size_of(parts.dtype);
  communicate("all_gather", bytes, [&](Stream& stream) {
    context_.ranks.all_gather(parts.data, bytes / context_.ranks.size(), stream);
  });
}

Matrix Step::scratch(std::int64_t rows, std::int64_t cols, DType dtype) {
  Matrix matrix = aligned_shape(rows, cols, dtype);
  matrix.data = arena_.push_scratch(rows * matrix.stride * size_of(dtype));
  return matrix;
}

Matrix Step::keep(std::int64_t rows, std::int64_t cols, DType dtype) {
  Matrix matrix = aligned_shape(rows, cols, dtype);
  matrix.data = arena_.push_kept(rows * matrix.stride * size_of(dtype));
  return matrix;
}

}  // namespace tokenmill
