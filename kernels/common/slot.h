#pragma once

#include <cstdint>

#include "plan/sampling_settings.h"

namespace tokenmill {

// A running sequence's stable place on the device, which owns its newest token and its length.
struct Slot {
  SamplingSettings settings{};
  std::int32_t position = 0;  // of the newest token, whose state is not computed yet
  std::int32_t newest = 0;
  std::int32_t done = 0;  // later spans are inert
  std::int32_t draft_count = 0;
  std::int32_t drafts[kMaxDrafts + 1] = {};  // guesses at the tokens after the newest
};

}  // namespace tokenmill
