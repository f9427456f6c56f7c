#include "models/towers/vision_config.h"

#include <cmath>

namespace tokenmill {

int read_tower_width(const Json& value, int fallback) {
  const int width = value.integer_or(fallback, 8, 1 << 15);
  if (width % 8 != 0) value.refuse("it must be a multiple of 8");
  return width;
}

Activation read_tower_activation(const Json& name, const char* fallback) {
  if (name.string_or(fallback) == "quick_gelu") return {.alpha = 1.702F};
  return read_activation(name, fallback);
}

EncoderAttentionSpec read_tower_attention(const Json& heads, int fallback, int hidden) {
  const int count = heads.integer_or(fallback, 1, kMaxHeads);
  if (hidden % (8 * count) != 0 || hidden / count > kMaxBidirectionalHeadDim) {
    heads.refuse(text("the size of a head must be a multiple of 8, up to {}",  //
                      kMaxBidirectionalHeadDim));
  }
  return {.name = "self_attn",
          .heads = count,
          .kv_heads = count,
          .head_dim = hidden / count,
          .qkv_bias = true,
          .output_bias = true};
}

std::vector<float> read_grid_frequencies(const Json& vision, int head_dim, double usual_theta) {
  const Json rope = vision["rope_parameters"];
  const std::string type = rope["rope_type"].string_or("axial");
  if (type != "axial" && type != "default") rope["rope_type"].refuse("a tower's must be axial");
  const double theta =
      rope["rope_theta"].positive_or(vision["rope_theta"].positive_or(usual_theta));
  const int count = head_dim / 4;
  std::vector<float> frequencies(count);
  for (int i = 0; i < count; ++i) {
    frequencies[i] = static_cast<float>(std::pow(theta, -static_cast<double>(i) / count));
  }
  return frequencies;
}

}  // namespace tokenmill
