#pragma once

#include <cmath>

#include "kernels/q4/repack.h"

// The work of repack.h's ops on either device. An item is a run of codes or a group of one row.
// `Device` has a `kKind`, and converts single values with `load(at, dtype)` and
// `store(value, at, dtype)`.

namespace tokenmill::q4 {

struct Items {
  std::int64_t first_row;
  std::int64_t rows;
  int columns;
};

TM_PORTABLE int run_count(const Q4Weight& weight) {
  return static_cast<int>(ceil_div(weight.inputs, kRunInputs));
}

// Only the rows that the rectangle has.
inline Items items_of(const RepackQ4& op) {
  const auto rows_before = [&](std::int64_t output) {
    const std::int64_t distance = output > op.first_output ? output - op.first_output : 0;
    const std::int64_t rows = ceil_div(distance, op.output_step);
    return rows < op.rows ? rows : op.rows;
  };
  const std::int64_t skipped = rows_before(op.from.first_output);
  return {op.first_row + skipped, rows_before(op.from.first_output + op.from.outputs) - skipped,
          op.plane == Q4Plane::kCodes
              ? run_count(op.to)
              : static_cast<int>(ceil_div(op.to.inputs, op.to.format.group))};
}
inline Items items_of(const FillQ4& op) { return {op.first_row, op.rows, run_count(op.out)}; }
inline Items items_of(const DequantiseQ4& op) {
  return {op.first_row, op.out.rows, run_count(op.in)};
}

TM_PORTABLE const Q4Weight& weight_of(const RepackQ4& op) { return op.to; }
TM_PORTABLE const Q4Weight& weight_of(const FillQ4& op) { return op.out; }
TM_PORTABLE const Q4Weight& weight_of(const DequantiseQ4& op) { return op.in; }

// The nibbles of one output of a stored rectangle.
class StoredNibbles {
 public:
  TM_PORTABLE StoredNibbles(const StoredQ4& from, std::int64_t output)
      : bytes_(static_cast<const std::uint8_t*>(from.data)),
        along_inputs_(from.packing == Q4Packing::kInputs),
        step_(from.transposed ? from.stride : 4) {
    const std::int64_t output_step = from.transposed ? 4 : from.stride;
    if (along_inputs_) {
      bytes_ += output * output_step;
      return;
    }
    const auto place = static_cast<int>(output % 8);
    shift_ = 4 * (from.packing == Q4Packing::kAwqOutputs ? place / 2 + place % 2 * 4 : place);
    bytes_ += output / 8 * output_step;
  }

  TM_PORTABLE unsigned at(std::uint64_t input) const {
    if (!along_inputs_) return bytes_[input * step_ + shift_ / 8] >> shift_ % 8 & 15;
    return bytes_[input / 8 * step_ + input % 8 / 2] >> input % 2 * 4 & 15;
  }

  // Zero points are packed along the outputs. GPTQModel takes `RepackQ4::zero_offset` from whole
  // words, where a 0 borrows from its neighbour, so it is added back with a carry.
  TM_PORTABLE std::byte zero_point(std::uint64_t group, int offset) const {
    std::uint32_t word = 0;
    std::memcpy(&word, bytes_ + group * step_, 4);
    return static_cast<std::byte>((word + 0x11111111U * offset) >> shift_ & 15);
  }

  // Of 8 inputs.
  TM_PORTABLE std::uint32_t word(std::uint64_t first) const {
    std::uint32_t word = 0;
    if (along_inputs_ && first % 8 == 0) {
      std::memcpy(&word, bytes_ + first / 8 * step_, 4);
    } else {
      for (int i = 0; i < 8; ++i) word |= at(first + i) << 4 * i;
    }
    return word;
  }

