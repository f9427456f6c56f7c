#pragma once

// A table for each public struct of options. The range checks, the Python binding and the wire
// between ranks read them, and a Python argument takes its row's range, default and meaning. After
// changing a row, run scripts/arguments.py.

#include <concepts>
#include <map>
#include <string>

#include "fields/field.h"
#include "kernels/lora/lora.h"
#include "parallel/launch/rendezvous.h"
#include "plan/beams.h"
#include "plan/sampling_settings.h"
#include "tokenmill/config.h"

namespace tokenmill {

constexpr int kMaxChoices = 4096;
constexpr Range kAboveZeroToOne{0, 1, true};
constexpr Range kPositiveInt64{1, Range::kInt64Max};

// A sampling option that the device takes as it is, in the member of the same name.
template <class Value>
struct DeviceField : Field<SamplingParams, Value> {
  Value SamplingSettings::*on_device;
};
#define TM_DEVICE_FIELD(name, ...) \
  (DeviceField<decltype(Of::name)>{TM_FIELD(name, __VA_ARGS__), &SamplingSettings::name})

// An enum's values by name.
// NOLINTBEGIN(bugprone-macro-parentheses): `Enum` is a type
#define TM_NAMES(Enum, ...)                           \
  inline std::map<std::string, Enum> names_of(Enum) { \
    using enum Enum;                                  \
    return {__VA_ARGS__};                             \
  }
// NOLINTEND(bugprone-macro-parentheses)

TM_NAMES(DeviceChoice, {"auto", kAuto}, {"cuda", kCuda}, {"cpu", kCpu})
TM_NAMES(Precision, {"auto", kAuto}, {"float32", kFloat32}, {"float16", kFloat16},
         {"bfloat16", kBFloat16})
TM_NAMES(LoadFormat, {"auto", kSafetensors}, {"dummy", kDummy})
TM_NAMES(Quantization, {"none", kNone}, {"fp8", kFp8})
TM_NAMES(KvCacheType, {"auto", kAuto}, {"fp8", kFp8})
TM_NAMES(CapacityPolicy, {"GUARANTEED_NO_EVICT", kGuaranteedNoEvict},
         {"MAX_UTILIZATION", kMaxUtilization}, {"STATIC_BATCH", kStaticBatch})
TM_NAMES(ChunkingPolicy, {"FIRST_COME_FIRST_SERVED", kFirstComeFirstServed},
         {"EQUAL_PROGRESS", kEqualProgress}, {"FORCE_CHUNK", kForceChunk})
TM_NAMES(QueuePolicy, {"fcfs", kFirstComeFirstServed}, {"priority", kPriority})
TM_NAMES(DraftMethod, {"none", kNone}, {"ngram", kNGram}, {"eagle3", kEagle3}, {"mtp", kMtp},
         {"draft_model", kDraftModel}, {"user", kUser})
TM_NAMES(SegmentKind, {"embeddings", kEmbeddings}, {"features", kFeatures}, {"patches", kPatches},
         {"pixels", kPixels})
TM_NAMES(Pooling, {"cls", kCls}, {"max", kMax}, {"mean", kMean},
         {"mean_sqrt_len_tokens", kMeanSqrtLength}, {"weightedmean", kWeightedMean},
         {"lasttoken", kLastToken}, {"none", kNone})

// clang-format off
template <std::same_as<SamplingParams> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_DEVICE_FIELD(temperature, "Divides the logits. 0 is greedy; 1 if another filter is set",
                  Range{0}),
  TM_DEVICE_FIELD(top_k, "Samples among this many likeliest tokens. 0 keeps all", Range{0}),
  TM_DEVICE_FIELD(top_p, "Samples among the likeliest tokens of this total mass", Range{0, 1}),
  TM_DEVICE_FIELD(min_p, "Drops tokens below this share of the top probability", Range{0, 1}),
  TM_DEVICE_FIELD(top_p_decay, "Multiplies top-p after each token", kAboveZeroToOne),
  TM_DEVICE_FIELD(top_p_min, "Top-p decays no further than this", Range{0, 1}),
  TM_FIELD(top_p_reset_token, "Generating this token restores top-p", Range{0}),
  TM_FIELD(seed, "Makes sampling repeatable"),
  TM_DEVICE_FIELD(repetition_penalty, "Above 1, curbs tokens of the prompt and the output",
                  Range{.least = 0, .above = true}),
  TM_DEVICE_FIELD(presence_penalty, "Subtracted from the logit of a token seen so far", Range{}),
  TM_DEVICE_FIELD(frequency_penalty, "Subtracted each time that a token was seen", Range{}),
  TM_FIELD(prompt_ignore_length, "Leading prompt tokens that these two penalties skip", Range{0}),
  TM_FIELD(no_repeat_ngram_size, "Bans repeating an n-gram of this size. 0 is off", Range{0}),
  TM_FIELD(bad_sequences), TM_FIELD(bias), TM_FIELD(thinking_budget)};

