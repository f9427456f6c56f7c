// Mamba-2 layers and nothing else.

#include "models/families/hybrid.h"

namespace tokenmill {

Network build_mamba2(const ModelConfig& config, const Scope& root) {
  const int layers = config.size("num_hidden_layers", kMaxLayers);
  const NormConfig norm{read_gemm_width(config, "hidden_size"),
                        static_cast<float>(config["layer_norm_epsilon"].positive_or(1e-5))};
  // Codestral's config sets `norm_before_gate`, and its authors' code gates first all the same.
  RecurrentConfig mamba = read_recurrent(
      config,
      {config["num_heads"], config["n_groups"], config["head_dim"], config["state_size"],
       config["conv_kernel"], config["hidden_act"], config["time_step_limit"]},
      norm, {.heads = 128, .groups = 8, .value_dim = 64, .key_dim = 128});
  mamba.projection_bias = config["use_bias"].flag_or(false);
  mamba.convolution_bias = config["use_conv_bias"].flag_or(true);

  const Scope s = root / "backbone";
  Network network{
      .vocabulary = {{s / "embeddings", s / "norm_f", root / "lm_head"},
                     {.size = config.size("vocab_size", kMaxVocabulary),
                      .norm = norm,
                      .tied = config["tie_word_embeddings"].flag_or(false)}},
      .max_positions = config["max_position_embeddings"].integer_or(1 << 18, 1, kMaxPositions)};
  const RecurrentPosition position(s);
  for (int layer = 0; layer < layers; ++layer) {
    const StagePart part(s, layer, layers);
    const Scope block = s / "layers" / layer;
    HybridBlock::append_to(network).add(block / "norm", norm,
                                        Recurrent(block / "mixer", mamba, position));
  }
  return network;
}

}  // namespace tokenmill
