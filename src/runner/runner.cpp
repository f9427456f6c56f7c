#include "runner/runner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "base/error.h"
#include "kernels/encoder/inputs.h"
#include "kernels/gemm/gemv.h"
#include "layers/encoder_head.h"
#include "runner/stage.h"
#include "runner/upload.h"

namespace tokenmill {
namespace {

constexpr std::int64_t kWordBytes = sizeof(std::int32_t);
constexpr std::int64_t kDryRunBytes = std::int64_t{1} << 44;
constexpr int kDryRunContext = 1 << 16;  // more than any layer takes at a time
// Over a longer context, what a model saves by knowing its wide spans outweighs what a graph saves.
constexpr int kMostContextInGraphs = 2048;

}  // namespace

template <class T>
T* Runner::allocate(std::int64_t count, const char* purpose) {
  return buffers_.emplace_back(parts_.device.allocate(count * sizeof(T), purpose))
      .template data<T>();
}

Runner::Runner(const RunnerParts& parts, const RunnerSetup& setup)
    : parts_(parts),
      setup_(setup),
      buckets_(setup.graphs, setup.limits),
      pages_(parts.device, parts.layout, setup.depth),
      segments_(parts.device, parts.model, setup.limits, parts.stages.rank() == 0),
      readback_(parts.device, parts.stream, setup.depth, setup.readback_worker) {
  const StepLimits& limits = setup.limits;
  const char* const purpose = "a step's buffers (lower max_batch_size or max_num_tokens)";
  const std::int64_t result_words = std::int64_t{limits.result_words()} * setup.depth;
  memory_ = {.uploaded = allocate<std::int32_t>(upload_words(limits), purpose),
             .slots = allocate<Slot>(limits.slots, purpose),
             .lists = allocate<std::int32_t>(limits.heap_words, purpose),
             .spans = allocate<BatchSpan>(limits.slots, purpose),
             .token_ids = allocate<std::int32_t>(limits.rows, purpose),
             .positions = allocate<std::int32_t>(limits.rows, purpose),
             .row_spans = allocate<std::int32_t>(limits.rows, purpose),
             .logit_rows = allocate<LogitRow>(limits.logit_rows, purpose),
             .logit_sources = allocate<std::int32_t>(limits.logit_rows, purpose),
             .results = allocate<std::int32_t>(result_words, purpose),
             .vocab = limits.vocab};
  const ModelInfo& about = parts.model.info();
  if (about.tower && about.segments.mrope) {
    memory_.rope_positions = allocate<std::int32_t>(limits.rows, purpose);
  }
  const std::int64_t stride = round_up(limits.vocab, 8);
  const int sampled_rows = samples() ? limits.logit_rows : 0;
  logit_memory_ = parts.device.allocate_releasable(sampled_rows * stride * kWordBytes, purpose);
  logits_ = {logit_memory_.data(), DType::kF32, sampled_rows, limits.vocab, stride};
  const std::int64_t mask_rows = samples() ? limits.mask_rows() : 0;
  masks_ = allocate<std::uint32_t>(mask_rows * ceil_div(limits.vocab, 32), purpose);
  if (limits.beam_width > 1) allocate_for_beams(purpose);
  sampler_workspace_ = allocate<std::byte>(
      samples() && !limits.encodes
          ? sample_workspace_bytes(sampled_rows, limits.vocab, parts.device.kind())
          : 0,
      purpose);
  host_upload_ =
      parts.device.allocate_host(upload_words(limits) * kWordBytes * setup.depth, purpose);
  host_results_ = parts.device.allocate_host(result_words * kWordBytes, purpose);
  if (!samples()) {
    progress_ = allocate<SlotProgress>(limits.slots, purpose);
    host_progress_ =
        parts.device.allocate_host(limits.slots * sizeof(SlotProgress) * setup.depth, purpose);
  }

  // The dry run's addresses only have to be non-null: nothing runs.
  StepShape largest{limits.rows, limits.slots, limits.logit_rows, limits.rows, most_drafts()};
  largest.wide = {.context = kDryRunContext, .narrow_rows = limits.rows};
  const Arena dry_run(reinterpret_cast<std::byte*>(memory_.uploaded), kDryRunBytes);
  std::int64_t plain_bytes = record(largest, 0, dry_run);
  // Few rows stay unquantised, so they may take more than a few more do.
  for (int rows = 1; has_gemv(parts.stream) && rows <= kMaxGemvRows && rows < limits.rows;
       rows *= 2) {
    const StepShape few{rows, std::min(rows, limits.slots), std::min(rows, limits.logit_rows), rows,
                        most_drafts()};
    plain_bytes = std::max(plain_bytes, record(few, 0, dry_run));
  }
  largest.segments = true;
  plain_bytes = std::max(plain_bytes, record(largest, 0, dry_run));
  if (parts.adapters != nullptr) largest.lora_rank_groups = parts.adapters->max_groups;
  if (about.tower && parts.stages.rank() == 0) {
    for (const int groups : {0, largest.lora_rank_groups}) {
      plain_bytes =
          std::max(plain_bytes, parts.model.tower()->activation_bytes(parts.stream, groups));
    }
  }
  activations_ =
      parts.device.allocate_releasable(std::max(plain_bytes, record(largest, 0, dry_run)), purpose);
  if (setup.profile) profiler_ = std::make_unique<Profiler>(parts.device, parts.stream);
}

void Runner::allocate_for_beams(const char* purpose) {
  const StepLimits& limits = setup_.limits;
  beams_ = {.memory = {memory_, allocate<Beam>(limits.slots, purpose)},
            .max_width = limits.beam_width};
  if (!samples()) return;
  beams_.candidates =
      allocate<BeamCandidate>(std::int64_t{2} * limits.slots * limits.beam_width, purpose);
  beams_.shifts = allocate<float>(limits.slots, purpose);
  beams_.bitmaps = allocate<std::uint32_t>(ChooseBeams::bitmap_words(limits.vocab), purpose);
}

Runner::~Runner() {
  try {
    parts_.stream.synchronize();
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): reported when it happened
  }
}

