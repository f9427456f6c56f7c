#pragma once

#include <functional>
#include <utility>

#include "base/error.h"
#include "models/families/rope_config.h"
#include "models/spec.h"

// What families read alike. Each reader refuses, by key, what the ops cannot run.

namespace tokenmill {

constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 1024;
constexpr int kMaxVocabulary = 1 << 22;

// Of the spellings "a|b", the one that the caller overrides, or else the first that has a value, or
// else the last. transformers prefers an alias to the field that it stands for, so list it first.
std::string spelling_of(const ModelConfig& config, std::string_view spellings);
// A size that must be stated, and be a multiple of 8.
int read_gemm_width(const ModelConfig& config, const char* key, int most = kMaxWidth);
// `key` is blamed if the size does not suit.
int checked_head_dim(int size, const Json& key);
// By its name in transformers.
Activation read_activation(const Json& name, const char* fallback);
// Refuses a flag that is set, or any other value that is present.
void refuse_if_set(const Json& value,
                   const char* advice = "this family is supported only without it");
// For keys that only the authors' own code reads: refuses any value but the one given, as JSON.
void allow_only(const ModelConfig& config,
                std::initializer_list<std::pair<const char*, std::string>> values);
inline bool is_null(const Json& value) { return value.stated() && !value.present(); }
// An entry for each layer, or none if the list is absent.
std::vector<Json> read_layer_list(const Json& list, int layers);
// A number from which transformers makes a list for the layers, unless the config has that list.
int read_layer_rule(const ModelConfig& config, const char* key, int by_default, int least,
                    const char* list_key);

// The sizes that a config must state, unless it is a `text_config`: transformers saves only those
// that differ from these there.
struct UsualSizes {
  int hidden = 0;
  int mlp_width = 0;
  int layers = 0;
  int heads = 0;
  int vocab = 0;
};

// What a family's class in transformers assumes for keys that a config leaves out. A key may have
// several spellings, and an empty one means that the family has no such key.
struct DecoderDefaults {
  int heads = 0;     // 0: it must be stated, like `vocab`
  int kv_heads = 0;  // 0: as many as query heads
  int head_dim = 0;  // 0: the hidden size over the heads
  int vocab = 0;
  int max_positions = 0;
  double epsilon = 1e-6;
  bool tied = false;
  RopeDefaults rope{};
  const char* head_dim_key = "head_dim";
  const char* epsilon_key = "rms_norm_eps";
  const char* mlp_key = "intermediate_size";
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  int layers = 0;      // if positive, `num_hidden_layers` is not read
  bool rotary = true;  // otherwise every angle is zero, unless the family sets them
  const char* hidden_key = "hidden_size";
  const char* layers_key = "num_hidden_layers";
  const char* heads_key = "num_attention_heads";
  const char* kv_heads_key = "num_key_value_heads";
  const char* positions_key = "max_position_embeddings";
  int mlp_factor = 0;             // the MLP's width over the hidden size; 0: it must be stated
  int window = 4096;              // of sliding layers; 0 is none
  const char* rope_scaling = "";  // as JSON; empty is none
  UsualSizes usual{};
};

// The norms of a layer's two branches. An empty name is no norm.
struct LayerNormNames {
  std::string before_mixer = "input_layernorm";
  std::string before_mlp = "post_attention_layernorm";
  std::string after_mixer{};
  std::string after_mlp{};
};

// The keys that Llama and its descendants share. A family changes the members, and then asks for
// its layers.
struct DecoderConfig {
  DecoderConfig(const ModelConfig& config, const DecoderDefaults& defaults);

  // If `enabled`, gives `sliding_window` to the layers that `layer_types` marks, or without that
  // list to those for which `slides` holds.
  void read_windows(
      const ModelConfig& config, bool enabled,
      const std::function<bool(int)>& slides = [](int) { return true; });
  // Without `layer_types`, the last layer of each period is full and the others slide.
  void read_periodic_windows(const ModelConfig& config, const char* period_key, int by_default);
  // A RoPE for each type of layer. Older configs have the sliding ones' base under its own key.
  void read_layer_ropes(const ModelConfig& config, const RopeDefaults& full,
                        const RopeDefaults& sliding, const char* sliding_theta_key = "");
  void rotate_only_in_windows() { sliding_rope = std::exchange(attention.rope, {}); }
  // Llama's two keys, `attention_bias` and `mlp_bias`, or only the first.
  void read_biases(const ModelConfig& config, bool by_default = false);
  void read_attention_bias(const ModelConfig& config, bool by_default = false);
  void set_biases(bool present);  // of every projection
  void use_layer_norm() { norm.layer_norm = norm.bias = true; }

  AttentionSpec attention_of(int layer) const { return attention_within(windows[layer]); }
  AttentionSpec attention_within(int window) const;
  // Two branches, with the norms in `norm_names`.
  LayerSpec layer(OpSpec mixer, OpSpec feed_forward) const;
  ModelSpec model(const std::function<LayerSpec(int)>& layer_at) const;
  // With attention and the MLP in every layer.
  ModelSpec model() const;

  int layers;
  int hidden;
  int vocab;
  int max_positions;
  bool tied;
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;
  std::vector<int> windows;              // per layer; 0 is none
  std::optional<RopeSpec> sliding_rope;  // if layers with a window have their own
  LayerNormNames norm_names;
  bool parallel = false;           // both branches read the layer's input
  bool norms_follow_sums = false;  // the norms "before" a branch act on x after it, as in BERT

 private:
  int usual_window_;
};

// Adds the module that `read` gives, if `key` or `num_mtp_layers` counts one. What `read` refuses
// is an error only for a user who asks for MTP.
void read_mtp(ModelSpec& spec, const ModelConfig& config, const char* key, int by_default,
              const std::function<MtpSpec()>& read);

}  // namespace tokenmill
