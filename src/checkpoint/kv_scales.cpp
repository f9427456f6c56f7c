// A norm gives a vector of length at most sqrt(n), times its gains. So a projection's output
// is at most sqrt(n) times the length of (weight row * gains), plus its biases, whatever the text.
// That is about 64 times a typical value, and FP8 keeps its full precision down to 1/28,000 of it.

#include "checkpoint/kv_scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/format.h"
#include "checkpoint/formats/fp8_scales.h"
#include "checkpoint/q4_weights.h"
#include "device/thread_pool.h"
#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

constexpr int kMostBoundThreads = 8;

// Of several norms, side by side.
struct NormValues {
  std::vector<float> gains;
  std::vector<float> biases;
};

NormValues read_norms(const std::vector<StoredNorm>& norms, WeightLoader& loader) {
  NormValues all;
  for (const auto& [module, one_plus, bias, ones] : norms) {
    const std::vector<float> stored =
        ones > 0 ? std::vector<float>(ones) : loader.get(module + ".weight").read_floats();
    for (const float gain : stored) all.gains.push_back(one_plus || ones > 0 ? 1 + gain : gain);
    if (bias)
      std::ranges::copy(loader.get(module + ".bias").read_floats(), std::back_inserter(all.biases));
    all.biases.resize(all.gains.size());
  }
  return all;
}

// The size is a multiple of 8.
float weighted_length(const float* row, const std::vector<float>& gains) {
  std::array<float, 8> squares{};
  for (std::size_t col = 0; col < gains.size(); col += squares.size()) {
    for (std::size_t i = 0; i < squares.size(); ++i) {
      const float value = row[col + i] * gains[col + i];
      squares[i] += value * value;
    }
  }
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0F));
}

// This rank's rows of a projection, on the host.
class ProjectionRows {
 public:
  ProjectionRows(const LinearPart& part, std::int64_t inputs, WeightLoader& loader,
                 ThreadPool& pool)
      : rows_(part.outputs), values_{nullptr, DType::kF32, rows_.count, inputs} {
    const LinearSpec spec{.inputs = Slice::whole(inputs)};
    if (const PackedModule packed = find_packed_module(spec, part, loader); packed.present()) {
      bytes_.resize(values_.bytes());
      values_.data = bytes_.data();
      dequantise_part(part, packed, spec.inputs, values_, pool);
      return;
    }
    const StoredTensor& stored = loader.get(part.module + part.suffix);
    if (part.transposed) {
      transposed_ = stored.read_floats();
      return;
    }
    scales_ = read_weight_scales(part, spec.inputs, loader);
    const std::int64_t row_bytes = stored.bytes / rows_.total;
    bytes_ = stored.file->read(stored.offset + rows_.first * row_bytes, rows_.count * row_bytes);
    values_.data = bytes_.data();
    values_.dtype = stored.dtype();
  }

  void load(std::int64_t row, float* values) {
    if (transposed_.empty()) {
      return load_row({values_, scales_.format.scaling, scales_.weight.data()}, row, values);
    }
    for (std::int64_t i = 0; i < values_.cols; ++i) {
      values[i] = transposed_[i * rows_.total + rows_.first + row];
    }
  }

 private:
  Slice rows_;
  Matrix values_;  // in `bytes_`
  std::string bytes_;
  PartScales scales_;
  std::vector<float> transposed_;  // the whole tensor, in place of those three
};

float bound_projection(const KvSource& source, const LinearPart& part, WeightLoader& loader) {
  if (source.input_norms.empty()) return 0;
  const NormValues norm = read_norms(source.input_norms, loader);
  const std::int64_t inputs = std::ssize(norm.gains);
  const Slice& rows = part.outputs;
  ThreadPool pool(std::min(ThreadPool::available_cores(), kMostBoundThreads));
  ProjectionRows weight(part, inputs, loader, pool);

  std::vector<float> bounds(rows.count);
  if (source.bias) bounds = loader.get(part.module + ".bias").read_floats(rows.first, rows.count);
  std::vector<float> floats(pool.size() * inputs);
  const float input_length = std::sqrt(static_cast<float>(inputs));
  const bool norm_biases = std::ranges::any_of(source.input_norms, &StoredNorm::bias);
  pool.for_each(rows.count, [&](std::int64_t row, int thread) {
    float* values = &floats[thread * inputs];
    weight.load(row, values);
    if (norm_biases)
      bounds[row] += std::inner_product(values, values + inputs, norm.biases.begin(), 0.0F);
    bounds[row] = std::abs(bounds[row]) + input_length * weighted_length(values, norm.gains);
  });
  return std::ranges::max(bounds);
}

