#pragma once

#include <optional>

#include "kernels/attention/kv_cache.h"
#include "kernels/attention/temperature.h"
#include "layers/attention/rotary.h"
#include "layers/norm.h"

namespace tokenmill {

class Attention;

// What a norm of queries or keys covers, and how its weights are stored.
enum class HeadNormKind : std::uint8_t {
  kShared,    // each head by itself, with one weight for all: [head_dim]
  kStacked,   // each with a weight of its own, in one tensor: [heads, head_dim]
  kListed,    // the same, with head i's in the module "norms.i"
  kAllHeads,  // one RMSNorm over all heads: [heads * head_dim]
};

// Multiplies attention's result, before the output projection, by a function of the layer's input.
struct OutputGateSpec {
  // Its projection, which has no bias. If empty, each head of the queries' ends in its gate.
  std::string name{};
  bool per_head = false;  // one value for a head, and not for each channel
  bool softplus = false;  // otherwise a sigmoid
};

// Causal attention with GQA. In order: the projections, `head_norms`, `clip`, `rope`,
// `temperature`, the scores with `softcap` or `alibi_slopes`, the softmax with `sinks`, then
// `value_scale`, `gate`, `output_norm` and the output projection.
struct AttentionSpec {
  using Layer = Attention;
  // One module under several names holds their rows in turn, in each of `qkv_groups`.
  struct Names {
    std::string queries = "q_proj";
    std::string keys = "k_proj";
    std::string values = "v_proj";
    std::string output = "o_proj";
    std::string query_norm = "q_norm";
    std::string key_norm = "k_norm";
    std::string sinks = "sinks";  // a tensor, [heads]
  };

  std::string name = "self_attn";
  AttentionShape shape{};  // over all ranks. The head size is any multiple of 4, up to 512
  RopeSpec rope{};
  bool qkv_bias = false;
  bool output_bias = false;
  std::optional<NormSpec> head_norms{};  // of queries and of keys, named in `names`
  HeadNormKind head_norm_kind = HeadNormKind::kShared;
  bool norms_follow_rope = false;
  float clip = 0;  // if positive, queries, keys and values are clamped to within it
  QueryTemperature temperature{};
  float softmax_scale = 0;  // 0: one over the root of the head size
  float softcap = 0;        // if positive, a score is this times the tanh of itself over this
  std::vector<float> alibi_slopes{};  // none, or for each head what a token of distance costs
  bool sinks = false;  // each head has a learned score, which takes weight and has no value
  int value_dim = 0;   // of a head's values; 0: the head size
  float value_scale = 1;
  float value_norm_epsilon = 0;   // if positive, each value head gets an RMSNorm with no weight
  bool values_from_keys = false;  // values are the keys' projection, before any norm or RoPE
  // An earlier layer on the same pipeline stage, whose cached keys and values it reads. It then has
  // none of their weights.
  std::optional<int> kv_from{};
  std::optional<OutputGateSpec> gate{};
  std::optional<NormSpec> output_norm{};  // an RMSNorm over all heads' results
  Names names{};
  int qkv_groups = 1;         // each has an equal share of the queries, the keys and the values
  bool values_first = false;  // in such a module, the values come before the keys
  bool transposed = false;    // see `LinearPart`
  // Those whose outputs it reads side by side, which bound an FP8 cache. `Block` puts its own here.
  std::vector<NormSpec> input_norms{};
  bool bidirectional_images = false;  // an image's tokens also see its later ones

  int value_size() const { return value_dim > 0 ? value_dim : shape.head_dim; }
  bool gate_in_queries() const { return gate && gate->name.empty(); }
};

// Throws, naming the module at `path` and the option, unless `Attention` can run it.
void check_attention_spec(const AttentionSpec& spec, const std::string& path);

}  // namespace tokenmill
