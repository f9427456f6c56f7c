// Attention for any span, on sm_80 and later. One warp streams KV into shared memory and runs ahead
// across segments; four warps multiply. A warp takes 16 rows and 16 of a tile's tokens at a time,
// so with few rows the warps share out the tokens, and with many they share out the rows. Heads
// of 512 are too wide for a warp's registers, so there the warps share out the head.

#include <algorithm>

#include "kernels/attention/cuda/output.cuh"
#include "kernels/attention/cuda/split_kv_producer.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill::attention {
namespace {

constexpr int kStreamThreads = 32 * kStreamWarps;

// Each has instances of its own. With the shuffles of group scales, for one, the loop leaves the
// uniform registers, which costs 1% of a large batch.
enum class SplitKvExtra : std::uint8_t { kNone, kGroupScales, kScoreRules };

// In a fragment, lane 4 * line + quarter has rows `line` and `line + 8`. The order of dimensions in
// a dot product and of tokens in a sum is free, so both are chosen to make every read of KV wide
// and free of bank conflicts.
template <class Stored, int kHeadDim, SplitKvExtra kExtra>
class SplitKvConsumer {
 public:
  __device__ SplitKvConsumer(const Problem& problem, const SplitKvOptions& options,
                             SplitKvShared<kHeadDim>& shared, int warp)
      : problem_(problem), options_(options), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (threadIdx.x % 32 == 0) shared_.out_factors[warp_] = static_out_factor(problem_);
    RingCursor ring;
    for (int parity = 0;; parity ^= 1) {
      shared_.segment_full.wait(parity);
      segment_ = &shared_.segments[parity];
      if (segment_->rows.count == 0) return;
      begin_segment();
      if (!shares_queries()) release(shared_.segment_empty);
      for (int from = segment_->begin & -kTokens; from < segment_->end; from += kTokens) {
        shared_.full[ring.slot].wait(ring.parity);
        const std::byte* buffer = reinterpret_cast<const std::byte*>(&shared_ + 1) +
                                  ring.slot * TileBuffer::kBytes + first_column() * sizeof(Stored);
#pragma unroll 1
        for (int slice = first_slice(); slice < kTokens / 16; slice += 4 >> row_shift_) {
          if (from < plain_from_ || from > plain_to_) {
            attend<true>(buffer, from, slice);
          } else {
            attend<false>(buffer, from, slice);
          }
        }
        release(shared_.empty[ring.slot]);
        ring.advance(options_.buffers);
      }
      if (segment_->parts == 1 && (kSharesHead || row_shift_ == 2) && !kScalesHeads) {
        write_own_rows<0>();
        write_own_rows<1>();
      } else if constexpr (kSharesHead) {
        write_own_part<0>();
        write_own_part<1>();
        combine_blocks();
      } else {
        combine_warps<0>();
        if (segment_->rows.count > 8) combine_warps<1>();
        if (segment_->parts > 1) combine_blocks();
      }
      if (shares_queries()) release(shared_.segment_empty);
    }
  }

 private:
  using Math = MathType<Stored>;
  using TileBuffer = SplitKvBuffer<Stored, kHeadDim>;
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr bool kScalesHeads = kExtra == SplitKvExtra::kGroupScales;
  static constexpr bool kSharesHead = kHeadDim > kMaxPlainHeadDim;
  static constexpr int kDim = kSharesHead ? kHeadDim / kStreamWarps : kHeadDim;  // a warp's
  static constexpr int kTokens = TileBuffer::kTokens;
  static constexpr int kQuads = kHeadDim / 4;

  __device__ bool shares_queries() const { return kDim > 128 && options_.outputs_at == 0; }
  __device__ SplitKvExchange<kHeadDim>& exchange() const {
    return *reinterpret_cast<SplitKvExchange<kHeadDim>*>(reinterpret_cast<std::byte*>(&shared_) +
                                                         options_.outputs_at);
  }
  __device__ int first_column() const { return kSharesHead ? warp_ * kDim : 0; }
  __device__ int first_slice() const { return kSharesHead ? 0 : warp_ >> row_shift_; }
  static __device__ int line() { return threadIdx.x % 32 / 4; }
  static __device__ int quarter() { return threadIdx.x % 4; }

  // The token of a tile that is the `index`th of four with some quarter, in one of four slices.
  static __device__ int token_of(int slice, int quarter, int index) {
    return TileBuffer::kPieceTokens * (quarter ^ 2 * (index % 2)) + 4 * slice + 2 * (index % 2) +
           index / 2;
  }
  static __device__ int value_offset(int token) {
    return TileBuffer::kValues + TileBuffer::offset_of(token) + 8 * sizeof(Stored) * line();
  }
  __device__ int own_row(int half) const {
    return 16 * (warp_ & ((1 << row_shift_) - 1)) + 8 * half + line();
  }

