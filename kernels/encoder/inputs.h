#pragma once

#include "kernels/step/step.h"

// The ops that begin and end an encoder's step, beside `PrepareStep` and in place of sampling.

namespace tokenmill {

// Takes what follows each span's tokens in the plan: see `StepPlan::tokens`.
struct ReadEncoderInputs {
  static constexpr const char* kName = "encoder_inputs";
  StepMemory memory{};
  int rows = 0;
  std::int32_t* token_types = nullptr;   // [rows]; -1 on inert rows
  std::int32_t* first_pooled = nullptr;  // [spans]: a position
  // Whether a span's logits are made from the row at that position, and not from its last. The
  // span must then hold its whole input.
  bool reads_first = false;

  TM_PORTABLE int items() const { return rows; }
  TM_PORTABLE void run_item(int row) const {
    const int index = memory.row_spans[row];
    token_types[row] = -1;
    if (index < 0) return;
    const Span& span = memory.planned(index);
    const std::int32_t* words =
        memory.uploaded + memory.header().tokens + span.input + span.tokens + 1 - span.sampled;
    token_types[row] = words[1 + row - span.first_row];
    if (row != span.first_row) return;
    first_pooled[index] = words[0];
    if (reads_first) memory.logit_sources[span.first_logit] = row + words[0];
  }
};

// RoBERTa's rows of the position table: the tokens that are not padding count up from `pad` + 1,
// and padding takes row `pad`. A span holds its whole input.
struct CountPositions {
  static constexpr const char* kName = "count_positions";
  Batch batch{};
  std::int32_t pad = 0;
  std::int32_t* out = nullptr;  // [rows]; -1 on inert rows

  TM_PORTABLE int items() const { return batch.rows; }
  TM_PORTABLE void run_item(int row) const {
    const int index = batch.row_spans[row];
    if (index < 0 || batch.token_ids[row] == pad) {
      out[row] = index < 0 ? -1 : pad;
      return;
    }
    int place = pad;
    for (int i = batch.spans[index].first_row; i <= row; ++i) {
      place += batch.token_ids[i] != pad ? 1 : 0;
    }
    out[row] = place;
  }
};

// Copies each live row of an encoder's output to its record, where a decoder's logits would go.
struct ReportEncodings {
  static constexpr const char* kName = "report_encodings";
  const LogitRow* rows = nullptr;
  Matrix values{};  // [rows, width] FP32
  std::int32_t* results = nullptr;

  TM_PORTABLE int items() const { return static_cast<int>(values.rows * values.cols); }
  TM_PORTABLE void run_item(int item) const {
    const auto width = static_cast<int>(values.cols);
    const LogitRow& row = rows[item / width];
    if (row.span < 0) return;
    if (item % width == 0) results[row.record] = 0;  // in place of a token
    auto* record = reinterpret_cast<float*>(results + row.record + row.format.logits_offset());
    record[item % width] = *values.at<float>(item / width, item % width);
  }
};

void run_cpu(const ReadEncoderInputs& op, ThreadPool& pool);
void run_cuda(const ReadEncoderInputs& op, CudaStream& stream);
void run_cpu(const CountPositions& op, ThreadPool& pool);
void run_cuda(const CountPositions& op, CudaStream& stream);
void run_cpu(const ReportEncodings& op, ThreadPool& pool);
void run_cuda(const ReportEncodings& op, CudaStream& stream);

}  // namespace tokenmill
