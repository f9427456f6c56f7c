#pragma once

#include <cstring>

#include "device/stream.h"
#include "kernels/common/weight.h"

// Where the values of a `Q4Weight` lie. Only the ops of this folder depend on it.
//
// An expert's outputs are padded to a multiple of 16, and cut into two halves. A strip has 8
// outputs of the first half and the same 8 of the second, so a gate's row lies with its up row. Its
// 16 slots take the halves in turn. A strip is a run of chunks, each for 128 inputs:
//
//   scales [groups, 16 slots]
//   zeros  [groups, 16 slots], a byte each, if the format has them
//   two blocks of codes for 64 inputs each; the last chunk has one if that is enough
//
// On a GPU a block is [32 lanes, 4] words, and a word is a lane's part of the 16 x 16 left operand
// of mma.m16n8k16 or wgmma. Its nibbles i and i + 4 make register 0, 2, 1 and 3 for i from 0 to 3.
// On the CPU a block is [8, 16 slots] words, and a word has 8 consecutive inputs, lowest first.

namespace tokenmill {

// The group on the device for integers whose stored groups have `stored_group` inputs, or the whole
// row for 0, on a rank that holds the inputs from `first_input` on. Below 32 no kernel takes it.
int q4_integer_group(std::int64_t stored_group, std::int64_t first_input);

// Throws unless kernels take this format and shape.
void validate(const Q4Weight& weight, const char* op);

namespace q4 {

constexpr int kStripRows = 16;
constexpr int kHalfRows = kStripRows / 2;
constexpr int kRunInputs = 16;  // the codes of a row that are packed at a time
constexpr int kBlockInputs = 64;
constexpr int kBlockBytes = kStripRows * kBlockInputs / 2;
constexpr int kChunkInputs = 2 * kBlockInputs;
constexpr int kSymmetricZero = 8;
constexpr int kLargestExponent = 192;  // of MXFP4's scales, which stands for 2^65

struct Layout {
  Layout() = default;
  TM_PORTABLE explicit Layout(const Q4Weight& weight)
      : strips(static_cast<int>(ceil_div(weight.outputs, kStripRows))),
        blocks(static_cast<int>(ceil_div(weight.inputs, kBlockInputs))),
        chunks(ceil_div(blocks, 2)),
        groups(kChunkInputs / weight.format.group),
        zeros_at(groups * kStripRows * size_of(weight.format.scales)),
        codes_at(zeros_at + (weight.format.zeros ? groups * kStripRows : 0)),
        chunk_bytes(codes_at + 2 * kBlockBytes),
        strip_bytes(chunks * codes_at + blocks * kBlockBytes) {}

  TM_PORTABLE int half() const { return strips * kHalfRows; }

  int strips = 0;  // of an expert
  int blocks = 0;  // these two of a strip
  int chunks = 0;
  int groups = 0;  // the rest of a chunk
  int zeros_at = 0;
  int codes_at = 0;
  int chunk_bytes = 0;
  int strip_bytes = 0;
};

// One output of a weight. `row` counts the outputs of all experts.
class Row {
 public:
  TM_PORTABLE Row(const Q4Weight& weight, const Layout& layout, std::int64_t row)
      : layout_(layout), scale_size_(size_of(weight.format.scales)) {
    const auto outputs = static_cast<int>(weight.outputs);
    const int expert = static_cast<int>(row) / outputs;
    const int output = static_cast<int>(row) - expert * outputs;
    const int second = output >= layout.half() ? 1 : 0;
    const int place = output - second * layout.half();
    strip_ = weight.data +
             (std::int64_t{expert} * layout.strips + place / kHalfRows) * layout.strip_bytes;
    slot_ = place % kHalfRows * 2 + second;
    order_ = weight.order != nullptr ? weight.order + expert * weight.inputs : nullptr;
  }

  TM_PORTABLE const std::int32_t* order() const { return order_; }
  TM_PORTABLE std::byte* scale(int group) const {
    return chunk(group / layout_.groups) + in_chunk(group) * scale_size_;
  }
  TM_PORTABLE std::byte* zero(int group) const {
    return chunk(group / layout_.groups) + layout_.zeros_at + in_chunk(group);
  }

  // The codes of inputs 16 * run and the 15 after it, lowest first.
  template <DeviceKind kDevice>
  TM_PORTABLE std::uint64_t codes(int run) const {
    const std::byte* at = first_byte<kDevice>(run);
    if constexpr (kDevice == DeviceKind::kCpu) {
      std::uint32_t words[2];
      std::memcpy(&words[0], at, 4);
      std::memcpy(&words[1], at + 4 * kStripRows, 4);
      return words[0] | std::uint64_t{words[1]} << 32;
    } else {
      std::uint64_t codes = 0;
      for (int i = 0; i < 8; ++i) {
        const auto pair = static_cast<std::uint64_t>(at[i / 2 * 16 + i % 2 * 2]);
        codes |= ((pair & 15) | pair >> 4 << 32) << 4 * i;
      }
      return codes;
    }
  }

  // No byte is shared with another row or run.
  template <DeviceKind kDevice>
  TM_PORTABLE void set_codes(int run, std::uint64_t codes) const {
    std::byte* at = first_byte<kDevice>(run);
    const std::uint32_t words[2] = {static_cast<std::uint32_t>(codes),
                                    static_cast<std::uint32_t>(codes >> 32)};
    if constexpr (kDevice == DeviceKind::kCpu) {
      std::memcpy(at, &words[0], 4);
      std::memcpy(at + 4 * kStripRows, &words[1], 4);
    } else {
      for (int i = 0; i < 8; ++i) {
        at[i / 2 * 16 + i % 2 * 2] =
            static_cast<std::byte>((words[0] >> 4 * i & 15) | (words[1] >> 4 * i & 15) << 4);
      }
    }
  }

 private:
  TM_PORTABLE std::byte* chunk(int index) const { return strip_ + index * layout_.chunk_bytes; }
  TM_PORTABLE int in_chunk(int group) const { return group % layout_.groups * kStripRows + slot_; }
  template <DeviceKind kDevice>
  TM_PORTABLE std::byte* first_byte(int run) const {
    std::byte* block = chunk(run / 8) + layout_.codes_at + run / 4 % 2 * kBlockBytes;
    if (kDevice == DeviceKind::kCpu) return block + run % 4 * 8 * kStripRows + 4 * slot_;
    return block + slot_ / 2 * 64 + run % 4 * 4 + slot_ % 2;
  }

  const Layout& layout_;
  int scale_size_;
  std::byte* strip_;
  int slot_;
  const std::int32_t* order_;
};

}  // namespace q4

inline std::int64_t q4_bytes(const Q4Weight& weight) {
  const q4::Layout layout(weight);
  return std::int64_t{weight.experts} * layout.strips * layout.strip_bytes;
}

}  // namespace tokenmill
