#pragma once

#include "models/towers/spec.h"

namespace tokenmill {

class Projector {
 public:
  // `top` is the checkpoint's, in the tower's context, and `width` the language model's.
  Projector(const Scope& top, const TowerSpec& tower, const ProjectorSpec& spec, int width);

  // A token for each square of rows. `patches` has no gaps between its rows, and is overwritten.
  void operator()(Step& step, const Matrix& patches, const Matrix& out) const;

 private:
  Matrix merged(Step& step, const Matrix& patches) const;

  int square_;
  float pooling_factor_;
  int merged_width_;
  std::optional<Norm> patch_norm_;
  const float* shift_;
  const float* scale_;
  std::optional<Norm> norm_;
  std::optional<Linear> inner_;
  Activation activation_;
  Linear output_;
};

}  // namespace tokenmill
