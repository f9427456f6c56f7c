#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/common/cpu/simd_generic.h"
#include "kernels/q4/repack_items.h"

// `RepackQ4` for many rows at a time, which is what keeps loading near the speed of a read. It
// does what `run_item` would, or returns false and does nothing.

namespace tokenmill::q4 {

class RowsRepack {
 public:
  static constexpr int kMostRows = 128;

  // `rows` are the weight's from `first_row` on.
  RowsRepack(const RepackQ4& op, const Layout& layout, std::int64_t first_row,
             std::span<const Row> rows)
      : op_(op),
        layout_(layout),
        rows_(rows),
        count_(static_cast<int>(rows.size())),
        first_row_(first_row),
        output_(op.first_output + (first_row - op.first_row) * op.output_step -
                op.from.first_output),
        data_(static_cast<const std::byte*>(op.from.data)) {}

  bool run() const {
    if (op_.plane == Q4Plane::kCodes) return codes();
    if (op_.plane == Q4Plane::kZeros) return zeros();
    if (op_.to.format.codes != Q4Codes::kInteger) {
      const bool exponents = op_.to.format.codes == Q4Codes::kMxFp4;
      return scales<std::uint8_t>(exponents ? 255 : 127, kLargestExponent);
    }
    const bool as_stored = op_.from.dtype == op_.to.format.scales && size_of(op_.from.dtype) == 2;
    return as_stored && scales<std::uint16_t>(0xffff, 0xffff);
  }

 private:
  using Words = std::uint32_t[kMostRows + 8];  // for each row, the codes of 8 inputs

  template <class T>
  static T load(const void* at) {
    T value;
    std::memcpy(&value, at, sizeof(T));
    return value;
  }

  // Calls `copy(stored group, chunk's offset, place in the chunk)` for the rectangle's groups.
  template <class Copy>
  void for_groups(const Copy& copy) const {
    const int size = op_.to.format.group;
    for (int column = 0; column * std::int64_t{size} < op_.to.inputs; ++column) {
      const std::int64_t group = stored_group_of(op_, column) - op_.from.first_input;
      if (group < 0 || group >= op_.from.inputs) continue;
      copy(group, column / layout_.groups * layout_.chunk_bytes,
           column % layout_.groups * kStripRows);
    }
  }

  template <class T>
  bool scales(T mask, T most) const {
    constexpr auto kSize = std::int64_t{sizeof(T)};
    std::byte* to[kMostRows];
    for (int r = 0; r < count_; ++r) to[r] = rows_[r].scale(0);
    const std::int64_t output_bytes = op_.from.transposed ? kSize : op_.from.stride;
    const std::int64_t step = op_.output_step * output_bytes;
    for_groups([&, count = count_](std::int64_t group, int chunk, int place) {
      const std::byte* from =
          data_ + output_ * output_bytes + group * (op_.from.transposed ? op_.from.stride : kSize);
      for (int r = 0; r < count; ++r) {
        const T scale = std::min<T>(load<T>(from + r * step) & mask, most);
        std::memcpy(to[r] + chunk + place * kSize, &scale, kSize);
      }
    });
    return true;
  }

  bool zeros() const {
    std::byte* to[kMostRows];
    std::vector<StoredNibbles> from;
    from.reserve(count_);
    for (int r = 0; r < count_; ++r) {
      to[r] = rows_[r].zero(0);
      from.emplace_back(op_.from, output_ + std::int64_t{r} * op_.output_step);
    }
    for_groups(
        [&, count = count_, offset = op_.zero_offset](std::int64_t group, int chunk, int place) {
          for (int r = 0; r < count; ++r) {
            to[r][chunk + place] = static_cast<std::byte>((from[r].at(group) + offset) & 15);
          }
        });
    return true;
  }

  bool codes() const {
    const StoredQ4& from = op_.from;
    const std::int32_t* order = rows_.front().order();
    const std::int64_t offset = op_.first_input - from.first_input;
    const bool awq = from.packing == Q4Packing::kAwqOutputs && from.transposed &&
                     op_.output_step == 1 && order == nullptr;
    if (!awq && from.packing != Q4Packing::kInputs) return false;
    if (offset % 8 != 0 || from.inputs % 8 != 0 || order != rows_.back().order()) return false;
    std::byte* to[kMostRows];
    for (int r = 0; r < count_; ++r) {
      const std::int64_t output = (first_row_ + r) % op_.to.outputs;
      const std::int64_t slot = output % kHalfRows * 2 + output / layout_.half();
      to[r] = rows_[r].scale(0) + layout_.codes_at + slot * (4 - size_of(op_.to.format.scales));
    }
    const std::int64_t first = order != nullptr ? 0 : std::max<std::int64_t>(-offset, 0);
    const std::int64_t end =
        order != nullptr ? op_.to.inputs : std::min(op_.to.inputs, from.inputs - offset);
    const int count = count_;
    const std::vector<std::uint32_t> stored =
        order != nullptr ? all_words() : std::vector<std::uint32_t>();
    Words words;
    for (std::int64_t column = first; column < end; column += 8) {
      std::uint32_t found = ~0U;
      if (order != nullptr) {
        found = gather_words(stored.data(), order + column, offset, words);
      } else {
        awq ? transpose_awq_words(offset + column, words) : copy_words(offset + column, words);
      }
      const std::int64_t place =
          column / kChunkInputs * layout_.chunk_bytes + column % kChunkInputs / 8 * 4 * kStripRows;
      for (int r = 0; found != ~0U && r < count; ++r) {
        words[r] |= load<std::uint32_t>(to[r] + place) & ~found;
      }
      for (int r = 0; r < count; ++r) std::memcpy(to[r] + place, &words[r], 4);
    }
    return true;
  }

