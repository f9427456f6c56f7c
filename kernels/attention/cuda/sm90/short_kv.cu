// Attention for a few rows over short contexts, whose time is that of its latencies. A cluster
// takes one row at one KV head, and its warps take slices of 16 tokens in turns. A warp's first
// slice waits in its registers for the kernel ahead. Then each warp sends its part of head h to the
// shared memory of block h, which merges them.

#include "kernels/attention/cuda/output.cuh"
#include "kernels/attention/cuda/sm90/raw_heads.cuh"
#include "kernels/common/cuda/sm90/hopper.cuh"

namespace tokenmill::attention {
namespace {

constexpr int kSliceTokens = 16;
constexpr int kBlocks = 8;  // also the most heads, which take the narrow side of mma.sync
constexpr int kWarps = 4;   // of a block

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// In a fragment, a lane is 4 * line + quarter. It reads chunks of 8 values, since the order of a
// dot product's terms and of the output's dimensions is free.
template <class Stored, int kDim>
class SliceWarp {
 public:
  // Only tokens `from` to `to - 1` of the slice. The others keep what they held.
  __device__ void load(const std::byte* keys, int values_offset, int from, int to) {
    const auto read = [&](const std::byte* rows, int token, int chunk, Chunk& held) {
      const Chunk* source = reinterpret_cast<const Chunk*>(rows) + token * (kDim / 8) + chunk;
      if (token >= from && token < to) held = __ldcg(source);
    };
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      read(keys, i % 2 * 8 + line(), i / 2 * 4 + quarter(), keys_[i / 2][i % 2]);
      read(keys + values_offset, token_of(i % 4), i / 4 * 8 + line(), values_[i / 4][i % 4]);
    }
  }

  // Gives a token of the slice, if it has that one, the lane's chunks of a key and a value.
  __device__ void insert(int token, const uint4 (&key)[kDim / 32],
                         const uint4 (&value)[kDim / 64]) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      if (token == i % 2 * 8 + line()) keys_[i / 2][i % 2] = key[i / 2];
      if (token == token_of(i % 4)) values_[i / 4][i % 4] = value[i / 4];
    }
  }

  // `queries` are the lane's chunks of head `line`. It sees tokens `from` to `to - 1`, the last of
  // which is its own.
  __device__ void attend(const uint4 (&queries)[kDim / 32], const Problem& problem, float slope,
                         int from, int to) {
    float sums[2][2][4] = {};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const uint4& query = queries[i / 2];
      const uint4 key = widen(keys_[i / 2][i % 2]);
      mma<Math>(sums[i % 2][0], {query.x, 0, query.y, 0}, key.x, key.y);
      mma<Math>(sums[i % 2][1], {query.z, 0, query.w, 0}, key.z, key.w);
    }
    float scores[4];
    float peak = peak_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float score = fmaf(slope, static_cast<float>(token_of(i) + 1 - to),
                         sums[i / 2][0][i % 2] + sums[i / 2][1][i % 2]);
      if (problem.cap_scale > 0) score = fast_tanh(score * problem.cap_scale);
      score *= problem.score_scale;
      scores[i] = token_of(i) >= from && token_of(i) < to ? score : -INFINITY;
      peak = fmaxf(peak, scores[i]);
    }
    peak = quad_max(peak);
    const float decay = fast_exp2(peak_ - peak);
    peak_ = peak;
    total_ *= decay;
#pragma unroll
    for (float& score : scores) total_ += score = fast_exp2(score - peak);
    const float decays[2] = {__shfl_sync(kAllLanes, decay, 8 * quarter()),
                             __shfl_sync(kAllLanes, decay, 8 * quarter() + 4)};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      std::uint32_t words[4];  // two dimensions of each of the lane's tokens
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 chunk = widen(values_[i / 4][j]);
        words[j] = (&chunk.x)[i % 4];
        outputs_[i][j] *= decays[j % 2];
      }
      mma<Math>(outputs_[i],
                {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[0], words[1], 0x7632),
                 __byte_perm(words[2], words[3], 0x5410), __byte_perm(words[2], words[3], 0x7632)},
                pack<Math>(scores[0], scores[1]), pack<Math>(scores[2], scores[3]));
    }
  }

  // To `row` in each head's block: the outputs, the peak and the total. `barrier` counts the bytes.
  __device__ void send(std::uint32_t row, std::uint32_t barrier, int heads) const {
    const float total = quad_sum(total_);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int head = 2 * quarter() + e;
      const auto put = [to = linear::in_block(row, head), landed = linear::in_block(barrier, head)](
                           int col, float4 x) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
            " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to + 4 * col),
            "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(landed));
      };
      if (head >= heads) continue;
