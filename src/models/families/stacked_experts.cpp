// DBRX and Aria, which store all experts of a layer in a few tensors.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

void read_dbrx_attention(DecoderConfig& c, const ModelConfig& config) {
  const Json own = config["attn_config"];
  AttentionSpec& attention = c.attention;
  attention.name = "norm_attn_norm.attn";
  attention.names = {"Wqkv", "Wqkv", "Wqkv", "out_proj"};
  attention.clip = static_cast<float>(own["clip_qkv"].positive_or(0));
  attention.shape.kv_heads = own["kv_n_heads"].integer_or(1, 1, kMaxHeads);
  if (attention.shape.heads % attention.shape.kv_heads != 0) {
    own["kv_n_heads"].refuse(text("it must divide the {} attention heads", attention.shape.heads));
  }
  // The authors read the inner base, and transformers 5 only the outer.
  const Json inner = own["rope_theta"];
  const Json outer = config["rope_theta"];
  if (inner.present() && outer.present() && inner.positive() != outer.positive() &&
      !config.overrides("rope_theta")) {
    inner.refuse("the outer rope_theta differs, so make them agree");
  }
  const RopeConfig read = read_rope(config, outer.present() ? outer : inner, config["rope_scaling"],
                                    attention.shape.head_dim, c.max_positions, {});
  attention.rope = read.rope;
  c.max_positions = read.max_positions;
}

MoeConfig dbrx_experts(const ModelConfig& config, const DecoderConfig& c) {
  const Json own = config["ffn_config"];
  MoeConfig experts(c, {own["ffn_hidden_size"], own["moe_num_experts"], own["moe_top_k"]});
  MoeSpec& moe = experts.moe;
  const Json power = own["moe_normalize_expert_weights"];  // of the norm that divides them
  if (power.positive_or(1) != 1) power.refuse("only 1 and null are supported");
  moe.router.normalise = !is_null(power);
  moe.name = "ffn";
  moe.experts.activation = read_activation(own["ffn_act_fn"]["name"], "silu");
  moe.experts.names = {.router = "router.layer",
                       .stacked_gate_up = "experts.mlp.w1",
                       .stacked_down = "experts.mlp.w2",
                       .stacked_up = "experts.mlp.v1"};
  moe.experts.stacked = true;
  moe.experts.gate_up_layout = {.flat = true};
  moe.experts.down_layout = {.transposed = true, .flat = true};
  return experts;
}

}  // namespace

ModelSpec dbrx(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048,
                           .epsilon = 1e-5,
                           .head_dim_key = "",
                           .epsilon_key = "",
                           .mlp_key = "",
                           .activation_key = "",
                           .rotary = false,
                           .hidden_key = "hidden_size|d_model",
                           .layers_key = "num_hidden_layers|n_layers",
                           .heads_key = "num_attention_heads|n_heads",
                           .kv_heads_key = "",
                           .positions_key = "max_position_embeddings|max_seq_len",
                           .mlp_factor = 1});
  c.norm.layer_norm = true;
  c.norm_names = {"norm_attn_norm.norm_1", "norm_attn_norm.norm_2"};
  read_dbrx_attention(c, config);
  ModelSpec spec = dbrx_experts(config, c).model(c);
  spec.root = "transformer";
  spec.layers_name = "blocks";
  spec.vocabulary.embedding = "wte";
  spec.vocabulary.norm.name = "norm_f";
  return spec;
}

ModelSpec aria_text(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048, .usual = {4096, 4096, 32, 32, 32000}});
  c.read_windows(config, false);
  c.read_biases(config);
  MoeConfig experts(c,
                    {config["intermediate_size"], config["moe_num_experts"], config["moe_topk"]});
  MoeSpec& moe = experts.moe;
  moe.router.normalise = true;
  // As published, and as transformers 5 saves them.
  moe.experts.names = {.router = "router",
                       .stacked_gate_up = "experts.fc1.weight|experts.gate_up_proj",
                       .stacked_down = "experts.fc2.weight|experts.down_proj"};
  moe.experts.stacked = true;
  moe.experts.gate_up_layout = moe.experts.down_layout = {.transposed = true};
  experts.read_shared_experts(config, "moe_num_shared_experts", 2);
  if (moe.shared) moe.shared->bias = c.mlp.bias;
  moe.experts.activation = {Activation::Kind::kSilu};  // `hidden_act` is only the shared one's
  return experts.model(c);
}

}  // namespace tokenmill::families