template <std::same_as<ThinkingBudget> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(tokens, "Tokens of reasoning, after which a logits processor writes the "
           "model's closing tag", Range{0}),
  TM_FIELD(open), TM_FIELD(close), TM_FIELD(starts_open)};

template <std::same_as<BeamSearchParams> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(length_penalty, "Ended beams rank by their sum over their length to this power. "
           "`None` is 0", Range{-32, 32}),
  TM_FIELD(early_stopping, "Once `best_of` beams have ended, 1 or `None` stops. 0 goes on while a "
           "live beam scores higher, and 2 while one still could", Range{0, 2}),
  TM_FIELD(diversity_rate, "Times its parent's rank, it is added to a candidate's score", Range{}),
  TM_FIELD(widths, "The number of beams at each step. It may not fall", Range{1, kMaxBeamWidth})};

template <std::same_as<StopParams> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(max_tokens, "The longest output. `None` runs to `max_seq_len`", Range{1}),
  TM_FIELD(min_tokens, "Until this many, end tokens are banned and nothing stops", Range{0}),
  TM_FIELD(ignore_eos, "End tokens do not stop the output"),
  TM_FIELD(end_tokens), TM_FIELD(stop_tokens), TM_FIELD(stop_sequences)};

template <std::same_as<OutputParams> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(streaming),
  TM_FIELD(logprobs, "Returns the log-probabilities of each chosen token and of this many "
           "likeliest", Range{0, kMaxTopLogprobs}),
  TM_FIELD(processed_logprobs),
  TM_FIELD(prompt_logprobs, "The same for the prompt's tokens", Range{0, kMaxTopLogprobs}),
  TM_FIELD(context_logits, "Returns the logits of the prompt"),
  TM_FIELD(generation_logits, "Returns the logits of the output"),
  TM_FIELD(routed_experts, "Returns each token's experts. Refused for a model without experts")};

template <std::same_as<Retention> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(priority, "Blocks of a lower priority are evicted first", Range{0, 100}),
  TM_FIELD(duration, "Milliseconds until the priority returns to the default",
           Range{0, std::int64_t{365} * 24 * 3600 * 1000})};

template <std::same_as<RetentionRange> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(begin, "The first prompt position", Range{0}),
  TM_FIELD(end, "The position after the last. `None` is the prompt's end", Range{1}),
  TM_FIELD(retention)};

template <std::same_as<CacheParams> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(salt), TM_FIELD(prompt_retention), TM_FIELD(output_retention)};

template <std::same_as<AdapterRef> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(id), TM_FIELD(path), TM_FIELD(weights)};

template <std::same_as<EncodingParams> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(token_types, "", Range{0}), TM_FIELD(prompt_tokens, "", Range{0}),
  TM_FIELD(dimensions, "Keeps an embedding's first values, before it is normalised", Range{1}),
  TM_FIELD(normalize, "Scales an embedding to a length of 1. `None` follows the checkpoint")};

template <std::same_as<InputSegment> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(begin), TM_FIELD(end), TM_FIELD(content)};

template <std::same_as<Request> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(prompt), TM_FIELD(sampling), TM_FIELD(stop), TM_FIELD(output),
  TM_FIELD(n, "Choices returned. Several greedy ones need `TLLM_ALLOW_N_GREEDY_DECODING=1`",
           Range{1, kMaxChoices}),
  TM_FIELD(best_of, "Choices generated, or beams; the `n` likeliest are returned",
           Range{1, kMaxChoices}),
  TM_FIELD(priority, "", Range{0, 1}), TM_FIELD(cache), TM_FIELD(adapter),
  TM_FIELD(logits_processor),
  TM_FIELD(use_batched_logits_processor, "Also runs the LLM's `batched_logits_processor`"),
  TM_FIELD(make_constraint), TM_FIELD(may_end_thinking), TM_FIELD(encoding), TM_FIELD(segments),
  TM_FIELD(beam_search), TM_FIELD(beam_endings)};

