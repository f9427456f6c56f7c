#pragma once

#include "plan/plan.h"

namespace tokenmill {

// The most words that `pack_plan` writes for a plan within the limits.
std::int64_t upload_words(const StepLimits& limits);

// Packs a plan for the device, behind a `UploadHeader`, turning page ids into this rank's
// addresses. `records` is where its results go. Returns the words written.
std::int64_t pack_plan(const StepPlan& plan, const SlabLayout& layout, int records,
                       std::int32_t* words);

}  // namespace tokenmill
