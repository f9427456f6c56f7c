// One token at a time, so that a token gives the same bits as prompt, decode or replayed draft.

#include "kernels/recurrent/scan.h"

#include <algorithm>

#include "kernels/common/cpu/rows.h"
#include "kernels/common/cpu/simd.h"

namespace tokenmill {
namespace {

// One head of one span. Keys, queries and rows of the state are padded with zeros to whole vectors.
class HeadScan {
 public:
  HeadScan(const Scan& op, const RecurrentSpan& span, int head)
      : op_(op),
        span_(span),
        head_(head),
        rows_(op.shape.value_dim),
        stride_(round_up(op.shape.key_dim, simd::kLanes)),
        state_(thread_floats(ScratchUse::kRow, (rows_ + 2) * stride_ + rows_)),
        key_(state_ + rows_ * stride_),
        query_(key_ + stride_),
        values_(query_ + stride_) {}

  void run() {
    std::fill(state_, values_, 0.0F);
    for (std::int64_t row = 0; row < rows_ && span_.start > 0; ++row) {
      simd::widen(stored(span_.page, row), op_.state.dtype, state_ + row * stride_,
                  op_.shape.key_dim);
    }
    for (int index = -span_.replayed; index < span_.tokens; ++index) {
      advance(op_.token(span_, index));
      round_values(state_, rows_ * stride_, op_.state.dtype);
      if (index < 0) continue;
      simd::narrow(values_, op_.out.at(span_.first_row + index, head_ * rows_), op_.out.dtype,
                   rows_);
      if (index + 1 == span_.snapshot_after) store(span_.snapshot_page);
      if (index + 1 == span_.certain) store(span_.page);
    }
  }

 private:
  void* stored(std::byte* page, std::int64_t row) const {
    return op_.checkpoint_in(page).at(head_ * rows_ + row);
  }

  void store(std::byte* page) const {
    for (std::int64_t row = 0; row < rows_; ++row) {
      simd::narrow(state_ + row * stride_, stored(page, row), op_.state.dtype, op_.shape.key_dim);
    }
  }

  // Leaves the token's output in `values_`.
  void advance(const Scan::Token& token) {
    const ScanShape& shape = op_.shape;
    const auto load = [&](std::int64_t first, float* values, std::int64_t count) {
      const DType dtype = op_.channels.dtype;
      simd::widen(token.channels + first * size_of(dtype), dtype, values, count);
    };
    const int group_first = head_ / shape.group_heads() * shape.key_dim;
    load(shape.first_key() + group_first, key_, shape.key_dim);
    load(shape.first_query() + group_first, query_, shape.key_dim);
    load(shape.first_value() + head_ * rows_, values_, rows_);
    const Gates gates = token.gates[head_];
    const float decay = std::exp(gates.log_decay);
    const float skip = op_.skip != nullptr ? op_.skip[head_] : 0;
    simd::dispatch([&]<class V>() {
      for (std::int64_t row = 0; row < rows_; ++row) {
        float* line = state_ + row * stride_;
        V recalled{};
        for (std::int64_t i = 0; i < stride_ && shape.delta; i += simd::kLanes) {
          recalled = fma(V::load(line + i), V::load(key_ + i), recalled);
        }
        const float erased = shape.delta ? gates.erase * decay * sum(recalled) : 0;
        const V written = V::splat(gates.write * values_[row] - erased);
        V answer{};
        for (std::int64_t i = 0; i < stride_; i += simd::kLanes) {
          const V next = fma(V::load(line + i), V::splat(decay), written * V::load(key_ + i));
          next.store(line + i);
          answer = fma(next, V::load(query_ + i), answer);
        }
        values_[row] = gates.read * sum(answer) + skip * values_[row];
      }
    });
  }

  const Scan& op_;
  const RecurrentSpan& span_;
  int head_;
  std::int64_t rows_;
  std::int64_t stride_;
  float* state_;
  float* key_;
  float* query_;
  float* values_;
};

}  // namespace

void run_cpu(const Scan& op, ThreadPool& pool) {
  validate(op);
  const std::int64_t heads = op.shape.heads;
  pool.for_each(op.batch.span_count * heads, [&](std::int64_t task, int /*thread*/) {
    const RecurrentSpan& span = op.plan.spans[task / heads];
    if (span.tokens > 0) HeadScan(op, span, static_cast<int>(task % heads)).run();
  });
  for (int index = 0; index < op.batch.span_count; ++index) {
    const RecurrentSpan& span = op.plan.spans[index];
    for (int draft = 0; draft < span.tokens - span.certain; ++draft) {
      const Scan::Token from = op.token(span, span.certain + draft);
      const Scan::Token to = op.draft(span, draft);
      std::copy_n(from.channels, op.channels.row_range(0, 1).bytes(), to.channels);
      std::copy_n(from.gates, heads, to.gates);
    }
  }
}

}  // namespace tokenmill
