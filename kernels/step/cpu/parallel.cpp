#include "kernels/step/parallel.h"

namespace tokenmill {

void run_cpu(const LocalIds& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const AdvanceSlots& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

}  // namespace tokenmill
