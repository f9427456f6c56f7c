#pragma once

#include "base/wire.h"
#include "fields/fields.h"

namespace tokenmill {

template <HasFields Of>
auto wire_members(Of& value) {
  return with_fields<Of>([&](const auto&... rows) { return std::tie(value.*rows.member...); });
}

// Not how the ranks were started.
inline auto wire_members(ParallelConfig& config) {
  auto& [tensor, pipeline, experts, gpus_per_node, rank_command, rendezvous] = config;
  return std::tie(tensor, pipeline, experts, gpus_per_node);
}

}  // namespace tokenmill
