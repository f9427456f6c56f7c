#pragma once

#include <algorithm>

#include "base/log.h"
#include "models/model_wire.h"
#include "parallel/channel.h"
#include "ranks/config_wire.h"
#include "ranks/ranks.h"

// What the engine and its ranks tell each other.
//
// Under `Tag::kStartUp` the engine sends a `RankSetup`, and then the arguments of each method of
// `Ranks` in turn. Every rank answers each message with the method's result, so no rank begins one
// phase before all have ended the last.

namespace tokenmill {

struct RankSetup {
  EngineConfig config{};
  Severity least_severity = Severity::kInfo;
};

// Under `Tag::kStep`: a method of `StepRunner`, and then its arguments. Every rank answers `kWait`
// with a `StepReport`, and the one that is asked answers `kReadLogits`.
enum class StepCommand : std::uint8_t {
  kBegin,
  kLaunch,
  kEnd,
  kWait,
  kReadLogits,
  kWriteLogits,
  kWriteMasks,
  kWriteDrafts,
  kAdvanceSlots,
  kUpdateWeights,  // these three are methods of `Ranks`; see remote_weights.h
  kSleep,
  kWakeUp,
  kStop,
};

// It is empty unless the rank is its stage's first.
struct StepReport {
  // From the last stage; from the others only if the plan asks for the model's outputs.
  std::vector<std::int32_t> records{};
  std::vector<KernelTime> kernel_times{};
};

inline bool reports_outputs(const StepPlan& plan) {
  return std::ranges::any_of(plan.spans, [](const Span& span) { return span.output_backlog >= 0; });
}

// Under `Tag::kAdapterCheck`, and under `kAdapterRead`, where it is given its number.
struct AdapterRequest {
  AdapterId id = 0;
  std::string path{};
  std::optional<AdapterWeights> weights{};
  std::uint64_t number = 0;
  bool only_vocab = false;  // of a check
};

// Under `Tag::kAdapterUpload`. Without a place, the image is dropped and nothing is answered.
struct UploadRequest {
  std::uint64_t number = 0;
  std::optional<AdapterPlace> place{};
};

// To each of those three. A bad adapter fails only itself.
struct AdapterReply {
  std::optional<WireError> error{};
  AdapterSize size{};
  std::string digest{};
};

TM_WIRE_MEMBERS(RankSetup, config, least_severity)
TM_WIRE_MEMBERS(StepPlan, totals, spans, tokens, pages, setups, lists, copies, offloads, onboards,
                segments, beam_groups, beams)
TM_WIRE_MEMBERS(StepSegments, rows, given, tower_runs)
TM_WIRE_MEMBERS(TowerRun, image, first_row, adapter)
TM_WIRE_MEMBERS(Pixels, bytes, scale, shift)
TM_WIRE_MEMBERS(SegmentContent, kind, values, grid, frame_step, digest, pixels)
TM_WIRE_MEMBERS(StepReport, records, kernel_times)
TM_WIRE_MEMBERS(AdapterRequest, id, path, weights, number, only_vocab)
TM_WIRE_MEMBERS(UploadRequest, number, place)
TM_WIRE_MEMBERS(AdapterReply, error, size, digest)
TM_WIRE_MEMBERS(AdapterPlace, slot, pages)
TM_WIRE_MEMBERS(AdapterWeights, config, tensors)
TM_WIRE_MEMBERS(AdapterTensor, shape, values)
TM_WIRE_MEMBERS(KernelTime, name, calls, seconds, bytes, flops)
TM_WIRE_MEMBERS(DeviceReport, on_gpu, pins_host_memory, name, note, profile)
TM_WIRE_MEMBERS(OutputLayout, outputs, state, written)
TM_WIRE_MEMBERS(OutputLayout::Output, name, range)
TM_WIRE_MEMBERS(StateLayout, page_tokens, lookahead, whole_span, kinds)
TM_WIRE_MEMBERS(ModelReport, model, drafter, state, ranks, weights)
TM_WIRE_MEMBERS(WeightCatalog, tensors, views, fixed)
TM_WIRE_MEMBERS(WeightRecipe::Tensor, shape, read, fp8, trained, scale_group)
TM_WIRE_MEMBERS(WeightRecipe::View, shape, parts)
TM_WIRE_MEMBERS(EngineInfo::Rank, host, process, weight_bytes)
TM_WIRE_MEMBERS(DrafterTraits, max_drafts, cost, aux_layers, has_state, has_pool, weight_bytes,
                relaxed)
TM_WIRE_MEMBERS(RunnerSetup, limits, graphs, depth, readback_worker, profile, poison, aux_layers)

}  // namespace tokenmill
