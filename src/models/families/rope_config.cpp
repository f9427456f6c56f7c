#include "models/families/rope_config.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "base/format.h"
#include "kernels/attention/kv_cache.h"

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

// A factor for each pair, from one list up to the original length and from another beyond it.
void scale_as_longrope(RopeSpec& rope, const Json& scaling, int original, int positions) {
  const auto scaled = [&](const Json& list) {
    const std::vector<Json> factors = list.items();
    std::vector<float> frequencies = rope.frequencies;
    if (factors.size() != frequencies.size()) {
      list.refuse(
          text("it must have a factor for each of the {} rotated pairs", frequencies.size()));
    }
    for (std::size_t pair = 0; pair < factors.size(); ++pair) {
      frequencies[pair] /= static_cast<float>(factors[pair].positive());
    }
    return frequencies;
  };
  const double factor = scaling["factor"].positive_or(static_cast<double>(positions) / original);
  rope.factor = static_cast<float>(scaling["attention_factor"].positive_or(
      factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original)) : 1));
  std::vector<float> when_short = scaled(scaling["short_factor"]);
  rope.when_long = {original, scaled(scaling["long_factor"]), rope.factor};
  rope.frequencies = std::move(when_short);
}

// Dynamic NTK scaling raises the base for sequences beyond the config's positions. With `alpha` it
// is the same for all.
double dynamic_base_factor(RopeConfig& read, const Json& scaling, int rotated, int length) {
  double stretch = scaling["alpha"].positive_or(1);
  if (!scaling["alpha"].present()) {
    const double factor = scaling["factor"].positive();
    if (length <= read.max_positions) return 1;
    stretch = factor * length / read.max_positions - (factor - 1);
    extend_positions(read, read.max_positions * factor);
  }
  return std::pow(stretch, rotated / std::max(rotated - 2.0, 1.0));
}

int read_rotated_width(const Json& stated, int head_dim, const RopeDefaults& defaults) {
  const double share = stated.positive_or(defaults.rotated_share);
  if (defaults.rotated_share == 1 && !defaults.partial && share != 1) {
    stated.refuse("this family rotates whole heads, so use another model");
  }
  const int rotated = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (rotated == 0 || rotated % 2 != 0) {
    stated.refuse("the rotated part of a head must be even, and at most the whole");
  }
  return rotated;
}

// The pairs span the whole head, and only the first of them turn.
void scale_as_proportional(RopeConfig& read, const Json& scaling, double share) {
  std::vector<float>& frequencies = read.rope.frequencies;
  const auto turning = static_cast<std::size_t>(share * static_cast<double>(frequencies.size()));
  const auto factor = static_cast<float>(scaling["factor"].positive_or(1));
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = pair < turning ? frequencies[pair] / factor : 0;
  }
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

std::vector<int> read_rope_axes(const Json& stated, RopeSections sections, int pairs) {
  if (stated.present()) {
    const std::vector<Json> items = stated.items();
    if (items.size() != sections.pairs.size()) stated.refuse("it must have three numbers");
    std::ranges::transform(items, sections.pairs.begin(), [](const Json& item) {
      return static_cast<int>(item.integer(0, kMaxHeadDim));
    });
  }
  const auto [time, height, width] = sections.pairs;
  std::vector<int> axes(pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    if (!sections.interleaved) {
      axes[pair] = pair < time ? 0 : pair < time + height ? 1 : 2;
    } else if (pair / 3 < sections.pairs[pair % 3]) {
      axes[pair] = pair % 3;
    }
  }
  return axes;
}

struct RopeKeys {
  Json base;
  Json rotated_share;
  Json scaling;

  Json type() const { return scaling[scaling["rope_type"].present() ? "rope_type" : "type"]; }
  // Phi-3 has had two other names for LongRoPE.
  bool is_longrope() const {
    const std::string name = type().string_or("default");
    return name == "longrope" || name == "su" ||
           (name == "yarn" && scaling["long_factor"].present());
  }
};

