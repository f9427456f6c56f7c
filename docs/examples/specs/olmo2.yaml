# Norms follow each branch, and the QK-norm spans all heads.
version: 1
base: llama
layers:
  attention:
    norm_before: null
    norm_after: post_attention_layernorm
    qk_norm: {over: all_heads}
  mlp:
    norm_before: null
    norm_after: post_feedforward_layernorm
