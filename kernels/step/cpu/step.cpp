#include "kernels/step/log_rows.h"
#include "kernels/step/parallel.h"
#include "kernels/step/segments.h"
#include "kernels/step/step_logic.h"

namespace tokenmill {

void run_cpu(const PrepareStep& op, ThreadPool& /*pool*/) {
  for (int index = 0; index < op.batch.span_count; ++index) prepare_span(op, index, {});
}

void run_cpu(const AcceptTokens& op, ThreadPool& /*pool*/) {
  for (int index = 0; index < op.batch.span_count; ++index) accept_span(op.memory, index);
}

void run_cpu(const ReportDrafts& op, ThreadPool& /*pool*/) {
  for (int index = 0; index < op.batch.span_count; ++index) report_span_drafts(op.memory, index);
}

void run_cpu(const ReportOutputs& op, ThreadPool& /*pool*/) {
  for (int index = 0; index < op.batch.span_count; ++index) report_span_outputs(op, index, {});
}

void run_cpu(const LogRows& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const LocalIds& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const CopySegmentRows& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const ReplaceImageTokens& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

void run_cpu(const AdvanceSlots& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}

}  // namespace tokenmill
