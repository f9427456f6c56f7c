#include <algorithm>

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/sampling/cuda/threshold.cuh"

// Two kernels. The first finds each row's largest raw logit at the speed of memory, with up to
// `kMaxRowParts` blocks on a row so that a lone row still fills the GPU. That settles a plain
// greedy row. In the second, one block per SM takes the other rows in turn.
namespace tokenmill {
namespace sampling {
namespace {

constexpr int kScanThreads = 256;
constexpr int kScanLoads = 4;

// As `clean`, but NaN becomes +infinity, and so wins the scan.
__device__ float scanned(float logit) { return isnan(logit) ? INFINITY : fminf(logit, FLT_MAX); }

// Whether the scan met no NaN, and something above -infinity.
__device__ bool is_usable(Pick likeliest) { return isfinite(picked_logit(likeliest)); }

// `parts` is [rows, kMaxRowParts]. Block (x, y) scans part y of row x.
__global__ void __launch_bounds__(kScanThreads)
    scan_logits(Matrix logits, const LogitRow* rows, Pick* parts, int part_quads) {
  __shared__ Pick per_warp[kScanThreads / 32];
  wait_for_previous_kernel();
  release_next_kernel();
  if (rows[blockIdx.x].span < 0) return;
  const float* row = logits.at<float>(blockIdx.x);
  const int vocab = static_cast<int>(logits.cols);
  const int thread = static_cast<int>(threadIdx.x);
  const int begin = static_cast<int>(blockIdx.y) * part_quads;
  const int end = min(begin + part_quads, vocab / 4);

  Leader leader;
  for (int first = begin + thread; first < end; first += kScanLoads * kScanThreads) {
    float4 loaded[kScanLoads];
#pragma unroll
    for (int i = 0; i < kScanLoads; ++i) {
      loaded[i] = reinterpret_cast<const float4*>(row)[min(first + i * kScanThreads, end - 1)];
    }
#pragma unroll
    for (int i = 0; i < kScanLoads; ++i) {
      const int token = 4 * min(first + i * kScanThreads, end - 1);
      leader.offer(scanned(loaded[i].x), token);
      leader.offer(scanned(loaded[i].y), token + 1);
      leader.offer(scanned(loaded[i].z), token + 2);
      leader.offer(scanned(loaded[i].w), token + 3);
    }
  }
  const int last = vocab / 4 * 4 + thread;
  if (blockIdx.y == 0 && last < vocab) leader.offer(scanned(row[last]), last);

  const Pick best = lane_max(leader.pick());
  if (thread % 32 == 0) per_warp[thread / 32] = best;
  __syncthreads();
  if (thread >= 32) return;
  const Pick winner = lane_max<kScanThreads / 32>(per_warp[thread % (kScanThreads / 32)]);
  if (thread == 0) parts[std::int64_t{blockIdx.x} * kMaxRowParts + blockIdx.y] = winner;
}

__device__ int draw_token(const Field& field, const Distribution& distribution, const Noise& noise,
                          Shared& shared) {
  Pick best = pick_of(kBanned, 0);
  float to_beat = kBanned;
  field.each<2>(
      shared,
      [&](float logit, int token) {
        const float scaled = distribution.scaled(logit);
        const std::uint64_t bits = noise.bits(token);
        if (logit < distribution.floor || scaled + Noise::bound(bits) < to_beat) return;
        const float score = scaled + Noise::gumbel(bits);
        to_beat = fmaxf(to_beat, score);
        best = max(best, pick_of(score, token));
      },
      [&] { to_beat = from_ordered(__reduce_max_sync(kAllLanes, key_of(to_beat))); });
  return picked_token(over_block(best, Larger{}, shared));
}

// The row's token, or `kAllBanned`. Leaves in `distribution` what it was drawn from.
__device__ int choose_token(const Row& row, const RowContext& context, Pick likeliest,
                            Distribution& distribution, Shared& shared) {
  const SamplingSettings& settings = context.settings;
  const int k = is_greedy(settings) || settings.top_k >= row.vocab ? 0 : settings.top_k;
  const bool small_k = k > 0 && k <= kGroups;
  Leader leader;
  if (row.edited != nullptr || row.allowed != nullptr || small_k) {
    row.each([&](float logit, int token) { leader.offer(logit, token); });
    likeliest = over_block(leader.pick(), Larger{}, shared);
  }
  distribution.largest = picked_logit(likeliest);
  if (distribution.largest == kBanned) return RowFormat::kAllBanned;
  if (is_greedy(settings)) return picked_token(likeliest);

  distribution.set_temperature(settings.temperature);
  distribution.apply_min_p(settings.min_p, settings.temperature);
  const int decay_start = context.decay_start(static_cast<int>(threadIdx.x), kThreads);
  const float top_p = context.decayed_top_p(over_block(decay_start, Larger{}, shared));
  Field field{row};
#pragma unroll 1
  for (int by_count = k > 0 ? 1 : 0; by_count >= (top_p < 1 ? 0 : 1); --by_count) {
    // A small k has a cheap bound before its search; a larger one narrows the field after it.
    if (by_count != 0 ? small_k : k > kGroups && k <= kMaxCandidates) {
      const float bound = small_k ? bound_on_kth(leader.logit, k, shared) : kBanned;
      distribution.floor = fmaxf(distribution.floor, bound);
      field.gather(distribution.floor, shared);
    }
    distribution.floor = find_floor(field, distribution, by_count * k, top_p, shared);
  }
  return draw_token(field, distribution, Noise(settings, context.position), shared);
}

// For a row that checks a draft.
__device__ bool block_keeps_draft(const Row& row, const RowContext& context,
                                  const Distribution& distribution, Shared& shared) {
  const int mark = context.last_thinking_mark(static_cast<int>(threadIdx.x), kThreads);
  if (!context.opens_thinking(over_block(mark, Larger{}, shared))) return false;
  const float draft_logit = row[context.token_at(context.position)];
  const float least = distribution.least_with_mass();
  Pick total = 0;
  int likelier = 0;
  row.each<2>([&](float logit, int /*token*/) {
    total += logit >= least ? distribution.mass(logit) : 0;
    likelier += logit > draft_logit ? 1 : 0;
  });
  total = over_block(total, Plus{}, shared);
  likelier = over_block(likelier, Plus{}, shared);
  return passes_relaxed(context.op.relaxed, distribution, draft_logit, total, likelier);
}

__device__ void report_scores(const Row& row, const Distribution& distribution, int chosen, int top,
                              Record record, Shared& shared) {
  const int thread = static_cast<int>(threadIdx.x);
  const float chosen_logit = row[chosen];
  float total = 0;
  float largest = kBanned;
  int likelier = 0;
  row.each([&](float logit, int /*token*/) {
    total += logit >= distribution.floor ? expf(distribution.scaled(logit)) : 0;
    largest = fmaxf(largest, logit);
    likelier += logit > chosen_logit ? 1 : 0;
  });
  const float log_total = logf(over_block(total, Plus{}, shared));
  const int rank = 1 + over_block(likelier, Plus{}, shared);
  if (thread == 0) record.set_score(distribution.logprob(chosen_logit, log_total), rank);
  if (top == 0) return;

  const auto set_top = [&](int place, Pick pick) {
    record.set_top(place, picked_token(pick), distribution.logprob(picked_logit(pick), log_total));
  };
  static_assert(kMaxTopLogprobs <= kGroups);
  Field field{row};
  field.gather(fmaxf(distribution.floor, bound_on_kth(largest, top, shared)), shared);
  if (field.gathered >= 0) {
    for (int i = thread; i < field.gathered; i += kThreads) {
      const Pick mine = shared.candidates[i];
      int place = 0;
      for (int j = 0; j < field.gathered; ++j) place += shared.candidates[j] > mine ? 1 : 0;
      if (place < top) set_top(place, mine);
    }
    if (thread >= field.gathered && thread < top) record.set_top(thread, -1, kBanned);
    return;
  }
  // Thousands tie for the last places: take one at a time.
  Pick previous = ~Pick{0};
  for (int place = 0; place < top; ++place) {
    Pick best = 0;
    row.each<1>([&](float logit, int token) {
      const Pick pick = pick_of(logit, token);
      if (pick < previous) best = max(best, pick);
    });
    previous = over_block(best, Larger{}, shared);
    if (thread == 0) set_top(place, previous);
  }
}

template <bool kRelaxed>
__device__ void sample_row(const Sample& op, int index, Pick likeliest, std::int32_t* scratch,
                           Shared& shared) {
  const LogitRow& wanted = op.rows[index];
  const Record record{op.results + wanted.record};
  const Row raw{op.logits.at<float>(index), static_cast<int>(op.logits.cols)};
  if (!is_usable(likeliest)) {
    if (threadIdx.x == 0) record.set_token(RowFormat::kBadLogits);
    return;
  }
  if (wanted.format.logits != 0) {
    std::int32_t* copy = record.words + wanted.format.logits_offset();
    for (int token = static_cast<int>(threadIdx.x); token < raw.vocab; token += kThreads) {
      copy[token] = __float_as_int(raw.raw[token]);
    }
  }

  Row row = raw;
  Distribution distribution;
  int token = wanted.given;
  bool processed = false;
  if (token < 0) {
    const RowContext context(op, wanted);
    if (has_edits(context.settings, wanted.position)) {
      auto* edited = reinterpret_cast<std::uint32_t*>(&shared + 1);
      apply_edits(raw, context, edited, scratch);
      row.edited = edited;
      row.edits = reinterpret_cast<const float*>(scratch);
    }
    if (wanted.mask >= 0) row.allowed = op.masks + wanted.mask * ceil_div(op.logits.cols, 32);
    token = choose_token(row, context, likeliest, distribution, shared);
    if constexpr (kRelaxed) {
      if (token >= 0 && context.checks_draft() &&
          block_keeps_draft(row, context, distribution, shared)) {
        token = context.token_at(wanted.position);
      }
    }
    processed = context.settings.processed_logprobs != 0;
  }
  if (threadIdx.x == 0) record.set_token(token);
  if (token < 0 || wanted.format.top < 0) return;
  if (!processed) {
    row = raw;
    distribution = {picked_logit(likeliest)};
  }
  report_scores(row, distribution, token, wanted.format.top, record, shared);
}

// Whether a live row wants nothing but its largest raw logit.
template <bool kRelaxed>
__device__ bool is_plain(const Sample& op, const LogitRow& row) {
  if (row.given >= 0 || row.mask >= 0 || row.format.top >= 0 || row.format.logits != 0)
    return false;
  if (kRelaxed && RowContext(op, row).checks_draft()) return false;
  const SamplingSettings& settings = RowContext(op, row).settings;
  return is_greedy(settings) && !has_edits(settings, row.position);
}

// Block b takes rows b, b + blocks and so on: a warp for each plain one, then all for each other.
// Shared memory is a `Shared` and then the bitmap of edits.
template <bool kRelaxed>
__global__ void __launch_bounds__(kThreads)
    finish_rows(const __grid_constant__ Sample op, const Pick* parts, int part_count,
                std::int32_t* scratch) {
  extern __shared__ uint4 sampling_memory[];
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const int blocks = static_cast<int>(gridDim.x);
  const auto likeliest = [&](std::int64_t index) {
    return lane_max(lane < part_count ? parts[index * kMaxRowParts + lane] : 0);
  };

  // Only `parts` must wait: the scan lets this kernel start once all earlier ones have ended.
  bool others = false;
  for (int index = blockIdx.x + threadIdx.x / 32 * blocks; index < op.logits.rows;
       index += kThreads / 32 * blocks) {
    const LogitRow row = op.rows[index];
    if (row.span < 0) continue;
    if (!is_plain<kRelaxed>(op, row)) {
      others = true;
      continue;
    }
    wait_for_previous_kernel();
    const Pick best = likeliest(index);
    const int token = is_usable(best) ? picked_token(best) : RowFormat::kBadLogits;
    if (lane == 0) op.results[row.record] = token;
  }
  wait_for_previous_kernel();
  if (__syncthreads_or(others) == 0) return;

  for (int index = static_cast<int>(blockIdx.x); index < op.logits.rows; index += blocks) {
    if (op.rows[index].span < 0 || is_plain<kRelaxed>(op, op.rows[index])) continue;
    sample_row<kRelaxed>(op, index, likeliest(index),
                         scratch + blockIdx.x * scratch_words(op.logits.cols),
                         *reinterpret_cast<Shared*>(sampling_memory));
    __syncthreads();
  }
}

}  // namespace
}  // namespace sampling

void run_cuda(const Sample& op, CudaStream& stream) {
  using sampling::kMaxRowParts;
  const int rows = static_cast<int>(op.logits.rows);
  const int vocab = static_cast<int>(op.logits.cols);
  if (rows == 0) return;
  require(op.logits.dtype == DType::kF32 && (rows == 1 || op.logits.stride % 4 == 0),
          "sample: logits must be float32 in 16-byte aligned rows");
  const int shared = static_cast<int>(sizeof(sampling::Shared)) + ceil_div(vocab, 32) * 4;
  require(shared <= stream.gpu().shared_bytes,
          "sample: a vocabulary of {} tokens is too large for this GPU's shared memory", vocab);

  // Enough blocks that the last wave is short, each with whole rounds of loads.
  constexpr int kRoundQuads = sampling::kScanLoads * sampling::kScanThreads;
  const int wanted_parts = std::min(ceil_div(stream.gpu().sms * 96, rows), kMaxRowParts);
  const int quads = std::max(vocab / 4, 1);
  const int part_quads = round_up(ceil_div(quads, wanted_parts), kRoundQuads);
  const int part_count = ceil_div(quads, part_quads);

  auto* parts = static_cast<sampling::Pick*>(op.workspace);
  auto* scratch = reinterpret_cast<std::int32_t*>(parts + std::int64_t{rows} * kMaxRowParts);
  launch(sampling::scan_logits,
         {.blocks = dim3(rows, part_count), .threads = sampling::kScanThreads, .pdl = true}, stream,
         op.logits, op.rows, parts, part_quads);
  launch(op.relaxed.top_k > 0 ? sampling::finish_rows<true> : sampling::finish_rows<false>,
         {.blocks = dim3(std::min({rows, stream.gpu().sms, sampling::kMaxCudaLanes})),
          .threads = sampling::kThreads,
          .shared = shared,
          .pdl = true},
         stream, op, parts, part_count, scratch);
}

}  // namespace tokenmill
