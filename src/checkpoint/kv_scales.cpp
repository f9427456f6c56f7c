// An RMS norm gives a vector of length at most sqrt(n), times its gains. So a projection's output
// is at most sqrt(n) times the length of (weight row * gains), plus its bias, whatever the text.
// That is about 64 times a typical value, and FP8 keeps its full precision down to 1/28,000 of it.

#include "checkpoint/kv_scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "checkpoint/formats/fp8_scales.h"
#include "device/thread_pool.h"
#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

constexpr int kMostBoundThreads = 8;

// The norms' gains, side by side.
std::vector<float> read_gains(const std::vector<std::string>& norms, bool one_plus,
                              WeightLoader& loader) {
  std::vector<float> gains;
  for (const std::string& norm : norms) {
    for (const float gain : loader.get(norm + ".weight").read_floats()) {
      gains.push_back(one_plus ? 1 + gain : gain);
    }
  }
  return gains;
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

float bound_projection(const KvSource& source, const char* name, WeightLoader& loader) {
  const std::string parent = source.module.substr(0, source.module.rfind('.') + 1);
  std::vector<std::string> norms = source.input_norms;
  for (std::string& norm : norms) norm.insert(0, parent);
  const std::vector<float> gains = read_gains(norms, source.one_plus, loader);
  require<Error>(std::ssize(gains) == source.inputs, "{} does not read its norms", source.module);

  const LinearPart part{text("{}.{}", source.module, name), source.outputs};
  const auto [first, rows, total] = part.outputs;
  const StoredTensor& stored = loader.get(part.module + part.suffix);
  PartScales scales = read_part_scales(part, Slice::whole(source.inputs), loader);
  const std::int64_t row_bytes = stored.bytes / total;
  std::string bytes = stored.file->read(stored.offset + first * row_bytes, rows * row_bytes);
  const Operand weight{{bytes.data(), stored.dtype(), rows, source.inputs},
                       scales.format.scaling,
                       scales.weight.data()};

  std::vector<float> bounds(rows);
  if (source.bias) bounds = loader.get(part.module + ".bias").read_floats(first, rows);
  ThreadPool pool(std::min(ThreadPool::available_cores(), kMostBoundThreads));
  std::vector<float> widened(pool.size() * source.inputs);
  const float input_length = std::sqrt(static_cast<float>(source.inputs));
  pool.for_each(rows, [&](std::int64_t row, int thread) {
    float* values = &widened[thread * source.inputs];
    load_row(weight, row, values);
    bounds[row] = std::abs(bounds[row]) + input_length * weighted_length(values, gains);
  });
  return std::ranges::max(bounds);
}

// RoPE keeps the length of each pair of channels.
float bound_keys(const KvSource& source, WeightLoader& loader) {
  const float factor = source.rope_factor;
  if (!source.head_norms) {
    return factor * std::numbers::sqrt2_v<float> * bound_projection(source, "k_proj", loader);
  }
  const std::vector<float> gains = read_gains({source.module + ".k_norm"}, source.one_plus, loader);
  const auto [least, most] = std::ranges::minmax(gains);
  return factor * std::sqrt(static_cast<float>(gains.size())) * std::max(-least, most);
}

float scale_for(float bound) {
  const float scale = std::exp2(std::ceil(std::log2(bound / kFp8Max)));
  return std::isnormal(scale) ? scale : 1;  // any will do for weights that are zero or NaN
}

}  // namespace

KvScales find_kv_scales(const KvSource& source, bool fp8, WeightLoader& loader) {
  if (loader.dummy()) {
    const float scale = fp8 && loader.scheme().fp8_kv ? kDummyActivationScale : 1;
    return {scale, scale};
  }
  // The names are ModelOpt's, compressed-tensors' and an older one for both.
  const auto stored = [&](char kind) {
    const StoredTensor* tensor =
        loader.find_first({text("{0}.{1}_proj.{1}_scale", source.module, kind),
                           text("{}.{}_scale", source.module, kind), source.module + ".kv_scale"});
    return tensor != nullptr ? read_scale(*tensor) : 0;
  };
  KvScales scales{stored('k'), stored('v')};
  if (!fp8 || !loader.places()) return {};
  if (scales.key == 0) scales.key = scale_for(bound_keys(source, loader));
  if (scales.value == 0) scales.value = scale_for(bound_projection(source, "v_proj", loader));
  return scales;
}

}  // namespace tokenmill