float bound_parts(const KvSource& source, const std::vector<LinearPart>& parts,
                  WeightLoader& loader) {
  float bound = 0;
  for (const LinearPart& part : parts) {
    bound = std::max(bound, bound_projection(source, part, loader));
  }
  return bound;
}

float largest_magnitude(const std::vector<float>& values) {
  const auto [least, most] = std::ranges::minmax(values);
  return std::max(-least, most);
}

// RoPE keeps the length of each pair of channels.
float bound_keys(const KvSource& source, WeightLoader& loader) {
  constexpr float kPair = std::numbers::sqrt2_v<float>;
  const float factor = source.rope_factor;
  if (source.key_norms.empty()) return factor * kPair * bound_parts(source, source.keys, loader);
  const auto [gains, biases] = read_norms(source.key_norms, loader);
  return factor * (std::sqrt(static_cast<float>(source.normed_keys)) * largest_magnitude(gains) +
                   kPair * largest_magnitude(biases));
}

float bound_values(const KvSource& source, WeightLoader& loader) {
  if (source.normed_values > 0) return std::sqrt(static_cast<float>(source.normed_values));
  return bound_parts(source, source.values, loader);
}

float scale_for(float bound) {
  const float scale = std::exp2(std::ceil(std::log2(bound / kFp8Max)));
  return std::isnormal(scale) ? scale : 1;  // any will do for weights that are zero or NaN
}

// ModelOpt's, compressed-tensors' and an older one for both.
std::vector<std::string> kv_scale_names(const KvSource& source, char kind) {
  return {text("{0}.{1}_proj.{1}_scale", source.module, kind),
          text("{}.{}_scale", source.module, kind), source.module + ".kv_scale"};
}

// 0 for each that is not stored.
KvScales stored_kv_scales(const KvSource& source, WeightLoader& loader) {
  const auto stored = [&](char kind) {
    const StoredTensor* tensor = loader.find_first(kv_scale_names(source, kind));
    return tensor != nullptr ? read_scale(*tensor) : 0;
  };
  return {stored('k'), stored('v')};
}

// Adds the tensors that the bounds are made from.
void add_bounding_tensors(const KvSource& source, DerivedFrom& from) {
  const auto add = [&](const std::string& module, const char* suffix, bool bias) {
    from.modules.push_back(module);
    from.needs.push_back(module + suffix);
    if (bias) from.needs.push_back(module + ".bias");
  };
  const auto add_norms = [&](const std::vector<StoredNorm>& norms) {
    for (const StoredNorm& norm : norms) {
      if (norm.ones == 0) add(norm.module, ".weight", norm.bias);
    }
  };
  const auto add_parts = [&](const std::vector<LinearPart>& parts) {
    add_norms(source.input_norms);
    for (const LinearPart& part : parts) add(part.module, part.suffix, source.bias);
  };
  source.key_norms.empty() ? add_parts(source.keys) : add_norms(source.key_norms);
  if (source.normed_values == 0) add_parts(source.values);
}

}  // namespace

Derived<KvScales> derive_kv_scales(const KvSource& source, bool fp8, WeightLoader& loader) {
  DerivedFrom from;
  for (const char kind : {'k', 'v'}) {
    std::ranges::copy(kv_scale_names(source, kind), std::back_inserter(from.modules));
  }
  const KvScales stored = stored_kv_scales(source, loader);
  if (loader.scheme().fp8_kv || stored.key > 0 || stored.value > 0) {
    for (const std::string& name : from.modules) loader.note_tensor(name, std::nullopt);
  }
  if (!fp8 || !loader.places()) return std::make_shared<KvScales>();
  // Dummy weights stand for a checkpoint that has scales if its config says so.
  const bool stands_in = loader.dummy() && loader.scheme().fp8_kv;
  if (!stands_in && (stored.key == 0 || stored.value == 0)) add_bounding_tensors(source, from);
  return loader.derive<KvScales>(from, [source, stands_in](WeightLoader& weights) -> KvScales {
    const auto [key, value] = stored_kv_scales(source, weights);
    if (stands_in) {
      return {key > 0 ? key : kDummyActivationScale, value > 0 ? value : kDummyActivationScale};
    }
    if (weights.dummy()) return {};
    return {key > 0 ? key : scale_for(bound_keys(source, weights)),
            value > 0 ? value : scale_for(bound_values(source, weights))};
  });
}

}  // namespace tokenmill
