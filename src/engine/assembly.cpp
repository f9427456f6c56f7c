#include "engine/assembly.h"

#include <chrono>

#include "base/error.h"
#include "base/log.h"
#include "engine/encoding.h"
#include "ranks/local_rank.h"
#include "ranks/remote_ranks.h"
#include "ranks/sizes.h"

namespace tokenmill {
namespace {

constexpr std::int64_t kDefaultCpuPoolBytes = std::int64_t{2} << 30;
// Left free on a GPU for what is loaded on first use: kernels, graphs and library workspaces.
constexpr std::int64_t kGpuReserveBytes = std::int64_t{512} << 20;
constexpr std::int64_t kRoomyBytes = std::int64_t{32} << 30;  // free beside the weights

class PhaseClock {
 public:
  explicit PhaseClock(std::vector<EngineInfo::Phase>& phases) : phases_(phases) {}
  void end(const char* name) {
    const TimePoint begun = std::exchange(last_, std::chrono::steady_clock::now());
    phases_.push_back({name, std::chrono::duration<double>(last_ - begun).count()});
  }

 private:
  std::vector<EngineInfo::Phase>& phases_;
  TimePoint last_ = std::chrono::steady_clock::now();
};

std::unique_ptr<Ranks> open_ranks(const EngineConfig& config, const TestHooks& hooks,
                                  const std::function<void()>& wake) {
  const ParallelConfig& sizes = config.parallel;
  if (sizes.tensor * sizes.pipeline == 1 && sizes.rendezvous == nullptr) {
    return std::make_unique<LocalRank>(config, hooks);
  }
  return std::make_unique<RemoteRanks>(config, hooks.rank_patience, wake);
}

std::int64_t device_slabs(const KvCacheConfig& config, const SlabLayout& layout, std::int64_t free,
                          bool on_gpu, int slots) {
  auto bytes = static_cast<std::int64_t>(static_cast<double>(free) * config.free_memory_fraction);
  if (on_gpu) bytes = std::min(bytes, free - kGpuReserveBytes);
  if (config.max_bytes) {
    bytes = std::min(bytes, *config.max_bytes);
  } else if (!on_gpu && !config.max_tokens) {
    bytes = std::min(bytes, kDefaultCpuPoolBytes);
  }
  std::int64_t slabs = std::min(bytes / layout.slab_bytes(), layout.max_slabs());
  if (config.max_tokens) slabs = std::min(slabs, layout.slabs_for(*config.max_tokens, slots));
  if (slabs < layout.least_slabs(1)) {
    fail<OutOfMemory>(
        "the KV cache needs at least {} and may take {}, with {} free after loading the model; "
        "raise the cache's limits, lower max_num_tokens or max_batch_size, or use a smaller model",
        byte_size(layout.least_slabs(1) * layout.slab_bytes()),
        byte_size(std::max<std::int64_t>(bytes, 0)), byte_size(free));
  }
  return slabs;
}

std::int64_t host_slabs(const KvCacheConfig& config, const SlabLayout& layout) {
  if (config.host_cache_bytes == 0) return 0;
  require(config.host_cache_bytes >= layout.slab_bytes(),
          "the host cache's size is {} bytes, less than one page of this model, {}",
          config.host_cache_bytes, byte_size(layout.slab_bytes()));
  return std::min(config.host_cache_bytes / layout.slab_bytes(), layout.max_slabs());
}

// The longest sequence, up to `wanted`, that the pool can hold. Its last `uncomputed` tokens take
// no room.
int longest_sequence(const EngineConfig& config, const SlabLayout& layout, std::int64_t slabs,
                     int wanted, int uncomputed) {
  int longest = 1 + uncomputed;
  for (int too_long = wanted + 1; too_long - longest > 1;) {
    const int middle = longest + (too_long - longest) / 2;
    (layout.least_slabs(middle - uncomputed) <= slabs ? longest : too_long) = middle;
  }
  if (longest >= wanted) return wanted;
  const std::string shortage =
      text("the KV cache holds a sequence of {} tokens, not max_seq_len {}", longest, wanted);
  require<OutOfMemory>(!config.fail_if_sequence_does_not_fit,
                       "{}; give it more memory or lower max_seq_len", shortage);
  log_line(Severity::kWarning, "{}; sequences are limited to that", shortage);
  return longest;
}

int narrowest_window(const StateLayout& state, int max_seq_len) {
  int narrowest = max_seq_len;
  for (const StateKind& kind : state.kinds()) {
    if (kind.window > 0) narrowest = std::min(narrowest, kind.window);
  }
  return narrowest < max_seq_len ? narrowest : 0;
}

// A user's drafter has no part on the device.
DrafterTraits host_traits(const SpeculationConfig& config) {
  if (config.method != DraftMethod::kUser) return {};
  return {.max_drafts = config.max_drafts, .cost = 0.01};
}

// Logits take too much memory to keep rows for every slot's drafts, unless a schedule asks for it.
void make_room_for_drafts(StepLimits& limits, const SpeculationConfig& config) {
  for (const auto& [sequences, drafts] : config.schedule) {
    const int rows = std::min(sequences, limits.slots) * (1 + drafts);
    limits.logit_rows = std::clamp(rows, limits.logit_rows, limits.rows);
  }
}

DraftRule draft_rule(const SpeculationConfig& config, const DrafterTraits& drafter,
                     const ModelInfo& model, const DeviceProfile& device) {
  if (config.method == DraftMethod::kNone || !config.schedule.empty()) return {config.schedule};
  return {.costs = StepCosts{.balance_rows = device.balance_rows,
                             .has_experts = model.expert_layers > 0,
                             .draft = drafter.cost}};
}

// Each expert gets only a share of a step's rows, so larger steps fill its tiles better and read
// its weights less often. They take about 0.5 GiB more, which the KV cache must not miss.
int default_step_rows(const EngineConfig& config, const ModelInfo& model, bool on_gpu,
                      Ranks& ranks) {
  if (!on_gpu) return config.chunked_prefill ? 512 : 8192;
  const bool alone = config.parallel.tensor * config.parallel.pipeline == 1 &&
                     config.parallel.rendezvous == nullptr;
  return model.expert_layers > 0 && alone && ranks.free_bytes() >= kRoomyBytes ? 16384 : 8192;
}

}  // namespace

Assembly::Assembly(const EngineConfig& wanted, const TestHooks& hooks, std::function<void()> wake) {
  validate(wanted);
  PhaseClock clock(info.startup);
  EngineConfig config = wanted;
  config.parallel = settle_parallel_sizes(wanted);
  const int stages = config.parallel.pipeline;
  ranks = open_ranks(config, hooks, wake);
  DeviceReport device = ranks->device_report();
  if (hooks.adjust_profile) hooks.adjust_profile(device.profile);
  const bool on_gpu = device.on_gpu;
  clock.end("device");

  ModelReport loaded = ranks->load();
  weights = std::make_shared<WeightIndex>(std::move(loaded.weights));
  const ModelInfo& about = loaded.model;
  const DrafterTraits drafting = loaded.drafter.value_or(host_traits(config.speculation));
  int wanted_length = config.max_seq_len.value_or(about.max_positions);
  require(wanted_length <= about.max_positions,
          "max_seq_len is {}, and the model has {} positions; lower it, or override the model's "
          "max_position_embeddings",
          wanted_length, about.max_positions);
  const std::optional<EncoderInfo>& encoder = about.encoder;
  const bool has_cache = !encoder || !encoder->bidirectional;
  if (encoder) wanted_length = adapt_to_encoder(config, *encoder, wanted_length, on_gpu);
  info.max_num_tokens = config.max_num_tokens ? *config.max_num_tokens
                                              : default_step_rows(config, about, on_gpu, *ranks);
  // A GPU refuses the images that would need it.
  loaded.state.declare_whole_span(longest_whole_span(about, info.max_num_tokens));
  layout = std::make_unique<SlabLayout>(loaded.state);
  clock.end("weights");

  RunnerSetup setup{
      .limits = StepLimits::derive(
          encoder ? encoder->width : about.vocab_size + config.lora.extra_vocab_size,
          config.max_batch_size, info.max_num_tokens, wanted_length, *layout),
      .graphs = config.graphs,
      .depth = config.steps_in_flight.value_or(stages + (on_gpu ? 1 : 0)),
      .readback_worker = config.force_async_readback || (on_gpu && !device.pins_host_memory),
      .profile = config.profile_kernels,
      .poison = hooks.poison,
      .aux_layers = drafting.aux_layers};
  if (encoder) setup.limits.allow_encodings(*encoder, wanted_length);
  if (!has_cache) {
    config.kv_cache.max_tokens = tokens_in_flight(setup.limits, setup.depth, layout->page_tokens());
  }
  outputs = about.outputs;
  // Results are indexed by `int`, and the logits among them need room too.
  require(std::int64_t{outputs.words()} * setup.limits.rows * setup.depth < 1 << 30,
          "a token reports {}, which is too much for steps of {} tokens; lower max_num_tokens",
          byte_size(std::int64_t{4} * outputs.words()), setup.limits.rows);
  setup.limits.allow_outputs(outputs.words(), wanted_length);
  allow_segments(setup.limits, about);
  make_room_for_drafts(setup.limits, config.speculation);
  require(config.max_beam_width <= setup.limits.slots,
          "max_beam_width is {}, and a step runs at most {} sequences; raise max_batch_size and "
          "max_num_tokens to at least that",
          config.max_beam_width, setup.limits.slots);
  setup.limits.allow_beams(config.max_beam_width, wanted_length, *layout);
  setup.graphs.enabled &= (on_gpu || hooks.graphs_on_cpu) && !config.profile_kernels;
  adapters = std::make_unique<AdapterCache>(config.lora, ranks->adapters(), std::move(wake));
  ranks->prepare(loaded.state, setup);
  const PoolSizes pools{
      device_slabs(config.kv_cache, *layout, ranks->free_bytes(), on_gpu, setup.limits.slots),
      host_slabs(config.kv_cache, *layout)};
  const int max_seq_len =
      longest_sequence(config, *layout, pools.device_slabs, wanted_length, encoder ? 0 : 1);
  ranks->allocate_pools(pools.device_slabs, pools.host_slabs);
  const bool paces = config.scheduler.pacing && stages == 1 && config.chunked_prefill;
  // A step with experts costs what reading them does, and a profile is of the batch as it is.
  const bool trims =
      config.scheduler.batch_trimming && about.expert_layers == 0 && !config.profile_kernels;
  scheduler = std::make_unique<Scheduler>(
      *layout,
      SchedulerSetup{.limits = setup.limits,
                     .pools = pools,
                     .policies = config.scheduler,
                     .cache = config.kv_cache,
                     .chunked_prefill = config.chunked_prefill,
                     .drafts = drafting.max_drafts,
                     .stream_interval = config.stream_interval,
                     .draft_rule = draft_rule(config.speculation, drafting, about, device.profile),
                     .draft_reach = drafting.has_state ? drafting.max_drafts : 0,
                     .draft_pool = drafting.has_pool,
                     .adapters = adapters.get(),
                     .microbatches = stages > 1 ? std::min(stages, setup.depth) : 0,
                     .pace_unit = paces ? device.profile.wave_rows : 0,
                     .tile_rows = trims ? device.profile.tile_rows : 0,
                     .fair_rows = !on_gpu && stages == 1,
                     .short_context = about.short_context});
  clock.end("buffers");
  ranks->warm_up();
  clock.end("warm-up");

  request_limits = {.vocab = about.vocab_size,
                    .max_seq_len = max_seq_len,
                    .wanted_seq_len = wanted_length,
                    .max_input_len = config.max_input_len,
                    .priorities = config.scheduler.queue == QueuePolicy::kPriority,
                    .batched_processor = config.batched_logits_processor != nullptr,
                    .experts = about.expert_layers > 0,
                    .encoder = encoder,
                    .segments = {about.segments, about.tower, setup.limits, about.tower_obstacle},
                    .beams = {config.max_beam_width, *layout, pools.device_slabs}};
  if (!config.chunked_prefill) request_limits.unchunked_tokens = info.max_num_tokens;
  info.architecture = about.architecture;
  info.device = on_gpu ? "cuda" : "cpu";
  info.device_name = device.name;
  info.device_note = device.note;
  info.dtype = name_of(about.dtype);
  info.kv_cache_dtype = name_of(about.kv_dtype);
  info.quantization = about.quantization;
  info.vocab_size = about.vocab_size;
  info.layers = about.layers;
  info.residual_scale = about.residual_scale;
  info.max_seq_len = max_seq_len;
  info.attention_window = narrowest_window(loaded.state, max_seq_len);
  info.expert_layers = about.expert_layers;
  info.experts_per_token = about.experts_per_token;
  info.end_tokens = about.end_tokens;
  info.steps_in_flight = setup.depth;
  info.graphs = setup.graphs.enabled;
  info.pinned_memory = device.pins_host_memory;
  info.async_readback = setup.readback_worker;
  info.tensor_parallel = config.parallel.tensor;
  info.pipeline_parallel = stages;
  info.expert_parallel = config.parallel.experts.value_or(1);
  info.ranks = loaded.ranks;
  info.weight_bytes =
      std::ranges::max(info.ranks, {}, &EngineInfo::Rank::weight_bytes).weight_bytes;
  info.encoder = encoder;
  info.embedding_width = about.segments.embedding_width;
  info.tower = about.tower;
  info.kv_cache_bytes = has_cache ? pools.device_slabs * layout->slab_bytes() : 0;
  info.kv_cache_tokens = info.kv_cache_bytes / layout->block_cost() * layout->page_tokens();
}

}  // namespace tokenmill
