#include "lora/fetched_rows.h"

#include "kernels/common/cpu/rows.h"

namespace tokenmill {

FetchedRows::FetchedRows(const Weight& whole, std::int64_t first, std::int64_t count,
                         Stream& stream)
    : weight_(whole.operand()), first_(first) {
  if (whole.format.q4.present()) {
    packed_.emplace(whole.q4, first, count, stream);
    return;
  }
  const Operand weight = weight_;
  values_.resize(count * weight.values.stride * size_of(weight.values.dtype));
  stream.copy(values_.data(), weight.values.at(first), std::ssize(values_));
  weight_.values.data = values_.data();
  if (weight.scaling != Scaling::kNone) {
    const std::int64_t start = scale_index(weight, first, 0);
    scales_.resize(scale_index(weight, first + count - 1, weight.values.cols - 1) + 1 - start);
    stream.copy(scales_.data(), weight.scales + start, std::ssize(scales_) * size_of(DType::kF32));
    weight_.scales = scales_.data();
  }
  stream.synchronize();
}

void FetchedRows::load(std::int64_t index, float* values) const {
  if (packed_) return packed_->load(index, values);
  Operand row{weight_.values.row_range(index, 1), weight_.scaling};
  if (row.scaling != Scaling::kNone) {
    row.scales = weight_.scales +
                 (scale_index(weight_, first_ + index, 0) - scale_index(weight_, first_, 0));
  }
  load_row(row, 0, values);
}

}  // namespace tokenmill
