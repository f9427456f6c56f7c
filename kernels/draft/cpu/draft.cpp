#include "kernels/draft/draft.h"

#include "kernels/common/cpu/rows.h"
#include "kernels/draft/ngram.h"

namespace tokenmill {
namespace {

template <class Op>
void search_each_span(const Op& op, ThreadPool& pool) {
  pool.for_each(op.span_count(), [&](std::int64_t task, int /*thread*/) {
    const auto index = static_cast<int>(task);
    if (op.takes(index)) op.finish(index, op.search(index, {}));
  });
}

}  // namespace

void run_cpu(const FillPool& op, ThreadPool& /*pool*/) { op.copy_share({}); }
void run_cpu(const MatchNGram& op, ThreadPool& pool) { search_each_span(op, pool); }
void run_cpu(const PickDrafts& op, ThreadPool& pool) { search_each_span(op, pool); }

void run_cpu(const BeginDrafts& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const CopyResidual& op, ThreadPool& pool) {
  const std::int64_t cols = op.out.cols;
  pool.for_each(op.out.rows, [&](std::int64_t row, int /*thread*/) {
    float* values = thread_floats(ScratchUse::kRow, 2 * cols);
    load_row({op.sum}, row, values);
    if (op.pending.present()) {
      load_row({op.pending}, row, values + cols);
      for (std::int64_t col = 0; col < cols; ++col) values[col] += values[cols + col];
    }
    store_row(values, {op.out}, row, op.out.dtype);
  });
}

}  // namespace tokenmill
