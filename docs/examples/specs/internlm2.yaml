version: 1
base: llama
config:
  attention_bias: $bias
embedding: tok_embeddings
layers:
  attention:
    name: attention
    norm_before: attention_norm
    qkv: wqkv
    qkv_groups: $num_key_value_heads
    output: wo
  mlp:
    name: feed_forward
    norm_before: ffn_norm
    gate: w1
    up: w3
    down: w2
head: output
