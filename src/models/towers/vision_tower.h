#pragma once

#include "models/tower.h"
#include "models/towers/projector.h"

namespace tokenmill {

// For a language model of that `width`, and segments of at most `max_tokens`.
TowerInfo tower_info(const TowerSpec& spec, int width, int max_tokens);

// A vision tower and its projectors. Each rank that has it has all of it, so it exchanges nothing.
// It is quantised only where it is stored so.
class VisionTower final : public Tower {
 public:
  // Only the loader, the type and the adapters' targets of `model` are used.
  VisionTower(const BuildContext& model, TowerSpec spec, const TowerInfo& info);

  std::int64_t activation_bytes(Stream& stream, int lora_rank_groups) const override;
  void run(std::span<const TowerInput> inputs, const AdapterTables& adapters, Stream& stream,
           Arena arena) const override;

 private:
  struct Frame;
  struct Pass;

  void load_embeddings(const Scope& root);
  Pass allocate_pass(Step& step, std::span<const Frame> frames) const;
  void upload_layout(Step& step, Pass& pass) const;
  void multiply_patches(Step& step, const Frame& frame, const Matrix& products) const;
  Residual embed(Step& step, const Pass& pass) const;
  void project(Step& step, const Pass& pass, Residual& x, int plane) const;
  void run_pass(Step& step, const Pass& pass) const;
  std::int64_t pass_bytes(std::span<const Frame> frames, Stream& stream) const;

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
