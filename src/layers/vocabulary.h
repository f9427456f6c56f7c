#pragma once

#include "layers/norm.h"

namespace tokenmill {

struct VocabularyConfig {
  int size = 0;
  NormConfig norm{};  // its size is the hidden size
  bool tied = false;
  float embedding_scale = 1;
  float logit_scale = 1;
};

// The two ends of a model: tokens to the residual stream, and that to logits. Every rank holds both
// whole. As in transformers, a tied model may store either matrix, and one that stores two that
// differ is not tied.
class Vocabulary {
 public:
  struct Scopes {
    Scope embedding;
    Scope norm;
    Scope head;
  };

  Vocabulary(const Scopes& scopes, const VocabularyConfig& config);

  int size() const { return static_cast<int>(table_.rows); }
  int hidden() const { return static_cast<int>(table_.cols); }
  const RmsNorm& norm() const { return norm_; }
  const Linear& output() const { return head_; }
  Residual embed(Step& step) const;
  void head(Step& step, Residual x, const std::int32_t* rows, const Matrix& logits) const;

 private:
  Matrix table_;
  AdapterSite table_adapters_;
  RmsNorm norm_;
  Linear head_;
  float embedding_scale_;
  float logit_scale_;
};

}  // namespace tokenmill
