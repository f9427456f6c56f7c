#pragma once

#include "layers/residual.h"

namespace tokenmill {

// In the order in which a token meets them.
struct VocabularySpec {
  int size = 0;
  std::string embedding = "embed_tokens";
  // Of the embedding and the head. Unless it is 0 or the hidden size, the two projections lead to
  // the residual stream and back.
  int width = 0;
  float embedding_scale = 1;
  bool rounds_embedding_scale = false;  // to the model's dtype, before it multiplies
  std::string project_in = "project_in";
  std::string token_types{};  // a table to add, with a row for each type; empty is none
  int token_type_count = 0;
  std::string positions{};  // a learned table to add, with a row for each; empty is none
  int position_offset = 0;  // unused rows before the first position's
  // As in RoBERTa, the token `position_offset` - 1 is padding. It takes that row, and no position.
  bool counts_positions = false;
  std::optional<NormSpec> embedding_norm{};
  bool has_norm = true;  // otherwise the head reads the last layer's output as it is
  NormSpec norm{};
  std::string project_out = "project_out";
  std::string head = "lm_head";  // beside the model's root, not under it; empty is none
  bool tied = false;
  bool head_bias = false;  // its own, even if it is tied
  float logit_scale = 1;
  float logit_softcap = 0;  // if positive, logits are this times the tanh of themselves over this
  float segment_scale = 1;  // multiplies the rows of segments, which `embedding_scale` does not
};

// As transformers' scaled embeddings hold their factor.
float rounded_scale(float scale, DType dtype);

// Tokens to rows of a table, of which each rank holds a range.
class Embedding {
 public:
  // `tensor` is the stored table's name, [tokens, hidden]. Its rows are multiplied by `scale`.
  Embedding(const Scope& scope, const std::string& tensor, int tokens, int hidden, float scale = 1);

  const Matrix& table() const { return table_; }
  const Slice& tokens() const { return tokens_; }
  // Those of `ids`, or else the batch's, as kept memory.
  Matrix operator()(Step& step, const std::int32_t* ids = nullptr) const;

 private:
  Slice tokens_;
  Matrix table_;
  float scale_;
  AdapterSite adapters_;
};

// A layer that gives logits. Each rank computes a range of them, and all get all.
class OutputHead {
 public:
  // `own` has the outputs `scope.share(outputs)`, and is no target of adapters itself.
  OutputHead(const Scope& scope, int outputs, Linear own, const AdapterSite& adapters = {});

  std::int64_t outputs() const { return shares_.front().total; }
  const Linear& linear() const { return own_; }
  const AdapterSite& adapters() const { return adapters_; }
  // As `Linear`'s; `logits` is FP32. With adapters it has room for their tokens too, and `x` is
  // unquantised.
  void operator()(Step& step, const Operand& x, const Matrix& logits,
                  const std::int32_t* gather = nullptr) const;

 private:
  void multiply(Step& step, const Operand& x, const Matrix& out, const std::int32_t* gather) const;

  Linear own_;
  AdapterSite adapters_;
  std::vector<Slice> shares_;  // per rank
};

// The two ends of a model: tokens to the residual stream on the first stage, and that to logits on
// the last. As in transformers, a tied model may store either matrix, and one that stores two that
// differ is not tied.
class Vocabulary {
 public:
  Vocabulary(const Scope& top, const Scope& root, const VocabularySpec& spec);

  int hidden() const { return static_cast<int>(embedding_.table().cols); }
  const Norm& norm() const { return norm_.value(); }
  const OutputHead& output() const { return head_.value(); }
  // With the rows of segments, and without positions and their norm.
  Matrix embed_tokens(Step& step) const;
  Residual embed(Step& step) const;
  // What the head would read, as scratch: of `count` rows as in `head`, or of all if that is null.
  Matrix final_states(Step& step, const Residual& x, const std::int32_t* rows,
                      std::int64_t count) const;
  // `logits` has room for the tokens that adapters add, which only a step with adapters writes.
  void head(Step& step, const Residual& x, const std::int32_t* rows, const Matrix& logits) const;

 private:
  const std::int32_t* position_rows(Step& step) const;

  VocabularySpec spec_;
  Embedding embedding_;
  std::optional<Linear> project_in_;  // this and all below but the head are whole on each rank
  Matrix token_types_;                // these two may be absent
  Matrix positions_;
  std::optional<Norm> embedding_norm_;
  std::optional<Norm> norm_;
  std::optional<Linear> project_out_;
  Matrix head_bias_;  // may be absent
  std::optional<OutputHead> head_;
};

}  // namespace tokenmill
