# LayerNorm, fused heads, partial RoPE, and attention beside the MLP.
version: 1
base: llama
config:
  rms_norm_eps: $layer_norm_eps
  rope_theta: $rope_theta else $rotary_emb_base
  partial_rotary_factor: null
  attention_bias: $attention_bias else true
  mlp_bias: true
ignore_tensors: ["*.attention.bias", "*.attention.masked_bias"]
root: gpt_neox
norms: {kind: layer, bias: true}
embedding: embed_in
layers:
  attention:
    name: attention
    qkv: query_key_value
    qkv_groups: $num_attention_heads
    output: dense
    rope: {fraction: $partial_rotary_factor else $rotary_pct}
  mlp:
    parallel: $use_parallel_residual else true
    gate: null
    up: dense_h_to_4h
    down: dense_4h_to_h
head:
  name: embed_out|lm_head
  norm: final_layer_norm