  static __device__ void release(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
  }

  __device__ void begin_segment() {
    const RowRange& rows = segment_->rows;
    row_shift_ = kSharesHead ? 0 : row_shift_of(rows);
    plain_from_ =
        max(problem_.shape.visibility.begin(rows.cache_index(problem_.group, rows.count - 1)),
            segment_->begin);
    plain_to_ = min(problem_.plan.end(rows, problem_.group, 0), segment_->end) - kTokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Word by word: from wider loads, ptxas would move each fragment together at every use.
      const volatile auto* words =
          reinterpret_cast<const std::uint32_t*>(shared_.queries[own_row(half)] + first_column()) +
          (kFp8 ? 8 : 4) * quarter();
      const bool real = own_row(half) < rows.count;
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        constexpr int kRun = kFp8 ? 8 : 4;
        queries_[i / 2][half + i % 2 * 2] = real ? words[i / kRun * 4 * kRun + i % kRun] : 0;
      }
      if (kFp8 && problem_.queries.dtype == DType::kBF16 && rows.count > 8 * half) {
#pragma unroll
        for (int i = 0; i < kDim / 8; ++i) {
          std::uint32_t& word = queries_[i / 2][half + i % 2 * 2];
          word = bf16_to_fp16(word);
        }
      }
    }
    softmax_ = {};
    // A sink counts once: for the warp that has the unit's first slice.
    if (problem_.rules.sinks != nullptr && blockIdx.x == segment_->first_block &&
        first_slice() == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* sink =
            reinterpret_cast<const float*>(&shared_.queries[own_row(half)][kHeadDim]);
        softmax_.start_with(half, own_row(half) < rows.count ? *sink : 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) outputs_[i / 4][i % 4] = 0;
  }

  template <bool kMasked>
  __device__ void attend(const std::byte* buffer, int tile_begin, int slice) {
    float scores[2][4] = {};
    const std::byte* slice_rows = buffer + 4 * slice * TileBuffer::kRowBytes;
#pragma unroll
    for (int i = 0; i < kDim * int{sizeof(Stored)} / 64; ++i) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const uint4 keys = *reinterpret_cast<const uint4*>(slice_rows + key_offset_ +
                                                           n * TileBuffer::kRowBytes + 64 * i);
        if constexpr (kFp8) {
          const std::uint32_t words[4] = {keys.x, keys.y, keys.z, keys.w};
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const uint2 wide = widen_fp8(words[j]);
            mma<Math>(scores[n], queries_[4 * i + j], wide.x, wide.y);
          }
        } else {
          mma<Math>(scores[n], queries_[2 * i], keys.x, keys.y);
          mma<Math>(scores[n], queries_[2 * i + 1], keys.z, keys.w);
        }
      }
    }

    if constexpr (kSharesHead) sum_over_warps(scores);
    if constexpr (kExtra == SplitKvExtra::kScoreRules) apply_rules(scores, tile_begin, slice);

    const std::byte* values[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      values[index] = slice_rows + value_offsets_[index % 2] + index / 2 * TileBuffer::kRowBytes;
    }
    if constexpr (kMasked) {
      mask(scores, tile_begin, slice);
      // A row that was not loaded may be NaN, which a weight of 0 would not remove.
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int token = min(max(token_of(slice, quarter(), index), segment_->begin - tile_begin),
                              segment_->end - 1 - tile_begin);
        values[index] = buffer + value_offset(token);
      }
    }
    softmax_.weigh(scores, {problem_.score_scale, problem_.score_scale},
                   [&] { softmax_.rescale(outputs_); });
    const std::uint32_t weights[4] = {
        pack<Math>(scores[0][0], scores[0][1]), pack<Math>(scores[0][2], scores[0][3]),
        pack<Math>(scores[1][0], scores[1][1]), pack<Math>(scores[1][2], scores[1][3])};
