#pragma once

#include "kernels/moe/experts.h"

namespace tokenmill {

// An expert that every row uses. It has the routed experts' input, activation and formats.
struct SharedExpert {
  Operand gate_up{};  // [2 * width, inputs]; absent if there is no such expert
  Operand down{};     // [inputs, width]
  Operand hidden{};   // [rows, width], between the two
  Matrix out{};       // [rows, inputs]

  bool present() const { return gate_up.values.present(); }
};

// Both GEMMs of gated experts: `gate_up` gathers, and its output is the input of `down`. One kernel
// for both keeps memory busy from the first weight to the last.
struct ExpertMlp {
  static constexpr const char* kName = "expert_mlp";
  ExpertGemm gate_up{};
  ExpertGemm down{};
  SharedExpert shared{};

  Gemm shared_gate_up() const {
    return {.x = gate_up.x,
            .weight = shared.gate_up,
            .out = shared.hidden,
            .epilogue = Epilogue::kGlu,
            .activation = gate_up.activation};
  }
  Gemm shared_down() const {
    return {.x = shared.hidden, .weight = shared.down, .out = {shared.out}};
  }

  Cost cost() const {
    Cost sum;
    for (const Cost& part :
         {gate_up.cost(), down.cost(), shared_gate_up().cost(), shared_down().cost()}) {
      sum = {sum.bytes + part.bytes, sum.flops + part.flops};
    }
    return sum;
  }
};

// Whether one kernel does it all, faster than several. Only then may the op be run on a GPU. What
// holds for some rows holds for fewer.
bool can_fuse_cuda(const ExpertMlp& op, CudaStream& stream);
inline bool can_fuse(const ExpertMlp& op, Stream& stream) {
  if constexpr (kHasCuda) {
    if (stream.kind() == DeviceKind::kCuda) return can_fuse_cuda(op, as_cuda(stream));
  }
  return false;
}

inline void run_cpu(const ExpertMlp& op, ThreadPool& pool) {
  run_cpu(op.gate_up, pool);
  run_cpu(op.down, pool);
  if (!op.shared.present()) return;
  run_cpu(op.shared_gate_up(), pool);
  run_cpu(op.shared_down(), pool);
}
void run_cuda(const ExpertMlp& op, CudaStream& stream);

}  // namespace tokenmill
