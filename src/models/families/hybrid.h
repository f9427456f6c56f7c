#pragma once

#include <functional>

#include "layers/recurrent/recurrent.h"
#include "models/families/moe_decoder.h"

// What the families with recurrent layers share.

namespace tokenmill {

// Layers of any kinds, each of which reads a norm of the residual stream and adds to it.
class HybridBlock final : public Block {
 public:
  using Layer = std::function<Matrix(Step&, const Normed&)>;

  // Adds a block to the network.
  static HybridBlock& append_to(Network& network);

  void add(const Scope& norm, const NormConfig& config, Layer layer);
  void operator()(Step& step, Residual& x) const override;

 private:
  std::vector<std::pair<RmsNorm, Layer>> layers_;
};

// A recurrent layer's settings, under a family's keys.
struct RecurrentKeys {
  Json heads;
  Json groups;
  Json value_dim;
  Json key_dim;
  Json taps;
  Json activation;
  Json step_limits;
};

// Sizes that are missing or "auto" are those of `defaults`.
RecurrentConfig read_recurrent(const ModelConfig& config, const RecurrentKeys& keys,
                               const NormConfig& norm, const ScanShape& defaults);

// Per layer, whether `layer_types` makes it recurrent. Without that list every `interval`th layer
// has attention, or none for 0.
std::vector<bool> read_recurrent_layers(const ModelConfig& config, int layers, int interval);

}  // namespace tokenmill
