#include <algorithm>
#include <vector>

#include "kernels/q4/cpu/repack_rows.h"

namespace tokenmill {
namespace {

struct CpuQ4Values {
  static constexpr DeviceKind kKind = DeviceKind::kCpu;

  static float load(const void* at, DType dtype) {
    float value = 0;
    widen(at, dtype, &value, 1);
    return value;
  }
  static void store(float value, void* at, DType dtype) { narrow(&value, at, dtype, 1); }
};

// A task goes across its rows before it moves along them, which suits transposed tensors too.
template <class Op>
void run_q4_items(const Op& op, ThreadPool& pool) {
  validate(op);
  constexpr std::int64_t kTaskRows = q4::RowsRepack::kMostRows;
  const q4::Items items = q4::items_of(op);
  const q4::Layout layout(q4::weight_of(op));
  pool.for_each(ceil_div(items.rows, kTaskRows), [&](std::int64_t task, int /*thread*/) {
    const Op own = op;  // which stores of bytes cannot alias
    const std::int64_t first = items.first_row + task * kTaskRows;
    const std::int64_t count = std::min(kTaskRows, items.rows - task * kTaskRows);
    std::vector<q4::Row> rows;
    rows.reserve(count);
    for (std::int64_t i = 0; i < count; ++i)
      rows.emplace_back(q4::weight_of(op), layout, first + i);
    if constexpr (std::is_same_v<Op, RepackQ4>) {
      if (q4::RowsRepack(own, layout, first, rows).run()) return;
    }
    for (int column = 0; column < items.columns; ++column) {
      for (std::int64_t i = 0; i < count; ++i) {
        q4::run_item<CpuQ4Values>(own, rows[i], first + i, column);
      }
    }
  });
}

}  // namespace

void run_cpu(const RepackQ4& op, ThreadPool& pool) { run_q4_items(op, pool); }
void run_cpu(const FillQ4& op, ThreadPool& pool) { run_q4_items(op, pool); }
void run_cpu(const DequantiseQ4& op, ThreadPool& pool) { run_q4_items(op, pool); }

}  // namespace tokenmill
