#include "kernels/attention/bidirectional.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/common/cpu/rows.h"

// Each lane of a vector belongs to one query. So keys and values are only ever broadcast, the
// softmax needs no sum across lanes, and a query's bits do not depend on its neighbours.

namespace tokenmill {
namespace {

using simd::kLanes;

constexpr int kTileQueries = 2 * kLanes;
constexpr int kTaskQueries = 16 * kTileQueries;
constexpr int kKeysInCache = 128;  // whose weights stay in the first-level cache
constexpr int kMostBroadcasts = 8;

// One head's queries for `kTileQueries` consecutive rows. Whatever has a value for each query has
// them side by side.
struct QueryLanes {
  int head_dim;
  int keys;            // that any of the queries sees
  const float* key;    // [keys, head_dim], and readable for `kMostBroadcasts` more
  const float* value;  // [keys, head_dim]
  const float* terms;  // null, or what is added to the scores: key j's are at `terms - j`
  const float* query;  // [head_dim, queries], scaled
  float* scores;       // [keys + kMostBroadcasts, queries]
  float* out;          // [head_dim, queries]
};

// For each i below kCount: sums[i] += factors[step * outer + i * inner] * rows[step], over the
// steps. A row is `kVectors` vectors of a tile's queries.
template <class V, int kVectors, int kCount>
void add_broadcast_products(float* sums, bool from_zero, const float* rows, int steps,
                            const float* factors, std::int64_t outer, std::int64_t inner) {
  const auto place = [&](std::int64_t i) {
    return sums + i / kVectors * kTileQueries + i % kVectors * kLanes;
  };
  auto totals = simd::zeros<V, kCount * kVectors>();
  if (!from_zero) {
    TM_UNROLL for (int i = 0; i < kCount * kVectors; ++i) totals[i] = V::load(place(i));
  }
  for (std::int64_t step = 0; step < steps; ++step) {
    auto row = simd::zeros<V, kVectors>();
    TM_UNROLL for (std::int64_t v = 0; v < kVectors; ++v) {
      row[v] = V::load(rows + step * kTileQueries + v * kLanes);
    }
    TM_UNROLL for (int i = 0; i < kCount; ++i) {
      const V factor = V::splat(factors[step * outer + i * inner]);
      TM_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[i * kVectors + v] = fma(factor, row[v], totals[i * kVectors + v]);
      }
    }
  }
  TM_UNROLL for (int i = 0; i < kCount * kVectors; ++i) totals[i].store(place(i));
}

// For `kVectors` vectors of the tile's queries, from `lane` on.
// It takes `kCount` keys or channels at a time.
template <class V, int kVectors, int kCount>
void attend_lanes(const QueryLanes& tile, std::int64_t lane) {
  const std::int64_t size = tile.head_dim;
  const auto scores = [&](std::int64_t key, std::int64_t v = 0) {
    return tile.scores + key * kTileQueries + lane + v * kLanes;
  };
  const auto out = [&](std::int64_t channel, std::int64_t v = 0) {
    return tile.out + channel * kTileQueries + lane + v * kLanes;
  };
  auto most = simd::zeros<V, kVectors>();
  TM_UNROLL for (int v = 0; v < kVectors; ++v) most[v] = V::splat(-INFINITY);
  for (int first = 0; first < tile.keys; first += kCount) {
    add_broadcast_products<V, kVectors, kCount>(scores(first), true, tile.query + lane,
                                                tile.head_dim, tile.key + first * size, 1, size);
    for (int key = first; key < std::min(first + kCount, tile.keys); ++key) {
      TM_UNROLL for (std::int64_t v = 0; v < kVectors; ++v) {
        V score = V::load(scores(key, v));
        if (tile.terms != nullptr) {
          score = score + V::load(tile.terms - key + lane + v * kLanes);
          score.store(scores(key, v));
        }
        most[v] = max(most[v], score);
      }
    }
  }

  auto total = simd::zeros<V, kVectors>();
  for (int first = 0; first < tile.keys; first += kKeysInCache) {
    const int count = std::min(kKeysInCache, tile.keys - first);
    for (int key = first; key < first + count; ++key) {
      TM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const V weight = exp(V::load(scores(key, v)) - most[v]);
        weight.store(scores(key, v));
        total[v] = total[v] + weight;
      }
    }
    const auto weigh_values = [&]<int kChannels>(int channel) {
      add_broadcast_products<V, kVectors, kChannels>(out(channel), first == 0, scores(first), count,
                                                     tile.value + first * size + channel, size, 1);
      return kChannels;
    };
    for (int channel = 0; channel < size;) {
      // Sixes leave one or two fours of a multiple of eight.
      const bool ends = kCount == 6 && (size - channel == 8 || size - channel == 4);
      channel += ends ? weigh_values.template operator()<4>(channel)
                      : weigh_values.template operator()<kCount>(channel);
    }
  }
  TM_UNROLL for (int v = 0; v < kVectors; ++v) {
    const V inverse = V::splat(1) / total[v];
    for (int channel = 0; channel < size; ++channel) {
      (V::load(out(channel, v)) * inverse).store(out(channel, v));
    }
  }
}

// The lanes from `queries` on may be left out.
void attend_tile(const QueryLanes& tile, int queries) {
  simd::dispatch([&]<class V>() {
    constexpr int kCount = V::kRegisters >= 32 ? kMostBroadcasts : V::kRegisters >= 8 ? 6 : 2;
    if constexpr (V::kRegisters >= 32) {
      if (queries > kLanes) return attend_lanes<V, 2, kCount>(tile, 0);
    }
    for (int lane = 0; lane < queries; lane += kLanes) attend_lanes<V, 1, kCount>(tile, lane);
  });
}

