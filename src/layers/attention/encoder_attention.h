#pragma once

#include "kernels/attention/bidirectional.h"
#include "layers/attention/attention_spec.h"
#include "layers/branch.h"

namespace tokenmill {

class EncoderAttention;

// Attention in both directions within each span, which must hold a whole input. It has no cache.
struct EncoderAttentionSpec {
  using Layer = EncoderAttention;

  std::string name = "attention";
  int heads = 0;  // these two over all ranks
  int kv_heads = 0;
  int head_dim = 0;  // a multiple of 8, up to 128
  int window = 0;    // a token sees those that are fewer than this many away; 0 is all
  RopeSpec rope{};
  bool qkv_bias = false;
  bool output_bias = false;
  float softmax_scale = 0;  // 0: one over the root of the head size
  AttentionSpec::Names names{};
  // The whole name of an embedding, [32, heads], of T5's buckets of distance. Empty is none.
  std::string relative_bias{};
  // If positive, each head gets an RMSNorm. Those of the values have no weight.
  float head_norm_epsilon = 0;
};

class EncoderAttention {
 public:
  EncoderAttention(const Scope& parent, const EncoderAttentionSpec& spec);

  BranchResult operator()(Step& step, const BranchCall& call) const;

 private:
  EncoderAttention(const Scope& scope, const EncoderAttentionSpec& spec,
                   const AttentionSpec& projections);

  Linear qkv_;
  std::optional<Norm> head_norm_;      // without a weight
  const float* head_gains_ = nullptr;  // those weights, for each column of queries and keys
  std::optional<Rotary> rotary_;
  bool interleaved_;
  BidirectionalAttention op_;  // less its inputs and outputs
  Linear projection_;
};

}  // namespace tokenmill
