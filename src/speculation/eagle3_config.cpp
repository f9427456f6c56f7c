#include "speculation/eagle3_config.h"

#include <cstring>
#include <numeric>

#include "base/error.h"

namespace tokenmill {
namespace {

constexpr std::size_t kMaxAuxLayers = 16;

bool has_qwen3_layer(const ModelConfig& config) {
  return config["model_type"].string_or("") == "qwen3";
}

DecoderDefaults layer_defaults(const ModelConfig& config) {
  if (!has_qwen3_layer(config)) return {.max_positions = 2048};
  return {.kv_heads = 32, .head_dim = 128, .max_positions = 32768};
}

std::vector<int> read_aux_layers(const ModelConfig& config, const std::vector<int>& chosen,
                                 int layers) {
  std::vector<int> aux_layers;
  for (const int layer : chosen) {
    require(layer >= 0 && layer < layers,
            "the Eagle3 layers to capture include {}, and the model has layers 0 to {}", layer,
            layers - 1);
    aux_layers.push_back(layer + 1);
  }
  // At the top the key names the layers entered; inside `eagle_config`, the layers left.
  const char* key = "eagle_aux_hidden_state_layer_ids";
  const int shift = config[key].present() ? 0 : 1;
  const Json stated = shift == 0 ? config[key] : config["eagle_config"][key];
  for (const Json& item : chosen.empty() ? stated.items() : std::vector<Json>{}) {
    aux_layers.push_back(static_cast<int>(item.integer(0, kMaxPositions)) + shift);
    if (aux_layers.back() > layers)
      item.refuse(text("the model that it drafts for has {} layers", layers));
  }
  require(aux_layers.size() <= kMaxAuxLayers, "an Eagle3 head may read {} layers, not {}",
          kMaxAuxLayers, aux_layers.size());
  if (!aux_layers.empty()) return aux_layers;
  require<CheckpointError>(layers >= 3,
                           "an Eagle3 head reads layers 2, L / 2 and L - 3 by default, and the "
                           "model has only {}; name the layers to capture",
                           layers);
  return {2, layers / 2, layers - 3};
}

}  // namespace

ModelConfig read_eagle3_file(const std::string& folder) {
  ModelConfig config(folder, "");
  if (const Json type = config["speculators_model_type"]; type.string_or("eagle3") != "eagle3") {
    type.refuse("only eagle3 heads are supported");
  }
  if (config["transformer_layer_config"].present()) config.lift("transformer_layer_config");
  if (!config["draft_vocab_size"].present()) {
    config["draft_vocab_size"].refuse("an Eagle3 head states it, so this is something else");
  }
  if (config["model_type"].string_or("llama") != "llama" && !has_qwen3_layer(config)) {
    config["model_type"].refuse("only Eagle3 heads with Llama's or Qwen3's layer are supported");
  }
  for (const char* key :
       {"use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"}) {
    const Json part = config["eagle_config"][key];
    if (!part.flag_or(true)) part.refuse("only Eagle3 heads that have it are supported");
  }
  return config;
}

Eagle3Config::Eagle3Config(const ModelConfig& config, const ModelInfo& model,
                           const std::vector<int>& layers)
    : decoder(config, layer_defaults(config)),
      draft_vocab(config.size("draft_vocab_size", decoder.vocab)),
      target_hidden(model.hidden),
      aux_layers(read_aux_layers(config, layers, model.layers)),
      norm_before_residual(config["norm_before_residual"].flag_or(false)),
      norm_before_fc(config["norm_before_fc"].flag_or(false)),
      fc_norm(config["fc_norm"].flag_or(false)),
      norm_output(config["norm_output"].flag_or(false)) {
  if (decoder.vocab != model.vocab_size) {
    config["vocab_size"].refuse(text(
        "the model that it drafts for has {}, so use that model's own head", model.vocab_size));
  }
  const Json hidden =
      config[config["target_hidden_size"].present() ? "target_hidden_size" : "hidden_size"];
  if (hidden.integer(1, kMaxWidth) != target_hidden) {
    hidden.refuse(
        text("the model that it drafts for has a hidden size of {}, so use that model's own head",
             target_hidden));
  }
  if (norm_before_fc && fc_norm) config["fc_norm"].refuse("it cannot go with norm_before_fc");
  decoder.read_windows(config,
                       config["layer_types"].present() && config["sliding_window"].present());
  decoder.attention.qkv_bias = decoder.attention.output_bias =
      config["attention_bias"].flag_or(false);
  // Flat configs may name Qwen3 for a Llama layer, so there the stored tensors decide.
  if (has_qwen3_layer(config) && config["transformer_layer_config"].present()) {
    decoder.attention.head_norms = decoder.norm;
  }
  decoder.mlp.bias = config["mlp_bias"].flag_or(false);
}

std::vector<Token> read_draft_tokens(WeightLoader& weights, const Eagle3Config& config) {
  std::vector<Token> tokens(config.draft_vocab);
  std::iota(tokens.begin(), tokens.end(), 0);
  weights.find("t2d");  // only training needs it
  const StoredTensor* offsets = weights.find("d2t");
  if (offsets == nullptr) return tokens;
  offsets->require_shape({config.draft_vocab});
  const std::string& path = offsets->file->path();
  const bool wide = offsets->type == "I64";
  require<CheckpointError>(wide || offsets->type == "I32",
                           "{}: d2t has type {:.20}, not I64 or I32", path, offsets->type);
  std::vector<std::int32_t> words(tokens.size() * (wide ? 2 : 1));
  offsets->file->read(words.data(), offsets->offset, offsets->bytes);
  for (Token& token : tokens) {
    std::int64_t offset = words[token];
    if (wide) std::memcpy(&offset, &words[2 * token], sizeof(offset));
    require<CheckpointError>(offset >= -token && offset < config.decoder.vocab - token,
                             "{}: d2t moves draft token {} by {}, out of the vocabulary of {}",
                             path, token, offset, config.decoder.vocab);
    token += static_cast<Token>(offset);
  }
  return tokens;
}

}  // namespace tokenmill
