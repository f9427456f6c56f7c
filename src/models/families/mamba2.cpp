// Mamba-2 layers and nothing else.

#include "models/families/recurrent_config.h"

namespace tokenmill::families {

ModelSpec mamba2(const ModelConfig& config) {
  const NormSpec norm{"norm", static_cast<float>(config["layer_norm_epsilon"].positive_or(1e-5))};
  // Codestral's config sets `norm_before_gate`, and its authors' code gates first all the same.
  RecurrentSpec mamba = read_recurrent(
      config,
      {"mixer", config["num_heads"], config["n_groups"], config["head_dim"], config["state_size"],
       config["conv_kernel"], config["hidden_act"], config["time_step_limit"]},
      norm.epsilon, {.heads = 128, .groups = 8, .value_dim = 64, .key_dim = 128});
  mamba.projection_bias = config["use_bias"].flag_or(false);
  mamba.convolution_bias = config["use_conv_bias"].flag_or(true);
  return {.root = "backbone",
          .hidden = read_gemm_width(config, "hidden_size"),
          .max_positions = config["max_position_embeddings"].integer_or(1 << 18, 1, kMaxPositions),
          .vocabulary = {.size = config.size("vocab_size", kMaxVocabulary),
                         .embedding = "embeddings",
                         .norm = norm.named("norm_f"),
                         .tied = config["tie_word_embeddings"].flag_or(false)},
          .layers =
              std::vector(config.size("num_hidden_layers", kMaxLayers), LayerSpec{{norm, mamba}})};
}

}  // namespace tokenmill::families
