#pragma once

#include "models/tower.h"
#include "models/towers/projector.h"

namespace tokenmill {

// For a language model of that `width`, and segments of at most `max_tokens`.
TowerInfo tower_info(const TowerSpec& spec, int width, int max_tokens);

// A vision tower and its projectors. Each rank that has it has all of it, so it exchanges nothing.
// It takes no adapters, and is quantised only where it is stored so.
class VisionTower final : public Tower {
 public:
  // Only the loader and the type of `model` are used.
  VisionTower(const BuildContext& model, TowerSpec spec, const TowerInfo& info);

  std::int64_t activation_bytes(Stream& stream) const override;
  void run(const SegmentContent& content, const Matrix& out, Stream& stream,
           Arena arena) const override;

 private:
  struct Frame;

  void load_embeddings(const Scope& root);
  Frame allocate_frame(Step& step, int patches) const;
  Residual embed(Step& step, const Frame& frame, const float* patches) const;
  void project(Step& step, const Frame& frame, Residual& x, int plane, const Matrix& out) const;
  void run_frame(Step& step, const Frame& frame, const float* patches, const Matrix& out) const;

  TowerSpec spec_;
  TowerInfo info_;
  int width_;  // the language model's
  DType dtype_;
  Matrix patch_weight_;  // with columns of zeros, up to a multiple of 8
  Matrix patch_bias_;
  Matrix class_token_;
  Matrix positions_;
  std::optional<Norm> first_norm_;
  std::vector<Block> blocks_;
  std::optional<Norm> last_norm_;
  std::vector<Projector> projectors_;
};

}  // namespace tokenmill
