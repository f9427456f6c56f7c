#pragma once

#include "models/model.h"
#include "plan/plan.h"
#include "scheduler/prompt_segments.h"

namespace tokenmill {

// What a running engine can take of segments.
struct SegmentLimits {
  SegmentRules rules{};
  std::optional<TowerInfo> tower{};
  StepLimits step{};
  std::string tower_obstacle{};  // see `ModelInfo`
};

// Sizes the segment table.
void allow_segments(StepLimits& limits, const ModelInfo& model);
// The most tokens that may have to run in one span.
int longest_whole_span(const ModelInfo& model, int step_rows);

// Throws `InvalidArgument` unless the tower can read it.
void validate_image(const SegmentContent& image, const TowerInfo& tower);
// Throws `InvalidArgument` unless the request's segments suit its prompt and the engine.
void validate_segments(const Request& request, const SegmentLimits& limits);
// Throws `InvalidArgument` if the tower would run for a request whose adapter it cannot apply.
void refuse_images_for_adapter(const Request& request);
// For segments that have passed that. It hashes their contents.
PromptSegments settle_segments(const std::vector<InputSegment>& segments,
                               const SegmentLimits& limits);

}  // namespace tokenmill