  // The stored words that hold `input`.
  void copy_words(std::int64_t input, std::uint32_t* words) const {
    const StoredQ4& from = op_.from;
    const std::int64_t output_bytes = from.transposed ? 4 : from.stride;
    const std::int64_t step = op_.output_step * output_bytes;
    const std::byte* first =
        data_ + output_ * output_bytes + input / 8 * (from.transposed ? from.stride : 4);
    if (step == 4) {
      std::memcpy(words, first, count_ * step);
      return;
    }
    for (int r = 0, count = count_; r < count; ++r)
      words[r] = load<std::uint32_t>(first + r * step);
  }

  // [inputs / 8, kMostRows]. Each is read 8 times, and the file's stride would evict it in between.
  std::vector<std::uint32_t> all_words() const {
    std::vector<std::uint32_t> words(op_.from.inputs / 8 * kMostRows);
    for (std::int64_t i = 0; i < op_.from.inputs / 8; ++i) copy_words(8 * i, &words[i * kMostRows]);
    return words;
  }

  // `stored` is from `all_words`. Returns the bits that the rectangle had.
  std::uint32_t gather_words(const std::uint32_t* stored, const std::int32_t* order,
                             std::int64_t offset, Words& words) const {
    std::uint32_t found = 0;
    const std::uint32_t* from[8];
    unsigned shifts[8];
    for (int i = 0; i < 8; ++i) {
      const std::int64_t input = offset + order[i];
      const bool held = order[i] >= 0 && input >= 0 && input < op_.from.inputs;
      if (held) found |= 15U << 4 * i;
      from[i] = stored + (held ? input / 8 * kMostRows : 0);
      shifts[i] = static_cast<unsigned>(input & 7) * 4;
    }
    using Four = std::uint32_t __attribute__((vector_size(16)));
    for (int r = 0; r < kMostRows; r += 4) {
      Four four{};
      TM_UNROLL for (int i = 0; i < 8; ++i) {
        four |= (load<Four>(from[i] + r) >> shifts[i] & 15) << 4 * i;
      }
      four &= found;
      std::memcpy(words + r, &four, sizeof(four));
    }
    return found;
  }

  // Transposes squares of 8 x 8 nibbles, by swapping the corners of ever smaller ones.
  void transpose_awq_words(std::int64_t input, Words& words) const {
    constexpr int kSquares = kMostRows / 8;
    if (output_ % 8 != 0) {
      for (int r = 0; r < count_; ++r) words[r] = StoredNibbles(op_.from, output_ + r).word(input);
      return;
    }
    std::uint32_t lines[8][kSquares] = {};
    for (int i = 0; i < 8; ++i) {
      const std::byte* line = data_ + (input + i) * op_.from.stride + output_ / 2;
      count_ == kMostRows
          ? std::memcpy(lines[i], line, sizeof(lines[i]))
          : std::memcpy(lines[i], line, ceil_div(count_, 8) * sizeof(std::uint32_t));
    }
    swap_corners<4, 0x0000ffff>(lines);
    swap_corners<2, 0x00ff00ff>(lines);
    swap_corners<1, 0x0f0f0f0f>(lines);
    for (int square = 0; square < kSquares; ++square) {
      for (int i = 0; i < 8; ++i) words[square * 8 + i] = lines[i / 2 + i % 2 * 4][square];
    }
  }

  template <int kSide, std::uint32_t kLow>
  static void swap_corners(std::uint32_t (&lines)[8][kMostRows / 8]) {
    for (int pair = 0; pair < 4; ++pair) {
      const int i = pair / kSide * 2 * kSide + pair % kSide;
      for (int square = 0; square < kMostRows / 8; ++square) {
        const std::uint32_t change =
            (lines[i][square] >> 4 * kSide ^ lines[i + kSide][square]) & kLow;
        lines[i + kSide][square] ^= change;
        lines[i][square] ^= change << 4 * kSide;
      }
    }
  }

  const RepackQ4& op_;
  const Layout& layout_;
  std::span<const Row> rows_;
  int count_;
  std::int64_t first_row_;
  std::int64_t output_;  // the first row's, in the rectangle
  const std::byte* data_;
};

}  // namespace tokenmill::q4
