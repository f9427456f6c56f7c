#pragma once

#include <optional>

#include "checkpoint/kv_scales.h"
#include "kernels/lora/row_lora.h"
#include "layers/attention/rotary.h"
#include "layers/branch.h"

namespace tokenmill {

class Mla;

struct MlaSpec {
  using Layer = Mla;

  std::string name = "self_attn";
  RopeSpec rope{};
  MlaShape shape{};    // over all ranks
  int query_rank = 0;  // 0: queries come straight from the input
  int key_dim = 0;     // of a head, without its rotated part
  int value_dim = 0;
  bool bias = false;
  float softmax_scale = 1;
  QueryTemperature temperature{};
};

// Multi-head latent attention (MLA). It declares pages of latents, which every rank holds whole.
// Decoding takes the absorbed form, and wide spans the expanded one where the stream prefers it.
class Mla {
 public:
  Mla(const Scope& parent, const MlaSpec& spec) : Mla(spec, parent / spec.name) {}

  BranchResult operator()(Step& step, const BranchCall& call) const;

 private:
  // A step's queries.
  struct Queries {
    HeadMatrices plain;  // the part of each head that is not rotated
    Matrix absorbed;     // [rows, heads * line], with only the rotated end of each head written
  };

  Mla(const MlaSpec& spec, const Scope& scope);
  Matrix project_queries(Step& step, const Matrix& compressed) const;
  // Also caches the step's latents.
  Queries make_queries(Step& step, const BranchInput& x) const;
  // `values` is [rows, heads * value_dim], and for the absorbed form may be only its first rows.
  void attend_absorbed(Step& step, void* plan, const Queries& queries, const Matrix& values) const;
  void attend_expanded(Step& step, void* plan, const Queries& queries, const Matrix& values) const;
  // Runs one of the two absorbed halves of the expansion: the keys' if it is transposed.
  void expand(Step& step, const HeadGemm& op, const char* label) const;

  MlaSpec spec_;  // with this rank's shape
  Rotary rotary_;
  Linear input_;  // the queries or their compressed form, then the latent's line
  std::optional<Linear> query_;
  std::optional<Norm> query_norm_;
  Norm latent_norm_;
  Matrix expansion_;  // [heads * (key_dim + value_dim), rank]: from a latent to keys and values
  // No cached latent depends on its own layer's expansion, so a row's adapter acts on the row
  // alone.
  AdapterSite expansion_adapters_;
  Linear output_;
  Derived<KvScales> latent_scale_;
  StateRef latents_;
  bool can_expand_;
  std::string plan_keys_[2];  // without and with the expanded form
};

}  // namespace tokenmill
