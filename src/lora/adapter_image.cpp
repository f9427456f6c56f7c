#include "lora/adapter_image.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <random>
#include <utility>

#include "base/error.h"
#include "kernels/cpu/linear/rows.h"
#include "lora/dora.h"
#include "lora/fetched_rows.h"

namespace tokenmill {
namespace {

class ImageDigest {
 public:
  void add(std::uint64_t word) {
    lanes_[0] = mix_bits(lanes_[0] ^ word);
    lanes_[1] = mix_bits(lanes_[1] + word);
  }
  std::string words() const { return text("adapter {:016x}{:016x} ", lanes_[0], lanes_[1]); }

 private:
  static std::array<std::uint64_t, 2> key() {
    static const std::array<std::uint64_t, 2> kKey = [] {
      std::random_device entropy;
      std::uniform_int_distribution<std::uint64_t> any;
      return std::array<std::uint64_t, 2>{any(entropy), any(entropy)};
    }();
    return kKey;
  }

  std::array<std::uint64_t, 2> lanes_ = key();
};

std::string digest_of_image(const AdapterImage& image) {
  ImageDigest digest;
  for (const AdapterImage::Entry& one : image.entries) {
    digest.add(std::uint64_t{std::bit_cast<std::uint32_t>(one.entry.scale)} << 32 |
               one.entry.gains);
    digest.add(static_cast<std::uint64_t>(one.target) << 32 | one.groups.size());
    digest.add(one.expert);
  }
  for (std::int64_t at = 0; at < image.pages.bytes(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, image.pages.data() + at, 8);
    digest.add(word);
  }
  return digest.words();
}

// Reads one factor after another. It keeps its last tensor, which may have all experts' factors.
class FactorReader {
 public:
  // The values for each of `rank` ranks at `indices`: [rank, indices], or transposed.
  std::vector<float> read(const Factor& factor, int rank, const std::vector<std::int64_t>& indices,
                          bool transposed) {
    if (std::exchange(tensor_, factor.tensor) != factor.tensor) {
      values_ = tensor_->read(0, tensor_->stored.shape[0] * tensor_->stored.shape[1]);
    }
    const std::int64_t count = std::ssize(indices);
    std::vector<float> picked(rank * count);
    for (std::int64_t i = 0; i < count; ++i) {
      const float* source = &values_[factor.first + indices[i] * factor.index_step];
      for (int r = 0; r < rank; ++r) {
        picked[transposed ? i * rank + r : r * count + i] = source[r * factor.rank_step];
      }
    }
    return picked;
  }

 private:
  const PeftTensor* tensor_ = nullptr;
  std::vector<float> values_;
};

// What the packers of one image share.
struct PackerTools {
  const AdapterLayout& layout;
  const std::string& origin;
  Stream& stream;
  ThreadPool& pool;
  FactorReader downs{};
  FactorReader ups{};
};

std::vector<std::int64_t> indices_in(const std::vector<Slice>& slices) {
  std::vector<std::int64_t> indices;
  for (const Slice& slice : slices) {
    for (std::int64_t i = 0; i < slice.count; ++i) indices.push_back(slice.first + i);
  }
  return indices;
}

// Writes one update's part of an image.
class UpdatePacker {
 public:
  UpdatePacker(PackerTools& tools, const TargetUpdate& update)
      : tools_(tools),
        update_(update),
        target_(tools.layout.targets()[update.target]),
        dtype_(tools.layout.dtype()),
        outputs_(indices_in(target_.outputs)),
        first_row_(target_.first_row) {
    if (target_.experts) first_row_ += update.expert * target_.experts->parameter_outputs.total;
  }

  // PEFT saves the whole embedding or head beside their adapters, changed or not.
  void require_same_base() const {
    const std::int64_t stored_cols = update_.base->stored.shape[1];
    const std::int64_t rows = target_.embedding ? target_.inputs.count : target_.width;
    const std::int64_t most = FetchedRows::most_rows(target_.weight);
    std::optional<FetchedRows> fetched;
    std::vector<float> own(target_.weight.values.cols);
    for (std::int64_t row = 0; row < rows; ++row) {
      if (row % most == 0) {
        fetched.emplace(target_.weight, first_row_ + row, std::min(most, rows - row),
                        tools_.stream);
      }
      fetched->load(row % most, own.data());
      const std::int64_t stored_row = target_.embedding ? row : outputs_[row];
      std::vector<float> saved =
          update_.base->read(stored_row * stored_cols + target_.inputs.first, std::ssize(own));
      // A copy that was saved in a narrower type is still a copy.
      std::vector<float> rounded = own;
      if (update_.base->values == nullptr) {
        round_values(rounded.data(), std::ssize(own), update_.base->stored.dtype());
      }
      const bool same = saved == rounded;
      round_values(saved.data(), std::ssize(own), dtype_);
      require<CheckpointError>(same || saved == own,
                               "{}: {} differs from the model's weight, and replacing weights is "
                               "not implemented; merge the adapter into the model",
                               tools_.origin, update_.base->stored.name);
    }
  }

