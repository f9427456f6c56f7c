#pragma once

#include "base/matrix.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"

namespace tokenmill {

// For benchmarks: overwrites a router's logits, so that rows take the experts of recorded tokens.
// Row r at position p has record (p * rows + r) % records. So a batch that decodes in step goes
// through consecutive recorded steps of its size.
struct ReplayRoutes {
  static constexpr const char* kName = "replay_routes";
  Batch batch{};
  Matrix recorded{};  // [records, choices] FP32: experts' numbers, best first
  Matrix logits{};    // [rows, experts] FP32

  TM_PORTABLE int items() const { return static_cast<int>(logits.rows * logits.cols); }

  TM_PORTABLE void run_item(int item) const {
    constexpr float kChosen = 8;  // where a sigmoid still tells the choices apart
    const std::int64_t row = item / logits.cols;
    const std::int64_t expert = item % logits.cols;
    if (batch.positions[row] < 0) return;
    const float* choices =
        recorded.at<float>((batch.positions[row] * logits.rows + row) % recorded.rows);
    float logit = -kChosen;
    for (int i = 0; i < recorded.cols; ++i) {
      if (choices[i] == static_cast<float>(expert)) logit = kChosen - 0.1F * static_cast<float>(i);
    }
    *logits.at<float>(row, expert) = logit;
  }
};

inline void run_cpu(const ReplayRoutes& op, ThreadPool& /*pool*/) {
  for (int item = 0; item < op.items(); ++item) op.run_item(item);
}
void run_cuda(const ReplayRoutes& op, CudaStream& stream);

}  // namespace tokenmill