void Runner::allocate_pools(std::int64_t device_slabs, std::int64_t host_slabs) {
  pages_.allocate(device_slabs, host_slabs);
  if (setup_.poison) parts_.stream.fill(pages_.pool().data(), 0xff, pages_.pool().bytes());
}

void Runner::warm_up() {
  const StepLimits& limits = setup_.limits;
  const StepPlan nothing;
  begin(nothing, 0);
  const auto run_shape = [&](StepShape shape) {
    shape.drafts = most_drafts();
    choose_shape(shape);
    launch(kAllPhases);
  };
  // cuBLASLt changes kernels with the number of rows, and loads each on first use.
  for (int rows = 1; rows < 2 * limits.rows; rows *= 2) {
    const int tokens = std::min(rows, limits.rows);
    if (tokens <= limits.slots) run_shape({tokens, tokens, tokens, 1});
    if (tokens > 1) run_shape({tokens, 1, 1, tokens, 0, 0, {WideSpans::context_of(0, tokens)}});
  }
  segments_.warm_up(parts_.stream, Arena(activations_.data(), activations_.bytes()));
  parts_.stream.synchronize();
  std::vector<KernelTime> discarded;
  collect_kernel_times(discarded);
}

Batch Runner::batch_of(const StepShape& shape) const {
  return {.rows = shape.rows,
          .span_count = shape.spans,
          .max_span_tokens = shape.max_span_tokens,
          .page_shift = std::countr_zero(static_cast<unsigned>(parts_.layout.page_tokens())),
          .spans = memory_.spans,
          .token_ids = memory_.token_ids,
          .positions = memory_.positions,
          .cache_index = memory_.positions,
          .rope_positions =
              memory_.rope_positions != nullptr ? memory_.rope_positions : memory_.positions,
          .row_spans = memory_.row_spans,
          .page_tables = reinterpret_cast<const std::uint32_t*>(memory_.uploaded),
          .pool = pages_.pool().data(),
          .pool_bytes = pages_.pool().bytes(),
          .wide = shape.wide,
          .short_contexts = shape.short_contexts,
          .context_tokens = static_cast<double>(totals_.context_tokens),
          .attended_pairs = static_cast<double>(totals_.attended_pairs),
          .segment_rows = shape.segments ? segments_.rows() : nullptr};
}

int Runner::most_drafts() const {
  return parts_.drafter != nullptr ? parts_.drafter->traits().max_drafts : 0;
}

