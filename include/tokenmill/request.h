#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tokenmill/encoder.h"
#include "tokenmill/lora.h"
#include "tokenmill/segments.h"

namespace tokenmill {

using Token = std::int32_t;
using RequestId = std::uint64_t;

/// Once `tokens` have been generated inside an open block, `close` is the next. It runs as a logits
/// processor, after the request's own.
struct ThinkingBudget {
  int tokens = 0;
  Token open = 0;
  Token close = 0;
  bool starts_open = false;  ///< The output begins inside a block, whatever the prompt holds.
};

/// How tokens are chosen. The order is: bias, penalties, bans, temperature, min-p, top-k,
/// renormalise, top-p. The defaults are greedy.
struct SamplingParams {
  float temperature = 0;  ///< 0 is greedy.
  int top_k = 0;          ///< 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  /// After each token top-p is multiplied by this, down to `top_p_min`; generating
  /// `top_p_reset_token` restores it.
  float top_p_decay = 1;
  float top_p_min = 1e-6F;
  std::optional<Token> top_p_reset_token{};
  std::optional<std::uint64_t> seed{};  ///< Unset draws a fresh one.

  float repetition_penalty = 1;  ///< Sees the prompt and the output.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  int prompt_ignore_length = 0;  ///< Leading prompt tokens that presence and frequency skip.

  int no_repeat_ngram_size = 0;
  std::vector<std::vector<Token>> bad_sequences{};  ///< None of these is ever completed.
  std::vector<std::pair<Token, float>> bias{};      ///< Added to logits; -infinity bans.
  std::optional<ThinkingBudget> thinking_budget{};
};

/// Searches for the likeliest outputs, as transformers does, with `Request::best_of` beams. Bias,
/// penalties and bans apply to log-probabilities, and a beam's score is the sum of what they leave.
struct BeamSearchParams {
  /// Beams that have ended are ranked by their score over their length to this power.
  float length_penalty = 0;
  /// When as many beams have ended as there are: 1 stops. 0 goes on while the best live beam, at
  /// its present length, beats the worst of those. 2 takes that at the longest length instead, if
  /// the penalty is positive.
  int early_stopping = 1;
  float diversity_rate = 0;   ///< Times the parent's rank, it is added to a candidate's score.
  std::vector<int> widths{};  ///< By step, and none below an earlier one. The last goes on holding.
};

/// When a choice ends. The tokens that end it are part of its output.
struct StopParams {
  int max_tokens = 32;      ///< Also cut to what the engine's `max_seq_len` leaves.
  int min_tokens = 0;       ///< Until then end and stop tokens are banned, and nothing stops.
  bool ignore_eos = false;  ///< The checkpoint's end tokens and `end_tokens` do not stop.
  std::vector<Token> end_tokens{};                   ///< Join the checkpoint's end tokens.
  std::vector<Token> stop_tokens{};                  ///< Stop even under `ignore_eos`.
  std::vector<std::vector<Token>> stop_sequences{};  ///< Matched against the output alone.
};

/// What comes back besides tokens.
struct OutputParams {
  bool streaming = false;           ///< Otherwise there is one response, the final one.
  std::optional<int> logprobs{};    ///< 0: the chosen token. K, at most 100: the top K as well.
  bool processed_logprobs = false;  ///< After penalties and filters, not just after processors.
  std::optional<int> prompt_logprobs{};
  bool context_logits = false;
  bool generation_logits = false;
  bool routed_experts = false;  ///< Only for a model with mixtures of experts.
};

/// One position of one choice, about to be sampled. Valid only during the call.
struct LogitsView {
  RequestId request = 0;
  int choice = 0;
  std::span<const Token> tokens{};  ///< The prompt and the output so far.
  std::span<float> logits{};        ///< [vocab], in host memory: edit in place.
};

/// Runs on the engine's thread. If it throws, its request ends with that error.
using LogitsProcessor = std::function<void(const LogitsView&)>;

/// Says which tokens one choice may take next. It runs on the engine's thread beside the forward
/// pass. Its request ends with an error if it throws, or allows no token that is not banned.
class Constraint {
 public:
  virtual ~Constraint() = default;
  /// Sets bit `t % 32` of word `t / 32` for each allowed token t. The mask arrives zeroed.
  virtual void allow(std::span<std::uint32_t> mask) = 0;
  /// Moves past a token that the last mask allowed.
  virtual void advance(Token token) = 0;
  /// Takes back the last `count` tokens, which were drafts.
  virtual void roll_back(int count) = 0;
  /// True if it shares nothing that changes with other constraints. Such constraints make their
  /// masks at the same time, each on any of several threads, and must not call the engine.
  virtual bool is_independent() const { return false; }
  /// A copy in the same state, for a beam that forks. Without one, a new constraint is moved past
  /// all of the beam's tokens.
  virtual std::unique_ptr<Constraint> clone() const { return nullptr; }
};

/// How long cached pages are worth keeping. Lower priorities, from 0 to 100, are evicted first.
struct Retention {
  static constexpr int kDefaultPriority = 35;
  int priority = kDefaultPriority;
  std::optional<std::chrono::milliseconds> duration{};  ///< Then the default priority returns.
};

struct RetentionRange {
  int begin = 0;             ///< Prompt positions [begin, end).
  std::optional<int> end{};  ///< Unset: to the end of the prompt.
  Retention retention{};
};

struct CacheParams {
  std::string salt{};  ///< At most 256 bytes. Requests share pages only under the same salt.
  std::vector<RetentionRange> prompt_retention{};
  Retention output_retention{};
};

struct Request {
  std::vector<Token> prompt{};
  SamplingParams sampling{};
  StopParams stop{};
  OutputParams output{};
  int n = 1;  ///< Choices returned. They share the prompt's pages.
  /// Choices generated; the `n` likeliest are returned, best first. Above `n` it cannot stream.
  std::optional<int> best_of{};
  float priority = 0.5F;  ///< In [0, 1], higher first. Needs `QueuePolicy::kPriority`.
  CacheParams cache{};
  std::optional<AdapterRef> adapter{};
  LogitsProcessor logits_processor{};
  bool use_batched_logits_processor = false;  ///< See `EngineConfig::batched_logits_processor`.
  std::function<std::unique_ptr<Constraint>()> make_constraint{};  ///< Called once per choice.
  /// Asked before the thinking budget closes a block, with the choice's output since it was last
  /// asked. False puts that off by one token, for instance inside a call to a tool.
  std::function<bool(const LogitsView&, std::span<const Token> news)> may_end_thinking{};
  /// An encoder needs it, and any other engine refuses it. See `Response::encoding`.
  std::optional<EncodingParams> encoding{};
  std::vector<InputSegment> segments{};  ///< In the order of the prompt, and with no overlap.
  /// The request then has one response, with its `n` best beams, or all if there are fewer.
  std::optional<BeamSearchParams> beam_search{};
  /// Given a beam's output so far, the tokens that would end it under `kStopSequence`, for instance
  /// by completing a stop string. It runs on the engine's thread, beside the forward pass.
  std::function<std::vector<Token>(RequestId, std::span<const Token>)> beam_endings{};
};

}  // namespace tokenmill
