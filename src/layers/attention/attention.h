#pragma once

#include "kernels/attention/kv_cache.h"
#include "layers/attention/rotary.h"
#include "layers/branch.h"

namespace tokenmill {

class Attention;

// Causal attention with GQA and RoPE.
struct AttentionSpec {
  using Layer = Attention;
  // One module under several names holds their rows in turn.
  struct Names {
    std::string queries = "q_proj";
    std::string keys = "k_proj";
    std::string values = "v_proj";
    std::string output = "o_proj";
    std::string query_norm = "q_norm";
    std::string key_norm = "k_norm";
  };

  std::string name = "self_attn";
  AttentionShape shape{};  // over all ranks
  RopeSpec rope{};
  bool qkv_bias = false;
  bool output_bias = false;
  std::optional<NormSpec> head_norms{};  // RMSNorm of each query and key head, named in `names`
  bool gated = false;       // each head of q_proj ends in a gate, whose sigmoid scales its output
  float softmax_scale = 0;  // 0: one over the root of the head size
  Names names{};
  bool transposed = false;  // see `LinearPart`
  // Those whose outputs it reads side by side, which bound an FP8 cache. `Block` puts its own here.
  std::vector<NormSpec> input_norms{};
};

// It declares its pages of keys and values.
class Attention {
 public:
  Attention(const Scope& parent, const AttentionSpec& spec);

  BranchResult operator()(Step& step, const BranchCall& call) const;
  // Only writes the keys and values.
  void fill_cache(Step& step, const Matrix& input) const;

 private:
  Attention(const Scope& parent, const Scope& scope, const AttentionSpec& spec);
  void* planned_workspace(Step& step) const;
  // Returns whether RoPE was part of the GEMM.
  bool project(Step& step, const LinearInput& input, const Matrix& angles, const Matrix& qkv) const;

  AttentionShape shape_;  // this rank's
  Rotary rotary_;
  Linear qkv_;
  Linear output_;
  Matrix query_norm_;
  Matrix key_norm_;
  float epsilon_ = 0;
  bool gated_;
  float softmax_scale_;
  KvCache cache_;
  std::string plan_key_;
};

}  // namespace tokenmill
