// Each layer checks much of its own spec. These are the rules that only a spec file can break.

#include <algorithm>

#include "models/encoder.h"
#include "models/spec_file/tables.h"

namespace tokenmill {
namespace {

struct CombinationCheck {
  const ModelSpec& spec;
  std::string place;

  void need(bool holds, const char* rule) const {
    require<CheckpointError>(holds, "model_spec: {}{}", place, rule);
  }

  void check(const Activation& activation, bool gated) const {
    need(activation.alpha == 1 || activation.kind == Activation::kSilu,
         "activation_alpha needs the activation silu");
    need(gated || activation.up_offset == 0, "up_offset needs a gate");
  }

  void check(const AttentionSpec& /*attention*/) const {}
  void check(const EncoderAttentionSpec& /*attention*/) const {}
  void check(const MlaSpec& mla) const {
    need(!mla.bias || mla.query_rank > 0, "mla.bias needs q_rank");
  }
  void check(const ShortConvolutionSpec& /*convolution*/) const {}
  void check(const MlpSpec& mlp) const { check(mlp.activation, !mlp.names.gate.empty()); }

  void check(const RecurrentSpec& recurrent) const {
    need(recurrent.shape.heads % recurrent.shape.groups == 0, "recurrent.groups must divide heads");
    need(recurrent.least_step <= recurrent.most_step, "recurrent.min_step is above max_step");
    need(recurrent.shape.delta || !recurrent.interleaved,
         "recurrent.interleaved needs the kind gdn");
    need(!recurrent.shape.delta || !recurrent.projection_bias,
         "recurrent.bias needs the kind mamba2");
  }

  void check(const MoeSpec& moe) const {
    const RouterRule& rule = moe.router;
    const bool grouped = rule.kept_groups < rule.groups;
    need(rule.experts % rule.groups == 0, "router.groups must divide num_experts");
    need(rule.kept_groups <= rule.groups, "router.kept_groups is above groups");
    need(rule.choices <= rule.kept_groups * (rule.experts / rule.groups),
         "top_k is above num_experts, or above those of router.kept_groups");
    need(!grouped || rule.group_top <= rule.experts / rule.groups,
         "router.group_top is above the size of a group");
    need(!grouped || rule.experts <= kUsualExperts, "router.groups cannot hold so many experts");
    need(rule.sparse_mixer || rule.jitter == 0, "router.jitter needs the scores sparse_mixer");
    const ExpertsSpec& experts = moe.experts;
    need(!experts.gated || experts.names.gate != experts.names.up,
         "experts.gate and experts.up must be two modules");
    need(!experts.gate_up_layout.interleaved || (experts.gated && experts.names.stacked_up.empty()),
         "gate_up_layout.interleaved needs the gate and up in one tensor");
    need(!experts.down_layout.interleaved, "down_layout cannot be interleaved");
    check(experts.activation, experts.gated);
    if (moe.shared) check(*moe.shared);
  }

  void check(const LayerInputGateSpec& gate) const {
    need(spec.layer_inputs.has_value(), "layer_input_gate needs layer_inputs");
    need(gate.activation.up_offset == 0, "layer_input_gate can have no up_offset");
    check(gate.activation, /*gated=*/true);
  }

  void check_layer(LayerSpec& layer) const {
    need(!layer.front().parallel, "the first branch cannot be parallel: set that on the second");
    for (std::size_t i = 0; i < layer.size(); ++i) {
      BranchSpec& branch = layer[i];
      if (const auto* moe = std::get_if<MoeSpec>(&branch.op); moe && moe->router_norm) {
        const bool leads = i + 1 < layer.size() && layer[i + 1].parallel;
        const bool summed = layer[leads ? i + 1 : i].after_sum.has_value();
        need(branch.before && (summed || !(leads || branch.parallel)),
             "router.norm needs norm_before, and among parallel branches norm_after_sum");
      }
      std::visit([&](const auto& op) { check(op); }, branch.op);
      if (auto* gate = std::get_if<LayerInputGateSpec>(&branch.op); gate && spec.layer_inputs) {
        gate->width = spec.layer_inputs->width;
      }
    }
  }
};

}  // namespace

void check_edited_spec(ModelSpec& spec) {
  const CombinationCheck whole{spec, ""};
  whole.need(!spec.vocabulary.positions.empty() || spec.vocabulary.position_offset == 0,
             "embedding.position_offset needs positions");
  const VocabularySpec& ends = spec.vocabulary;
  whole.need(is_bidirectional(spec) || (ends.token_types.empty() && !ends.counts_positions),
             "embedding.token_types and count_positions need a bidirectional base");
  whole.need(ends.token_types.empty() == (ends.token_type_count == 0),
             "embedding.token_types and token_type_count go together");
  whole.need(!ends.counts_positions || ends.position_offset > 0,
             "embedding.count_positions needs a position_offset");
  if (const auto& inputs = spec.layer_inputs) {
    const auto has_gate = [](const LayerSpec& layer) {
      return std::ranges::any_of(layer, [](const BranchSpec& branch) {
        return std::holds_alternative<LayerInputGateSpec>(branch.op);
      });
    };
    whole.need(std::ranges::any_of(spec.layers, has_gate),
               "layer_inputs needs a base whose layers read them");
    whole.need(inputs->width > 0, "layer_inputs needs a width");
    whole.need(inputs->tokens >= spec.vocabulary.size,
               "layer_inputs.vocab_size is below vocab_size");
    whole.need(!inputs->norm.layer_norm && !inputs->norm.bias,
               "layer_inputs.norm must be an RMSNorm with no bias");
  }
  for (std::size_t layer = 0; layer < spec.layers.size(); ++layer) {
    CombinationCheck{spec, text("in layer {}, ", layer)}.check_layer(spec.layers[layer]);
  }
  if (!spec.mtp) return;
  whole.need(!spec.mtp->layer_name.empty() && !spec.mtp->projection.empty(),
             "mtp needs a name and a projection");
  whole.need(!spec.layer_inputs && spec.vocabulary.has_norm,
             "mtp needs the head's norm, and cannot go with layer_inputs");
  CombinationCheck{spec, "in mtp.layer, "}.check_layer(spec.mtp->layer);
}

}  // namespace tokenmill
