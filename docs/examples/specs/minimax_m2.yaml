# Mixtral's experts behind a sigmoid router with a bias, and a QK-norm over all heads.
version: 1
base: mixtral
config:
  partial_rotary_factor: null
require:
  scoring_func: sigmoid
  use_routing_bias: true
  use_qk_norm: true
  qk_norm_type: per_layer
  shared_intermediate_size: 0
ignore_keys: [router_jitter_noise]
layers:
  attention:
    qk_norm: {over: all_heads}
    rope: {fraction: $partial_rotary_factor else $rotary_dim / $head_dim}
  moe:
    router: {scores: sigmoid, bias: e_score_correction_bias}