#pragma unroll
    for (int block = 0; block < kDim / 64; ++block) add_values(weights, values, block);
  }

  // A warp cannot overwrite its parts before all have read them, since a barrier lies between.
  __device__ void sum_over_warps(float (&scores)[2][4]) {
    auto& parts = exchange()[exchange_parity_ ^= 1];
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      parts[warp_][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }
    meet(1, kStreamThreads);
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      PartialOutput sum{parts[0][n][lane]};
#pragma unroll
      for (int warp = 1; warp < kStreamWarps; ++warp) sum.add(parts[warp][n][lane], 1);
      memcpy(scores[n], &sum.values, sizeof(sum.values));
    }
  }

  __device__ void apply_rules(float (&scores)[2][4], int tile_begin, int slice) const {
    if (problem_.cap_scale > 0) take_tanh(scores, problem_.cap_scale);
    if (problem_.rules.slopes == nullptr) return;
    const RowRange rows = segment_->rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(own_row(half), rows.count - 1);
      const float slope = problem_.slope(rows, row, segment_->kv_head);
      const int ahead = tile_begin - rows.start - problem_.group.token(rows.first + row);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        scores[index / 2][2 * half + index % 2] +=
            slope * static_cast<float>(ahead + token_of(slice, quarter(), index));
      }
    }
  }

  __device__ void mask(float (&scores)[2][4], int tile_begin, int slice) const {
    const RowRange rows = segment_->rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int cache_index = rows.cache_index(problem_.group, own_row(half));
      const int first = max(problem_.shape.visibility.begin(cache_index), segment_->begin);
      const int last =
          min(problem_.plan.end(rows, problem_.group, own_row(half)), segment_->end) - 1;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int at = tile_begin + token_of(slice, quarter(), index);
        if (at < first || at > last) scores[index / 2][2 * half + index % 2] = -INFINITY;
      }
    }
  }

  // Column c of output fragment 8 * block + i is dimension 64 * block + 8 * c + i.
  __device__ __forceinline__ void add_values(const std::uint32_t (&weights)[4],
                                             const std::byte* const (&values)[4], int block) {
    std::uint32_t pairs[2][8];  // one dimension of two tokens
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      using Words = std::conditional_t<kFp8, uint2, uint4>;
      const Words a = reinterpret_cast<const Words*>(values[2 * n])[8 * block];
      const Words b = reinterpret_cast<const Words*>(values[2 * n + 1])[8 * block];
      const auto interleave = [&](int word, std::uint32_t first, std::uint32_t second) {
        if constexpr (kFp8) {
          const uint2 low = widen_fp8(__byte_perm(first, second, 0x5140));
          const uint2 high = widen_fp8(__byte_perm(first, second, 0x7362));
          pairs[n][4 * word] = low.x;
          pairs[n][4 * word + 1] = low.y;
          pairs[n][4 * word + 2] = high.x;
          pairs[n][4 * word + 3] = high.y;
        } else {
          pairs[n][2 * word] = __byte_perm(first, second, 0x5410);
          pairs[n][2 * word + 1] = __byte_perm(first, second, 0x7632);
        }
      };
      interleave(0, a.x, b.x);
      interleave(1, a.y, b.y);
      if constexpr (!kFp8) {
        interleave(2, a.z, b.z);
        interleave(3, a.w, b.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      mma<Math>(outputs_[8 * block + i], weights, pairs[0][i], pairs[1][i]);
    }
  }

  __device__ float* partial_row(int block, bool begins_unit, int row) const {
    const int slot = 2 * block + (begins_unit ? 1 : 0);
    return problem_.plan.partials +
           (slot * problem_.plan.partial_rows + row) * (problem_.shape.head_dim + 4);
  }

  __device__ void write(int row, int col, const PartialOutput& sum) const {
    HeadOutput(problem_, segment_->rows, row, segment_->kv_head)
        .write<kScalesHeads>(problem_, col, sum, shared_.out_factors[warp_]);
  }

  template <int kHalf>
  __device__ float4 own_outputs(int quad) const {
    const int i = quad / 4 * 8 + quad % 2 * 4;
    const int j = 2 * kHalf + quad / 2 % 2;
    return {outputs_[i][j], outputs_[i + 1][j], outputs_[i + 2][j], outputs_[i + 3][j]};
  }
  __device__ int own_column(int quad) const {
    return first_column() + quad / 4 * 64 + 16 * quarter() + quad % 4 * 4;
  }

  // For a warp that has seen all of its rows' keys.
  template <int kHalf>
  __device__ void write_own_rows() const {
    const float total = quad_sum(softmax_.total[kHalf]);
    if (own_row(kHalf) >= segment_->rows.count) return;
    const std::int64_t row =
        problem_.element(problem_.out.values, segment_->rows, own_row(kHalf), segment_->kv_head);
    const float factor = __fdividef(problem_.value_scale * shared_.out_factors[warp_], total);
#pragma unroll
    for (int quad = 0; quad < kDim / 16; ++quad) {
      if (own_column(quad) >= problem_.shape.head_dim) break;
      store_4(problem_.out.values.data, row + own_column(quad), problem_.out.values.dtype,
              scaled(own_outputs<kHalf>(quad), factor));
    }
  }

  // For a warp that has seen all of this block's keys.
  template <int kHalf>
  __device__ void write_own_part() const {
    const float total = quad_sum(softmax_.total[kHalf]);
    if (own_row(kHalf) >= segment_->rows.count) return;
    float* partial = partial_row(blockIdx.x, blockIdx.x == segment_->first_block, own_row(kHalf));
#pragma unroll
    for (int quad = 0; quad < kDim / 16; ++quad) {
      *reinterpret_cast<float4*>(partial + own_column(quad)) = own_outputs<kHalf>(quad);
    }
    if (own_column(0) > 0) return;
    *reinterpret_cast<float2*>(partial + kHeadDim) = {softmax_.peak[kHalf], total};
  }

  // Finishes the upper or the lower eight rows of every warp.
  template <int kHalf>
  __device__ void combine_warps() {
    const float total = quad_sum(softmax_.total[kHalf]);
    float* own = exchange()[warp_][line()];
    meet(1, kStreamThreads);
    if (line() < segment_->rows.count) {
#pragma unroll
      for (int quad = 0; quad < kDim / 16; ++quad) {
        *reinterpret_cast<float4*>(own + own_column(quad)) = own_outputs<kHalf>(quad);
      }
      if (quarter() == 0) *reinterpret_cast<float2*>(own + kDim) = {softmax_.peak[kHalf], total};
    }
    meet(1, kStreamThreads);
    const int col = threadIdx.x % kQuads * 4;
    if (col >= problem_.shape.head_dim) return;
#pragma unroll 1
    for (int index = threadIdx.x / kQuads;; index += kStreamThreads / kQuads) {
      const int row = index / 8 * 16 + 8 * kHalf + index % 8;
      if (row >= segment_->rows.count) break;
      PartialOutput parts[kStreamWarps];
#pragma unroll
      for (int i = 0; i < kStreamWarps; ++i) {
        const int from = index / 8 + (i << row_shift_);
        const float* source = exchange()[from & (kStreamWarps - 1)][index % 8];
        parts[i] = {*reinterpret_cast<const float4*>(source + col),
                    from < kStreamWarps ? source[kDim] : -INFINITY, source[kDim + 1]};
      }
      PartialOutput sum;
      sum.absorb(parts);
      if (segment_->parts == 1) {
        write(row, col, sum);
        continue;
      }
      float* partial = partial_row(blockIdx.x, blockIdx.x == segment_->first_block, row);
      *reinterpret_cast<float4*>(partial + col) = sum.values;
      if (col == 0) {
        *reinterpret_cast<float2*>(partial + problem_.shape.head_dim) = {sum.peak, sum.total};
      }
    }
  }

  // The last block to finish its part merges all of them, in the order of their positions.
  __device__ void combine_blocks() {
    meet(1, kStreamThreads);
    if (threadIdx.x == 0) {
      int earlier = 0;
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "l"(problem_.plan.arrivals + segment_->first_block), "r"(segment_->parts - 1)
                   : "memory");
      shared_.merges = earlier == segment_->parts - 1;
    }
    meet(1, kStreamThreads);
    const int col = threadIdx.x % kQuads * 4;
    if (shared_.merges == 0 || col >= problem_.shape.head_dim) return;
    const int count = segment_->parts;
    const int first_block = segment_->first_block;
#pragma unroll 1
    for (int row = threadIdx.x / kQuads; row < segment_->rows.count;
         row += kStreamThreads / kQuads) {
      const auto row_of = [&](int part) { return partial_row(first_block + part, part == 0, row); };
      write(row, col, merge_parts<8>(count, problem_.shape.head_dim, col, row_of));
    }
  }

  const Problem& problem_;
  const SplitKvOptions& options_;
  SplitKvShared<kHeadDim>& shared_;
  int warp_;
  int exchange_parity_ = 0;
  const Segment* segment_;
  int row_shift_;  // 1 << row_shift_ warps have different rows
  // Tiles that start within these bounds need no mask.
  int plain_from_;
  int plain_to_;
  // Within a buffer, for the first slice.
  int key_offset_ = TileBuffer::offset_of(token_of(0, line() / 2, line() % 2)) + 16 * quarter();
  int value_offsets_[2] = {value_offset(token_of(0, quarter(), 0)),
                           value_offset(token_of(0, quarter(), 1))};
  std::uint32_t queries_[kDim / 16][4];
  float outputs_[kDim / 8][4];
  RunningSoftmax softmax_;
};

