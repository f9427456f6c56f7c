#include "kernels/q4/host_rows.h"

#include <algorithm>

#include "kernels/q4/repack_items.h"

namespace tokenmill::q4 {
namespace {

template <DeviceKind kDevice>
struct FetchedValues {
  static constexpr DeviceKind kKind = kDevice;

  static float load(const void* at, DType dtype) {
    float value = 0;
    widen(at, dtype, &value, 1);
    return value;
  }
  static void store(float value, void* at, DType /*dtype*/) { *static_cast<float*>(at) = value; }
};

}  // namespace

HostRows::HostRows(const Q4Weight& weight, std::int64_t first, std::int64_t count, Stream& stream)
    : weight_(weight),
      layout_(weight),
      device_(stream.kind()),
      first_output_(first % weight.outputs),
      first_strip_(static_cast<int>(first_output_ / kHalfRows % layout_.strips)) {
  const std::int64_t expert = first / weight.outputs;
  const std::int64_t bytes = layout_.strip_bytes;
  const std::int64_t strips = std::min<std::int64_t>(
      ceil_div(first_output_ % kHalfRows + count, kHalfRows), layout_.strips);
  const std::int64_t before_end = std::min<std::int64_t>(strips, layout_.strips - first_strip_);
  const std::byte* own = weight.data + expert * layout_.strips * bytes;
  strips_.resize(strips * bytes);
  stream.copy(strips_.data(), own + first_strip_ * bytes, before_end * bytes);
  stream.copy(strips_.data() + before_end * bytes, own, (strips - before_end) * bytes);
  if (weight.output_scales != nullptr) {
    output_scales_.resize(count);
    stream.copy(output_scales_.data(), weight.output_scales + first, count * 4);
  }
  if (weight.order != nullptr) {
    order_.resize(weight.inputs);
    stream.copy(order_.data(), weight.order + expert * weight.inputs, weight.inputs * 4);
  }
  stream.synchronize();
}

// The row's strip is taken as a weight of 16 outputs.
void HostRows::load(std::int64_t index, float* values) const {
  const std::int64_t output = first_output_ + index;
  const std::int64_t strip = (output / kHalfRows - first_strip_) % layout_.strips;
  const DequantiseQ4 op{.in = {.format = weight_.format,
                               .outputs = kStripRows,
                               .inputs = weight_.inputs,
                               .data = &strips_[strip * layout_.strip_bytes],
                               .output_scales = output_scales_.data(),
                               .order = order_.empty() ? nullptr : order_.data()},
                        .first_row = index,
                        .out = {values, DType::kF32, 1, weight_.inputs}};
  const Layout layout(op.in);
  const Row row(op.in, layout, output / layout_.half() * kHalfRows + output % kHalfRows);
  for (int run = 0; run < run_count(op.in); ++run) {
    device_ == DeviceKind::kCpu ? run_item<FetchedValues<DeviceKind::kCpu>>(op, row, index, run)
                                : run_item<FetchedValues<DeviceKind::kCuda>>(op, row, index, run);
  }
}

}  // namespace tokenmill::q4
