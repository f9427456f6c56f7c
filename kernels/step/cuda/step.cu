#include <algorithm>

#include "kernels/common/cuda/items.cuh"
#include "kernels/step/log_rows.h"
#include "kernels/step/parallel.h"
#include "kernels/step/segments.h"
#include "kernels/step/step_logic.h"

namespace tokenmill {
namespace {

constexpr int kSpansPerBlock = 64;

// A block per span.
__global__ void prepare_step_kernel(const PrepareStep op) {
  prepare_span(op, static_cast<int>(blockIdx.x),
               {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)});
}

// A thread per span, here and below.
__global__ void accept_tokens_kernel(const StepMemory memory) {
  accept_span(memory, static_cast<int>(blockIdx.x * kSpansPerBlock + threadIdx.x));
}

__global__ void report_drafts_kernel(const StepMemory memory) {
  report_span_drafts(memory, static_cast<int>(blockIdx.x * kSpansPerBlock + threadIdx.x));
}

LaunchShape thread_per_span(const Batch& batch) {
  return {.blocks = dim3(ceil_div(batch.span_count, kSpansPerBlock)), .threads = kSpansPerBlock};
}

// The blocks along y share a span.
__global__ void report_outputs_kernel(const __grid_constant__ ReportOutputs op) {
  report_span_outputs(op, blockIdx.x,
                      {static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x),
                       static_cast<int>(gridDim.y * blockDim.x)});
}

}  // namespace

void run_cuda(const PrepareStep& op, CudaStream& stream) {
  const int threads = op.batch.max_span_tokens > 32 || op.batch.span_count < 64 ? 256 : 32;
  launch(prepare_step_kernel, {.blocks = dim3(op.batch.span_count), .threads = threads}, stream,
         op);
}

void run_cuda(const AcceptTokens& op, CudaStream& stream) {
  launch(accept_tokens_kernel, thread_per_span(op.batch), stream, op.memory);
}

void run_cuda(const ReportDrafts& op, CudaStream& stream) {
  launch(report_drafts_kernel, thread_per_span(op.batch), stream, op.memory);
}

void run_cuda(const ReportOutputs& op, CudaStream& stream) {
  const int spans = op.batch.span_count;
  const int sharers = std::clamp(2 * stream.gpu().sms / std::max(spans, 1), 1, 64);
  launch(report_outputs_kernel, {.blocks = dim3(spans, sharers), .threads = 256}, stream, op);
}

void run_cuda(const LogRows& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const LocalIds& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const CopySegmentRows& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const ReplaceImageTokens& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const AdvanceSlots& op, CudaStream& stream) { launch_items(op, stream); }

}  // namespace tokenmill
