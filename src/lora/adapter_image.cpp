#include "lora/adapter_image.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/random.h"
#include "kernels/common/cpu/rows.h"
#include "kernels/lora/token_rows.h"
#include "lora/dora.h"
#include "lora/fetched_rows.h"

namespace tokenmill {
namespace {

// The key is secret, so no one can make two adapters collide.
std::string digest_of_image(const AdapterImage& image) {
  static const std::array<std::uint64_t, 2> kKey{random_bits(), random_bits()};
  std::array<std::uint64_t, 2> lanes = kKey;
  const auto add = [&](std::uint64_t word) {
    lanes = {mix_bits(lanes[0] ^ word), mix_bits(lanes[1] + word)};
  };
  for (const AdapterImage::Entry& one : image.entries) {
    add(std::uint64_t{std::bit_cast<std::uint32_t>(one.entry.scale)} << 32 | one.entry.gains);
    add(static_cast<std::uint64_t>(one.target) << 32 | one.groups.size());
    add(one.expert);
    add(static_cast<std::uint64_t>(one.entry.vocab) << 32 | one.entry.row_groups);
  }
  for (std::int64_t at = 0; at < image.pages.bytes(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, image.pages.data() + at, 8);
    add(word);
  }
  return text("adapter {:016x}{:016x} ", lanes[0], lanes[1]);
}

// Beside a GPU, half the cores still leave the engine's threads theirs. On the CPU all are
// decoding.
int dora_threads(const Stream& stream) {
  constexpr int kMost = 8;
  if (stream.kind() == DeviceKind::kCpu) return 1;
  return std::clamp(ThreadPool::available_cores() / 2, 1, kMost);
}

// The module's output for each of the target's.
std::vector<std::int64_t> module_outputs(const AdapterTarget& target) {
  std::vector<std::int64_t> outputs(target.width);
  auto next = outputs.begin();
  for (const Slice& slice : target.outputs) {
    std::iota(next, next + slice.count, slice.first);
    next += slice.count;
  }
  return outputs;
}

std::int64_t first_weight_row(const AdapterTarget& target, const TargetUpdate& update) {
  if (!target.experts) return target.first_row;
  return target.first_row + update.expert * (target.weight.outputs / target.experts->held.count);
}

void copy_strided(const float* from, std::int64_t from_step, std::int64_t count, float* to,
                  std::int64_t to_step) {
  if (from_step == 1 && to_step == 1) {
    std::copy_n(from, count, to);
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
}

// Zero times anything else is NaN.
bool all_finite(const std::vector<float>& values) {
  float sums[8] = {};  // which the compiler may keep in one vector
  std::size_t at = 0;
  for (; at + 8 <= values.size(); at += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += 0 * values[at + lane];
  }
  for (; at < values.size(); ++at) sums[0] += 0 * values[at];
  return std::accumulate(sums, sums + 8, 0.0F) == 0;
}

// Keeps the last tensor that it read, which may hold all experts' factors.
class FactorReader {
 public:
  const float* of(const Factor& factor) {
    if (tensor_ != factor.tensor) {
      const Shape& shape = factor.tensor->stored.shape;
      values_ = factor.tensor->read(0, shape[0] * shape[1]);
      tensor_ = factor.tensor;
    }
    return values_.data() + factor.first;
  }

 private:
  const PeftTensor* tensor_ = nullptr;
  std::vector<float> values_;
};

// Writes an adapter's updates to the pages of its image.
class UpdatePacker {
 public:
  // `origin` names the adapter in errors. All three must outlive the packer.
  UpdatePacker(const AdapterLayout& layout, const std::string& origin, std::byte* pages)
      : layout_(layout), origin_(origin), pages_(pages) {}

  RowSquares& split_squares() { return split_squares_; }

  // Tokens that the adapter lacks get zeros.
  void write_factors(const TargetUpdate& update) {
    const AdapterTarget& room = layout_.targets()[update.target];
    const AdapterTarget& target = layout_.target_of(update);
    const std::int64_t inputs = target.inputs.count;
    const float* down = down_.of(update.down) + target.inputs.first * update.down.index_step;
    const float* up = up_.of(update.up);
    for (int first = 0; first < update.rank; first += kRankGroup) {
      const AdapterEntry::RankGroup& group = update.groups[first / kRankGroup];
      const int ranks = std::min(kRankGroup, update.rank - first);
      piece_.assign(kRankGroup * room.input_room(), 0);
      for (int i = 0; i < ranks; ++i) {
        copy_strided(down + (first + i) * update.down.rank_step, update.down.index_step, inputs,
                     &piece_[target.embedding ? i : i * room.input_room()],
                     target.embedding ? kRankGroup : 1);
      }
      store(*update.down.tensor, layout_.dtype(), group.down);

      piece_.assign(room.output_room() * kRankGroup, 0);
      float* to = piece_.data();
      for (const Slice& slice : target.outputs) {
        const float* from = up + slice.first * update.up.index_step + first * update.up.rank_step;
        for (std::int64_t i = 0; i < slice.count; ++i, to += kRankGroup) {
          copy_strided(from + i * update.up.index_step, update.up.rank_step, ranks, to, 1);
        }
      }
      store(*update.up.tensor, layout_.dtype(), group.up);
    }
  }

  // The table's addresses count from the start of the pages, like the entry's.
  void write_rows(const TargetUpdate& update) {
    const AdapterTarget& target = layout_.target_of(update);
    const std::int64_t row_bytes = target.weight.inputs * size_of(layout_.dtype());
    for (std::int64_t index = 0; index < update.entry.row_groups; ++index) {
      RowGroup group{.values = update.row_places[index]};
      std::ranges::fill(group.tokens, RowGroup::kNoToken);
      for (int i = 0; i < kRankGroup && index * kRankGroup + i < std::ssize(update.rows); ++i) {
        const auto [token, bias] = update.rows[index * kRankGroup + i];
        require<CheckpointError>(std::isfinite(bias), "{}: the bias of {} is not finite", origin_,
                                 target.module);
        require<CheckpointError>(bias == 0 || update.magnitudes == nullptr,
                                 "{}: DoRA on {} is not implemented beside a changed bias; merge "
                                 "the adapter into the model",
                                 origin_, target.module);
        group.tokens[i] = token;
        group.biases[i] = bias;
        const PeftTensor* source = nullptr;
        std::tie(source, piece_) = update.table.read(target.held_tokens().first + token);
        store(*source, layout_.dtype(), group.values, i * row_bytes);
      }
      std::memcpy(at(update.entry.rows) + index * sizeof(group), &group, sizeof(group));
    }
  }

  // DoRA's factors are never stacked, so their rows are whole.
  void measure_rows(const TargetUpdate& update, Stream& stream, ThreadPool& pool) {
    const AdapterTarget& target = layout_.target_of(update);
    const Slice& inputs = target.inputs;
    const std::vector<std::int64_t> outputs = module_outputs(target);
    const int rank = update.rank;
    const std::int64_t padded = inputs.count + target.padding;
    std::vector<float> down(rank * padded);
    for (int i = 0; i < rank; ++i) {
      std::copy_n(down_.of(update.down) + i * inputs.total + inputs.first, inputs.count,
                  down.data() + i * padded);
    }
    std::vector<float> up(target.width * rank);
    for (std::int64_t out = 0; out < target.width; ++out) {
      std::copy_n(up_.of(update.up) + outputs[out] * rank, rank, &up[out * rank]);
    }
    AdaptedRows rows{.weight = target.weight,
                     .first = first_weight_row(target, update),
                     .down = {down.data(), DType::kF32, rank, padded},
                     .up = {up.data(), DType::kF32, target.width, rank},
                     .scale = update.entry.scale};
    rows.replace = [&](std::int64_t row, float* values) {
      if (!std::ranges::binary_search(update.rows, row, {}, &OwnRow::token)) return;
      std::ranges::copy(update.table.read(target.held_tokens().first + row).second, values);
    };
    std::vector<double>& squares = squares_of(update);
    squares = target.embedding ? adapted_embedding_norms(rows, stream, pool)
                               : adapted_norms(rows, stream, pool);
    for (double& norm : squares) norm *= norm;
  }

  // DoRA: each magnitude over the norm of its row of the weight, with the update added. The rows
  // have been measured, and `split_squares` completed.
  void write_gains(const TargetUpdate& update) {
    const AdapterTarget& target = layout_.target_of(update);
    const std::vector<std::int64_t> outputs = module_outputs(target);
    const std::vector<double>& squares = squares_of(update);
    const std::vector<float> magnitudes = update.magnitudes->read(0, target.outputs.front().total);
    piece_.assign(layout_.targets()[update.target].output_room(), 0);
    for (std::int64_t out = 0; out < target.width; ++out) {
      piece_[out] = static_cast<float>(magnitudes[outputs[out]] / std::sqrt(squares[out]));
    }
    store(*update.magnitudes, DType::kF32, update.entry.gains);
  }

  void require_same_base(const TargetUpdate& update, Stream& stream) const {
    const AdapterTarget& target = layout_.target_of(update);
    const std::vector<std::int64_t> outputs = module_outputs(target);
    const PeftTensor& base = *update.base;
    const std::int64_t rows = target.width;
    const std::int64_t most = FetchedRows::most_rows(target.weight);
    std::optional<FetchedRows> fetched;
    std::vector<float> own(target.weight.inputs);
    for (std::int64_t row = 0; row < rows; ++row) {
      if (row % most == 0) {
        fetched.emplace(target.weight, first_weight_row(target, update) + row,
                        std::min(most, rows - row), stream);
      }
      fetched->load(row % most, own.data());
      const std::int64_t first = outputs[row] * base.stored.shape[1] + target.inputs.first;
      require<CheckpointError>(
          base.is_copy(base.read(first, std::ssize(own)), own, layout_.dtype()),
          "{}: {} differs from the model's weight, and only an embedding and a "
          "head may be replaced; merge the adapter into the model",
          origin_, base.stored.name);
    }
  }

 private:
  std::byte* at(std::uint32_t offset) const { return pages_ + std::int64_t{offset} * kAdapterUnit; }

  void store(const PeftTensor& source, DType dtype, std::uint32_t offset,
             std::int64_t skipped_bytes = 0) {
    const Operand row{{at(offset) + skipped_bytes, dtype, 1, std::ssize(piece_)}};
    store_row(piece_.data(), row, 0, dtype);
    load_row(row, 0, piece_.data());
    require<CheckpointError>(all_finite(piece_), "{}: {} has values that are not finite in {}",
                             origin_, source.stored.name, name_of(dtype));
  }

  std::vector<double>& squares_of(const TargetUpdate& update) {
    const AdapterTarget& target = layout_.targets()[update.target];
    const std::int64_t expert = target.experts ? target.experts->held.first + update.expert : 0;
    RowSquares& squares = target.inputs.is_whole() ? whole_squares_ : split_squares_;
    return squares[std::int64_t{update.target} << 32 | expert];
  }

  const AdapterLayout& layout_;
  const std::string& origin_;
  std::byte* pages_;
  RowSquares whole_squares_;
  RowSquares split_squares_;
  FactorReader down_;
  FactorReader up_;
  std::vector<float> piece_;  // what `store` writes
};

}  // namespace

AdapterImage make_adapter_image(const AdapterLayout& layout, const PeftFiles& files, Stream& stream,
                                const std::atomic<bool>& stop, const SumRowSquares& sum) {
  const AdapterPlan plan = layout.plan(files, stream, stop);
  AdapterImage image;
  image.size = plan.size;
  // Mapped memory starts as zeros, so the gaps between pieces do not disturb the digest.
  image.pages = map_host_memory(plan.size.pages * layout.page_bytes(), "an adapter");
  madvise(image.pages.data(), image.pages.bytes(), MADV_HUGEPAGE);  // a hint: all of it is touched
  ThreadPool pool(files.config.dora() ? dora_threads(stream) : 1);
  UpdatePacker packer(layout, files.origin, image.pages.data());
  for (const std::vector<TargetUpdate>* updates : {&plan.unchanged, &plan.updates}) {
    for (const TargetUpdate& update : *updates) {
      require<EngineStopped>(!stop, "the engine has stopped");
      if (update.base != nullptr) packer.require_same_base(update, stream);
      if (updates == &plan.unchanged) continue;
      if (update.rank > 0 && update.table_bytes == 0) packer.write_factors(update);
      packer.write_rows(update);
      if (update.magnitudes != nullptr) packer.measure_rows(update, stream, pool);
      image.entries.push_back(
          {update.target, update.expert, update.entry, update.groups, update.table_bytes});
    }
  }
  if (sum) sum(packer.split_squares());
  for (const TargetUpdate& update : plan.updates) {
    if (update.magnitudes != nullptr) packer.write_gains(update);
  }
  image.digest = digest_of_image(image);
  return image;
}

}  // namespace tokenmill