// `kDim` is the head size, rounded up.
template <class Stored, int kDim, SplitKvExtra kExtra>
__global__ void __launch_bounds__(kStreamThreads + 32, kDim == 256 ? 1 : 2)
    split_kv_kernel(const __grid_constant__ Problem problem,
                    const __grid_constant__ SplitKvOptions options) {
  extern __shared__ __align__(128) std::byte split_kv_memory[];
  auto& shared = *reinterpret_cast<SplitKvShared<kDim>*>(split_kv_memory);
  const int first_item = problem.plan.first_items[blockIdx.x];
  if (first_item >= 0) {
    if (threadIdx.x < options.buffers) {
      shared.full[threadIdx.x].init(options.bulk_copies ? 1 : 32);
      shared.empty[threadIdx.x].init(kStreamWarps);
      if (threadIdx.x == 0) {
        shared.segment_full.init(32 + 1);
        shared.segment_empty.init(kStreamWarps);
      }
#if __CUDA_ARCH__ >= 900
      fence_async_proxy();
#endif
    }
    __syncthreads();
    // Through a shuffle, so that the compiler keeps what follows from it in uniform registers.
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp == kStreamWarps) {
      SplitKvProducer<Stored, kDim>(problem, options, shared).run(problem.plan.items + first_item);
    } else {
      if (options.releases_at_once) release_next_kernel();
      if (!options.follows_prompts) wait_for_previous_kernel();
      release_next_kernel();
      SplitKvConsumer<Stored, kDim, kExtra>(problem, options, shared, warp).run();
    }
  }
  // The end of this kernel must imply the end of the one ahead.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

