#include "kernels/recurrent/plan.h"

namespace tokenmill {

void run_cpu(const PlanRecurrence& op, ThreadPool& /*pool*/) {
  std::int32_t& count = op.plan.long_spans[0] = 0;
  for (int index = 0; index < op.batch.span_count; ++index) {
    op.plan.spans[index] = op.advance(index);
    if (op.plan.spans[index].is_long()) op.plan.long_spans[++count] = index;
  }
}

}  // namespace tokenmill