// Up to `kTaskQueries` queries of one segment and head.
class SegmentTask {
 public:
  SegmentTask(const BidirectionalAttention& op, const BatchSpan& span, int head, int first)
      : op_(op),
        span_(span),
        head_(head),
        first_(first),
        end_(std::min(first + kTaskQueries, span.tokens)),
        first_key_(op.first_key(first)),
        keys_(op.end_key(end_ - 1, span.tokens) - first_key_) {}

  void run() const {
    const std::int64_t size = op_.head_dim;
    const std::int64_t room = keys_ + kMostBroadcasts;
    float* key = thread_floats(ScratchUse::kWeights, 2 * room * size);
    float* value = key + room * size;
    for (int i = 0; i < keys_; ++i) {
      read(first_key_ + i, op_.key_column(head_), key + i * size);
      read(first_key_ + i, op_.value_column(head_), value + i * size);
    }
    std::fill(key + keys_ * size, value, 0.0F);
    float* query = thread_floats(ScratchUse::kActivations, (2 * size + room) * kTileQueries);
    float* out = query + size * kTileQueries;
    float* scores = out + size * kTileQueries;
    const float* terms = terms_by_distance();

    float row[kMaxBidirectionalHeadDim];
    for (int at = first_; at < end_; at += kTileQueries) {
      const int queries = std::min(kTileQueries, end_ - at);
      if (queries < kTileQueries) std::fill(query, out, 0.0F);
      for (int i = 0; i < queries; ++i) {
        read(at + i, head_ * op_.head_dim, row);
        for (int c = 0; c < size; ++c) query[c * kTileQueries + i] = row[c] * op_.softmax_scale;
      }
      const int from = op_.first_key(at);
      const std::int64_t skipped = (from - first_key_) * size;
      attend_tile(
          {op_.head_dim, op_.end_key(at + queries - 1, span_.tokens) - from, key + skipped,
           value + skipped, terms != nullptr ? terms + (at - from) : nullptr, query, scores, out},
          queries);
      for (int i = 0; i < queries; ++i) {
        for (int c = 0; c < size; ++c) row[c] = out[c * kTileQueries + i];
        simd::narrow(row, op_.out.at(span_.first_row + at + i, head_ * size), op_.out.dtype, size);
      }
    }
  }

 private:
  // Tokens are read in order, and lie too far apart for the processor to fetch them ahead.
  void read(int token, int column, float* values) const {
    const int ahead = span_.first_row + std::min(token + kTileQueries / 2, span_.tokens - 1);
    for (int i = 0; i < op_.head_dim; i += kLanes)
      __builtin_prefetch(op_.qkv.at(ahead, column + i));
    simd::widen(op_.qkv.at(span_.first_row + token, column), op_.qkv.dtype, values, op_.head_dim);
  }

  // The bias and the window's mask, indexed by query - key. Null if there is neither.
  const float* terms_by_distance() const {
    if (op_.window == 0 && !op_.bias.table.present()) return nullptr;
    const int least = first_ - (first_key_ + keys_);
    const int end = end_ + kTileQueries - first_key_;
    float* terms = thread_floats(ScratchUse::kRow, end - least) - least;
    for (int distance = least; distance < end; ++distance) {
      const float bias =
          op_.bias.table.present() ? op_.bias.value(head_, RelativeBias::index_of(-distance)) : 0;
      terms[distance] = op_.window > 0 && std::abs(distance) >= op_.window ? -INFINITY : bias;
    }
    return terms;
  }

  const BidirectionalAttention& op_;
  const BatchSpan& span_;
  int head_;
  int first_;
  int end_;
  int first_key_;
  int keys_;
};

}  // namespace

void run_cpu(const BidirectionalAttention& op, ThreadPool& pool) {
  validate(op);
  std::vector<std::pair<const BatchSpan*, int>> pieces;
  for (const BatchSpan* span = op.batch.spans; span != op.batch.spans + op.batch.span_count;
       ++span) {
    for (int first = 0; first < span->tokens; first += kTaskQueries) {
      pieces.emplace_back(span, first);
    }
  }
  pool.for_each(std::ssize(pieces) * op.heads, [&](std::int64_t task, int /*thread*/) {
    const auto [span, first] = pieces[task / op.heads];
    SegmentTask(op, *span, static_cast<int>(task % op.heads), first).run();
  });
}

void run_cpu(const RotateHeads& op, ThreadPool& pool) {
  for_each_matrix_row(op.values, pool, [&](std::int64_t row, float* values) {
    if (op.batch.row_spans[row] < 0) return;
    load_row({op.values}, row, values);
    const float* cosines = op.angles.at<float>(row);
    const float* sines = cosines + op.pairs();
    for (float* head = values; head < values + op.values.cols; head += op.head_dim) {
      for (int pair = 0; pair < op.pairs(); ++pair) {
        const float x = head[op.first_of(pair)];
        const float y = head[op.second_of(pair)];
        head[op.first_of(pair)] = x * cosines[pair] - y * sines[pair];
        head[op.second_of(pair)] = y * cosines[pair] + x * sines[pair];
      }
    }
    store_row(values, {op.values}, row, op.values.dtype);
  });
}

}  // namespace tokenmill
