#pragma once

#include "engine/beams.h"
#include "engine/segments.h"
#include "tokenmill/config.h"
#include "tokenmill/request.h"

namespace tokenmill {

// What a running engine can take.
struct RequestLimits {
  int vocab = 0;
  int max_seq_len = 0;
  int wanted_seq_len = 0;  // above `max_seq_len` if the KV cache cut that short
  std::optional<int> max_input_len{};
  std::optional<int> unchunked_tokens{};  // the longest prompt, if prompts are not chunked
  bool priorities = false;
  bool batched_processor = false;
  bool experts = false;
  std::optional<EncoderInfo> encoder{};
  SegmentLimits segments{};
  BeamLimits beams{};
};

// These throw `InvalidArgument`, naming the setting and its value.
void validate(const EngineConfig& config);
void validate(const Request& request, const RequestLimits& limits);
// The rest, for a request that has passed that. `vocab` is the model's or its adapter's.
void validate_tokens(const Request& request, int vocab);

}  // namespace tokenmill
