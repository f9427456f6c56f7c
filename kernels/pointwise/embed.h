#pragma once

#include "kernels/common/op.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// out[i] = table[ids[i]], or zeros for an id outside the table.
struct Embed {
  static constexpr const char* kName = "embed";
  Matrix table{};                     // [vocab, hidden]
  const std::int32_t* ids = nullptr;  // [rows]
  Matrix out{};                       // [rows, hidden]; no row of the table

  Cost cost() const { return {2.0 * static_cast<double>(out.bytes()), 0}; }
};

void validate(const Embed& op);
void run_cpu(const Embed& op, ThreadPool& pool);
void run_cuda(const Embed& op, CudaStream& stream);

}  // namespace tokenmill
