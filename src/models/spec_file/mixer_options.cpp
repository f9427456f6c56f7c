// The options of the ops that mix tokens: attention, MLA and the recurrent layers.

#include <algorithm>
#include <array>

#include "models/spec_file/tables.h"

namespace tokenmill {
namespace {

constexpr OptionRange<int> kHeadsOption{1, kMaxHeads};
constexpr OptionRange<int> kWindowOption{1, kMaxPositions, true};

bool rotates(const RopeSpec& rope) {
  return std::ranges::any_of(rope.frequencies, [](float frequency) { return frequency != 0; });
}

bool recomputes(const std::optional<Json>& rope) {
  return rope && rope->is_object() &&
         std::ranges::any_of(std::array{"theta", "fraction", "scaling", "frequencies"},
                             [&](const char* key) { return (*rope)[key].stated(); });
}

// What is not given is as the base's config says.
void compute_rope(Options& o, RopeSpec& rope, int head_dim) {
  const auto theta = o.computed("theta", "a number above 1", "The base. Default: `rope_theta`");
  const auto fraction =
      o.computed("fraction", "a number up to 1",
                 "The share of a head that rotates. Default: `partial_rotary_factor`, or 1");
  const auto given =
      o.any("scaling", "a mapping, or null", "As a config's `rope_scaling`, which is the default");
  const bool is_asked = theta || fraction || given;
  if (o.lists() || o.given("frequencies") || (!is_asked && rotates(rope))) return;

  SpecEdit& edit = o.edit();
  const ModelConfig& outer = *edit.config;
  const Json scaling = given ? *given : outer["rope_scaling"];
  const auto stated = [&](const std::optional<Json>& own, const char* key) {
    return own ? *own : given && scaling[key].present() ? scaling[key] : outer[key];
  };
  const Json base = stated(theta, "rope_theta");
  if (!base.is_number() || base.number() <= 1) {
    o.refuse("theta", base, theta ? "a number above 1" : "above 1, or else give rope.theta");
  }
  const Json share = stated(fraction, "partial_rotary_factor");
  const double rotated = !share.present()    ? head_dim
                         : share.is_number() ? share.number() * head_dim
                                             : 0;
  if (rotated < 2 || rotated > head_dim || static_cast<int>(rotated) % 2 != 0) {
    o.refuse("fraction", share, text("an even share of a head's {} values", head_dim));
  }
  const int positions =
      outer["max_position_embeddings"].integer_or(edit.spec.max_positions, 1, kMaxPositions);
  outer["original_max_position_embeddings"];  // The copy's look-up would not count as reading it.
  ModelConfig config = outer;
  config.set("partial_rotary_factor", share);
  const RopeConfig read = read_rope(config, base, scaling, head_dim, positions,
                                    {.partial = true, .interleaved = rope.interleaved});
  rope = read.rope;
  // These kinds are right only up to the length that they were computed for.
  const bool is_dynamic =
      scaling["rope_type"].string_or(scaling["type"].string_or("")) == "dynamic";
  if (is_dynamic || read.max_positions < positions) {
    edit.spec.max_positions = std::min(edit.spec.max_positions, read.max_positions);
  }
}

void rope_section(Options& parent, RopeSpec& rope, int head_dim) {
  const auto fill = [&](Options& o) {
    o.covers(rope, 5);  // `axes` come with a family's tower
    compute_rope(o, rope, head_dim);
    o.reals("frequencies", rope.frequencies,
            "In place of those three: radians per position, for each rotated pair");
    o.flag("interleaved", rope.interleaved, "It pairs neighbours, and not the two halves");
    o.real("factor", rope.factor, kScaleOption, "Multiplies cosines and sines");
    if (o.given("frequencies")) rope.when_long.reset();
    if (o.given("factor") && rope.when_long) rope.when_long->factor = rope.factor;
    for (const char* other : {"theta", "fraction", "scaling"}) {
      const std::optional<Json> value = o.given(other);
      if (value && o.given("frequencies")) value->refuse("give it or frequencies, not both");
    }
  };
  parent.section("rope", {"RoPE"}, "Rotary positions", fill, [&] { rope = {}; });
}

void temperature_section(Options& parent, QueryTemperature& temperature) {
  const auto fill = [&](Options& o) {
    o.covers(temperature, 3);
    o.real("scale", temperature.scale, kScaleOrNoneOption, "s");
    o.integer("period", temperature.period, {1, kMaxPositions}, "n");
    o.integer("offset", temperature.offset, {0, 1 << 20}, "k");
    const std::optional<Json> given = parent.given("temperature");
    if (given && temperature.scale == 0 && !o.given("scale")) given->refuse("it needs a scale");
  };
  parent.section("temperature", {"Temperature"},
                 "Multiplies the query at position p by 1 + s ln(1 + floor((p + k) / n))", fill,
                 [&] { temperature = {}; });
}

void alibi_section(Options& parent, AttentionSpec& attention) {
  const auto fill = [&](Options& o) {
    float max_bias = 8;
    float scale = 1;
    o.real("max_bias", max_bias, {0, 64},
           "The least slope is 2 to the power of minus this. Default: 8");
    if (!o.lists()) attention.alibi_slopes = alibi_slopes(attention.shape.heads, max_bias);
    o.reals("slopes", attention.alibi_slopes, "In place of that, one for each head");
    o.real("scale", scale, kScaleOption, "Multiplies the slopes");
    for (float& slope : attention.alibi_slopes) slope *= scale;
  };
  parent.section("alibi", {"ALiBi"}, "Linear biases. It leaves `rope` as it is", fill,
                 [&] { attention.alibi_slopes.clear(); });
}

void qk_norm_section(Options& parent, AttentionSpec& attention) {
  using enum HeadNormKind;
  const auto fill = [&](Options& o) {
    if (const auto name = o.given("name")) name->refuse("give query_name and key_name instead");
    if (!attention.head_norms) attention.head_norms = fresh_norm(o);
    o.path("query_name", attention.names.query_norm, "The queries' module");
    o.path("key_name", attention.names.key_norm, "The keys' module");
    o.choice("over", attention.head_norm_kind,
             {{"head", kShared},
              {"stacked_heads", kStacked},
              {"listed_heads", kListed},
              {"all_heads", kAllHeads}},
             "Each head with the same weight; each with its row of one tensor; each with its "
             "module `norms.N`; or all heads together");
    o.flag("after_rope", attention.norms_follow_rope, "It follows RoPE");
    Options norm = o.under("Norm");
    norm_options(norm, *attention.head_norms);
  };
  parent.section("qk_norm", {"QK-norm", "Norm"}, "Of queries and of keys", fill,
                 [&] { attention.head_norms.reset(); });
}

void output_gate_options(Options& o, OutputGateSpec& gate) {
  o.covers(gate, 3);
  o.path("name", gate.name, "Its projection. Without one, each head of `q` ends in its gate", true);
  o.flag("per_head", gate.per_head, "One value for a head, and not for each channel");
  o.choice("function", gate.softplus, {{"sigmoid", false}, {"softplus", true}},
           "Of the projection");
}

void attention_shape_options(Options& o, AttentionSpec& attention) {
  AttentionShape& shape = attention.shape;
  o.covers(shape, 4);
  o.covers(shape.visibility, 2);
  const int head_dim = shape.head_dim;
  o.integer("heads", shape.heads, kHeadsOption, "Of queries");
  o.integer("kv_heads", shape.kv_heads, kHeadsOption, "Of keys and values");
  o.integer("head_dim", shape.head_dim, {4, kMaxHeadDim, false, 4}, "Of queries and keys");
  o.integer("value_dim", attention.value_dim, {4, kMaxHeadDim, true, 4}, "If it is not `head_dim`");
  o.integer("window", shape.visibility.window, kWindowOption,
            "A token sees this many, itself included");
  o.integer("chunk", shape.visibility.chunk, kWindowOption,
            "A token sees only its own chunk of this size, a power of two");
  if (!rotates(attention.rope)) attention.rope.frequencies.clear();
  rope_section(o, attention.rope, shape.head_dim);
  if (shape.head_dim != head_dim && rotates(attention.rope) && !recomputes(o.given("rope"))) {
    o.refuse("head_dim", json_value(text("{}", shape.head_dim)),
             "given together with rope.theta, or in config, because RoPE's frequencies follow it");
  }
}

}  // namespace

void op_options(Options& o, AttentionSpec& attention) {
  AttentionSpec::Names& names = attention.names;
  // `Block` fills in `input_norms`, and `bidirectional_images` comes with a family's tower.
  o.covers(attention, 27);
  o.covers(names, 7);
  o.path("name", attention.name, "The module, under the layer", true);
  std::string fused;
  o.path("qkv", fused, "One module that holds the queries, the keys and the values");
  if (!fused.empty()) names.queries = names.keys = names.values = fused;
  o.integer("qkv_groups", attention.qkv_groups, kHeadsOption,
            "It holds them in turn in each of so many groups: 1, or often `kv_heads`");
  o.flag("values_first", attention.values_first, "In it, the values come before the keys");
  o.path("q", names.queries, "The queries' projection");
  o.path("k", names.keys, "The keys'. It may be that of `v`, which then holds both in turn");
  o.path("v", names.values, "The values'");
  o.path("output", names.output, "The output projection");
  o.flag("transposed", attention.transposed, "Matrices are stored as [inputs, outputs]");
  o.flag("qkv_bias", attention.qkv_bias, "Queries, keys and values have biases");
  o.flag("output_bias", attention.output_bias, "The output projection has one");
  attention_shape_options(o, attention);
  alibi_section(o, attention);
  qk_norm_section(o, attention);
  o.real("clip", attention.clip, kScaleOrNoneOption,
         "Clamps queries, keys and values to within it");
  temperature_section(o, attention.temperature);
  o.real("scale", attention.softmax_scale, kScaleOrNoneOption,
         "Multiplies the scores. null is one over the root of `head_dim`");
  o.real("softcap", attention.softcap, kScaleOrNoneOption, "Scores become c tanh(x / c)");
  o.flagged_path("sinks", attention.sinks, names.sinks,
                 "A tensor with a score for each head, which has no value");
  o.real("value_scale", attention.value_scale, kScaleOption, "Multiplies the values");
  o.real("value_norm_epsilon", attention.value_norm_epsilon, {1e-30, 100, true},
         "Gives each value head an RMSNorm with no weight");
  o.flag("values_from_keys", attention.values_from_keys,
         "Values are the keys' projection, before any norm or RoPE");
  const std::optional<Json> source = o.given("kv_from");
  int layer = 0;
  if (source && !source->present()) {
    attention.kv_from.reset();
  } else {
    o.integer("kv_from", layer, {0, kMaxLayers - 1},
              "An earlier layer whose keys and values it reads. null gives it its own");
    if (source) attention.kv_from = layer;
  }
  o.optional("gate", "Output gate", "Multiplies the heads' results", attention.gate, {},
             output_gate_options);
  optional_norm(o, "output_norm", attention.output_norm, "An RMSNorm over all heads' results");
}

void op_options(Options& o, EncoderAttentionSpec& attention) {
  AttentionSpec::Names& names = attention.names;
  o.covers(attention, 12);  // only towers have `head_norm_epsilon`
  o.path("name", attention.name, "The module, under the layer", true);
  o.path("q", names.queries, "The queries' projection. One module may hold all three in turn");
  o.path("k", names.keys, "The keys'");
  o.path("v", names.values, "The values'");
  o.path("output", names.output, "The output projection");
  o.flag("qkv_bias", attention.qkv_bias, "Queries, keys and values have biases");
  o.flag("output_bias", attention.output_bias, "The output projection has one");
  o.integer("heads", attention.heads, kHeadsOption, "Of queries");
  o.integer("kv_heads", attention.kv_heads, kHeadsOption, "Of keys and values");
  o.integer("head_dim", attention.head_dim, {8, kMaxBidirectionalHeadDim, false, 8},
            "Of all three");
  o.integer("window", attention.window, kWindowOption,
            "A token sees those that are fewer than this many away");
  rope_section(o, attention.rope, attention.head_dim);
  o.real("scale", attention.softmax_scale, kScaleOrNoneOption,
         "Multiplies the scores. null is one over the root of `head_dim`");
  o.path("relative_bias", attention.relative_bias,
         "The whole name of an embedding of T5's 32 buckets of distance", true);
}

void op_options(Options& o, MlaSpec& mla) {
  constexpr OptionRange<int> kHeadPart{8, kMaxPlainHeadDim, false, 8};
  o.covers(mla, 9);
  o.covers(mla.shape, 4);
  o.path("name", mla.name, "The module, under the layer. Its own have DeepSeek's names", true);
  o.integer("heads", mla.shape.heads, kHeadsOption, "Attention heads");
  o.integer("q_rank", mla.query_rank, kWidthOrNoneOption,
            "Of the queries' latent, if there is one");
  o.integer("kv_rank", mla.shape.rank, {8, kMaxLatentRank, false, 8}, "Of the cached latent");
  o.integer("nope_dim", mla.key_dim, kHeadPart, "The part of a head that does not rotate");
  o.integer("rope_dim", mla.shape.rope_dim, {8, kMaxLatentRopeDim, false, 8}, "The part that does");
  o.integer("value_dim", mla.value_dim, kHeadPart, "Of a head's values");
  o.integer("window", mla.shape.visibility.window, kWindowOption,
            "A token sees this many, itself included");
  o.flag("bias", mla.bias, "The latents' and the output's projections have biases");
  o.real("scale", mla.softmax_scale, kScaleOption,
         "Multiplies the scores. It does not follow a change to the sizes here");
  rope_section(o, mla.rope, mla.shape.rope_dim);
  if (mla.rope.frequencies.empty()) mla.rope.frequencies.resize(mla.shape.rope_dim / 2);
  temperature_section(o, mla.temperature);
}

void op_options(Options& o, RecurrentSpec& recurrent) {
  ScanShape& shape = recurrent.shape;
  o.covers(recurrent, 9);
  o.covers(shape, 5);
  o.path("name", recurrent.name, "The module, under the layer", true);
  o.choice("kind", shape.delta, {{"mamba2", false}, {"gdn", true}},
           "Its own modules are named as in Mamba-2 or in Qwen3.5");
  o.integer("heads", shape.heads, kHeadsOption, "Of values");
  o.integer("groups", shape.groups, kHeadsOption, "Of heads that share a key and a query");
  o.integer("value_dim", shape.value_dim, {8, 256, false, 8}, "Of a head");
  o.integer("key_dim", shape.key_dim, {8, kMaxScanKeyDim, false, 8}, "Mamba's state size");
  o.flag("bias", recurrent.projection_bias, "The projections have biases");
  o.flag("convolution_bias", recurrent.convolution_bias, "The convolution has one");
  o.flag("interleaved", recurrent.interleaved, "GDN's projections are stored as in Qwen3-Next");
  o.real("epsilon", recurrent.epsilon, kEpsilonOption, "Of the gated norm");
  o.real("min_step", recurrent.least_step, {0, 1e6}, "Mamba's least time step");
  o.real("max_step", recurrent.most_step, kScaleOption, "And its largest");
  o.choice("state_dtype", recurrent.state_dtype,
           {{"float32", DType::kF32}, {"float16", DType::kF16}, {"bfloat16", DType::kBF16}},
           "Unless `mamba_ssm_cache_dtype` is set");
}

void op_options(Options& o, ShortConvolutionSpec& convolution) {
  o.covers(convolution, 3);
  o.path("name", convolution.name, "The module, under the layer", true);
  o.integer("taps", convolution.taps, {1, kMostGatedTaps}, "The tokens that it reads");
  o.flag("bias", convolution.bias, "It and both projections have biases");
}

}  // namespace tokenmill
