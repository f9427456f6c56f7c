#include "engine/validation.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "engine/encoding.h"
#include "fields/fields.h"
#include "plan/plan.h"
#include "scheduler/beam_search.h"

namespace tokenmill {
namespace {

constexpr int kMaxSaltBytes = 256;
constexpr int kMaxRetentionRanges = 1024;
constexpr std::int64_t kMaxReturnedLogitBytes = std::int64_t{8} << 30;

template <class T>
void check_range(std::string_view owner, std::string_view name, T value, const Range& range) {
  const auto [least, most, above] = range;
  if ((above ? value > least : value >= least) && value <= most) return;
  const bool has_top = most != Range::kInt32Max && most != Range::kInt64Max;
  fail("{}{}{} is {}; it must be {} {}{}", owner, owner.empty() ? "" : ".", name, value,
       above ? "above" : "at least", least,
       has_top || !(value <= most) ? text(" and at most {}", most) : "");
}

// For a range that no table can hold.
void check_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  check_range("", name, value, {least, most});
}

// Holds every number in `value` to the range in its row.
template <class T>
void check_fields(const T& value, std::string_view owner = "", std::string_view name = "",
                  const std::optional<Range>& range = {}) {
  if constexpr (HasFields<T>) {
    for_each_field<T>(
        [&](const auto& row) { check_fields(value.*row.member, name, row.name, row.range); });
  } else if constexpr (kIsA<T, std::optional>) {
    if (value) check_fields(*value, owner, name, range);
  } else if constexpr (kIsA<T, std::vector>) {
    if (!range && !HasFields<typename T::value_type>) return;
    for (const auto& item : value) check_fields(item, owner, name, range);
  } else if constexpr (kIsA<T, std::chrono::duration>) {
    check_fields(value.count(), owner, name, range);
  } else if constexpr (std::is_signed_v<T>) {
    if (range) check_range(owner, name, value, *range);
  }
}

void check_tokens(const char* name, std::span<const Token> tokens, int vocab) {
  for (const Token& token : tokens) {
    require(token >= 0 && token < vocab,
            "{} holds token id {} at index {}; the model's vocabulary has ids from 0 to {}", name,
            token, &token - tokens.data(), vocab - 1);
  }
}

// Returns the words that they take.
std::int64_t check_sequences(const char* name, const std::vector<std::vector<Token>>& sequences,
                             int vocab) {
  std::int64_t words = 0;
  for (const std::vector<Token>& sequence : sequences) {
    require(!sequence.empty(), "{} holds an empty sequence", name);
    check_tokens(name, sequence, vocab);
    words += 1 + std::ssize(sequence);
  }
  return words;
}

void check_prompt(const Request& request, const RequestLimits& limits) {
  const std::int64_t length = std::ssize(request.prompt);
  require(length > 0, "the prompt is empty; give at least one token");
  require(length < limits.max_seq_len || limits.max_seq_len == limits.wanted_seq_len,
          "the prompt has {} tokens, and the KV cache holds sequences of at most {}, output "
          "included; shorten the prompt or give the cache more memory",
          length, limits.max_seq_len);
  require(length < limits.max_seq_len,
          "the prompt has {} tokens, which leaves no room for output under max_seq_len {}; shorten "
          "the prompt or raise max_seq_len",
          length, limits.max_seq_len);
  require(length <= limits.max_input_len.value_or(limits.max_seq_len),
          "the prompt has {} tokens; shorten it to max_input_len, {}, or raise that", length,
          limits.max_input_len.value_or(0));
  require(length <= limits.unchunked_tokens.value_or(limits.max_seq_len),
          "the prompt has {} tokens and max_num_tokens is {}; raise that or enable chunked prefill",
          length, limits.unchunked_tokens.value_or(0));
}

void check_sampling(const SamplingParams& sampling, int vocab) {
  if (sampling.top_p_reset_token) {
    check_range("the top-p reset token", *sampling.top_p_reset_token, 0, vocab - 1);
  }
  for (const auto& [token, value] : sampling.bias) {
    check_range("a token id in the bias", token, 0, vocab - 1);
    require(value < std::numeric_limits<float>::infinity(),
            "the bias of token {} is {}; it must be finite, or -inf to ban the token", token,
            value);
  }
}

// The token ids have been checked.
void check_some_token_is_left(const SamplingParams& sampling, int vocab) {
  if (std::ssize(sampling.bias) + std::ssize(sampling.bad_sequences) < vocab) return;
  std::vector<bool> banned(vocab);
  for (const auto& [token, value] : sampling.bias)
    banned[token] = banned[token] || std::isinf(value);
  for (const std::vector<Token>& sequence : sampling.bad_sequences) {
    if (sequence.size() == 1) banned[sequence[0]] = true;
  }
  require(std::ranges::count(banned, true) < vocab,
          "the bias and the bad sequences ban all {} tokens; leave at least one", vocab);
}

void check_stops(const Request& request, int vocab) {
  const StopParams& stop = request.stop;
  check_range("min_tokens", stop.min_tokens, 0, stop.max_tokens);
  check_tokens("the list of end tokens", stop.end_tokens, vocab);
  check_tokens("the list of stop tokens", stop.stop_tokens, vocab);
  const std::int64_t words =
      std::ssize(stop.end_tokens) + std::ssize(stop.stop_tokens) +
      check_sequences("the list of stop sequences", stop.stop_sequences, vocab) +
      check_sequences("the list of bad sequences", request.sampling.bad_sequences, vocab);
  require(words <= kMaxListWords, "stop and bad tokens take {} entries together; the limit is {}",
          words, kMaxListWords);
}

void check_output(const Request& request, const RequestLimits& limits) {
  const OutputParams& output = request.output;
  require(!output.routed_experts || limits.experts,
          "routed experts were asked for, and this model has no mixture of experts");
  const int choices =
      request.beam_search ? beam_width(request) : request.best_of.value_or(request.n);
  check_range("best_of", choices, request.n, kMaxChoices);
  require(
      choices == request.n || !output.streaming || request.beam_search,
      "best_of {} is above n {}, so the best choices are known only at the end: it cannot stream",
      choices, request.n);
  const std::int64_t prompt = std::ssize(request.prompt);
  std::int64_t rows = output.context_logits ? prompt : 0;
  if (output.generation_logits) {
    rows += choices * std::min<std::int64_t>(request.stop.max_tokens, limits.max_seq_len - prompt);
  }
  const std::int64_t bytes = rows * limits.vocab * std::int64_t{sizeof(float)};
  if (bytes > kMaxReturnedLogitBytes) {
    fail("the returned logits could take {}, and the limit is {}; ask for fewer tokens",
         byte_size(bytes), byte_size(kMaxReturnedLogitBytes));
  }
}

void check_cache(const CacheParams& cache) {
  check_range("the size of cache_salt in bytes", std::ssize(cache.salt), 0, kMaxSaltBytes);
  check_range("the number of retention ranges", std::ssize(cache.prompt_retention), 0,
              kMaxRetentionRanges);
  for (const RetentionRange& range : cache.prompt_retention) {
    require(!range.end || *range.end > range.begin, "the retention range from {} to {} is empty",
            range.begin, range.end.value_or(0));
  }
}

// Gathers what is wrong with a config, for one error with a line for each fault.
class ConfigFaults {
 public:
  template <class... Args>
  void require(bool condition, fmt::format_string<const Args&...> pattern, const Args&... args) {
    if (!condition) add(vtext(pattern, fmt::make_format_args(args...)));
  }
  void check_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
    try {
      tokenmill::check_range(name, value, least, most);
    } catch (const InvalidArgument& fault) {
      add(fault.what());
    }
  }
  void raise() const {
    if (!lines_.empty()) throw InvalidArgument(lines_);
  }

