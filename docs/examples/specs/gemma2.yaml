# Four norms to a layer, soft caps, and a window in every other layer.
version: 1
base: llama
config:
  hidden_act: $hidden_activation
  tie_word_embeddings: $tie_word_embeddings else true
  layer_types: null
ignore_keys: [sliding_window_size]
norms: {weight: one_plus}
embedding:
  scale: $hidden_size ** 0.5
  round_scale: true
layers:
  - attention:
      norm_after: post_attention_layernorm
      scale: $query_pre_attn_scalar ** -0.5
      softcap: $attn_logit_softcapping
    mlp:
      norm_before: pre_feedforward_layernorm
      norm_after: post_feedforward_layernorm
  - where: $layer_types[layer] == 'sliding_attention' else layer % 2 == 0
    attention: {window: $sliding_window}
head: {softcap: $final_logit_softcapping}
