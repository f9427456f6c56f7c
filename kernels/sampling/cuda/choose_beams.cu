#include <algorithm>

#include "kernels/common/cuda/launch.cuh"
#include "kernels/sampling/beam_rules.h"
#include "kernels/sampling/cuda/threshold.cuh"

// Three kernels. A block lists each row's best tokens, a warp merges each group's lists, and where
// log-probabilities are reported a block finds each choice's rank.
namespace tokenmill {
namespace sampling {
namespace {

struct WarpTeam {
  Lane lane;
  // `TM_PORTABLE` code calls these, so they must compile for the host too.
  TM_PORTABLE static void sync() {
#ifdef __CUDA_ARCH__
    __syncwarp();
#endif
  }
  TM_PORTABLE static unsigned long long max(unsigned long long value) {
#ifdef __CUDA_ARCH__
    __syncwarp();
    value = lane_max(value);
#endif
    return value;
  }
};

// Fills a list by one search for each entry. `each(offer)` calls `offer(score, token)`.
template <class Each>
__device__ void list_one_by_one(BeamCandidate* list, int width, float shift, Shared& shared,
                                const Each& each) {
  Pick previous = ~Pick{0};
  for (int place = 0; place < width && previous != 0; ++place) {
    Pick best = 0;
    each([&](float score, int token) {
      const Pick pick = pick_of(score, token);
      if (score > kBanned && pick < previous) best = max(best, pick);
    });
    previous = over_block(best, Larger{}, shared);
    if (threadIdx.x > 0) continue;
    list[place] = {previous != 0 ? picked_token(previous) : -1, picked_logit(previous) - shift};
  }
}

// `going` and `ending` are the lane's bitmaps, of the allowed tokens that do not end and that do.
__device__ void mark_endings(const ChooseBeams& op, const LogitRow& row, const ListRef& stops,
                             std::uint32_t* going, std::uint32_t* ending) {
  const int vocab = static_cast<int>(op.sample.logits.cols);
  const int words = ceil_div(vocab, 32);
  const std::uint32_t* endings = op.mask(op.beam_of(row)->endings);
  const std::uint32_t* allowed = op.mask(row.mask);
  for (int word = threadIdx.x; word < words; word += kThreads) {
    ending[word] = endings != nullptr ? endings[word] : 0;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < stops.words; i += kThreads) {
    const int token = op.sample.lists[stops.first + i];
    atomicOr(&ending[token / 32], 1U << token % 32);
  }
  __syncthreads();
  for (int word = threadIdx.x; word < words; word += kThreads) {
    std::uint32_t open = allowed != nullptr ? allowed[word] : ~0U;
    if (word == vocab / 32) open &= (1U << vocab % 32) - 1;
    const std::uint32_t ends = __ldcg(&ending[word]);
    going[word] = open & ~ends;
    ending[word] = open & ends;
  }
  __syncthreads();
}

__device__ void list_row(const ChooseBeams& op, int index, Shared& shared) {
  const LogitRow& wanted = op.sample.rows[index];
  const RowContext context(op.sample, wanted);
  const int width = op.memory.group(op.beam_of(wanted)->group).width;
  const int thread = static_cast<int>(threadIdx.x);
  float* logits = op.sample.logits.at<float>(index);
  Row row{logits, static_cast<int>(op.sample.logits.cols)};

  float largest = -FLT_MAX;  // this thread's
  float total = 0;
  row.each([&](float logit, int /*token*/) {
    const float ratio = __expf(-fabsf(logit - largest));
    total = logit > largest ? fmaf(total, ratio, 1) : total + ratio;
    largest = fmaxf(largest, logit);
  });
  const float peak = over_block(largest, Larger{}, shared);
  const float log_total = logf(fmaxf(over_block(total * expf(largest - peak), Plus{}, shared), 1));
  float shift = peak + log_total;
  const bool edits = has_edits(context.settings, wanted.position);
  if (edits) {  // they apply to log-probabilities
    for (int token = thread; token < row.vocab; token += kThreads) {
      logits[token] = clean(logits[token]) - peak - log_total;
    }
    shift = 0;
    auto* edited = reinterpret_cast<std::uint32_t*>(&shared + 1);
    auto* scratch =
        static_cast<std::int32_t*>(op.sample.workspace) + blockIdx.x * scratch_words(row.vocab);
    apply_edits(row, context, edited, scratch);
    row.edited = edited;
    row.edits = reinterpret_cast<const float*>(scratch);
  }
  if (thread == 0) op.shifts[wanted.span] = shift;

  const int words = ceil_div(row.vocab, 32);
  std::uint32_t* going = op.bitmaps + std::int64_t{2} * blockIdx.x * words;
  std::uint32_t* ending = going + words;
  mark_endings(op, wanted, context.settings.stop_tokens, going, ending);
  list_one_by_one(op.list(wanted.span, 1), width, shift, shared, [&](const auto& offer) {
    for (int word = thread; word < words; word += kThreads) {
      for (std::uint32_t bits = ending[word]; bits != 0; bits &= bits - 1) {
        const int token = 32 * word + __ffs(static_cast<int>(bits)) - 1;
        offer(row[token], token);
      }
    }
  });

  // The raw maxima give a bound, unless more than the stop tokens may be missing from under it.
  static_assert(kMaxBeamWidth <= kGroups);
  row.allowed = going;
  int reach = width + context.settings.stop_tokens.words;
  if (edits || wanted.mask >= 0 || op.beam_of(wanted)->endings >= 0 || reach > kGroups) {
    reach = width;
    largest = -FLT_MAX;
    row.each([&](float score, int /*token*/) { largest = fmaxf(largest, score); });
  }
  Field field{row};
  field.gather(bound_on_kth(largest, reach, shared), shared);
  BeamCandidate* list = op.list(wanted.span, 0);
  if (field.gathered < 0) {  // thousands tie
    return list_one_by_one(list, width, shift, shared,
                           [&](const auto& offer) { row.each<1>(offer); });
  }
  for (int i = thread; i < field.gathered; i += kThreads) {
    const Pick mine = shared.candidates[i];
    int place = 0;
    for (int j = 0; j < field.gathered; ++j) place += shared.candidates[j] > mine ? 1 : 0;
    if (place < width) list[place] = {picked_token(mine), picked_logit(mine) - shift};
  }
  if (thread == field.gathered && thread < width) list[thread] = {};
}

// Shared memory is a `Shared` and then the bitmap of edits.
__global__ void __launch_bounds__(kThreads)
    list_beam_candidates(const __grid_constant__ ChooseBeams op) {
  extern __shared__ uint4 sampling_memory[];
  for (int index = blockIdx.x; index < op.sample.logits.rows; index += gridDim.x) {
    if (op.beam_of(op.sample.rows[index]) == nullptr) continue;
    list_row(op, index, *reinterpret_cast<Shared*>(sampling_memory));
    __syncthreads();
  }
}

__global__ void __launch_bounds__(32) choose_beam_groups(const __grid_constant__ ChooseBeams op) {
  __shared__ BeamScratch scratch;
  if (blockIdx.x >= op.memory.group_count()) return;
  choose_group(op, op.memory.group(blockIdx.x), scratch,
               WarpTeam{{static_cast<int>(threadIdx.x), 32}});
}

__global__ void __launch_bounds__(kThreads)
    score_beam_choices(const __grid_constant__ ChooseBeams op) {
  __shared__ int likelier;
  for (int item = blockIdx.x; item < 2 * op.memory.beam_count(); item += gridDim.x) {
    const BeamGroup& group = op.memory.group(op.memory.planned(item / 2).group);
    if (!op.reports(group)) continue;
    BeamRecord& record = op.memory.records(group)[item / 2 - group.first_beam];
    BeamChoice& choice = item % 2 == 0 ? record.beam.choice : record.ended;
    if (choice.parent < 0) continue;
    const Row row{op.row_of(group, choice.parent), static_cast<int>(op.sample.logits.cols)};
    const float chosen = row[choice.token];
    if (threadIdx.x == 0) likelier = 0;
    __syncthreads();
    int count = 0;
    row.each([&](float logit, int /*token*/) { count += logit > chosen ? 1 : 0; });
    count = lane_sum(count);
    if (threadIdx.x % 32 == 0) atomicAdd(&likelier, count);
    __syncthreads();
    if (threadIdx.x > 0) continue;
    choice.logprob = chosen - op.shifts[group.first_span + choice.parent];
    choice.token_rank = 1 + likelier;
  }
}

}  // namespace
}  // namespace sampling

void run_cuda(const ChooseBeams& op, CudaStream& stream) {
  using namespace sampling;
  const int rows = static_cast<int>(op.sample.logits.rows);
  const int sms = stream.gpu().sms;
  const auto shared = static_cast<int>(sizeof(Shared) + ceil_div(op.sample.logits.cols, 32) * 4);
  launch(list_beam_candidates,
         {.blocks = dim3(std::min({rows, sms, kMaxCudaLanes})),
          .threads = sampling::kThreads,
          .shared = shared},
         stream, op);
  launch(choose_beam_groups, {.blocks = dim3(op.sample.batch.span_count), .threads = 32}, stream,
         op);
  launch(score_beam_choices, {.blocks = dim3(sms), .threads = sampling::kThreads}, stream, op);
}

}  // namespace tokenmill
