#include "lora/adapter_image.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "base/error.h"
#include "kernels/cpu/linear/rows.h"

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
  for (const auto& [target, entry, groups] : image.entries) {
    digest.add(std::uint64_t{std::bit_cast<std::uint32_t>(entry.scale)} << 32 | entry.gains);
    digest.add(static_cast<std::uint64_t>(target) << 32 | groups.size());
  }
  for (std::int64_t at = 0; at < image.pages.bytes(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, image.pages.data() + at, 8);
    digest.add(word);
  }
  return digest.words();
}

// A layer's weight, fetched from the device.
class FetchedWeight {
 public:
  FetchedWeight(const Operand& weight, Stream& stream)
      : weight_(weight),
        values_(weight.values.rows * weight.values.stride * size_of(weight.values.dtype)),
        scales_(scale_count(weight.scaling, weight.values.rows, weight.values.cols)) {
    weight_.values.data = values_.data();
    weight_.scales = scales_.data();
    stream.copy(values_.data(), weight.values.data, std::ssize(values_));
    stream.copy(scales_.data(), weight.scales, std::ssize(scales_) * size_of(DType::kF32));
    stream.synchronize();
  }

  std::vector<float> row(std::int64_t index) const {
    std::vector<float> wide(weight_.values.cols);
    load_row(weight_, index, wide.data());
    return wide;
  }

 private:
  Operand weight_;
  std::vector<std::byte> values_;
  std::vector<float> scales_;
};

// Writes one target's part of an image.
class UpdatePacker {
 public:
  UpdatePacker(const AdapterLayout& layout, const TargetUpdate& update, const std::string& origin)
      : update_(update),
        target_(layout.targets()[update.target]),
        dtype_(layout.dtype()),
        origin_(origin) {
    for (const Slice& slice : target_.outputs) {
      for (std::int64_t i = 0; i < slice.count; ++i) outputs_.push_back(slice.first + i);
    }
  }

  // PEFT saves the whole embedding or head beside their adapters, changed or not.
  void require_same_base(Stream& stream) const {
    const FetchedWeight weight(target_.weight, stream);
    const std::int64_t stored_cols = update_.base->stored.shape[1];
    const std::int64_t rows = target_.embedding ? target_.inputs.count : target_.width;
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::vector<float> own = weight.row(target_.first_row + row);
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
                               origin_, update_.base->stored.name);
    }
  }

  void write(std::byte* pages, Stream& stream) const {
    const int rank = update_.rank;
    const Slice& inputs = target_.inputs;
    const std::vector<float> down = update_.down->read(0, rank * inputs.total);
    const std::vector<float> up = update_.up->read(0, target_.outputs.front().total * rank);
    for (int first = 0; first < rank; first += kRankGroup) {
      std::vector<float> downs(kRankGroup * inputs.count);
      std::vector<float> ups(target_.width * kRankGroup);
      for (int i = 0; i < std::min(kRankGroup, rank - first); ++i) {
        const float* row = &down[(first + i) * inputs.total + inputs.first];
        for (std::int64_t col = 0; col < inputs.count; ++col) {
          downs[target_.embedding ? col * kRankGroup + i : i * inputs.count + col] = row[col];
        }
        for (std::int64_t out = 0; out < target_.width; ++out) {
          ups[out * kRankGroup + i] = up[outputs_[out] * rank + first + i];
        }
      }
      const AdapterEntry::RankGroup& group = update_.groups[first / kRankGroup];
      store(std::move(downs), *update_.down, dtype_,
            pages + std::int64_t{group.down} * kAdapterUnit);
      store(std::move(ups), *update_.up, dtype_, pages + std::int64_t{group.up} * kAdapterUnit);
    }
    if (update_.magnitudes == nullptr) return;
    store(gains(down, up, stream), *update_.magnitudes, DType::kF32,
          pages + std::int64_t{update_.entry.gains} * kAdapterUnit);
  }

 private:
  void store(std::vector<float> values, const PeftTensor& source, DType dtype, void* out) const {
    const Operand row{{out, dtype, 1, std::ssize(values)}};
    store_row(values.data(), row, 0, dtype);
    load_row(row, 0, values.data());
    require<CheckpointError>(std::ranges::all_of(values, [](float x) { return std::isfinite(x); }),
                             "{}: {} has values that are not finite in {}", origin_,
                             source.stored.name, name_of(dtype));
  }

  // DoRA: each magnitude over the norm of its row of the weight, with the update added.
  std::vector<float> gains(const std::vector<float>& down, const std::vector<float>& up,
                           Stream& stream) const {
    require<Error>(target_.inputs.is_whole(), "DoRA needs whole rows of {}", target_.module);
    const FetchedWeight weight(target_.weight, stream);
    const std::vector<float> magnitudes =
        update_.magnitudes->read(0, target_.outputs.front().total);
    const std::int64_t inputs = target_.inputs.count;
    std::vector<float> factors(target_.width);
    for (std::int64_t out = 0; out < target_.width; ++out) {
      std::vector<float> row = weight.row(target_.first_row + out);
      for (int i = 0; i < update_.rank; ++i) {
        const float factor = update_.entry.scale * up[outputs_[out] * update_.rank + i];
        const float* source = &down[i * inputs];
        for (std::int64_t col = 0; col < inputs; ++col) row[col] += factor * source[col];
      }
      double squares = 0;
      for (const double value : row) squares += value * value;
      factors[out] = static_cast<float>(magnitudes[outputs_[out]] / std::sqrt(squares));
    }
    return factors;
  }

  const TargetUpdate& update_;
  const AdapterTarget& target_;
  DType dtype_;
  const std::string& origin_;
  std::vector<std::int64_t> outputs_;  // the module's, for each of the target's
};

}  // namespace

AdapterImage make_adapter_image(const AdapterLayout& layout, const PeftFiles& files, Stream& stream,
                                const std::atomic<bool>& stop) {
  const AdapterPlan plan = layout.plan(files);
  // Mapped memory starts as zeros, so the gaps between pieces do not disturb the digest.
  AdapterImage image{map_host_memory(plan.pages * layout.page_bytes(), "an adapter")};
  for (const std::vector<TargetUpdate>* updates : {&plan.unchanged, &plan.updates}) {
    for (const TargetUpdate& update : *updates) {
      require<EngineStopped>(!stop, "the engine has stopped");
      const UpdatePacker packer(layout, update, files.origin);
      if (update.base != nullptr) packer.require_same_base(stream);
      if (update.rank == 0) continue;
      packer.write(image.pages.data(), stream);
      image.entries.push_back({update.target, update.entry, update.groups});
    }
  }
  image.digest = digest_of_image(image);
  return image;
}

}  // namespace tokenmill
