#pragma once

#include <optional>

#include "kernels/lora/row_lora.h"
#include "layers/attention/rotary.h"
#include "layers/norm.h"

namespace tokenmill {

struct MlaConfig {
  int hidden = 0;
  MlaShape shape{};    // over all ranks
  int query_rank = 0;  // 0: queries come straight from the input
  int key_dim = 0;     // of a head, without its rotated part
  int value_dim = 0;
  bool bias = false;
  bool interleaved = false;  // as in `CacheLatent`
  float softmax_scale = 1;
};

// Multi-head latent attention (MLA). It declares pages of latents, which every rank holds whole.
// Decoding takes the absorbed form, and wide spans the expanded one where the stream prefers it.
class Mla {
 public:
  Mla(const Scope& scope, const MlaConfig& config, const Rotary& rotary, int layer);

  Matrix operator()(Step& step, const Normed& x) const;

 private:
  // A step's queries.
  struct Queries {
    HeadMatrices plain;  // the part of each head that is not rotated
    Matrix absorbed;     // [rows, heads * line], with only the rotated end of each head written
  };

  Matrix project_queries(Step& step, const Matrix& compressed) const;
  // Also caches the step's latents.
  Queries make_queries(Step& step, const Normed& x) const;
  // `values` is [rows, heads * value_dim], and for the absorbed form may be only its first rows.
  void attend_absorbed(Step& step, void* plan, const Queries& queries, const Matrix& values) const;
  void attend_expanded(Step& step, void* plan, const Queries& queries, const Matrix& values) const;
  // Runs one of the two absorbed halves of the expansion: the keys' if it is transposed.
  void expand(Step& step, const HeadGemm& op, const char* label) const;

  MlaConfig config_;  // with this rank's shape
  Rotary rotary_;
  Linear input_;  // the queries or their compressed form, then the latent's line
  std::optional<Linear> query_;
  Matrix query_norm_;
  Matrix latent_norm_;
  Matrix expansion_;  // [heads * (key_dim + value_dim), rank]: from a latent to keys and values
  // No cached latent depends on its own layer's expansion, so a row's adapter acts on the row
  // alone.
  AdapterSite expansion_adapters_;
  Linear output_;
  StateRef cache_;
  bool can_expand_;
  const void* plan_keys_[2];  // without and with the expanded form
};

}  // namespace tokenmill