#pragma unroll
      for (int i = 0; i < kDim / 16; i += 2) {
        put(i / 4 * 64 + 8 * line() + i % 4 * 2,
            {outputs_[i][e], outputs_[i][e + 2], outputs_[i + 1][e], outputs_[i + 1][e + 2]});
      }
      if (line() == head) put(kDim, {peak_, total, 0, 0});
    }
  }

  static __device__ int line() { return threadIdx.x % 32 / 4; }
  static __device__ int quarter() { return threadIdx.x % 4; }

 private:
  using Math = MathType<Stored>;
  using Chunk = std::conditional_t<sizeof(Stored) == 1, uint2, uint4>;

  static __device__ int token_of(int index) { return index / 2 * 8 + 2 * quarter() + index % 2; }
  static __device__ uint4 widen(const uint4& chunk) { return chunk; }
  static __device__ uint4 widen(const uint2& codes) {
    const uint2 low = widen_fp8(codes.x);
    const uint2 high = widen_fp8(codes.y);
    return {low.x, low.y, high.x, high.y};
  }

  Chunk keys_[kDim / 32][2] = {};
  Chunk values_[kDim / 64][4] = {};  // never NaN where masked, which a weight of 0 would not remove
  float outputs_[kDim / 16][4] = {};  // two dimensions of heads 2 * quarter and the next
  float peak_ = kNoPeak;              // of head `line`
  float total_ = 0;
};

// The key and value of a row's own token. The warp whose slices have that token prepares them from
// the projection, and caches them.
template <class T>
class OwnToken {
  using Warp = SliceWarp<T, kRawHeadDim>;

 public:
  // `cached` is the key's place.
  __device__ OwnToken(const RopeAndCache& op, int row, int kv_head, const std::byte* cached)
      : raw_(op.qkv.at<uint4>(row, (op.shape.heads + kv_head) * kRawHeadDim)),
        cached_(reinterpret_cast<uint4*>(const_cast<std::byte*>(cached))),
        to_value_(op.shape.kv_heads * kRawHeadDim / 8) {
    asm volatile("" : "+l"(raw_), "+l"(cached_));
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < 4; ++i) key[i] = __ldcg(raw_ + 4 * i + Warp::quarter());
#pragma unroll
    for (int i = 0; i < 2; ++i) value[i] = __ldcg(raw_ + to_value_ + 8 * i + Warp::line());
  }
  __device__ void cache(int page_shift) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (Warp::line() == i) cached_[4 * i + Warp::quarter()] = key[i];
      if (i < 2 && Warp::quarter() == i) {
        cached_[(to_value_ << page_shift) + 8 * i + Warp::line()] = value[i];
      }
    }
  }

  uint4 key[4];
  uint4 value[2];

 private:
  const uint4* raw_;
  uint4* cached_;
  int to_value_;
};

struct Unused {
  template <class... Args>
  __device__ explicit Unused(const Args&... /*args*/) {}
};

#endif

// Under `kRaw` it also does `rope`, and every span has one token.
template <class Stored, int kDim, bool kRaw = false>
__global__ void __launch_bounds__(32 * kWarps)
    short_kv_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Batch batch,
                    int kind, const __grid_constant__ RopeAndCache rope) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Warp = SliceWarp<Stored, kDim>;
  constexpr int kRowBytes = kDim * sizeof(Stored);
  constexpr int kStride = kBlocks * kWarps * kSliceTokens;
  __shared__ __align__(16) float partials[kBlocks * kWarps][kDim + 4];
  __shared__ Barrier landed;
  release_next_kernel();
  const int row = blockIdx.z;
  const int kv_head = blockIdx.y;
  const RowRange heads{row, batch.cache_index[row], 0, problem.group.size};
  if (heads.start < 0) return wait_for_previous_kernel();
  const BatchSpan& span = batch.spans[batch.row_spans[row]];
  const int begin = problem.shape.visibility.begin(heads.start);
  const int end = Visibility::end(heads.start);
  const int first = begin & -kSliceTokens;
  const int fresh = max(span.start, begin);  // the kernel ahead writes the cache from here on
  const int lane = threadIdx.x % 32;
  const int part = blockIdx.x * kWarps + threadIdx.x / 32;
  const int parts = ceil_div(min(end - first, kStride), kSliceTokens);
  const bool merges = threadIdx.x < 32 && blockIdx.x < heads.count;
  if (merges && lane == 0) {
    landed.init(1);
    landed.arrive_expecting(parts * sizeof(partials[0]));
    linear::publish_barriers();
  }
  linear::cluster_arrive();

  const auto keys_at = [&, table = span.table[kind]](int at) {
    return at < end ? problem.layer + problem.kv_offset(table, kv_head, at, kRowBytes) : nullptr;
  };
  const int to_values = (problem.shape.kv_heads << problem.page_shift) * kRowBytes;
  int at = first + part * kSliceTokens;
  const std::byte* keys = keys_at(at);
  Warp slice;
  slice.load(keys, to_values, begin - at, fresh - at);
  if (const std::byte* later = keys_at(at + (lane / 2 + 1) * kStride)) {
    prefetch_bulk(later + lane % 2 * to_values, kSliceTokens * kRowBytes);
  }
  const int head = min(Warp::line(), heads.count - 1);
  const auto* query = static_cast<const uint4*>(problem.queries.data) + Warp::quarter() +
                      problem.element(problem.queries, heads, head, kv_head) / 8;
  HeadOutput output(problem, heads, blockIdx.x, kv_head);
  const float factor = static_out_factor(problem);
  const ScoreRules& rules = problem.rules;
  const float slope = rules.slopes != nullptr ? problem.slope(heads, head, kv_head) : 0;
  float sink = kNoPeak;
  if (merges && rules.sinks != nullptr) {
    sink = sink_logit(rules.sinks[problem.head(heads, blockIdx.x, kv_head)]);
  }
  const bool owns = kRaw && (heads.start - first) % kStride / kSliceTokens == part;
  const std::conditional_t<kRaw, RawHeads<Stored>, Unused> raw(rope, row);
  std::conditional_t<kRaw, OwnToken<Stored>, Unused> own(rope, row, kv_head,
                                                         owns ? keys_at(heads.start) : nullptr);
  // Ties them to this side of the wait.
  asm volatile("" : "+l"(query), "+l"(output.values), "+f"(sink));
  linear::cluster_wait();
  if (at >= end && !merges) return;
  wait_for_previous_kernel();

  if (at < end) {
    uint4 queries[kDim / 32];
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) queries[i] = __ldcg(query + 4 * i);
    if constexpr (kRaw) {
      if (owns) own.load();
      raw.template prepare<false>(queries);
      if (owns) raw.template prepare<true>(own.key);
    }
