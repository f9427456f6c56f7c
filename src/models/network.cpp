#include "models/network.h"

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

Network::Network(const Scope& top, const ModelSpec& spec, bool wants_mtp)
    : vocabulary(top, top / spec.root, spec.vocabulary) {
  const Scope list = top / spec.root / spec.layers_name;
  const auto layers = static_cast<int>(spec.layers.size());
  for (int layer = 0; layer < layers; ++layer) {
    const StagePart part(top, layer, layers);
    blocks.emplace_back(list / layer, spec.layers[layer], layer);
    for (const std::string& name : spec.unused) {
      top.context().weights.find((list / layer / name).path());
    }
  }
  if (!wants_mtp) return;
  if (!spec.mtp_obstacle.empty()) throw CheckpointError(spec.mtp_obstacle);
  const StagePart part(top, top.context().placement.is_last());
  if (spec.mtp) mtp.emplace(top, *spec.mtp, layers - 1);
}

}  // namespace tokenmill
