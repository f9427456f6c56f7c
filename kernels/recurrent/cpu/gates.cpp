#include "kernels/common/cpu/rows.h"
#include "kernels/recurrent/scan.h"

namespace tokenmill {

void run_cpu(const MakeGates& op, ThreadPool& pool) {
  validate(op);
  const ScanShape& shape = op.shape;
  pool.for_each(op.channels.rows, [&](std::int64_t row, int /*thread*/) {
    float* steps = thread_floats(ScratchUse::kRow, 2 * shape.heads + shape.key_dim);
    float* strengths = shape.delta ? steps + shape.heads : steps;
    float* values = strengths + shape.heads;
    load_row({op.steps}, row, steps);
    if (shape.delta) load_row({op.strengths}, row, strengths);
    const auto squares = [&](int first) {
      float sum = 0;
      if (!shape.delta) return sum;
      load_row({op.channels.col_range(first, shape.key_dim)}, row, values);
      for (int i = 0; i < shape.key_dim; ++i) sum += values[i] * values[i];
      return sum;
    };
    for (int group = 0, head = 0; group < shape.groups; ++group) {
      const float key = squares(shape.first_key() + group * shape.key_dim);
      const float query = squares(shape.first_query() + group * shape.key_dim);
      for (; head < (group + 1) * shape.group_heads(); ++head) {
        op.out[row * shape.heads + head] = op.of(head, steps[head], strengths[head], key, query);
      }
    }
  });
}

}  // namespace tokenmill
