#include "models/families/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tokenmill {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;

void extend_positions(RopeConfig& read, double positions) {
  read.max_positions =
      static_cast<int>(std::clamp<double>(positions, read.max_positions, kMaxPositions));
}

// Slows the pairs that turn less than `low` times in the original context, keeps those that turn
// more than `high` times, and blends between them.
void scale_as_llama3(RopeConfig& read, const Json& scaling, int original) {
  const auto factor = static_cast<float>(scaling["factor"].positive());
  const auto low = static_cast<float>(scaling["low_freq_factor"].positive());
  const auto high = static_cast<float>(scaling["high_freq_factor"].positive());
  if (high < low) scaling["high_freq_factor"].refuse("it must be at least low_freq_factor");
  for (float& frequency : read.rope.frequencies) {
    const float turns = static_cast<float>(original) / (static_cast<float>(kFullTurn) / frequency);
    if (turns <= low) {
      frequency /= factor;
    } else if (turns < high) {
      const float kept = (turns - low) / (high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

// The same idea with a blend that is linear in the pair's index, and sharper attention.
void scale_as_yarn(RopeConfig& read, const Json& scaling, int original, double theta) {
  const double factor =
      scaling["factor"].positive_or(static_cast<double>(read.max_positions) / original);
  const auto pairs = static_cast<double>(read.rope.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(original / (turns * kFullTurn)) / std::log(theta);
  };
  double first = pair_that_turns(scaling["beta_fast"].positive_or(32));
  double last = pair_that_turns(scaling["beta_slow"].positive_or(1));
  if (scaling["truncate"].flag_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (std::size_t pair = 0; pair < read.rope.frequencies.size(); ++pair) {
    const double slowed = std::clamp((static_cast<double>(pair) - first) / ramp, 0.0, 1.0);
    read.rope.frequencies[pair] *= static_cast<float>(1 - slowed + slowed / factor);
  }

  const auto sharpening = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double above = scaling["mscale"].positive_or(0);
  const double below = scaling["mscale_all_dim"].positive_or(0);
  read.rope.factor = static_cast<float>(scaling["attention_factor"].positive_or(
      above > 0 && below > 0 ? sharpening(above) / sharpening(below) : sharpening(1)));
  extend_positions(read, original * factor);
}

int read_rotated_width(const ModelConfig& config, int head_dim, double default_share) {
  const Json stated = config["partial_rotary_factor"];
  const double share = stated.positive_or(default_share);
  if (default_share == 1 && share != 1) {
    stated.refuse("this family rotates whole heads, so use another model");
  }
  const int rotated = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (rotated == 0 || rotated % 8 != 0) {
    stated.refuse("the rotated part of a head must be a multiple of 8, up to the whole");
  }
  return rotated;
}

void refuse_other_rotations(const ModelConfig& config, const Json& scaling, bool sections) {
  const char* advice = "only plain rotation is supported, so use another model";
  for (const char* key : {"use_mrope", "rope_interleaved"}) {
    if (config[key].flag_or(false)) config[key].refuse(advice);
  }
  for (const char* key : {"mrope_section", "full_attention", "sliding_attention"}) {
    if (sections && key == std::string_view("mrope_section")) continue;
    if (scaling[key].present()) scaling[key].refuse(advice);
  }
}

}  // namespace

RopeConfig read_rope(const ModelConfig& config, const Json& base, const Json& scaling, int head_dim,
                     int positions, const RopeDefaults& defaults) {
  const int rotated = read_rotated_width(config, head_dim, defaults.rotated_share);
  refuse_other_rotations(config, scaling, defaults.sections);
  const double theta = base.positive_or(defaults.theta);
  if (theta <= 1) base.refuse("it must be above 1");
  RopeConfig read{{}, positions};
  for (int channel = 0; channel < rotated; channel += 2) {
    const double exponent = static_cast<float>(channel) / static_cast<float>(rotated);
    read.rope.frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }

  const Json type = scaling[scaling["rope_type"].present() ? "rope_type" : "type"];
  const std::string name = type.string_or("default");
  const char* original_key = "original_max_position_embeddings";
  const int original = config[original_key].integer_or(
      scaling[original_key].integer_or(read.max_positions, 1, kMaxPositions), 1, kMaxPositions);
  if (name == "linear") {
    const double factor = scaling["factor"].positive();
    for (float& frequency : read.rope.frequencies) frequency /= static_cast<float>(factor);
    extend_positions(read, read.max_positions * factor);
  } else if (name == "llama3") {
    scale_as_llama3(read, scaling, original);
  } else if (name == "yarn") {
    scale_as_yarn(read, scaling, original, theta);
  } else if (name != "default" || (!type.present() && scaling["factor"].present())) {
    type.refuse("the RoPE types that are supported are default, linear, llama3 and yarn");
  }
  return read;
}

}  // namespace tokenmill