  void write(std::byte* pages) const {
    const int rank = update_.rank;
    const std::int64_t inputs = target_.inputs.count;
    std::vector<float> down =
        tools_.downs.read(update_.down, rank, indices_in({target_.inputs}), /*transposed=*/false);
    std::vector<float> up = tools_.ups.read(update_.up, rank, outputs_, /*transposed=*/true);
    for (int first = 0; first < rank; first += kRankGroup) {
      std::vector<float> downs(kRankGroup * inputs);
      std::vector<float> ups(target_.width * kRankGroup);
      for (int i = 0; i < std::min(kRankGroup, rank - first); ++i) {
        const float* row = &down[(first + i) * inputs];
        for (std::int64_t col = 0; col < inputs; ++col) {
          downs[target_.embedding ? col * kRankGroup + i : i * inputs + col] = row[col];
        }
        for (std::int64_t out = 0; out < target_.width; ++out) {
          ups[out * kRankGroup + i] = up[out * rank + first + i];
        }
      }
      const AdapterEntry::RankGroup& group = update_.groups[first / kRankGroup];
      store(std::move(downs), *update_.down.tensor, dtype_,
            pages + std::int64_t{group.down} * kAdapterUnit);
      store(std::move(ups), *update_.up.tensor, dtype_,
            pages + std::int64_t{group.up} * kAdapterUnit);
    }
    if (update_.magnitudes == nullptr) return;
    store(gains({down.data(), DType::kF32, rank, inputs},
                {up.data(), DType::kF32, target_.width, rank}),
          *update_.magnitudes, DType::kF32,
          pages + std::int64_t{update_.entry.gains} * kAdapterUnit);
  }

 private:
  void store(std::vector<float> values, const PeftTensor& source, DType dtype, void* out) const {
    const Operand row{{out, dtype, 1, std::ssize(values)}};
    store_row(values.data(), row, 0, dtype);
    load_row(row, 0, values.data());
    require<CheckpointError>(std::ranges::all_of(values, [](float x) { return std::isfinite(x); }),
                             "{}: {} has values that are not finite in {}", tools_.origin,
                             source.stored.name, name_of(dtype));
  }

  // DoRA: each magnitude over the norm of its row of the weight, with the update added.
  std::vector<float> gains(const Matrix& down, const Matrix& up) const {
    require<Error>(target_.inputs.is_whole(), "DoRA needs whole rows of {}", target_.module);
    const std::vector<double> norms = adapted_norms(
        {target_.weight, first_row_, down, up, update_.entry.scale}, tools_.stream, tools_.pool);
    const std::vector<float> magnitudes =
        update_.magnitudes->read(0, target_.outputs.front().total);
    std::vector<float> factors(target_.width);
    for (std::int64_t out = 0; out < target_.width; ++out) {
      factors[out] = static_cast<float>(magnitudes[outputs_[out]] / norms[out]);
    }
    return factors;
  }

  PackerTools& tools_;
  const TargetUpdate& update_;
  const AdapterTarget& target_;
  DType dtype_;
  std::vector<std::int64_t> outputs_;  // the module's, for each of the target's
  std::int64_t first_row_;             // of the layer's weight
};

// Beside a GPU, half the cores are enough to leave the engine's threads theirs. On the CPU all are
// decoding.
int dora_threads(const Stream& stream) {
  constexpr int kMost = 8;
  if (stream.kind() == DeviceKind::kCpu) return 1;
  return std::clamp(ThreadPool::available_cores() / 2, 1, kMost);
}

}  // namespace

AdapterImage make_adapter_image(const AdapterLayout& layout, const PeftFiles& files, Stream& stream,
                                const std::atomic<bool>& stop) {
  const AdapterPlan plan = layout.plan(files);
  // Mapped memory starts as zeros, so the gaps between pieces do not disturb the digest.
  AdapterImage image{map_host_memory(plan.pages * layout.page_bytes(), "an adapter")};
  ThreadPool pool(files.config.dora() ? dora_threads(stream) : 1);
  PackerTools tools{layout, files.origin, stream, pool};
  for (const std::vector<TargetUpdate>* updates : {&plan.unchanged, &plan.updates}) {
    for (const TargetUpdate& update : *updates) {
      require<EngineStopped>(!stop, "the engine has stopped");
      const UpdatePacker packer(tools, update);
      if (update.base != nullptr) packer.require_same_base();
      if (update.rank == 0) continue;
      if (update.table_bytes == 0) packer.write(image.pages.data());
      image.entries.push_back(
          {update.target, update.expert, update.entry, update.groups, update.table_bytes});
    }
  }
  image.digest = digest_of_image(image);
  return image;
}

}  // namespace tokenmill
