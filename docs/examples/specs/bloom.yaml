# Other names for all keys, ALiBi in place of RoPE, and a norm on the embedding.
version: 1
base: llama
config:
  hidden_size: $hidden_size else $n_embed
  intermediate_size: 4 * ($hidden_size else $n_embed)
  num_hidden_layers: $n_layer
  num_attention_heads: $n_head else $num_attention_heads
  max_position_embeddings: $seq_length else 2048
  rms_norm_eps: $layer_norm_epsilon
  hidden_act: gelu_new
  attention_bias: true
  mlp_bias: true
  tie_word_embeddings: true
require: {apply_residual_connection_post_layernorm: false}
ignore_keys: [slow_but_exact]
root: transformer|
layer_list: h
norms: {kind: layer, bias: true}
embedding: {name: word_embeddings, norm: word_embeddings_layernorm}
layers:
  attention:
    name: self_attention
    qkv: query_key_value
    qkv_groups: $n_head else $num_attention_heads
    output: dense
    rope: null
    alibi: true
  mlp: {gate: null, up: dense_h_to_4h, down: dense_4h_to_h}
head: {norm: ln_f}
