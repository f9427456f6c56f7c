#include "engine/validation.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "kernels/lora/lora.h"
#include "parallel/launch/rendezvous.h"
#include "plan/plan.h"

namespace tokenmill {
namespace {

constexpr int kMaxChoices = 4096;
constexpr int kMaxSaltBytes = 256;
constexpr int kMaxRetentionRanges = 1024;
constexpr std::int64_t kMaxReturnedLogitBytes = std::int64_t{8} << 30;

// NaN is in no range.
template <class T>
void check_range(const char* name, T value, std::type_identity_t<T> least,
                 std::type_identity_t<T> most) {
  require(value >= least && value <= most, "{} is {}; it must be from {} to {}", name, value, least,
          most);
}

template <class T>
void check_least(const char* name, T value, std::type_identity_t<T> least) {
  require(value >= least, "{} is {}; it must be at least {}", name, value, least);
}

void check_finite(const char* name, float value) {
  require(std::isfinite(value), "{} is {}; it must be a finite number", name, value);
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
  check_tokens("the prompt", request.prompt, limits.vocab);
}

void check_sampling(const SamplingParams& sampling, int vocab) {
  check_finite("temperature", sampling.temperature);
  check_least("temperature", sampling.temperature, 0);
  check_least("top_k", sampling.top_k, 0);
  check_range("top_p", sampling.top_p, 0, 1);
  check_range("min_p", sampling.min_p, 0, 1);
  check_range("top_p_decay", sampling.top_p_decay, 0, 1);
  check_range("top_p_min", sampling.top_p_min, 0, 1);
  if (sampling.top_p_reset_token) {
    check_range("the top-p reset token", *sampling.top_p_reset_token, 0, vocab - 1);
  }
  check_finite("repetition_penalty", sampling.repetition_penalty);
  require(sampling.repetition_penalty > 0, "repetition_penalty is {}; it must be above 0",
          sampling.repetition_penalty);
  check_finite("presence_penalty", sampling.presence_penalty);
  check_finite("frequency_penalty", sampling.frequency_penalty);
  check_least("prompt_ignore_length", sampling.prompt_ignore_length, 0);
  check_least("no_repeat_ngram_size", sampling.no_repeat_ngram_size, 0);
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
  check_least("max_tokens", stop.max_tokens, 1);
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
  check_range("logprobs", output.logprobs.value_or(0), 0, kMaxTopLogprobs);
  check_range("prompt_logprobs", output.prompt_logprobs.value_or(0), 0, kMaxTopLogprobs);
  require(!output.routed_experts || limits.experts,
          "routed experts were asked for, and this model has no mixture of experts");
  check_range("n", request.n, 1, kMaxChoices);
  const int choices = request.best_of.value_or(request.n);
  check_range("best_of", choices, request.n, kMaxChoices);
  require(
      choices == request.n || !output.streaming,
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

void check_retention(const Retention& retention) {
  constexpr std::int64_t kYear = std::int64_t{365} * 24 * 3600 * 1000;
  check_range("a retention priority", retention.priority, 0, 100);
  if (retention.duration) {
    check_range<std::int64_t>("a retention duration in ms", retention.duration->count(), 0, kYear);
  }
}

void check_cache(const CacheParams& cache) {
  check_range<std::size_t>("the size of cache_salt in bytes", cache.salt.size(), 0, kMaxSaltBytes);
  check_range<std::size_t>("the number of retention ranges", cache.prompt_retention.size(), 0,
                           kMaxRetentionRanges);
  check_retention(cache.output_retention);
  for (const RetentionRange& range : cache.prompt_retention) {
    check_retention(range.retention);
    require(range.begin >= 0 && (!range.end || *range.end > range.begin),
            "the retention range from {} to {} is empty or negative", range.begin,
            range.end ? text("{}", *range.end) : "the end");
  }
}

void check_speculation(const SpeculationConfig& config) {
  const DraftMethod method = config.method;
  const bool loads = method == DraftMethod::kEagle3 || method == DraftMethod::kDraftModel;
  require(loads || config.model.empty(), "only Eagle3 and a draft model take a speculative model");
  require(!loads || !config.model.empty(), "the speculative model is empty; name its folder");
  require((method == DraftMethod::kUser) == (config.drafter != nullptr),
          "a drafter of your own goes with DraftMethod::kUser, and neither works alone");
  require(method == DraftMethod::kEagle3 || config.eagle3_layers.empty(),
          "eagle3_layers needs the draft method to be Eagle3");
  require(method == DraftMethod::kMtp || !config.relaxed,
          "relaxed acceptance needs the draft method to be MTP");
  require(method != DraftMethod::kNone || config.schedule.empty(),
          "a draft length schedule needs a draft method");
  check_range("max_drafts", config.max_drafts, 1, kMaxDrafts);
  check_range("the n-grams' max_size", config.ngram.max_size, 1, kMaxNGram);
  for (const auto& [sequences, drafts] : config.schedule) {
    check_least("a batch size in the draft length schedule", sequences, 1);
    check_range("a length in the draft length schedule", drafts, 0, config.max_drafts);
  }
}

void check_parallel(const ParallelConfig& config) {
  check_range("tensor_parallel_size", config.tensor, 1, kMaxRanks);
  check_range("pipeline_parallel_size", config.pipeline, 1, kMaxRanks / config.tensor);
  check_least("moe_expert_parallel_size", config.experts.value_or(1), 1);
  require(config.tensor % config.experts.value_or(1) == 0,
          "moe_expert_parallel_size is {}; it must divide tensor_parallel_size, {}",
          config.experts.value_or(1), config.tensor);
  check_least("gpus_per_node", config.gpus_per_node.value_or(1), 1);
  require(config.rendezvous == nullptr || config.rank_command.empty(),
          "rank_command is for ranks that the engine starts, and a rendezvous for others; set one");
}

}  // namespace

void validate(const EngineConfig& config) {
  require(!config.model.empty(), "model is empty; name a folder in Hugging Face's layout");
  check_range("max_batch_size", config.max_batch_size, 1, 1 << 16);
  check_range("max_num_tokens", config.max_num_tokens.value_or(1), 1, 1 << 20);
  check_range("max_seq_len", config.max_seq_len.value_or(2), 2, 1 << 28);
  check_least("max_input_len", config.max_input_len.value_or(1), 1);
  check_parallel(config.parallel);
  require(!config.deterministic || !config.speculation.relaxed,
          "deterministic cannot go with relaxed acceptance, whose output depends on the drafts "
          "that each step has room for; turn one of them off");
  check_range("steps_in_flight", config.steps_in_flight.value_or(1), 1,
              std::max(8, config.parallel.pipeline + 1));
  check_least("stream_interval", config.stream_interval, 1);
  check_range("cpu_threads", config.cpu_threads.value_or(1), 1, 1024);
  check_least("iteration_stats_size", config.iteration_stats_size, 0);
  require(!config.request_stats || config.iteration_stats_size > 0,
          "request_stats needs iteration statistics to be on");
  check_least("max_queued_requests", config.scheduler.max_queued_requests, 1);
  require(
      config.chunked_prefill || config.scheduler.chunking == ChunkingPolicy::kFirstComeFirstServed,
      "a chunking policy needs chunked prefill to be on");
  check_least("the graphs' max_tokens", config.graphs.max_tokens, 1);
  for (const int size : config.graphs.sizes) check_least("a graph size", size, 1);
  check_speculation(config.speculation);

  const LoraConfig& lora = config.lora;
  check_range("max_lora_rank", lora.max_rank, 1, kMaxAdapterRank);
  check_range("max_loras", lora.max_device_adapters.value_or(1), 1, 4096);
  check_least("max_cpu_loras", lora.max_host_adapters.value_or(1), 1);
  check_least("the adapters' host cache size", lora.host_bytes.value_or(1), 1);
  check_range("the adapters' share of device memory", lora.device_memory_fraction.value_or(1), 0,
              1);

  const KvCacheConfig& cache = config.kv_cache;
  require(cache.free_memory_fraction > 0 && cache.free_memory_fraction <= 1,
          "the KV cache's free memory fraction is {}; it must be above 0 and at most 1",
          cache.free_memory_fraction);
  check_range("the KV cache's max_tokens", cache.max_tokens.value_or(1), 1, std::int64_t{1} << 40);
  check_least("the KV cache's limit in bytes", cache.max_bytes.value_or(1), 1);
  require(cache.tokens_per_block >= 4 && cache.tokens_per_block <= 256 &&
              std::has_single_bit(static_cast<unsigned>(cache.tokens_per_block)),
          "tokens_per_block is {}; it must be a power of two from 4 to 256",
          cache.tokens_per_block);
  check_least("the host cache's size", cache.host_cache_bytes, 0);
  require(cache.host_cache_bytes == 0 || cache.block_reuse,
          "a host cache keeps pages for reuse, so it needs block reuse to be on");
  check_range("the least priority to offload", cache.offload_min_priority, 0, 100);
  for (const int window : cache.max_attention_window)
    check_least("max_attention_window", window, 1);
  check_least("the KV cache's event buffer size", cache.event_buffer_size, 0);
}

void validate(const Request& request, const RequestLimits& limits) {
  check_prompt(request, limits);
  check_sampling(request.sampling, limits.vocab);
  if (const std::optional<ThinkingBudget>& budget = request.sampling.thinking_budget) {
    check_least("the thinking budget", budget->tokens, 0);
    check_tokens("the thinking budget", std::vector{budget->open, budget->close}, limits.vocab);
    require(budget->open != budget->close,
            "the thinking budget opens and closes with token {}; it needs two tokens",
            budget->open);
  }
  check_stops(request, limits.vocab);
  check_some_token_is_left(request.sampling, limits.vocab);
  check_output(request, limits);
  check_cache(request.cache);
  check_range("priority", request.priority, 0, 1);
  require(limits.priorities || request.priority == Request{}.priority,
          "priority is {}, but the queue is first come, first served; set the scheduler's waiting "
          "queue policy to priority",
          request.priority);
  require(limits.batched_processor || !request.use_batched_logits_processor,
          "the request asks for the batched logits processor, and the engine was given none");
}

}  // namespace tokenmill
