// The options of the ops that treat each token by itself: MLPs and experts.

#include "models/spec_file/tables.h"

namespace tokenmill {
namespace {

void activation_options(Options& o, Activation& activation) {
  o.covers(activation, 4);
  const std::optional<Json> name = o.any(
      "activation", "a name", "As a config's `hidden_act`: silu, gelu, gelu_new, relu or relu2");
  if (name) activation = read_activation(*name, "");
  o.real("activation_alpha", activation.alpha, {1e-3, 1e3}, "SiLU becomes x sigmoid(alpha x)");
  o.real("activation_limit", activation.limit, kScaleOrNoneOption,
         "First cuts the gate to at most this, and `up` to within it");
  o.real("up_offset", activation.up_offset, {-1e3, 1e3},
         "Added to `up` before the gate multiplies");
}

void layout_section(Options& parent, const char* name, StackedLayout& layout, const char* meaning) {
  parent.section(name, {"Stacked layout"}, meaning, [&](Options& o) {
    o.covers(layout, 5);
    o.flag("transposed", layout.transposed, "[experts, inputs, outputs]");
    o.flag("interleaved", layout.interleaved, "The gate's and up's outputs alternate");
    o.flag("flat", layout.flat, "The first two dimensions are stored as one");
    o.flag("unmarked", layout.unmarked,
           "It is transposed and PEFT is not told so, which decides how a square adapter is read");
    o.flag("by_shape", layout.by_shape, "It is transposed if the stored shape fits only so");
  });
}

void expert_options(Options& o, ExpertsSpec& experts) {
  ExpertNames& names = experts.names;
  o.covers(experts, 10);  // `Moe` fills in their number and inputs
  o.integer("width", experts.width, kWidthOption, "Of one expert");
  activation_options(o, experts.activation);
  o.flagged_path("gate", experts.gated, names.gate, "As an MLP's, under `experts.N`");
  o.path("up", names.up, "Likewise");
  o.path("down", names.down, "Likewise");
  o.flag("bias", experts.bias, "The projections have biases");
  o.path("stacked_gate_up", names.stacked_gate_up,
         "A tensor with all experts, which is used if the checkpoint has it");
  o.path("stacked_up", names.stacked_up, "If that one holds only the gate", true);
  o.path("stacked_down", names.stacked_down, "Likewise. Biases add `_bias` to these names");
  o.flag("always_stacked", experts.stacked, "Experts are never stored one by one");
  layout_section(o, "gate_up_layout", experts.gate_up_layout,
                 "Default: [experts, outputs, inputs]");
  layout_section(o, "down_layout", experts.down_layout, "Likewise");
  o.path("adapter_module", names.experts, "What adapters call the module of all experts");
}

void router_norm_options(Options& o, RouterNormSpec& norm) {
  o.covers(norm, 2);
  o.path("name", norm.weight, "Its weight, a tensor under the MoE module");
  o.real("epsilon", norm.epsilon, kEpsilonOption, "Added to the variance");
}

void router_options(Options& o, MoeSpec& moe) {
  using enum RouterBias;
  RouterRule& rule = moe.router;
  ExpertNames& names = moe.experts.names;
  o.covers(rule, 14);  // with the MoE's two counts
  o.path("name", names.router, "The projection, under the MoE module");
  o.optional("norm", "Router norm", "It reads the residual through an RMSNorm of its own",
             moe.router_norm, {.epsilon = fresh_norm(o).epsilon}, router_norm_options);
  o.real("softcap", moe.router_softcap, kScaleOrNoneOption, "Logits first become c tanh(x / c)");
  o.real("logit_scale", rule.logit_scale, kScaleOption, "Then multiplies them");
  std::pair scores{rule.sigmoid, rule.sparse_mixer};
  o.choice(
      "scores", scores,
      {{"softmax", {false, false}}, {"sigmoid", {true, false}}, {"sparse_mixer", {false, true}}},
      "How logits become scores");
  std::tie(rule.sigmoid, rule.sparse_mixer) = scores;
  o.real("jitter", rule.jitter, {0, 1}, "Of `sparse_mixer`");
  o.flagged_path("bias", moe.router_bias, names.router_bias, "A tensor, under the MoE module");
  o.choice("bias_on", rule.bias,
           {{"score_choice", kScoreChoice}, {"logit_choice", kLogitChoice}, {"logits", kLogits}},
           "It is added to the scores or the logits only to choose, or to the logits for good");
  o.integer("groups", rule.groups, {1, kMaxExpertGroups}, "Equal ranges of the experts");
  o.integer("kept_groups", rule.kept_groups, {1, kMaxExpertGroups}, "The best, to choose from");
  o.integer("group_top", rule.group_top, {1, 2}, "A group is as good as so many of its best");
  o.flag("normalize", rule.normalise, "The chosen scores are divided by their sum");
  o.real("epsilon", rule.epsilon, {0, 100}, "Added to that sum");
  o.real("scale", rule.scale, kScaleOption, "Then multiplies them");
  o.flagged_path("expert_scales", moe.expert_scales, names.expert_scales,
                 "A tensor with a further factor for each expert");
  o.flag("weighs_inputs", rule.weighs_inputs, "A weight multiplies its expert's input");
}

}  // namespace

void op_options(Options& o, MlpSpec& mlp) {
  o.covers(mlp, 7);
  o.covers(mlp.names, 3);
  o.path("name", mlp.name, "The module, under the layer or the MoE module", true);
  std::string fused;
  o.path("gate_up", fused, "One module that holds the gate and then `up`");
  if (!fused.empty()) mlp.names.gate = mlp.names.up = fused;
  o.path("gate", mlp.names.gate, "The projection that is activated. With null, `up` is", true);
  o.path("up", mlp.names.up, "The other projection");
  o.path("down", mlp.names.down, "The output projection");
  o.flag("transposed", mlp.transposed, "Matrices are stored as [inputs, outputs]");
  o.flag("bias", mlp.bias, "The projections have biases");
  o.integer("width", mlp.width, kWidthOption, "The intermediate size");
  activation_options(o, mlp.activation);
  if (o.given("activation")) mlp.xielu.clear();
  o.path("xielu", mlp.xielu, "A module with xIELU's coefficients, in place of `activation`", true);
}

void op_options(Options& o, MoeSpec& moe) {
  ExpertNames& names = moe.experts.names;
  o.covers(moe, 11);
  o.covers(names, 13);
  o.path("name", moe.name, "The module, under the layer", true);
  o.integer("num_experts", moe.router.experts, {1, kMaxExperts}, "Routed experts");
  o.integer("top_k", moe.router.choices, {1, kMaxExpertChoices}, "Those that a token takes");
  o.section("router", {"Router"}, "How it chooses them",
            [&](Options& own) { router_options(own, moe); });
  o.section("experts", {"Experts"}, "The routed MLPs",
            [&](Options& own) { expert_options(own, moe.experts); });
  o.optional<MlpSpec>("shared", "MLP", "The shared expert. A new one starts as a routed one",
                      moe.shared, {"shared_experts", moe.experts.width, moe.experts.activation},
                      op_options);
  o.flagged_path("shared_gate", moe.shared_gate, names.shared_gate,
                 "A projection whose sigmoid multiplies the shared expert");
  o.real("shared_scale", moe.shared_scale, kScaleOption, "Multiplies the shared expert");
  o.integer("latent", moe.latent, kWidthOrNoneOption, "Routed experts work at this width");
  o.path("latent_in", names.latent_in, "The projection to it");
  o.path("latent_out", names.latent_out, "The projection back");
}

void op_options(Options& o, LayerInputGateSpec& gate) {
  o.covers(gate, 4);  // its width is that of `layer_inputs`
  o.path("gate", gate.gate, "The projection that is activated, under the layer");
  o.path("down", gate.down, "The output projection");
  activation_options(o, gate.activation);
}

}  // namespace tokenmill
