#include "kernels/sampling/cpu/row.h"

#include <algorithm>
#include <atomic>

namespace tokenmill::sampling {

Logits edit(Logits raw, const RowContext& context, int mask, const CpuScratch& scratch) {
  float* logits = scratch.edited;
  std::int32_t* counts = scratch.counts;
  std::copy(raw.begin(), raw.end(), logits);
  context.each_bias(0, 1, [&](int token, float bias) { logits[token] = clean(raw[token]) + bias; });
  context.each_penalised(0, 1, [&](int token, bool /*counted*/) { counts[token] = 0; });
  context.each_penalised(0, 1, [&](int token, bool counted) { counts[token] += counted ? 1 : 0; });
  context.each_penalised(0, 1, [&](int token, bool /*counted*/) {
    if (counts[token] < 0) return;
    logits[token] = penalised(clean(logits[token]), counts[token], context.settings);
    counts[token] = -1;
  });
  context.each_ban(0, 1, [&](int token) { logits[token] = kBanned; });
  if (mask >= 0) {
    const std::uint32_t* allowed = context.op.masks + mask * ceil_div(raw.size(), 32);
    for (std::size_t token = 0; token < raw.size(); ++token) {
      if ((allowed[token / 32] >> token % 32 & 1) == 0) logits[token] = kBanned;
    }
  }
  return {logits, raw.size()};
}

void for_each_row(const Sample& op, ThreadPool& pool,
                  const std::function<void(std::int64_t, const CpuScratch&)>& visit) {
  const std::int64_t words = scratch_words(op.logits.cols);
  const std::int64_t lanes =
      std::min<std::int64_t>(op.logits.rows, std::min(pool.size(), kMaxCpuLanes));
  std::atomic<std::int64_t> next = 0;
  pool.for_each(lanes, [&](std::int64_t lane, int /*thread*/) {
    const std::int64_t first = lane * 3 * words;
    const CpuScratch scratch = {static_cast<float*>(op.workspace) + first,
                                static_cast<float*>(op.workspace) + first + words,
                                static_cast<std::int32_t*>(op.workspace) + first + 2 * words};
    for (std::int64_t row = next++; row < op.logits.rows; row = next++) {
      visit(row, scratch);
    }
  });
}

}  // namespace tokenmill::sampling
