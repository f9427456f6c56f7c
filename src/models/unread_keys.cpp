#include "models/unread_keys.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace tokenmill {
namespace {

// Only add to this list: a spec file that opens today must open in every later release.
constexpr std::array kKeysOutsideTheEquations{
    // About the file, or read apart from the family.
    "_*", "architectures", "auto_map", "model_type", "name_or_path", "transformers_version",
    "dtype", "torch_dtype", "quantization_config", "compression_config", "rope_parameters",
    "text_config", "is_causal",
    // Tokens and towers.
    "tokenizer_class", "*_token_id", "*_token_ids", "*_token_index", "vision_config",
    "audio_config", "task_specific_params", "id2label", "label2id",
    // Training.
    "*dropout", "*dropout_prob", "*dropout_rate", "*pdrop", "initializer_range", "init_std",
    "*_loss_coef", "aux_loss_alpha", "seq_aux", "gradient_checkpointing", "pretraining_tp",
    "unsloth_*",
    // How transformers runs it, and what it returns.
    "use_cache", "cache_implementation", "attn_implementation", "use_flash_attn", "return_dict",
    "output_attentions", "output_hidden_states", "output_router_logits", "num_logits_to_keep",
    // What transformers 4 wrote into every nested config.
    "chunk_size_feed_forward", "torchscript", "use_bfloat16", "tf_legacy_loss", "problem_type",
    "finetuning_task", "prefix", "is_decoder", "tie_encoder_decoder", "do_sample", "temperature",
    "top_p", "typical_p", "*_penalty", "max_length", "min_length", "early_stopping", "num_beams",
    "num_beam_groups", "num_return_sequences", "*no_repeat_ngram_size", "output_scores",
    "return_dict_in_generate", "remove_invalid_values", "*suppress_tokens"};

}  // namespace

bool is_outside_equations(const std::string& key) {
  return std::ranges::any_of(kKeysOutsideTheEquations, [&](const char* pattern) {
    return fnmatch(pattern, key.c_str(), 0) == 0;
  });
}

std::vector<std::string> unread_keys(const ModelConfig& config) {
  std::vector<std::string> keys = config.unasked_keys();
  std::erase_if(keys, is_outside_equations);
  return keys;
}

}  // namespace tokenmill