template <std::same_as<KvCacheConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(free_memory_fraction, "The cache's share of free memory after loading", kAboveZeroToOne),
  TM_FIELD(memory_utilization, "Only this share of the device's whole memory, less what the model "
           "has taken, counts as free", kAboveZeroToOne),
  TM_FIELD(max_tokens, "A limit in tokens, rounded up to blocks", Range{1, std::int64_t{1} << 40}),
  TM_FIELD(max_bytes, "A limit in bytes for each rank. On the CPU it is 2 GiB unless this or "
           "`max_tokens` is set", kPositiveInt64),
  TM_FIELD(tokens_per_block, "A power of two", Range{4, 256}),
  TM_FIELD(dtype, "`auto` is the checkpoint's choice, or else the activations' type"),
  TM_FIELD(recurrent_dtype, "Of recurrent state. `auto` is the checkpoint's choice, or else FP32"),
  TM_FIELD(block_reuse, "Prefix caching"),
  TM_FIELD(partial_reuse, "A cached prefix may end inside a block, which is then copied"),
  TM_FIELD(copy_on_partial_reuse, "If false, only blocks that no request holds are copied"),
  TM_FIELD(host_cache_bytes, "Host bytes that evicted blocks move to", Range{0, Range::kInt64Max}),
  TM_FIELD(offload_min_priority, "Blocks of a lower priority are dropped instead", Range{0, 100}),
  TM_FIELD(max_attention_window, "Sliding windows, cycled over the layers", Range{1}),
  TM_FIELD(event_buffer_size, "Unread cache events that are kept. 0 records none", Range{0})};

template <std::same_as<SchedulerConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(capacity, "Admits what is sure to finish, what fits now (and preempts later), or a "
           "batch when the last has ended"),
  TM_FIELD(chunking, "A step goes to the oldest prompt, to all equally, or one block to each"),
  TM_FIELD(queue, "The order of admission. A request's `priority` needs the second"),
  TM_FIELD(max_queued_requests, "More waiting requests raise `QueueFullError`", kPositiveInt64),
  TM_FIELD(pacing, "On a GPU, prefills in smaller chunks under load and while streams decode"),
  TM_FIELD(batch_trimming, "On a GPU, a few decodes skip a step when that saves a GEMM tile")};

template <std::same_as<GraphConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(enabled),
  TM_FIELD(padding, "Pads a step to the next size. Otherwise only exact sizes use graphs"),
  TM_FIELD(max_tokens, "Steps of more tokens launch without a graph", Range{1}),
  TM_FIELD(sizes, "The sizes to capture, in tokens per step", Range{1})};

template <std::same_as<NGramConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(max_size, "The longest match of up to this many tokens wins", Range{1, kMaxNGram}),
  TM_FIELD(oldest, "Of equal matches takes the oldest, or else the newest"),
  TM_FIELD(shared, "Also searches recently ended requests of the same `cache_salt`")};

template <std::same_as<RelaxedAcceptance> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(top_k, "The draft must be among this many likeliest tokens", Range{1}),
  TM_FIELD(delta, "Its probability may be this far below the largest", Range{0, 1}),
  TM_FIELD(open, "Thinking starts after it. `None` is the tokenizer's `<think>`", Range{0}),
  TM_FIELD(close, "Thinking ends after it. `None` is the tokenizer's `</think>`", Range{0})};

template <std::same_as<SpeculationConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(method),
  TM_FIELD(max_drafts, "The most drafts for a sequence in a step. Without a schedule, their "
           "number follows load and acceptance", Range{1, kMaxDrafts}),
  TM_FIELD(schedule, "From the most running sequences to their drafts; none beyond the last key"),
  TM_FIELD(model), TM_FIELD(ngram),
  TM_FIELD(eagle3_layers, "Layers that the head reads. `None` follows its config", Range{0}),
  TM_FIELD(relaxed), TM_FIELD(drafter)};

