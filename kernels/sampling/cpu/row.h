#pragma once

#include <functional>
#include <span>

#include "kernels/sampling/sample_rules.h"

namespace tokenmill::sampling {

using Logits = std::span<const float>;  // not yet clean

// One lane's scratch, each [vocab].
struct CpuScratch {
  float* edited;
  float* ordered;
  std::int32_t* counts;
};

// Applies bias, penalties, bans and that row of the masks, if any. The result is in the scratch.
Logits edit(Logits raw, const RowContext& context, int mask, const CpuScratch& scratch);

// Shares the op's rows between lanes.
void for_each_row(const Sample& op, ThreadPool& pool,
                  const std::function<void(std::int64_t, const CpuScratch&)>& visit);

}  // namespace tokenmill::sampling
