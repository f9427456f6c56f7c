#pragma once

#include <optional>

#include "kernels/row_lora.h"
#include "layers/norm.h"
#include "layers/rotary.h"

namespace tokenmill {

struct LatentAttentionConfig {
  int hidden = 0;
  LatentShape shape{};  // over all ranks
  int query_rank = 0;   // 0: queries come straight from the input
  int key_dim = 0;      // of a head, without its rotated part
  int value_dim = 0;
  bool bias = false;
  bool interleaved = false;  // as in `CacheLatent`
  float softmax_scale = 1;
};

// Multi-head latent attention. It declares pages of latents, which every rank holds whole. Prompts
// take the same absorbed form as decoding, so a token's result does not depend on which it was.
class LatentAttention {
 public:
  LatentAttention(const Scope& scope, const LatentAttentionConfig& config, const Rotary& rotary,
                  int layer);

  Matrix operator()(Step& step, const Normed& x) const;

 private:
  Matrix project_queries(Step& step, const Matrix& compressed) const;
  // Also caches the step's latents.
  void make_queries(Step& step, const Normed& x, const Matrix& queries) const;
  // Runs one of the two absorbed halves of the expansion: the keys' if it is transposed.
  void expand(Step& step, const HeadGemm& op, const char* label) const;

  LatentAttentionConfig config_;  // with this rank's shape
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
};

}  // namespace tokenmill