 private:
  const std::uint8_t* bytes_;
  bool along_inputs_;
  std::int64_t step_;  // from word to word along the inputs
  int shift_ = 0;
};

template <class Device>
TM_PORTABLE void repack_codes(const RepackQ4& op, const Row& to, std::int64_t output, int run) {
  const StoredNibbles from(op.from, output);
  const std::int64_t offset = op.first_input - op.from.first_input;
  const int first = run * kRunInputs;
  if (to.order() == nullptr) {
    const std::int64_t input = offset + first;
    if (input + kRunInputs <= 0 || input >= op.from.inputs) return;
    if (input >= 0 && input + kRunInputs <= op.from.inputs && first + kRunInputs <= op.to.inputs) {
      const std::uint64_t codes = from.word(input) | std::uint64_t{from.word(input + 8)} << 32;
      return to.set_codes<Device::kKind>(run, codes);
    }
  }
  std::uint64_t codes = to.codes<Device::kKind>(run);
  for (int i = 0; i < kRunInputs && first + i < op.to.inputs; ++i) {
    const int own = to.order() != nullptr ? to.order()[first + i] : first + i;
    const std::int64_t input = offset + own;
    if (own < 0 || input < 0 || input >= op.from.inputs) continue;
    codes = (codes & ~(15ULL << 4 * i)) | std::uint64_t{from.at(input)} << 4 * i;
  }
  to.set_codes<Device::kKind>(run, codes);
}

TM_PORTABLE std::int64_t stored_group_of(const RepackQ4& op, int group) {
  if (op.groups != nullptr) return op.groups[group];
  return op.stored_group > 0 ? (op.first_input + group * op.to.format.group) / op.stored_group : 0;
}

template <class Device>
TM_PORTABLE void run_item(const RepackQ4& op, const Row& to, std::int64_t row, int column) {
  const StoredQ4& from = op.from;
  const Q4Format& format = op.to.format;
  const std::int64_t output =
      op.first_output + (row - op.first_row) * op.output_step - from.first_output;
  if (op.plane == Q4Plane::kCodes) return repack_codes<Device>(op, to, output, column);
  const std::int64_t group = stored_group_of(op, column) - from.first_input;
  if (group < 0 || group >= from.inputs) return;
  if (op.plane == Q4Plane::kZeros) {
    *to.zero(column) = StoredNibbles(from, output).zero_point(group, op.zero_offset);
    return;
  }
  const std::byte* scale = static_cast<const std::byte*>(from.data) +
                           (from.transposed ? group : output) * from.stride +
                           (from.transposed ? output : group) * size_of(from.dtype);
  if (format.codes == Q4Codes::kInteger) {
    return Device::store(Device::load(scale, from.dtype), to.scale(column), format.scales);
  }
  // No quantiser writes a negative E4M3 scale or a larger exponent, and kernels rely on that.
  const auto byte = static_cast<int>(*scale);
  const int exponent = byte < kLargestExponent ? byte : kLargestExponent;
  *to.scale(column) =
      static_cast<std::byte>(format.codes == Q4Codes::kNvFp4 ? byte & 127 : exponent);
}

template <class Device>
TM_PORTABLE void run_item(const FillQ4& op, const Row& to, std::int64_t row, int run) {
  const Q4Format& format = op.out.format;
  const std::uint64_t key = mix_bits(op.seed) + (static_cast<std::uint64_t>(row) << 24);
  std::uint64_t codes = mix_bits(key + run);
  if (format.codes == Q4Codes::kInteger) {  // 0 becomes 8, which leaves them even about that
    constexpr std::uint64_t kTops = 0x8888888888888888;
    codes |= ~(((codes & ~kTops) + ~kTops) | codes) & kTops;
  }
  to.set_codes<Device::kKind>(run, codes);
  if (run * kRunInputs % format.group != 0) return;
  const int group = run * kRunInputs / format.group;
  const float unit = static_cast<float>(mix_bits(~key - run) >> 40) / (1 << 24);
  constexpr float kIntegerDeviation = 4.183F;
  constexpr float kFp4Deviation = 2.926F;
  if (format.zeros) *to.zero(group) = std::byte{kSymmetricZero};
  if (format.codes == Q4Codes::kMxFp4) {
    // The two nearest powers of two, mixed so that the mean square is right.
    int exponent = 0;
    const float fraction = 2 * frexpf(op.deviation / kFp4Deviation, &exponent);
    const int biased = 126 + exponent + (3 * unit < fraction * fraction - 1 ? 1 : 0);
    *to.scale(group) = static_cast<std::byte>(op.deviation > 0 ? biased : 0);
    return;
  }
  const float codes_deviation = format.codes == Q4Codes::kInteger
                                    ? kIntegerDeviation
                                    : kFp4Deviation * FillQ4::kDummyOutputScale;
  Device::store(op.deviation / codes_deviation * (0.75F + unit / 2), to.scale(group),
                format.scales);
}

TM_PORTABLE float fp4_value(int code) {
  constexpr unsigned kDoubled = 0xc8643210;
  return static_cast<float>(kDoubled >> 4 * (code & 7) & 15) * (code < 8 ? 0.5F : -0.5F);
}

template <class Device>
TM_PORTABLE void run_item(const DequantiseQ4& op, const Row& from, std::int64_t row, int run) {
  const Q4Format& format = op.in.format;
  const int first = run * kRunInputs;
  const int group = first / format.group;
  const float scale = format.codes == Q4Codes::kMxFp4
                          ? ldexpf(1, static_cast<int>(*from.scale(group)) - 127)
                          : Device::load(from.scale(group), format.scales);
  const float output_scale = format.codes == Q4Codes::kNvFp4 ? op.in.output_scales[row] : 1;
  const int zero = format.zeros ? static_cast<int>(*from.zero(group)) : kSymmetricZero;
  const std::uint64_t codes = from.codes<Device::kKind>(run);
  for (int i = 0; i < kRunInputs && first + i < op.in.inputs; ++i) {
    const int col = from.order() != nullptr ? from.order()[first + i] : first + i;
    if (col < 0) continue;
    const auto code = static_cast<int>(codes >> 4 * i & 15);
    const float value =
        format.codes == Q4Codes::kInteger ? static_cast<float>(code - zero) : fp4_value(code);
    Device::store(value * scale * output_scale, op.out.at(row - op.first_row, col), op.out.dtype);
  }
}

}  // namespace tokenmill::q4