template <std::same_as<LoraConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(reserve, "Reserves the adapters' memory at the start. A `lora_request` works without"),
  TM_FIELD(max_rank, "The largest rank", Range{1, kMaxAdapterRank}),
  TM_FIELD(modules, "The modules that adapters may change, as `attn_q` or `q_proj`. `None` is all"),
  TM_FIELD(extra_vocab_size, "The most tokens that an adapter may add to the model's",
           Range{0, 1 << 18}),
  TM_FIELD(max_device_adapters, "Adapters on the device, at that rank on those modules. Routed "
           "experts count only if they are named", Range{1, 4096}),
  TM_FIELD(device_memory_fraction, "The device cache's share of free memory after loading. "
           "`None` is 0.02 unless `max_loras` is set", kAboveZeroToOne),
  TM_FIELD(max_host_adapters, "Adapters on the host", Range{1}),
  TM_FIELD(host_bytes, "The host cache's bytes. `None` is 1 GiB unless `max_cpu_loras` is set",
           kPositiveInt64)};

template <std::same_as<ParallelConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(tensor, "Ranks that share each layer. If 1, the two `moe_` sizes multiply to it",
           Range{1, kMaxRanks}),
  TM_FIELD(pipeline, "Stages, each with a range of the layers", Range{1, kMaxRanks}),
  TM_FIELD(experts, "Groups of a layer's ranks, each with a range of the experts", Range{1}),
  TM_FIELD(gpus_per_node, "A machine's ranks take this many GPUs in turn. `None` gives each its "
           "own", Range{1}),
  TM_FIELD(rank_command), TM_FIELD(rendezvous)};

template <std::same_as<EncoderConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(enabled, "The model gives embeddings or scores, and does not generate. `None` follows "
           "the checkpoint"),
  TM_FIELD(pooling, "How the tokens' states become one vector. `None` follows the checkpoint"),
  TM_FIELD(score_tokens, "Makes a reranker of a causal model: its score is the first token's "
           "logit, less the second's", Range{0})};

template <std::same_as<EngineConfig> Of> inline constexpr auto kFields<Of> = std::tuple{
  TM_FIELD(model), TM_FIELD(config_overrides), TM_FIELD(model_spec),
  TM_FIELD(device, "`auto` takes a GPU if one can be used"),
  TM_FIELD(dtype, "`auto` is the checkpoint's, but a GPU runs an FP32 checkpoint in BF16"),
  TM_FIELD(load_format, "`dummy` makes random weights, and needs only config.json"),
  TM_FIELD(quantization, "Quantises the weights while loading"),
  TM_FIELD(max_batch_size, "Sequences that run at once", Range{1, 1 << 16}),
  TM_FIELD(max_num_tokens, "The most tokens in a step. Unset is 8192; 16384 for a model with "
           "experts that leaves 32 GiB of its one GPU free; or 512 on the CPU with chunked prefill", Range{1, 1 << 20}),
  TM_FIELD(max_seq_len, "Prompt and output together. Unset is the model's", Range{2, 1 << 28}),
  TM_FIELD(max_input_len, "The longest prompt", Range{1}),
  TM_FIELD(fail_if_sequence_does_not_fit, "Raises if the KV cache cannot hold `max_seq_len`, "
           "instead of shortening that with a warning"),
  TM_FIELD(chunked_prefill, "A prompt may take several steps"),
  TM_FIELD(steps_in_flight, "", Range{1}),
  TM_FIELD(stream_interval, "Steps between a stream's outputs, after its first token", Range{1}),
  TM_FIELD(cpu_threads, "For each rank. Unset is its share of the cores", Range{1, 1024}),
  TM_FIELD(kv_cache), TM_FIELD(scheduler), TM_FIELD(graphs), TM_FIELD(speculation), TM_FIELD(lora),
  TM_FIELD(parallel),
  TM_FIELD(force_async_readback, "Reads results back on a thread, as under confidential compute"),
  TM_FIELD(batched_logits_processor), TM_FIELD(iteration_stats_size, "", Range{0}),
  TM_FIELD(request_stats, "Records each step with its `requestStats`"),
  TM_FIELD(profile_kernels), TM_FIELD(replayed_routes),
  TM_FIELD(deterministic, "A request gets the same bits whatever else is in the batch"),
  TM_FIELD(enable_sleep, "Lets the engine sleep on a GPU"),
  TM_FIELD(record_layers), TM_FIELD(encoder),
  TM_FIELD(language_model_only, "Leaves out the vision tower, which saves its memory. Images are "
           "then refused"),
  TM_FIELD(max_image_tokens, "The most tokens that one image or video may become. It sizes the "
           "vision tower's memory", Range{1, 1 << 18}),
  TM_FIELD(max_beam_width, "The most beams of a request. Each counts towards `max_batch_size`",
           Range{1, kMaxBeamWidth})};
// clang-format on

}  // namespace tokenmill