#pragma unroll 1
    for (int from = fresh - at; at < end; at += kStride, from = 0) {
      slice.load(keys, to_values, from, end - at - (kRaw ? 1 : 0));
      if constexpr (kRaw) {
        if (owns) slice.insert(heads.start - at, own.key, own.value);
      }
      keys = keys_at(at + kStride);
      if (sizeof(Stored) == 1 && problem.queries.dtype == DType::kBF16 && at < first + kStride) {
#pragma unroll
        for (uint4& chunk : queries) chunk = bf16_to_fp16(chunk);
      }
      slice.attend(queries, problem, slope, begin - at, end - at);
    }
    slice.send(shared_address(partials[part]), landed.address(), heads.count);
    if constexpr (kRaw) {
      if (owns) own.cache(problem.page_shift);
    }
  }
  if (!merges) return;

  // Lane p weighs part p, and then each lane sums four columns, in the order of the parts.
  landed.wait(0);
  const float peak = lane < parts ? partials[lane][kDim] : kNoPeak;
  const float top = fmaxf(lane_max(peak), sink);
  const float weight = fast_exp2(peak - top);
  PartialOutput sum{.total = lane_sum(lane < parts ? weight * partials[lane][kDim + 1] : 0) +
                             fast_exp2(sink - top)};
#pragma unroll 1
  for (int base = 0; base < parts; base += 8) {
#pragma unroll
    for (int index = base; index < base + 8; ++index) {
      sum.add(reinterpret_cast<const float4*>(partials[min(index, parts - 1)])[lane % (kDim / 4)],
              __shfl_sync(kAllLanes, weight, index));
    }
  }
  if (4 * lane < kDim) output.write<kDim == kScaleBlock>(problem, 4 * lane, sum, factor);
#endif
}

LaunchShape short_kv_launch(const PagedAttention& op) {
  return {.blocks = dim3(kBlocks, op.shape.kv_heads, op.batch.rows),
          .threads = 32 * kWarps,
          .cluster = kBlocks,
          .pdl = true};
}

}  // namespace

// More clusters would not all start while the kernel ahead runs. The kernel is only causal.
bool suits_short_kv(const Batch& batch, const AttentionShape& shape, const CudaStream& stream) {
  return batch.short_contexts && batch.segment_rows == nullptr && stream.gpu().wgmma &&
         !stream.deterministic() && batch.rows * shape.kv_heads <= 16 &&
         shape.heads <= kBlocks * shape.kv_heads && batch.page_tokens() >= kSliceTokens &&
         (shape.head_dim == 64 || shape.head_dim == 128);
}

void launch_short_kv(const Problem& problem, const PagedAttention& op, CudaStream& stream) {
  with_operand_type(op.cache.dtype, PagedAttention::kName, [&]<class Stored>(Stored /*type*/) {
    launch(op.shape.head_dim == 64 ? short_kv_kernel<Stored, 64> : short_kv_kernel<Stored, 128>,
           short_kv_launch(op), stream, problem, op.batch, op.cache.state.kind, RopeAndCache{});
  });
}

void launch_short_kv(const Problem& problem, const RopeAndAttention& op, CudaStream& stream) {
  with_half_type(op.rope.cache.dtype, RopeAndAttention::kName, [&]<class T>(T /*type*/) {
    launch(short_kv_kernel<T, kRawHeadDim, true>, short_kv_launch(op.attention), stream, problem,
           op.rope.batch, op.rope.cache.state.kind, op.rope);
  });
}

}  // namespace tokenmill::attention

bool tokenmill::fuses_into_attention_cuda(const RopeAndCache& rope, const CudaStream& stream) {
  return attention::suits_short_kv(rope.batch, rope.shape, stream) &&
         rope.batch.max_span_tokens == 1 && rope.shape.head_dim == attention::kRawHeadDim &&
         rope.angles.cols == attention::kRawHeadDim && rope.cache.dtype == rope.qkv.dtype &&
         rope.query_norm.present() && rope.key_norm.present();
}