template <class Stored, int kDim, SplitKvExtra kExtra>
void launch_split_kv_as(const Problem& problem, bool releases_at_once, CudaStream& stream) {
  constexpr int kHead = sizeof(SplitKvShared<kDim>);
  constexpr int kOutputs = sizeof(SplitKvExchange<kDim>);
  constexpr int kBuffer = SplitKvBuffer<Stored, kDim>::kBytes;
  static_assert(kOutputs <= sizeof(SplitKvShared<kDim>::queries));
  static_assert(kHead + (kDim == 256 ? 0 : kOutputs) + kBuffer <= kLeastSharedBytes);
  const DeviceProfile& gpu = stream.gpu();
  const int outputs = kHead + kOutputs + kBuffer <= gpu.shared_bytes ? kOutputs : 0;
  // Two blocks share an SM if each still gets two buffers.
  int buffers = ((gpu.shared_bytes - 1024) / 2 - kHead - outputs) / kBuffer;
  if (buffers < 2) buffers = (gpu.shared_bytes - kHead - outputs) / kBuffer;
  buffers = std::min(buffers, kMostSplitKvBuffers);
  const int ring_end = kHead + buffers * kBuffer;
  launch(split_kv_kernel<Stored, kDim, kExtra>,
         {.blocks = static_cast<unsigned>(problem.plan.blocks),
          .threads = kStreamThreads + 32,
          .shared = ring_end + outputs,
          .pdl = true},
         stream, problem,
         SplitKvOptions{buffers, gpu.tma && problem.shape.head_dim == kDim,
                        problem.plan.prefill_blocks > 0, releases_at_once,
                        outputs > 0 ? ring_end : 0});
}

}  // namespace

void launch_split_kv(const Problem& problem, const PagedAttention& op, CudaStream& stream) {
  // Behind RoPE's own kernel, so early a start of the next GEMM was measured to lose up to 5%.
  const bool early = op.follows_gemm && op.batch.rows <= 16;
  with_operand_type(op.cache.dtype, PagedAttention::kName, [&]<class Stored>(Stored /*type*/) {
    const auto launch_as = [&]() -> void (*)(const Problem&, bool, CudaStream&) {
      const int size = problem.shape.head_dim;
      if (size > 256) return launch_split_kv_as<Stored, 512, SplitKvExtra::kScoreRules>;
      if (problem.rules.change_scores()) {
        return size > 128 ? launch_split_kv_as<Stored, 256, SplitKvExtra::kScoreRules>
                          : launch_split_kv_as<Stored, 128, SplitKvExtra::kScoreRules>;
      }
      if (size > 128) return launch_split_kv_as<Stored, 256, SplitKvExtra::kNone>;
      if (size <= 64) return launch_split_kv_as<Stored, 64, SplitKvExtra::kNone>;
      return problem.scales_heads<128>()
                 ? launch_split_kv_as<Stored, 128, SplitKvExtra::kGroupScales>
                 : launch_split_kv_as<Stored, 128, SplitKvExtra::kNone>;
    }();
    launch_as(problem, early, stream);
  });
}

}  // namespace tokenmill::attention