void Runner::read_encoder_inputs(Step& step, const EncoderInfo& encoder) const {
  const Batch& batch = step.batch();
  auto* types = static_cast<std::int32_t*>(step.keep_bytes(batch.rows * kWordBytes));
  auto* first_pooled = static_cast<std::int32_t*>(step.keep_bytes(batch.span_count * kWordBytes));
  step.run(ReadEncoderInputs{memory_, batch.rows, types, first_pooled, reads_first_row(encoder)});
  step.set_encoder_inputs({types, first_pooled, memory_.logit_rows});
}

// The one forward path. Phases that are not asked for get a dry run, which gives those after them
// the addresses of what they left. Returns the arena's peak.
std::int64_t Runner::record(const StepShape& shape, unsigned phases, Arena arena) {
  const Model& model = parts_.model;
  const Batch batch = batch_of(shape);
  const Matrix logits = logits_.row_range(0, shape.logit_rows);
  Step step({parts_.stream, parts_.ranks, profiler_.get(), false, &weight_order_}, batch, arena);
  if (profiler_ != nullptr && phases != 0) profiler_->mark(nullptr);

  step.set_dry_run((phases & kForward) == 0);
  const int vocab = model.info().vocab_size;
  const std::optional<EncoderInfo>& encoder = model.info().encoder;
  step.run(
      PrepareStep{memory_, batch, shape.logit_rows,
                  samples() && !encoder ? logits.col_range(vocab, logits.cols - vocab) : Matrix{}});
  if (encoder) read_encoder_inputs(step, *encoder);
  if (shape.lora_rank_groups > 0) step.set_adapters(*parts_.adapters, shape.lora_rank_groups);
  if (shape.segments) step.set_segment_table(segments_.table());
  // Adapters are found by a row's place in the batch, so with them no row is dropped.
  const RowChoice wanted{shape.lora_rank_groups == 0 ? memory_.logit_sources : nullptr,
                         shape.logit_rows};
  const auto [x, features] = run_stage(model, step, parts_.stages, setup_.aux_layers, wanted);
  const OutputLayout& outputs = model.info().outputs;
  const ReportOutputs report{memory_, batch, {outputs.state, 4 * outputs.words()}};
  if (encoder && samples()) {
    model.head(step, x, memory_.logit_sources, logits);
    if (logits.rows > 0) step.run(ReportEncodings{memory_.logit_rows, logits, memory_.results});
  }
  if (encoder || !samples()) {
    if (report.entries.present()) step.run(report);
    return step.arena().peak_bytes();
  }
  if (shape.logit_rows > 0) model.head(step, x, memory_.logit_sources, logits);

  step.set_dry_run((phases & kSample) == 0);
  if (shape.logit_rows > 0) {
    const Sample sample{
        .batch = batch,
        .logits = logits,
        .rows = memory_.logit_rows,
        .slots = memory_.slots,
        .lists = memory_.lists,
        .masks = masks_,
        .results = memory_.results,
        .workspace = sampler_workspace_,
        .relaxed = parts_.drafter != nullptr ? parts_.drafter->traits().relaxed : RelaxedRule{}};
    step.run(sample);
    if (shape.beams) {
      ChooseBeams choose = beams_;
      choose.sample = sample;
      step.run(choose);
    }
  }
  step.run(AcceptTokens{memory_, batch});
  if (report.entries.present()) step.run(report);

  step.set_dry_run((phases & kDraft) == 0);
  step.set_adapters({}, 0);    // drafters guess without them
  step.set_segment_table({});  // and read the token ids of segments
  if (parts_.drafter != nullptr) {
    parts_.drafter->propose(step, {memory_, features, logits_.col_range(0, vocab), shape.drafts});
    if (shape.drafts > 0) step.run(ReportDrafts{memory_, batch});
  }
  return step.arena().peak_bytes();
}

void Runner::choose_shape(const StepShape& exact) {
  const std::optional<StepShape> bucket = buckets_.bucket(exact);
  in_graph_ = bucket && exact.spans > 0 &&
              !(parts_.model.info().reads_wide_spans && exact.wide.context > kMostContextInGraphs);
  shape_ = in_graph_ ? *bucket : exact;
}

