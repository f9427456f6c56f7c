#pragma once

#include "engine/validation.h"
#include "plan/plan.h"

// To the scheduler, an encoding request is a prompt that ends with its first row of logits, and
// that row is the encoder's output. These functions put settings and requests in that form.

namespace tokenmill {

// Turns off what the model has no use for. Returns the most tokens in an input, up to `longest`.
int adapt_to_encoder(EngineConfig& config, const EncoderInfo& encoder, int longest, bool on_gpu);

// All the pages that a bidirectional model needs: they hold only the token ids of its steps.
std::int64_t tokens_in_flight(const StepLimits& limits, int depth, int page_tokens);

// Throws `InvalidArgument` unless the request is of the engine's kind, and suits its encoder.
void validate_encoding(const Request& request, const RequestLimits& limits);

// For a request that has passed that. It leaves nothing of `encoding` unset.
void settle_encoding(Request& request, const EncoderInfo& encoder);

}  // namespace tokenmill