 private:
  void add(const std::string& fault) { lines_ += (lines_.empty() ? "" : "\n") + fault; }

  std::string lines_;
};

void check_speculation(const SpeculationConfig& config, ConfigFaults& faults) {
  const DraftMethod method = config.method;
  const bool loads = method == DraftMethod::kEagle3 || method == DraftMethod::kDraftModel;
  faults.require(loads || config.model.empty(),
                 "only Eagle3 and a draft model take a speculative model");
  faults.require(!loads || !config.model.empty(),
                 "the speculative model is empty; name its folder");
  faults.require((method == DraftMethod::kUser) == (config.drafter != nullptr),
                 "a drafter of your own goes with DraftMethod::kUser, and neither works alone");
  faults.require(method == DraftMethod::kEagle3 || config.eagle3_layers.empty(),
                 "eagle3_layers needs the draft method to be Eagle3");
  faults.require(method == DraftMethod::kMtp || !config.relaxed,
                 "relaxed acceptance needs the draft method to be MTP");
  faults.require(method != DraftMethod::kNone || config.schedule.empty(),
                 "a draft length schedule needs a draft method");
  for (const auto& [sequences, drafts] : config.schedule) {
    faults.check_range("a batch size in the draft length schedule", sequences, 1, Range::kInt32Max);
    faults.check_range("a length in the draft length schedule", drafts, 0, config.max_drafts);
  }
}

