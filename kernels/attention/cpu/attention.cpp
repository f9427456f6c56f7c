// A row's softmax is taken online, over blocks of 64 positions that start at multiples of 64, and
// within a block in the order of positions. Rows that share a block only share its widening, so the
// bits depend neither on how a prompt was cut nor on the page size.

#include "kernels/attention/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "base/error.h"
#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

constexpr int kKeyBlock = 64;
constexpr int kTaskHeads = 32;  // (token, query head) pairs that share one widening of KV
constexpr float kMaskedScore = -std::numeric_limits<float>::infinity();

// One query head of one token. Vectors are padded with zeros to whole registers.
struct alignas(64) HeadState {
  float query[kMaxHeadDim];
  float output[kMaxHeadDim];
  float totals[simd::kLanes];
  float peak;
  float slope;  // ALiBi's
  int cache_index;
  int end;  // of what it sees
};

struct alignas(64) AttentionScratch {
  int first_index;                                  // of the block, in the cache
  alignas(64) float keys[kKeyBlock * kMaxHeadDim];  // [token, padded head size]
  float values[kKeyBlock * kMaxHeadDim];
  HeadState heads[kTaskHeads];
};

// Pairs `first` to `first + count - 1` of a span at one KV head, where a token's heads are
// adjacent.
struct AttentionTask {
  const BatchSpan* span;
  int kv_head;
  int first;
  int count;
};

// The sums over tokens [begin, end) of a block, for `kVectors` registers of the output.
template <class V, int kVectors>
void add_weighted(const float* weights, int begin, int end, const float* values, std::int64_t width,
                  const V& decay, float* output) {
  auto sums = simd::zeros<V, kVectors>();
  TM_UNROLL
  for (std::int64_t i = 0; i < kVectors; ++i) sums[i] = V::load(output + i * simd::kLanes) * decay;
  for (int token = begin; token < end; ++token) {
    const V weight = V::splat(weights[token]);
    TM_UNROLL
    for (std::int64_t i = 0; i < kVectors; ++i) {
      sums[i] = fma(weight, V::load(values + token * width + i * simd::kLanes), sums[i]);
    }
  }
  TM_UNROLL
  for (std::int64_t i = 0; i < kVectors; ++i) sums[i].store(output + i * simd::kLanes);
}

// Adds tokens [begin, end) of the widened block to a head.
template <class V>
void attend_block(const AttentionScratch& block, int begin, int end, std::int64_t width,
                  float scale, float softcap, HeadState& head) {
  using simd::kLanes;
  constexpr int kTogether = 4;
  alignas(64) float weights[kKeyBlock];
  for (int token = begin & -kTogether; token < end; token += kTogether) {
    auto dots = simd::zeros<V, kTogether>();
    for (std::int64_t col = 0; col < width; col += kLanes) {
      const V query = V::load(head.query + col);
      TM_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        dots[i] = fma(query, V::load(block.keys + (token + i) * width + col), dots[i]);
      }
    }
    TM_UNROLL
    for (int i = 0; i < kTogether; ++i) weights[token + i] = sum(dots[i]) * scale;
  }
  for (int token = begin; token < end && softcap > 0; ++token) {
    weights[token] = softcap * std::tanh(weights[token] / softcap);
  }
  for (int token = begin; token < end && head.slope != 0; ++token) {
    weights[token] += head.slope * static_cast<float>(block.first_index + token - head.cache_index);
  }
  std::fill(weights, weights + begin, kMaskedScore);
  std::fill(weights + end, weights + kKeyBlock, kMaskedScore);

  V top = V::splat(head.peak);
  for (int i = 0; i < kKeyBlock; i += kLanes) top = max(top, V::load(weights + i));
  const float peak = largest(top);
  const V decay = simd::exp(V::splat(head.peak - peak));
  head.peak = peak;
  V totals = V::load(head.totals) * decay;
  for (int i = begin & -kLanes; i < end; i += kLanes) {
    const V weight = simd::exp(V::load(weights + i) - V::splat(peak));
    weight.store(weights + i);
    totals = totals + weight;
  }
  totals.store(head.totals);

  constexpr std::int64_t kStep = std::int64_t{kTogether} * kLanes;
  std::int64_t col = 0;
  for (; col + kStep <= width; col += kStep) {
    add_weighted<V, kTogether>(weights, begin, end, block.values + col, width, decay,
                               head.output + col);
  }
  for (; col < width; col += kLanes) {
    add_weighted<V, 1>(weights, begin, end, block.values + col, width, decay, head.output + col);
  }
}

