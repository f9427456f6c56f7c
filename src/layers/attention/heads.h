#pragma once

#include "kernels/attention/heads.h"
#include "layers/attention/kv_pages.h"
#include "layers/branch.h"

namespace tokenmill {

// From a layer's input to queries that are ready for attention, and keys and values in the cache.
class HeadInputs {
 public:
  struct Result {
    Matrix queries;       // [rows, heads * the cache's head size]
    Matrix gates;         // or absent
    bool fused = false;   // RoPE was part of the GEMM
    RopeAndCache left{};  // unless its `qkv` is absent, this is left for attention to do
  };

  // `scope` is attention's own module.
  HeadInputs(const Scope& scope, const AttentionSpec& spec, const KvPages& pages);

  // The matrices are scratch. `attends` says that attention follows.
  Result operator()(Step& step, const BranchInput& x, DType dtype, bool attends = false) const;

 private:
  KvPages pages_;
  Rotary rotary_;
  Linear qkv_;
  std::optional<Linear> gate_;
  std::int64_t gate_cols_;  // at the end of `qkv_`
  PrepareHeads op_;         // less its inputs and outputs
};

// From attention's result to the output projection's input.
class HeadOutputs {
 public:
  HeadOutputs(const Scope& scope, const AttentionSpec& spec, const KvPages& pages);

  // Whether the two differ. If not, attention may write the projection's own form.
  bool needed() const { return scales_ || norm_.weight.present(); }
  // The result is `mixed` or scratch.
  Matrix operator()(Step& step, const Matrix& mixed, const Matrix& gates) const;

 private:
  std::int64_t cols_;
  bool scales_;
  FinishHeads scale_;
  FinishHeads norm_;
};

}  // namespace tokenmill
