#pragma once

#include "kernels/attention/kv_cache.h"
#include "layers/attention/rotary.h"
#include "layers/norm.h"

namespace tokenmill {

struct AttentionConfig {
  int hidden = 0;
  AttentionShape shape{};  // over all ranks
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;  // RMS norms on each query and key head
  float epsilon = 0;
  bool one_plus = false;    // those norms multiply by 1 + their stored weights
  bool gated = false;       // each head of q_proj ends in a gate, whose sigmoid scales its output
  float softmax_scale = 0;  // 0: one over the root of the head size
  int inputs = 0;           // of the queries, keys and values; 0 is `hidden`
  std::vector<std::string> input_norms{"input_layernorm"};  // see `KvSource`
};

// Causal grouped-query attention with rotary positions. It declares its pages of keys and values.
class Attention {
 public:
  Attention(const Scope& scope, const AttentionConfig& config, const Rotary& rotary, int layer);

  // If `input` is present, [rows, inputs], it is read in place of the norm.
  Matrix operator()(Step& step, const Normed& x, const Matrix& input = {}) const;
  // Only writes the keys and values.
  void cache(Step& step, const Matrix& input) const;

 private:
  void* planned_workspace(Step& step) const;
  // Returns whether RoPE was part of the GEMM.
  bool project(Step& step, const LinearInput& input, const Matrix& angles, const Matrix& qkv) const;

  AttentionShape shape_;  // this rank's
  Rotary rotary_;
  Linear qkv_;
  Linear output_;
  Matrix query_norm_;
  Matrix key_norm_;
  float epsilon_;
  bool gated_;
  float softmax_scale_;
  KvCache cache_;
  const void* plan_key_;
};

}  // namespace tokenmill
