#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tokenmill/request.h"

namespace tokenmill {

using TimePoint = std::chrono::steady_clock::time_point;

enum class FinishReason {
  kNone,          ///< Still running.
  kEndToken,      ///< One of the checkpoint's or the request's end tokens.
  kStopToken,     ///< One of `stop_tokens`.
  kStopSequence,  ///< One of `stop_sequences`.
  kLength,
  kCancelled,  ///< Also every open choice of a request that failed.
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;  ///< -infinity for a token that a filter removed.
  int rank = 0;       ///< 1 is the likeliest.
};

struct PositionLogprobs {
  TokenLogprob chosen{};
  std::vector<TokenLogprob> top{};  ///< Likeliest first; only tokens that could be chosen.
};

/// What one choice has gained since the request's previous response.
struct ChoiceOutput {
  int index = 0;
  std::vector<Token> tokens{};
  std::vector<PositionLogprobs> logprobs{};  ///< One per token, if asked for.
  std::vector<float> logits{};               ///< [tokens, vocab], if asked for.
  /// Of all its tokens so far; set under `logprobs`, or `best_of` above `n`. A beam always has
  /// it: its score, with any bias and penalties but the length penalty.
  std::optional<double> cumulative_logprob{};
  FinishReason finish_reason = FinishReason::kNone;  ///< Set once, in the choice's last output.
  int stop_sequence = -1;                            ///< Under `kStopSequence`, which one matched.
  /// [positions, `expert_layers`, `experts_per_token`], best first, if asked for. A choice's
  /// outputs together cover its prompt and all its tokens but the last.
  std::vector<std::int16_t> routed_experts{};
  /// Under `record_layers`, for the same positions: [positions, layers + 1, hidden] in the model's
  /// type. These are the residual before the first layer and after each, over `residual_scale`.
  std::vector<std::byte> layer_outputs{};
};

/// A request's totals so far. A time is unset until it has happened.
struct RequestMetrics {
  TimePoint arrived{};
  std::optional<TimePoint> first_scheduled{};
  std::optional<TimePoint> first_token{};
  std::optional<TimePoint> last_token{};
  int cached_tokens = 0;     ///< Prompt tokens that the prefix cache supplied.
  int generated_tokens = 0;  ///< Over all choices, like the counts below.
  int generation_steps = 0;
  int drafted_tokens = 0;
  int accepted_drafts = 0;
  int preemptions = 0;
};

/// Every accepted request gets exactly one final response.
struct Response {
  RequestId request = 0;
  bool is_final = false;
  std::optional<std::string> error{};   ///< Only in a final response.
  std::vector<ChoiceOutput> choices{};  ///< Only those with news.
  /// Entry i is for prompt token i + 1. Sent once, whole, with the first tokens; never if choice 0
  /// is cancelled before it has any.
  std::vector<PositionLogprobs> prompt_logprobs{};
  std::vector<float> context_logits{};  ///< [prompt, vocab]; sent like `prompt_logprobs`.
  RequestMetrics metrics{};
  /// An encoder's output: [width], or under `Pooling::kNone` [tokens, width]. It is empty if the
  /// request failed or was cancelled.
  std::vector<float> encoding{};
  /// The `error` is one of `EngineNotReady`: its turn came while the engine slept or lacked
  /// weights.
  bool not_ready = false;
};

}  // namespace tokenmill