void widen_cache(const std::byte* source, DType dtype, float* destination, std::int64_t count) {
  if (dtype != DType::kFp8) return simd::widen(source, dtype, destination, count);
  static const std::vector<float> decoded = [] {
    std::vector<float> table(256);
    for (int code = 0; code < 256; ++code) {
      const auto byte = static_cast<std::uint8_t>(code);
      widen(&byte, DType::kFp8, &table[code], 1);
    }
    return table;
  }();
  std::transform(source, source + count, destination, [table = decoded.data()](std::byte code) {
    return table[static_cast<int>(code)];
  });
}

// Widens positions [begin, end) of one block, at one head's keys or values.
void widen_block(const PagedAttention& op, const BatchSpan& span, int part, int begin, int end,
                 float* block) {
  const Batch& batch = op.batch;
  const std::int64_t size = op.shape.head_dim;
  const std::int64_t width = round_up(size, simd::kLanes);
  for (int at = begin; at < end;) {
    const int in_page = at & (batch.page_tokens() - 1);
    const int tokens = width == size ? std::min(end - at, batch.page_tokens() - in_page) : 1;
    const std::int64_t line = (std::int64_t{part} << batch.page_shift) + in_page;
    float* rows = block + at % kKeyBlock * width;
    widen_cache(batch.page<std::byte>(span, op.cache.state, at >> batch.page_shift) +
                    line * size * size_of(op.cache.dtype),
                op.cache.dtype, rows, tokens * size);
    std::fill(rows + size, rows + width, 0.0F);
    at += tokens;
  }
}

void run_attention_task(const PagedAttention& op, const AttentionTask& task,
                        AttentionScratch& scratch) {
  const BatchSpan& span = *task.span;
  const int group = op.shape.heads / op.shape.kv_heads;
  const std::int64_t size = op.shape.head_dim;
  const std::int64_t width = round_up(size, simd::kLanes);
  const auto place_in = [&](const Matrix& matrix, int index) {
    const int pair = task.first + index;
    return matrix.at(span.first_row + pair / group, (task.kv_head * group + pair % group) * size);
  };
  for (int index = 0; index < task.count; ++index) {
    HeadState& head = scratch.heads[index];
    simd::widen(place_in(op.queries, index), op.queries.dtype, head.query, size);
    std::fill(head.query + size, head.query + width, 0.0F);
    std::fill_n(head.output, width, 0.0F);
    std::fill_n(head.totals, simd::kLanes, 0.0F);
    head.peak = std::numeric_limits<float>::lowest();
    head.cache_index = span.start + (task.first + index) / group;
    head.end = Visibility::end(head.cache_index);
    if (op.bidirectional_images && op.batch.segment_rows != nullptr) {
      head.end = bidirectional_end(op.batch, span, head.cache_index - span.start);
    }
    const int query_head = task.kv_head * group + (task.first + index) % group;
    head.slope = op.scores.slopes != nullptr ? op.scores.slopes[query_head] : 0;
    if (op.scores.sinks == nullptr) continue;
    head.peak = op.scores.sinks[query_head];
    head.totals[0] = 1;
  }

  const bool fp8 = op.cache.dtype == DType::kFp8;
  const float scale = op.softmax_scale * (fp8 ? op.cache.key_scale : 1);
  const int begin = op.shape.visibility.begin(scratch.heads[0].cache_index);
  const int end = scratch.heads[task.count - 1].end;
  for (int block = begin & -kKeyBlock; block < end; block += kKeyBlock) {
    const int from = std::max(begin, block);
    const int to = std::min(end, block + kKeyBlock);
    scratch.first_index = block;
    widen_block(op, span, task.kv_head, from, to, scratch.keys);
    widen_block(op, span, op.shape.kv_heads + task.kv_head, from, to, scratch.values);
    simd::dispatch([&]<class V>() {
      for (int index = 0; index < task.count; ++index) {
        HeadState& head = scratch.heads[index];
        const int first = std::max(op.shape.visibility.begin(head.cache_index), from) - block;
        const int last = std::min(head.end, to) - block;
        if (first < last)
          attend_block<V>(scratch, first, last, width, scale, op.scores.softcap, head);
      }
    });
  }

  float out_scale = fp8 ? op.cache.value_scale : 1;
  if (op.out.scaling == Scaling::kTensor) out_scale /= *op.out.scales;
  for (int index = 0; index < task.count; ++index) {
    HeadState& head = scratch.heads[index];
    simd::dispatch([&]<class V>() {
      const V factor = V::splat(out_scale / sum(V::load(head.totals)));
      for (std::int64_t col = 0; col < width; col += simd::kLanes) {
        (V::load(head.output + col) * factor).store(head.output + col);
      }
    });
    const Matrix out{place_in(op.out.values, index), op.out.values.dtype, 1, size};
    const std::int64_t at = out.at<std::byte>(0) - op.out.values.at<std::byte>(0);
    const std::int64_t scale =
        scale_index(op.out, at / op.out.values.stride, at % op.out.values.stride);
    // A head is a group, and a static scale has been applied.
    const Scaling scaling = op.out.scaling == Scaling::kGroup ? Scaling::kRow : Scaling::kNone;
    store_row(head.output, {out, scaling, op.out.scales + scale}, 0, op.queries.dtype);
  }
}

