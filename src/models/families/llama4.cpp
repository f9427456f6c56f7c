// Llama 4's text model. Most layers rotate, and attend within chunks. The others have no positions,
// and sharpen their queries as a sequence grows. A router's sigmoid scales its expert's input.

#include <bit>

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

int llama4_chunk(const ModelConfig& config, int layer, bool rotates) {
  const Json size = config["attention_chunk_size"];
  const int chunk = size.integer_or(size.stated() ? 0 : 8192, 1, kMaxPositions);
  if (chunk > 0 && !std::has_single_bit(static_cast<unsigned>(chunk)))
    size.refuse("it must be a power of 2");
  const Json list = config["layer_types"];
  if (!list.present()) return rotates ? chunk : 0;
  const std::vector<Json> types = list.items();
  if (layer >= std::ssize(types)) list.refuse("it must name every layer");
  if (types[layer].string() == "full_attention") return 0;
  if (types[layer].string() != "chunked_attention" || chunk == 0) {
    types[layer].refuse(
        "this family has only full_attention, and chunked_attention with a chunk size");
  }
  return chunk;
}

AttentionSpec llama4_attention(const ModelConfig& config, const DecoderConfig& c, int layer,
                               bool rotates) {
  AttentionSpec attention = c.attention;
  attention.shape.visibility.chunk = llama4_chunk(config, layer, rotates);
  const bool norms = config["use_qk_norm"].flag_or(true);
  const Json tuning = config["attn_temperature_tuning"];  // a number in the first configs
  const bool tunes =
      tuning.is_flag() ? tuning.flag_or(true) : tuning.integer_or(1, 0, kMaxLayers) > 0;
  const Json scale = config["attn_scale"];
  const QueryTemperature temperature{
      .scale = scale.present() ? static_cast<float>(scale.bound()) : 0.1F,
      .period = config["floor_scale"].integer_or(8192, 1, kMaxPositions),
      .offset = 1};
  if (!rotates) {
    attention.rope = {};
    if (tunes) attention.temperature = temperature;
  } else if (norms) {
    attention.head_norms = {.epsilon = c.norm.epsilon, .weightless = true};
    attention.norms_follow_rope = attention.rope.factor != 1;  // otherwise the two commute
  }
  return attention;
}

MoeConfig llama4_experts(const ModelConfig& config, const DecoderConfig& c) {
  MoeConfig experts(config, c, "intermediate_size");
  MoeSpec& moe = experts.moe;
  moe.name = c.mlp.name;
  moe.router.sigmoid = moe.router.weighs_inputs = true;
  moe.experts.names.router = "router";
  moe.experts.gate_up_layout = moe.experts.down_layout = {.transposed = true, .unmarked = true};
  moe.shared = {"shared_expert", moe.experts.width, moe.experts.activation};
  const Json list = config["moe_layers"];
  const int step = config["interleave_moe_layer_step"].integer_or(1, 1, kMaxLayers);
  for (int layer = 0; layer < c.layers; ++layer) {
    experts.has_experts[layer] = !list.present() && (layer + 1) % step == 0;
  }
  for (const Json& item : list.items()) {
    if (const std::int64_t layer = item.integer(0, kMaxLayers); layer < c.layers)
      experts.has_experts[layer] = true;
  }
  return experts;
}

}  // namespace

ModelSpec llama4(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8,
                           .head_dim = 128,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .rope = {.theta = 500000},
                           .mlp_key = "intermediate_size_mlp",
                           .usual = {5120, 16384, 48, 40, 202048}});
  c.read_attention_bias(config);
  c.attention.rope.interleaved = true;
  c.mlp.name = "feed_forward";
  const MoeConfig experts = llama4_experts(config, c);
  const std::vector<bool> rotates = read_rope_layers(config, c.layers);
  ModelSpec spec = c.model([&](int layer) {
    return c.layer(llama4_attention(config, c, layer, rotates[layer]),
                   experts.feed_forward(c, layer));
  });
  spec.root = "model|language_model.model";  // beside a vision tower
  spec.vocabulary.head = "lm_head|language_model.lm_head";
  return spec;
}

}  // namespace tokenmill::families
