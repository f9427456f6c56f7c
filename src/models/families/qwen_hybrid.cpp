// Qwen3-Next and the text model of Qwen3.5: GDN layers, with gated attention among them.

#include "models/families/hybrid.h"
#include "models/mtp.h"

namespace tokenmill {
namespace {

DecoderConfig qwen_hybrid_config(const ModelConfig& config, int kv_heads, const char* mlp_key) {
  DecoderConfig c(config, {.kv_heads = kv_heads,
                           .head_dim = 256,
                           .max_positions = 32768,
                           .rope = {.rotated_share = 0.25, .sections = true},
                           .mlp_key = mlp_key});
  if (!config["attn_output_gate"].flag_or(true)) {
    config["attn_output_gate"].refuse("this family's attention is gated, so use another model");
  }
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.attention.head_norms = c.attention.gated = true;
  c.norm.one_plus = c.vocabulary.norm.one_plus = c.attention.one_plus = true;
  return c;
}

// Its layer always has attention.
std::unique_ptr<MtpModule> load_qwen_mtp(const DecoderConfig& c, const MoeDecoderConfig* experts,
                                         const Scope& s, const Rotary& rotary) {
  const Scope own = s / "layers" / 0;
  auto block = std::make_unique<HybridBlock>();
  block->add(own / "input_layernorm", c.norm,
             Attention(own / "self_attn", c.attention, rotary, c.layers - 1));
  block->add(own / "post_attention_layernorm", c.norm,
             experts != nullptr ? HybridBlock::Layer(Moe(own / "mlp", experts->moe, {}, 0))
                                : GatedMlp(own / "mlp", c.mlp));
  return load_mtp({s / "pre_fc_norm_embedding", s / "pre_fc_norm_hidden", s / "fc", s / "norm"},
                  c.norm, std::move(block));
}

// `experts` is null for a dense model.
Network qwen_hybrid_network(const ModelConfig& config, const DecoderConfig& c,
                            const MoeDecoderConfig* experts, bool interleaved, const Scope& root) {
  RecurrentConfig delta = read_recurrent(
      config,
      {config["linear_num_value_heads"], config["linear_num_key_heads"],
       config["linear_value_head_dim"], config["linear_key_head_dim"],
       config["linear_conv_kernel_dim"], config["hidden_act"], config["time_step_limit"]},
      c.norm, {.heads = 32, .groups = 16, .value_dim = 128, .key_dim = 128, .delta = true});
  delta.interleaved = interleaved;
  const std::vector<bool> recurrent = read_recurrent_layers(
      config, c.layers, config["full_attention_interval"].integer_or(4, 1, kMaxPositions));

  // Beside a vision tower, the text model is one level down.
  const bool nested = root.context().weights.find("model.language_model.norm.weight") != nullptr;
  const Scope s = root / (nested ? "model.language_model" : "model");
  const Rotary rotary(s, c.rope);
  const RecurrentPosition position(s);
  Network network{.vocabulary = {{s / "embed_tokens", s / "norm", root / "lm_head"}, c.vocabulary},
                  .max_positions = c.rope.max_positions};
  if (experts != nullptr) {
    const auto layers = static_cast<int>(std::ranges::count(experts->sparse, true));
    network.routes = declare_route_log(s, layers, experts->moe);
  }
  for (int layer = 0, log_layer = 0; layer < c.layers; ++layer) {
    const StagePart part(s, layer, c.layers);
    const Scope own = s / "layers" / layer;
    using Layer = HybridBlock::Layer;
    HybridBlock& block = HybridBlock::append_to(network);
    block.add(own / "input_layernorm", c.norm,
              recurrent[layer] ? Layer(Recurrent(own / "linear_attn", delta, position))
                               : Attention(own / "self_attn", c.attention, rotary, layer));
    block.add(own / "post_attention_layernorm", c.norm,
              experts != nullptr && experts->sparse[layer]
                  ? Layer(Moe(own / "mlp", experts->moe, network.routes, log_layer++))
                  : GatedMlp(own / "mlp", c.mlp));
  }
  if (root.context().wants_mtp && states_mtp(config, "mtp_num_hidden_layers", 1)) {
    if (const Json own = config["mtp_use_dedicated_embeddings"]; own.flag_or(false)) {
      own.refuse("MTP is supported only with the model's embeddings, so use another draft method");
    }
    const StagePart part(s, s.context().placement.is_last());
    network.mtp = load_qwen_mtp(c, experts, root / "mtp", rotary);
  }
  return network;
}

}  // namespace

Network build_qwen3_next(const ModelConfig& config, const Scope& root) {
  const DecoderConfig c = qwen_hybrid_config(config, 2, "intermediate_size");
  MoeDecoderConfig experts(config, c, "moe_intermediate_size");
  experts.read_qwen_layers(config);
  experts.read_gated_shared_expert(config);
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(true);
  return qwen_hybrid_network(config, c, &experts, /*interleaved=*/true, root);
}

Network build_qwen3_5(const ModelConfig& config, const Scope& root) {
  const DecoderConfig c = qwen_hybrid_config(config, 4, "intermediate_size");
  return qwen_hybrid_network(config, c, nullptr, /*interleaved=*/false, root);
}

Network build_qwen3_5_moe(const ModelConfig& config, const Scope& root) {
  const DecoderConfig c = qwen_hybrid_config(config, 2, "shared_expert_intermediate_size");
  MoeDecoderConfig experts(config, c, "moe_intermediate_size");
  experts.read_gated_shared_expert(config);
  experts.moe.router.normalise = true;
  return qwen_hybrid_network(config, c, &experts, /*interleaved=*/false, root);
}

}  // namespace tokenmill