// The CPU needs no plan. It notes what one was made for, so that a layer which would take the wrong
// plan on a GPU fails here too.
using PlannedFor = std::array<int, 4>;

template <class Op>
PlannedFor planned_for(const Op& op) {
  return {op.cache.state.kind, static_cast<int>(op.cache.dtype), op.shape.visibility.window,
          op.bidirectional_images ? 1 : 0};
}

}  // namespace

void run_cpu(const PlanAttention& op, ThreadPool& /*pool*/) {
  *static_cast<PlannedFor*>(op.workspace) = planned_for(op);
}

void run_cpu(const PagedAttention& op, ThreadPool& pool) {
  check_attention(op);
  require(*static_cast<const PlannedFor*>(op.workspace) == planned_for(op),
          "attention was planned for another kind of cache");
  // Kept by the calling thread, so that a call allocates nothing and a worker cannot fail to.
  thread_local std::vector<AttentionTask> kept_tasks;
  thread_local std::vector<AttentionScratch> kept_scratch;
  std::vector<AttentionTask>& tasks = kept_tasks;
  std::vector<AttentionScratch>& scratch = kept_scratch;
  if (std::ssize(scratch) < pool.size()) scratch.resize(pool.size());

  // With fewer KV heads than threads, sharing out a group's heads is worth widening twice.
  const int group = op.shape.heads / op.shape.kv_heads;
  const std::int64_t pairs = std::int64_t{op.batch.rows} * op.shape.heads;
  const int step = static_cast<int>(std::clamp<std::int64_t>(pairs / pool.size(), 1, kTaskHeads));
  tasks.clear();
  for (int index = 0; index < op.batch.span_count; ++index) {
    const BatchSpan& span = op.batch.spans[index];
    for (int kv_head = 0; kv_head < op.shape.kv_heads; ++kv_head) {
      for (int first = 0; first < span.tokens * group; first += step) {
        tasks.push_back({&span, kv_head, first, std::min(step, span.tokens * group - first)});
      }
    }
  }
  pool.for_each(std::ssize(tasks), [&](std::int64_t task, int thread) {
    run_attention_task(op, tasks[task], scratch[thread]);
  });
}

}  // namespace tokenmill
