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
  static constexpr int kChunkWords = kChunkInputs / 8;
  static constexpr int kLineBytes = 4 * kStripRows;  // a word of each of a strip's rows
  static constexpr int kSquares = kMostRows / 8;
  using Words = std::uint32_t[kMostRows];  // for each row, the codes of 8 inputs
  using Four = std::uint32_t __attribute__((vector_size(16)));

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
            to[r][chunk + place] = from[r].zero_point(group, offset);
          }
        });
    return true;
  }

  // It goes a chunk at a time. Neither side is contiguous for longer, so it prefetches the next.
  bool codes() const {
    const StoredQ4& from = op_.from;
    const std::int32_t* order = rows_.front().order();
    const std::int64_t offset = op_.first_input - from.first_input;
    const bool awq = from.packing == Q4Packing::kAwqOutputs && from.transposed &&
                     op_.output_step == 1 && output_ % 8 == 0 && order == nullptr;
    if (!awq && from.packing != Q4Packing::kInputs) return false;
    if (offset % 8 != 0 || from.inputs % 8 != 0 || order != rows_.back().order()) return false;
    const bool staged = from.transposed || order != nullptr;
    std::byte* to[kMostRows];
    std::int64_t sources[kMostRows];  // of each row's word, in bytes from the first row's
    for (int r = 0; r < count_; ++r) {
      const std::int64_t output = (first_row_ + r) % op_.to.outputs;
      const std::int64_t slot = output % kHalfRows * 2 + output / layout_.half();
      to[r] = rows_[r].scale(0) + layout_.codes_at + slot * (4 - size_of(op_.to.format.scales));
      sources[r] = !staged ? r * op_.output_step * from.stride
                   : awq   ? 4 * ((r % 8 / 2 + r % 2 * 4) * kSquares + r / 8)
                           : 4 * r;
    }
    const std::int64_t first = order != nullptr ? 0 : std::max<std::int64_t>(-offset, 0);
    const std::int64_t end =
        order != nullptr ? op_.to.inputs : std::min(op_.to.inputs, from.inputs - offset);
    const std::vector<std::uint32_t> stored =
        order != nullptr ? all_words() : std::vector<std::uint32_t>();
    Words words[kChunkWords] = {};
    for (std::int64_t column = first; column < end;) {
      const std::int64_t stop = std::min(end, round_up(column + 1, kChunkInputs));
      const auto count = static_cast<int>(ceil_div(stop - column, 8));
      const std::int64_t place =
          column / kChunkInputs * layout_.chunk_bytes + column % kChunkInputs / 8 * kLineBytes;
      const std::int64_t input = offset + column;
      for (int w = 0; staged && w < count; ++w) {
        if (order == nullptr) {
          awq ? transpose_awq_words(input + 8 * w, words[w]) : copy_words(input + 8 * w, words[w]);
          continue;
        }
        const std::uint32_t found =
            gather_words(stored.data(), order + column + 8 * w, offset, words[w]);
        for (int r = 0; found != ~0U && r < count_; ++r) {
          words[w][r] |= load<std::uint32_t>(to[r] + place + w * kLineBytes) & ~found;
        }
      }
      if (staged) {
        store_words<sizeof(Words)>(reinterpret_cast<std::byte*>(words), sources, to, place, count);
      } else {
        store_words<4>(data_ + output_ * from.stride + input / 2, sources, to, place, count);
      }
      column = stop;
    }
    return true;
  }

  // `count` words of each row, which lie `kStep` bytes apart from `from + sources[r]` on.
  template <int kStep>
  void store_words(const std::byte* from, const std::int64_t* sources, std::byte* const* to,
                   std::int64_t place, int count) const {
    for (int r = 0, rows = count_, chunk_bytes = layout_.chunk_bytes; r < rows; ++r) {
      const std::byte* source = from + sources[r];
      std::byte* target = to[r] + place;
      const std::byte* next = target + chunk_bytes + r % kHalfRows * 2 * kLineBytes;
      __builtin_prefetch(next, 1, 2);
      __builtin_prefetch(next + kLineBytes, 1, 2);
      if (kStep == 4) __builtin_prefetch(source + 8 * kChunkWords, 0, 2);
      int w = 0;
      for (; w + 8 <= count; w += 8) {  // Loads between the stores would wait for them.
        std::uint32_t eight[8];
        TM_UNROLL for (int i = 0; i < 8; ++i) eight[i] =
            load<std::uint32_t>(source + (w + i) * kStep);
        TM_UNROLL for (int i = 0; i < 8; ++i)
            std::memcpy(target + (w + i) * kLineBytes, &eight[i], 4);
      }
      for (; w < count; ++w) std::memcpy(target + w * kLineBytes, source + w * kStep, 4);
    }
  }

  // The stored words that hold `input`.
  void copy_words(std::int64_t input, std::uint32_t* words) const {
    const StoredQ4& from = op_.from;
    const std::int64_t output_bytes = from.transposed ? 4 : from.stride;
    const std::int64_t step = op_.output_step * output_bytes;
    const std::byte* first =
        data_ + output_ * output_bytes + input / 8 * (from.transposed ? from.stride : 4);
    if (step == 4) {
      for (int line = 0; line < count_ * 4; line += kLineBytes) {
        __builtin_prefetch(first + kChunkWords * from.stride + line, 0, 2);
      }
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

  // Transposes squares of 8 x 8 nibbles, by swapping the corners of ever smaller ones. The result
  // is [stored nibble, square].
  void transpose_awq_words(std::int64_t input, Words& words) const {
    std::int64_t stride = op_.from.stride;
    const std::byte* first = data_ + input * stride + output_ / 2;
    for (int i = 0; i < 8; ++i) __builtin_prefetch(first + (kChunkInputs + i) * stride, 0, 2);
    if (count_ < kMostRows) {  // whole vectors might pass the rectangle's end
      for (int i = 0; i < 8; ++i) {
        std::memcpy(words + i * kSquares, first + i * stride, 4 * ceil_div(count_, 8));
      }
      first = reinterpret_cast<const std::byte*>(words);
      stride = 4 * kSquares;
    }
    for (int square = 0; square < kSquares; square += 4) {
      Four lines[8];
      TM_UNROLL for (int i = 0; i < 8; ++i) lines[i] = load<Four>(first + i * stride + 4 * square);
      swap_corners<4, 0x0000ffff>(lines);
      swap_corners<2, 0x00ff00ff>(lines);
      swap_corners<1, 0x0f0f0f0f>(lines);
      TM_UNROLL for (int i = 0; i < 8; ++i) {
        std::memcpy(words + i * kSquares + square, &lines[i], sizeof(Four));
      }
    }
  }

  template <int kSide, std::uint32_t kLow>
  [[gnu::always_inline]] static void swap_corners(Four (&lines)[8]) {
    TM_UNROLL for (int pair = 0; pair < 4; ++pair) {
      const int i = pair / kSide * 2 * kSide + pair % kSide;
      const Four change = (lines[i] >> 4 * kSide ^ lines[i + kSide]) & kLow;
      lines[i + kSide] ^= change;
      lines[i] ^= change << 4 * kSide;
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
