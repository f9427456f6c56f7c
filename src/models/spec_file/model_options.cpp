// The options of the model as a whole, of its norms, and the rules for its layers.

#include <algorithm>

#include "models/spec_file/tables.h"

namespace tokenmill {
namespace {

void embedding_options(Options& o, VocabularySpec& ends) {
  o.path("name", ends.embedding, "The table, under `root`");
  o.integer("width", ends.width, kWidthOrNoneOption,
            "Of the table and the head, if projections lead to the hidden size and back");
  o.real("scale", ends.embedding_scale, kScaleOption, "Multiplies the embeddings");
  o.flag("round_scale", ends.rounds_embedding_scale, "The scale is first rounded to `dtype`");
  o.path("projection", ends.project_in, "From `width` to the hidden size, under `root`");
  o.path("token_types", ends.token_types, "A table that a bidirectional model adds, under `root`",
         true);
  o.integer("token_type_count", ends.token_type_count, {1, kMaxWidth, true}, "Its rows");
  o.path("positions", ends.positions, "A learned table that is added, under `root`", true);
  o.integer("position_offset", ends.position_offset, {0, 1024}, "Its rows before position 0");
  o.flag("count_positions", ends.counts_positions,
         "As in RoBERTa, the token `position_offset` - 1 is padding, and takes no position");
  optional_norm(o, "norm", ends.embedding_norm, "Before the first layer, under `root`");
}

void head_options(Options& o, VocabularySpec& ends) {
  o.covers(ends, 21);  // with the embedding's, `vocab_size`, and the family's `segment_scale`
  o.path("name", ends.head, "The LM head, beside `root` and not under it");
  o.section(
      "norm", {"Norm"}, "After the last layer, under `root`",
      [&](Options& own) {
        ends.has_norm = true;
        norm_options(own, ends.norm);
      },
      [&] { ends.has_norm = false; });
  o.path("projection", ends.project_out, "To the embedding's `width`, under `root`");
  o.flag("tied", ends.tied, "The head is the embedding, unless both are stored and differ");
  o.flag("bias", ends.head_bias, "The head has a bias");
  o.real("scale", ends.logit_scale, kScaleOption, "Multiplies the logits");
  o.real("softcap", ends.logit_softcap, kScaleOrNoneOption, "Logits become c tanh(x / c)");
}

void branch_options(Options o, BranchSpec& branch) {
  o.covers(branch, 8);
  optional_norm(o, "norm_before", branch.before, "Of the op's input");
  optional_norm(o, "norm_after", branch.after, "Of the op's result, before that is added");
  o.flag("parallel", branch.parallel,
         "It reads the residual as the branch before it did. Without `norm_before` it shares that "
         "branch's norm");
  optional_norm(o, "norm_after_sum", branch.after_sum,
                "On the second of two parallel branches, an RMSNorm of their sum");
  o.path("residual_factor", branch.residual_factor,
         "A tensor of one value, which multiplies the residual after the addition", true);
  optional_norm(o, "norm_after_add", branch.after_add, "Of the residual, after that");
  o.path("layer_scale", branch.layer_scale,
         "A tensor with a value for each channel, which multiplies the op's result first", true);
}

template <class Op>
void op_section(Options& o, LayerSpec& layer, const char* name, const char* table,
                const char* meaning) {
  if (o.lists()) layer.emplace_back().op.emplace<Op>();
  o.section(name, {table, "Branch"}, meaning, [&](Options& own) {
    for (BranchSpec& branch : layer) {
      if (auto* op = std::get_if<Op>(&branch.op)) {
        o.edit().found_ops.insert(name);
        branch_options(own.under("Branch"), branch);
        op_options(own, *op);
      }
    }
  });
}

void layer_options(Options& o, LayerSpec& layer) {
  op_section<AttentionSpec>(o, layer, "attention", "Attention", "Attention with a KV cache");
  op_section<EncoderAttentionSpec>(o, layer, "encoder_attention", "Encoder attention",
                                   "Attention in both directions");
  op_section<MlaSpec>(o, layer, "mla", "MLA", "Multi-head latent attention");
  op_section<MlpSpec>(o, layer, "mlp", "MLP", "A dense MLP");
  op_section<MoeSpec>(o, layer, "moe", "MoE", "Routed experts");
  op_section<RecurrentSpec>(o, layer, "recurrent", "Recurrent", "Mamba-2 or GDN");
  op_section<ShortConvolutionSpec>(o, layer, "convolution", "Convolution", "LFM's mixer");
  op_section<LayerInputGateSpec>(o, layer, "layer_input_gate", "Layer input gate",
                                 "Reads the per-layer inputs");
  if (o.lists() && layer.size() != std::variant_size_v<OpSpec>) {
    o.edit().incomplete_tables->emplace_back("Layer");
  }
}

void require_ops_found(const Json& mapping, const SpecEdit& edit) {
  for (const std::string& key : mapping.is_object() ? mapping.keys() : std::vector<std::string>{}) {
    if (key == "where" || edit.found_ops.contains(key)) continue;
    mapping[key].refuse("the base gives these layers no such op; choose a base that has it");
  }
}

bool is_chosen(Options& rule, int layers) {
  const char* meaning = "The layers that the rule changes. The default is all";
  const std::optional<Json> where = rule.raw("where", "a formula, or a list of layers", meaning);
  if (!where) return true;
  bool chosen = false;
  if (!where->is_array()) rule.flag("where", chosen, meaning);
  for (const Json& item : where->is_array() ? where->items() : std::vector<Json>{}) {
    chosen |= (item.integer(-layers, layers - 1) + layers) % layers == rule.edit().layer;
  }
  return chosen;
}

void apply_layer_rules(Options& o, ModelSpec& spec) {
  SpecEdit& edit = o.edit();
  const std::optional<Json> rules = o.raw("layers", "a rule, or a list of them",
                                          "Changes to layers, in order", {"Rule", "Layer"});
  if (o.lists()) {
    Options rule(edit, "Rule");
    is_chosen(rule, 1);
    Options ops = rule.under("Layer");
    layer_options(ops, spec.layers.emplace_back());
  }
  if (!rules) return;
  const auto layers = static_cast<int>(spec.layers.size());
  for (const Json& mapping : rules->is_array() ? rules->items() : std::vector{*rules}) {
    if (!mapping.is_object()) mapping.refuse("a rule must be a mapping");
    Options rule(edit, "Rule", mapping);
    edit.found_ops.clear();
    bool applies = false;
    for (int layer = 0; layer < layers; ++layer) {
      edit.layer = layer;
      if (!is_chosen(rule, layers)) continue;
      applies = true;
      layer_options(rule, spec.layers[layer]);
    }
    if (spec.mtp && !rule.given("where")) layer_options(rule, spec.mtp->layer);
    if (applies) require_ops_found(mapping, edit);
  }
  edit.layer.reset();
}

void norm_section(Options& o, const char* name, NormSpec& norm, const char* meaning) {
  o.section(name, {"Norm"}, meaning, [&](Options& own) { norm_options(own, norm); });
}

void layer_inputs_options(Options& o, LayerInputsSpec& inputs) {
  o.covers(inputs, 6);  // `image_token` comes with a family's tower
  o.integer("width", inputs.width, {8, 4096, false, 8}, "Of a token's input to one layer");
  o.integer("vocab_size", inputs.tokens, {1, kMaxVocabulary}, "The table's rows");
  o.path("table", inputs.table, "Under `root`");
  o.path("projection", inputs.projection, "Of the embedding, under `root`");
  norm_section(o, "norm", inputs.norm, "An RMSNorm of that projection, under `root`");
}

void mtp_options(Options& o, MtpSpec& mtp) {
  o.covers(mtp, 7);  // `unused` is `ignore_tensors`
  o.edit().spec.mtp_obstacle.clear();
  o.path("name", mtp.layer_name, "Its layer. All of the module's names are whole");
  norm_section(o, "token_norm", mtp.token_norm, "Of the next token's embedding");
  norm_section(o, "state_norm", mtp.state_norm, "Of the model's output");
  o.path("projection", mtp.projection, "Of both side by side, the token's first");
  norm_section(o, "output_norm", mtp.output_norm, "Before the head");
  o.section("layer", {"Layer"}, "Changes besides those of the rules without `where`",
            [&](Options& own) {
              o.edit().found_ops.clear();
              if (!o.lists()) layer_options(own, mtp.layer);
              if (const auto mapping = o.given("layer")) require_ops_found(*mapping, o.edit());
            });
}

}  // namespace

NormSpec fresh_norm(const Options& o) { return o.edit().spec.vocabulary.norm.named(""); }

void norm_options(Options& o, NormSpec& norm) {
  o.covers(norm, 6);
  o.path("name", norm.name, "The module");
  o.choice("kind", norm.layer_norm, {{"rms", false}, {"layer", true}}, "RMSNorm or LayerNorm");
  o.real("epsilon", norm.epsilon, kEpsilonOption, "Added to the variance");
  std::pair weight{norm.one_plus, norm.weightless};
  o.choice("weight", weight,
           {{"plain", {false, false}}, {"one_plus", {true, false}}, {"none", {false, true}}},
           "It multiplies by its weight, by 1 + that, or has none");
  std::tie(norm.one_plus, norm.weightless) = weight;
  o.flag("bias", norm.bias, "It has a bias, as only LayerNorm can");
  if (norm.layer_norm || !norm.bias) return;
  if (const auto bias = o.given("bias")) bias->refuse("only the kind layer can have a bias");
  if (const auto kind = o.given("kind")) kind->refuse("this norm has a bias, so add bias: false");
}

void optional_norm(Options& o, const char* name, std::optional<NormSpec>& norm,
                   const char* meaning) {
  o.optional(name, "Norm", meaning, norm, fresh_norm(o), norm_options);
  const std::optional<Json> given = o.given(name);
  if (given && norm && norm->name.empty() && (!norm->weightless || norm->bias)) {
    given->refuse("a new norm needs a name, unless it stores nothing");
  }
}

void for_each_norm(ModelSpec& spec, const std::function<void(NormSpec&)>& visit) {
  const auto visit_each = [&](std::initializer_list<std::optional<NormSpec>*> norms) {
    for (std::optional<NormSpec>* norm : norms) {
      if (*norm) visit(**norm);
    }
  };
  const auto visit_layer = [&](LayerSpec& layer) {
    for (BranchSpec& branch : layer) {
      visit_each({&branch.before, &branch.after, &branch.after_sum, &branch.after_add});
      if (auto* attention = std::get_if<AttentionSpec>(&branch.op)) {
        visit_each({&attention->head_norms, &attention->output_norm});
      }
    }
  };
  visit(spec.vocabulary.norm);
  visit_each({&spec.vocabulary.embedding_norm});
  std::ranges::for_each(spec.layers, visit_layer);
  if (spec.layer_inputs) visit(spec.layer_inputs->norm);
  if (!spec.mtp) return;
  for (NormSpec* norm : {&spec.mtp->token_norm, &spec.mtp->state_norm, &spec.mtp->output_norm}) {
    visit(*norm);
  }
  visit_layer(spec.mtp->layer);
}

void model_options(Options& o, ModelSpec& spec) {
  // `unused` is `ignore_tensors`, `mtp_obstacle` is only a message, and the class chooses the head.
  o.covers(spec, 13);
  o.path("root", spec.root, "The module that holds the embedding, the layers and the last norm",
         true);
  o.path("layer_list", spec.layers_name, "The module under `root` whose children are the layers");
  o.integer("hidden_size", spec.hidden, kWidthOption, "The residual's width");
  o.integer("vocab_size", spec.vocabulary.size, {1, kMaxVocabulary}, "The embedding's rows");
  o.integer("max_positions", spec.max_positions, {2, kMaxPositions}, "The longest sequence");
  o.real("residual_multiplier", spec.residual_multiplier, {1e-3, 1e3},
         "Multiplies every branch's result");
  o.section("norms", {"Norm"},
            "Changes the base's norms, and so those that are added, but not those inside MLA, "
            "routers and recurrent layers",
            [&](Options& own) {
              if (const auto name = own.given("name")) name->refuse("norms cannot share a name");
              for_each_norm(spec, [&](NormSpec& norm) { norm_options(own, norm); });
            });
  o.section("embedding", {"Embedding"}, "From tokens to the residual",
            [&](Options& own) { embedding_options(own, spec.vocabulary); });
  apply_layer_rules(o, spec);
  const NormSpec norm = fresh_norm(o);
  o.optional("layer_inputs", "Layer inputs", "Gemma 4's per-layer inputs", spec.layer_inputs,
             {.tokens = spec.vocabulary.size, .norm = norm}, layer_inputs_options);
  o.optional(
      "mtp", "MTP", "The multi-token prediction module. A new one has the last layer's ops",
      spec.mtp,
      {.token_norm = norm, .state_norm = norm, .layer = spec.layers.back(), .output_norm = norm},
      mtp_options);
  // Last, so that a change to its norm alone does not reach the norms that are added.
  o.section("head", {"Head"}, "From the residual to logits",
            [&](Options& own) { head_options(own, spec.vocabulary); });
}

}  // namespace tokenmill