RopeConfig read_rope_keys(const ModelConfig& config, const RopeKeys& keys, int head_dim,
                          int positions, const RopeDefaults& defaults) {
  const Json& scaling = keys.scaling;
  const Json type = keys.type();
  const bool is_plain = defaults.sections && type.string_or("") == "mrope";
  const std::string name = is_plain ? "default" : type.string_or("default");
  const int rotated = name == "proportional"
                          ? head_dim
                          : read_rotated_width(keys.rotated_share, head_dim, defaults);
  refuse_other_rotations(config, scaling, defaults.sections.has_value());
  double theta = keys.base.positive_or(defaults.theta);
  if (theta <= 1) keys.base.refuse("it must be above 1");
  RopeConfig read{{.interleaved = defaults.interleaved}, positions};
  if (name == "dynamic") theta *= dynamic_base_factor(read, scaling, rotated, config.max_seq_len());
  for (int channel = 0; channel < rotated; channel += 2) {
    const double exponent = static_cast<float>(channel) / static_cast<float>(rotated);
    read.rope.frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }

  if (defaults.sections) {
    read.rope.axes = read_rope_axes(scaling["mrope_section"], *defaults.sections, rotated / 2);
  }
  const char* original_key = "original_max_position_embeddings";
  const int original = config[original_key].integer_or(
      scaling[original_key].integer_or(read.max_positions, 1, kMaxPositions), 1, kMaxPositions);
  if (keys.is_longrope()) {
    for (const char* key : {"short_mscale", "long_mscale"}) {
      if (scaling[key].present() && !defaults.reads_mscales) {
        scaling[key].refuse("give attention_factor instead");
      }
    }
    scale_as_longrope(read.rope, scaling, original, read.max_positions);
  } else if (name == "linear") {
    const double factor = scaling["factor"].positive();
    for (float& frequency : read.rope.frequencies) frequency /= static_cast<float>(factor);
    extend_positions(read, read.max_positions * factor);
  } else if (name == "llama3") {
    scale_as_llama3(read, scaling, original);
  } else if (name == "yarn" || name == "deepseek_yarn") {
    scale_as_yarn(read, scaling, original, theta);
  } else if (name == "proportional") {
    scale_as_proportional(read, scaling, keys.rotated_share.positive_or(defaults.rotated_share));
  } else if ((name != "default" && name != "dynamic") ||
             (!type.present() && scaling["factor"].present())) {
    type.refuse(
        "the RoPE types that are supported are default, linear, dynamic, llama3, longrope, "
        "proportional and yarn");
  }
  return read;
}

}  // namespace

RopeConfig read_rope(const ModelConfig& config, const Json& base, const Json& scaling, int head_dim,
                     int positions, const RopeDefaults& defaults) {
  return read_rope_keys(config, {base, config["partial_rotary_factor"], scaling}, head_dim,
                        positions, defaults);
}

RopeSpec read_layer_rope(const ModelConfig& config, const LayerRopeKeys& keys, int head_dim,
                         int positions, const RopeDefaults& defaults) {
  const Json nested = config["rope_parameters"];
  const Json scaling = config["rope_scaling"];
  const auto is_flat = [&](const Json& rope) {
    return !rope["full_attention"].present() && !rope["sliding_attention"].present() &&
           !rope[keys.type].present();
  };
  if (is_flat(nested) && nested.present()) {
    nested.refuse("give it for full_attention and sliding_attention");
  }
  const bool scales =
      keys.scaled && is_flat(scaling) && (scaling.present() || config.overrides("rope_scaling"));
  const Json own = (is_flat(scaling) ? nested : scaling)[keys.type];
  const auto own_or_outer = [&](const char* key, const char* outer) {
    return own[key].present() && !config.overrides(outer) ? own[key] : config[outer];
  };
  const RopeKeys found{own_or_outer("rope_theta", keys.theta_key),
                       own_or_outer("partial_rotary_factor", "partial_rotary_factor"),
                       scales ? scaling : own};
  return read_rope_keys(config, found, head_dim, positions, defaults).rope;
}

std::vector<bool> read_rope_layers(const ModelConfig& config, int layers) {
  const int interval = config["no_rope_layer_interval"].integer_or(4, 1, kMaxPositions);
  const Json list = config["no_rope_layers"];  // despite its name, 1 is a layer with RoPE
  const std::vector<Json> items = list.items();
  if (!items.empty() && std::ssize(items) < layers) {
    list.refuse(text("it must name all {} layers", layers));
  }
  std::vector<bool> rotates(layers);
  for (int layer = 0; layer < layers; ++layer) {
    rotates[layer] = items.empty() ? (layer + 1) % interval != 0 : items[layer].integer(0, 1) == 1;
  }
  return rotates;
}

QueryTemperature read_query_temperature(const ModelConfig& config) {
  const Json scaling = config["rope_scaling"];
  const char* original_key = "original_max_position_embeddings";
  const Json outer = config[original_key];
  return {static_cast<float>(scaling["llama_4_scaling_beta"].bound()),
          static_cast<int>(
              (outer.present() ? outer : scaling[original_key]).integer(1, kMaxPositions))};
}

// Heads beyond a power of two take slopes from between the others'.
std::vector<float> alibi_slopes(int heads, double max_bias) {
  const auto even = static_cast<int>(std::bit_floor(static_cast<unsigned>(heads)));
  std::vector<float> slopes(heads);
  for (int head = 0; head < heads; ++head) {
    const double steps = head < even ? head + 1 : head - even + 0.5;
    slopes[head] = static_cast<float>(std::exp2(-max_bias * steps / even));
  }
  return slopes;
}

}  // namespace tokenmill
