#pragma once

#include "kernels/common/batch.h"
#include "kernels/common/op.h"
#include "kernels/common/slot.h"
#include "kernels/common/token_log.h"
#include "kernels/sampling/sample.h"
#include "plan/plan.h"

// The ops that begin and end a step. Between them the device carries each sequence on by itself.

namespace tokenmill {

// One of `count` threads that share a piece of work.
struct Lane {
  int index = 0;
  int count = 1;
};

// The first words of an uploaded plan. Its other parts follow, packed, at these word offsets.
struct UploadHeader {
  std::int32_t span_count = 0;
  std::int32_t rows = 0;
  std::int32_t logit_rows = 0;
  std::int32_t spans = 0;
  std::int32_t setups = 0;
  std::int32_t tokens = 0;
  std::int32_t lists = 0;
  std::int32_t tables[kMaxStateKinds] = {};
  std::int32_t records = 0;  // where this step's records start in the results
  PoolUpdate pool{};
  std::int32_t beam_group_count = 0;
  std::int32_t beam_count = 0;
  std::int32_t beam_groups = 0;
  std::int32_t beams = 0;
};

// Device memory that every step uses at the same addresses.
struct StepMemory {
  std::int32_t* uploaded = nullptr;
  Slot* slots = nullptr;
  std::int32_t* lists = nullptr;
  BatchSpan* spans = nullptr;  // these four are what `Batch` points to
  std::int32_t* token_ids = nullptr;
  std::int32_t* positions = nullptr;
  std::int32_t* row_spans = nullptr;
  LogitRow* logit_rows = nullptr;
  std::int32_t* logit_sources = nullptr;  // the row that each is made from, or -1
  std::int32_t* results = nullptr;        // a block per step in flight
  int vocab = 0;
  std::int32_t* rope_positions = nullptr;  // null unless they can differ from `positions`

  TM_PORTABLE const UploadHeader& header() const {
    return *reinterpret_cast<const UploadHeader*>(uploaded);
  }
  TM_PORTABLE const Span& planned(int index) const {
    return reinterpret_cast<const Span*>(uploaded + header().spans)[index];
  }
  TM_PORTABLE SpanRecord& record(const Span& span) const {
    return *reinterpret_cast<SpanRecord*>(results + header().records + span.record);
  }
  // After `AcceptTokens`: whether the span's sequence has a new token, and will take another step.
  TM_PORTABLE bool goes_on(int index) const {
    if (index >= header().span_count) return false;
    return record(planned(index)).accepted > 0 && slots[planned(index).slot].done == 0;
  }
};

// Resolves the uploaded plan against the slots: sets up new slots, derives each span's positions
// and tokens, writes those to the history, and makes padding and ended sequences inert.
struct PrepareStep {
  static constexpr const char* kName = "prepare_step";
  StepMemory memory{};
  Batch batch{};
  int logit_rows = 0;  // padded
  // [logit_rows, tokens that adapters may add] in FP32, or no rows. It fills them with -infinity.
  Matrix added_logits{};
};

// Keeps each span's sampled tokens for as long as they equal its drafts, and one more. It moves the
// slot on, and marks it done at a stop token, at its length limit or at a row without a token.
struct AcceptTokens {
  static constexpr const char* kName = "accept";
  StepMemory memory{};
  Batch batch{};
};

// Copies the slots' next drafts to the spans' records.
struct ReportDrafts {
  static constexpr const char* kName = "report_drafts";
  StepMemory memory{};
  Batch batch{};
};

// Copies entries of the model's outputs to the records of the spans that ask for them.
struct ReportOutputs {
  static constexpr const char* kName = "report_outputs";
  StepMemory memory{};
  Batch batch{};
  TokenLog entries{};
};

void run_cpu(const ReportOutputs& op, ThreadPool& pool);
void run_cuda(const ReportOutputs& op, CudaStream& stream);
void run_cpu(const PrepareStep& op, ThreadPool& pool);
void run_cuda(const PrepareStep& op, CudaStream& stream);
void run_cpu(const AcceptTokens& op, ThreadPool& pool);
void run_cuda(const AcceptTokens& op, CudaStream& stream);
void run_cpu(const ReportDrafts& op, ThreadPool& pool);
void run_cuda(const ReportDrafts& op, CudaStream& stream);

}  // namespace tokenmill
