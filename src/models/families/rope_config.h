#pragma once

#include <array>

#include "checkpoint/model_config.h"
#include "kernels/attention/temperature.h"
#include "layers/attention/rotary.h"

// How configs say where a token is.

namespace tokenmill {

constexpr int kMaxPositions = 1 << 30;

// M-RoPE shares a head's pairs among time, height and width.
struct RopeSections {
  std::array<int, SegmentRow::kAxes> pairs{};  // unless the config has `mrope_section`
  bool interleaved = false;  // they take turns, and time has the rest; otherwise each has a run
};

// What a family's class in transformers assumes.
struct RopeDefaults {
  double theta = 10000;
  double rotated_share = 1;  // of a head. A family with 1 takes no other value, unless `partial`
  std::optional<RopeSections> sections{};
  bool partial = false;
  bool interleaved = false;    // see `RopeSpec`
  bool reads_mscales = false;  // the family itself reads `short_mscale` and `long_mscale`
};

struct RopeConfig {
  RopeSpec rope{};
  int max_positions = 0;  // those given, or others where the scaling decides them
};

// Any type of RoPE, with transformers' roundings. `base` and `scaling` are the config's
// `rope_theta` and `rope_scaling`, unless it has several. transformers changes the frequencies of
// dynamic RoPE with every token past the config's positions, which cached keys cannot follow. Here
// they are those of a sequence of `config.max_seq_len()` tokens, and by default there are only as
// many positions as leave them unchanged.
RopeConfig read_rope(const ModelConfig& config, const Json& base, const Json& scaling, int head_dim,
                     int positions, const RopeDefaults& defaults);

// Where a config with a RoPE for each type of layer has one type's.
struct LayerRopeKeys {
  const char* type = "full_attention";  // under `rope_parameters`, since transformers 5
  // Before that, its base and whether `rope_scaling` was for it too.
  const char* theta_key = "rope_theta";
  bool scaled = true;
};
RopeSpec read_layer_rope(const ModelConfig& config, const LayerRopeKeys& keys, int head_dim,
                         int positions, const RopeDefaults& defaults);

// Which layers rotate, by `no_rope_layers` or `no_rope_layer_interval`.
std::vector<bool> read_rope_layers(const ModelConfig& config, int layers);

// Mistral's, from `llama_4_scaling_beta`.
QueryTemperature read_query_temperature(const ModelConfig& config);

// ALiBi's slopes. The least is 2 to the power of -`max_bias`.
std::vector<float> alibi_slopes(int heads, double max_bias = 8);

}  // namespace tokenmill