void Runner::begin(const StepPlan& plan, int ticket) {
  Stream& stream = parts_.stream;
  std::int32_t* upload = host_upload_.data<std::int32_t>() + ticket * upload_words(setup_.limits);
  const std::int64_t words =
      pack_plan(plan, parts_.layout, ticket * setup_.limits.result_words(), upload);
  stream.copy(memory_.uploaded, upload, words * kWordBytes);
  pages_.copy_pages(plan, stream);
  if (!plan.beams.empty()) fork_beams(plan);
  // Until an adapter is on the device, another thread may be setting the tables' addresses.
  const bool adapted = std::ranges::any_of(
      plan.segments.tower_runs, [](const auto& run) { return run.adapter.rank_groups > 0; });
  segments_.fill(plan.segments, adapted ? *parts_.adapters : AdapterTables{}, stream,
                 Arena(activations_.data(), activations_.bytes()));
  if (setup_.poison) {
    stream.fill(activations_.data(), 0xff, activations_.bytes());
    stream.fill(logits_.data, 0xff, logits_.bytes());
  }
  totals_ = plan.totals;
  choose_shape(exact_shape(plan));
}

void Runner::fork_beams(const StepPlan& plan) {
  const SlabLayout& layout = parts_.layout;
  ForkBeams fork{.memory = beams_.memory,
                 .beams = static_cast<int>(plan.beams.size()),
                 .pool = pages_.pool().data(),
                 .page_tokens = layout.page_tokens(),
                 .kind_count = layout.kind_count()};
  std::ranges::copy(layout.state().kinds(), fork.kinds);
  run(fork, parts_.stream);
}

void Runner::launch(unsigned phases) {
  if (!samples()) phases &= kForward;
  if (shape_.spans == 0 || phases == 0) return;
  const auto run_phases = [&] {
    record(shape_, phases, Arena(activations_.data(), activations_.bytes()));
  };
  if (!in_graph_) return run_phases();
  std::unique_ptr<Graph>& graph = graphs_[{shape_, phases}];
  if (graph == nullptr) graph = parts_.stream.capture(run_phases);
  parts_.stream.replay(*graph);
}

void Runner::end(const StepPlan& plan, int ticket) {
  const std::int64_t block = std::int64_t{ticket} * setup_.limits.result_words();
  // Never nothing: waiting for it is also how a plan without spans is known to have run.
  readback_.start(ticket, host_results_.data<std::int32_t>() + block, memory_.results + block,
                  std::max(plan.totals.result_words, 1) * kWordBytes);
  pages_.start_transfers(plan, ticket);
}

const std::int32_t* Runner::wait(int ticket) {
  readback_.wait(ticket);
  pages_.wait(ticket);
  return host_results_.data<std::int32_t>() + std::int64_t{ticket} * setup_.limits.result_words();
}

void Runner::read_logits(std::span<const int> rows, float* logits) {
  for (const int row : rows) {
    parts_.stream.copy(logits, logits_.at(row), logits_.cols * kWordBytes);
    logits += logits_.cols;
  }
  parts_.stream.synchronize();
}

void Runner::write_logits(std::span<const int> rows, const float* logits) {
  for (const int row : rows) {
    parts_.stream.copy(logits_.at(row), logits, logits_.cols * kWordBytes);
    logits += logits_.cols;
  }
}

// A copy from pageable memory has taken its bytes by the time it returns.
void Runner::write_masks(std::span<const std::uint32_t> masks) {
  parts_.stream.copy(masks_, masks.data(), static_cast<std::int64_t>(masks.size_bytes()));
}

void Runner::write_drafts(int slot, std::span<const Token> drafts) {
  static_assert(offsetof(Slot, drafts) == offsetof(Slot, draft_count) + kWordBytes);
  std::array<std::int32_t, 1 + kMaxDrafts> words{static_cast<std::int32_t>(drafts.size())};
  std::ranges::copy(drafts, words.begin() + 1);
  parts_.stream.copy(&memory_.slots[slot].draft_count, words.data(), sizeof(words));
}

void Runner::advance_slots(std::span<const SlotProgress> progress, int ticket) {
  if (samples() || progress.empty()) return;
  SlotProgress* uploaded = host_progress_.data<SlotProgress>() + ticket * setup_.limits.slots;
  std::ranges::copy(progress, uploaded);
  parts_.stream.copy(progress_, uploaded, static_cast<std::int64_t>(progress.size_bytes()));
  run(AdvanceSlots{progress_, static_cast<int>(progress.size()), memory_.slots}, parts_.stream);
}

void Runner::collect_kernel_times(std::vector<KernelTime>& times) {
  if (profiler_ != nullptr) profiler_->collect(times);
}

}  // namespace tokenmill
