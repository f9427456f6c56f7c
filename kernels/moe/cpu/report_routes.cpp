#include "kernels/moe/report_routes.h"

namespace tokenmill {

void run_cpu(const ReportRoutes& op, ThreadPool& /*pool*/) {
  for (int index = 0; index < op.batch.span_count; ++index) op.copy_share(index, 0, 1);
}

}  // namespace tokenmill
