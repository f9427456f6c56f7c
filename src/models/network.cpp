#include "models/network.h"

#include <algorithm>

#include "base/error.h"

namespace tokenmill {

MtpModule::MtpModule(const Scope& top, const MtpSpec& spec, int index)
    : token_norm(top, spec.token_norm, top.context().hidden),
      state_norm(top, spec.state_norm, top.context().hidden),
      projection(
          {.parts = top.linear_parts({{spec.projection, Slice::whole(top.context().hidden)}}),
           .inputs = Slice::whole(2 * top.context().hidden),
           .keep_wide = true},
          top / spec.projection, "gemm draft input"),
      block(top / spec.layer_name, spec.layer, index),
      output_norm(top, spec.output_norm, top.context().hidden) {
  for (const std::string& name : spec.unused) top.context().weights.find((top / name).path());
}

// Only norms read the stream, and they give the same result with their epsilon divided likewise.
ModelSpec with_divided_stream(ModelSpec spec) {
  const float divisor = std::exchange(spec.residual_multiplier, 1);
  if (divisor == 1) return spec;
  const auto need = [](bool holds) {
    require(holds,
            "residual_multiplier needs a norm before each branch and the head, none after an "
            "addition, and embeddings that are only scaled");
  };
  const VocabularySpec& ends = spec.vocabulary;
  need(ends.positions.empty() && !ends.embedding_norm && ends.has_norm && !spec.layer_inputs &&
       !spec.mtp);
  spec.vocabulary.embedding_scale /= divisor;
  spec.vocabulary.segment_scale /= divisor;
  spec.vocabulary.norm.epsilon /= divisor * divisor;
  for (LayerSpec& layer : spec.layers) {
    for (BranchSpec& branch : layer) {
      const auto* moe = std::get_if<MoeSpec>(&branch.op);
      need((branch.before || branch.parallel) && !branch.after_add &&
           (moe == nullptr || !moe->router_norm));
      if (branch.before) branch.before->epsilon /= divisor * divisor;
    }
  }
  return spec;
}

int count_joined_layers(const ModelSpec& spec) {
  const auto layers = static_cast<int>(spec.layers.size());
  int first = layers - 1;
  for (const LayerSpec& layer : spec.layers) {
    for (const BranchSpec& branch : layer) {
      const auto* attention = std::get_if<AttentionSpec>(&branch.op);
      if (attention != nullptr) first = std::clamp(attention->kv_from.value_or(first), 0, first);
    }
  }
  return layers - first;
}

Network::Network(const Scope& top, const ModelSpec& spec, bool wants_mtp)
    : vocabulary(top, top / spec.root, spec.vocabulary) {
  const Scope list = top / spec.root / spec.layers_name;
  const auto layers = static_cast<int>(spec.layers.size());
  if (spec.layer_inputs) {
    const StagePart part(top, top.context().placement.is_first());
    layer_inputs.emplace(top / spec.root, *spec.layer_inputs, layers);
  }
  for (int layer = 0; layer < layers; ++layer) {
    const StagePart part(top, layer, layers);
    blocks.emplace_back(list / layer, spec.layers[layer], layer);
    for (const std::string& name : spec.unused) {
      top.context().weights.find((list / layer / name).path());
    }
  }
  if (spec.encoder) {
    const StagePart part(top, top.context().placement.is_last());
    encoder.emplace(top, top / spec.root / spec.vocabulary.embedding, *spec.encoder,
                    vocabulary.hidden());
  }
  if (!wants_mtp) return;
  if (!spec.mtp_obstacle.empty()) throw CheckpointError(spec.mtp_obstacle);
  const StagePart part(top, top.context().placement.is_last());
  top.context().weights.note_drafter();
  if (spec.mtp) mtp.emplace(top, *spec.mtp, layers - 1);
}

Residual Network::embed(Step& step) const {
  Residual x = vocabulary.embed(step);
  if (layer_inputs) x.layer_inputs = (*layer_inputs)(step, x.settled(step));
  return x;
}

}  // namespace tokenmill