void check_parallel(const ParallelConfig& config, ConfigFaults& faults) {
  faults.check_range("pipeline_parallel_size", config.pipeline, 1, kMaxRanks / config.tensor);
  faults.require(config.tensor % config.experts.value_or(1) == 0,
                 "moe_expert_parallel_size is {}; it must divide tensor_parallel_size, {}",
                 config.experts.value_or(1), config.tensor);
  faults.require(
      config.rendezvous == nullptr || config.rank_command.empty(),
      "rank_command is for ranks that the engine starts, and a rendezvous for others; set one");
}

}  // namespace

void validate(const EngineConfig& config) {
  require(!config.model.empty(), "model is empty; name a folder in Hugging Face's layout");
  check_fields(config);
  ConfigFaults faults;
  check_parallel(config.parallel, faults);
  faults.require(
      !config.deterministic || !config.speculation.relaxed,
      "deterministic cannot go with relaxed acceptance, whose output depends on the drafts "
      "that each step has room for; turn one of them off");
  faults.check_range("steps_in_flight", config.steps_in_flight.value_or(1), 1,
                     std::max(8, config.parallel.pipeline + 1));
  faults.require(!config.request_stats || config.iteration_stats_size > 0,
                 "request_stats needs iteration statistics to be on");
  faults.require(
      config.chunked_prefill || config.scheduler.chunking == ChunkingPolicy::kFirstComeFirstServed,
      "a chunking policy needs chunked prefill to be on");
  check_speculation(config.speculation, faults);

  const KvCacheConfig& cache = config.kv_cache;
  faults.require(std::has_single_bit(static_cast<unsigned>(cache.tokens_per_block)),
                 "tokens_per_block is {}; it must be a power of two", cache.tokens_per_block);
  faults.require(cache.host_cache_bytes == 0 || cache.block_reuse,
                 "a host cache keeps pages for reuse, so it needs block reuse to be on");
  faults.raise();
}

void validate(const Request& request, const RequestLimits& limits) {
  limits.encoder || request.encoding ? validate_encoding(request, limits)
                                     : check_prompt(request, limits);
  check_fields(request);
  validate_beams(request, limits.beams, limits.max_seq_len);
  check_output(request, limits);
  check_cache(request.cache);
  validate_segments(request, limits.segments);
  require(limits.priorities || request.priority == Request{}.priority,
          "priority is {}, but the queue is first come, first served; set the scheduler's waiting "
          "queue policy to priority",
          request.priority);
  require(limits.batched_processor || !request.use_batched_logits_processor,
          "the request asks for the batched logits processor, and the engine was given none");
}

void validate_tokens(const Request& request, int vocab) {
  check_tokens("the prompt", request.prompt, vocab);
  check_sampling(request.sampling, vocab);
  if (const std::optional<ThinkingBudget>& budget = request.sampling.thinking_budget) {
    check_tokens("the thinking budget", std::vector{budget->open, budget->close}, vocab);
    require(budget->open != budget->close,
            "the thinking budget opens and closes with token {}; it needs two tokens",
            budget->open);
  }
  check_stops(request, vocab);
  check_some_token_is_left(request.sampling, vocab);
}

}  // namespace tokenmill
