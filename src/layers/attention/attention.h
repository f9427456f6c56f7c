#pragma once

#include "kernels/attention/attention.h"
#include "layers/attention/heads.h"

namespace tokenmill {

// Runs an `AttentionSpec`. It declares its pages of keys and values.
class Attention {
 public:
  Attention(const Scope& parent, const AttentionSpec& spec);

  BranchResult operator()(Step& step, const BranchCall& call) const;
  // Only writes the keys and values.
  void fill_cache(Step& step, const Matrix& input) const;

 private:
  Attention(const Scope& scope, const AttentionSpec& spec, const KvPages& pages);
  void* planned_workspace(Step& step) const;

  KvPages pages_;
  HeadInputs inputs_;
  PagedAttention op_;  // less its inputs and outputs
  HeadOutputs outputs_;
  Linear projection_;
  std::string plan_key_;
};

}  // namespace tokenmill
