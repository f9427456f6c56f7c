#pragma once

#include "base/matrix.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"
#include "kernels/common/slot.h"

namespace tokenmill {

// What is wanted of one row of logits.
struct LogitRow {
  std::int32_t span = -1;     // -1: inert, and nothing is written
  std::int32_t position = 0;  // of the token that it predicts; the history before it is readable
  std::int32_t given = -1;    // a prompt token to score, from the raw logits; -1 samples
  std::int32_t mask = -1;     // its row of `Sample::masks`, if any
  std::int32_t record = 0;    // where its record starts in `Sample::results`
  RowFormat format{};
};

// A row whose history goes on with a draft takes that draft instead of its own choice, if the last
// of `open` and `close` before it is `open`, the draft could be drawn, its rank is at most `top_k`,
// and its probability is within `delta` of the largest. Both are those of processed
// log-probabilities.
struct RelaxedRule {
  std::int32_t top_k = 0;  // 0 turns it off
  float delta = 0;
  std::int32_t open = -1;
  std::int32_t close = -1;
};

// Chooses or scores one token per row, each by its slot's settings, and writes the row's record.
// Order: bias, penalties, bans and the mask, temperature, min-p, top-k, renormalise, top-p. Filters
// only find a threshold, and ties with it stay; the draw is the Gumbel argmax above it, with noise
// keyed by (seed, choice, position, token id). Greedy ties go to the lowest id. +infinity counts as
// the largest float. A row that has no token to give writes one of `RowFormat`'s two codes.
//
// A rank is 1 + the number of strictly likelier tokens. Top entries are the likeliest first, then
// the lowest id, and leave out tokens that cannot be drawn. Greedy's processed log-probabilities
// follow penalties and bans, at temperature 1.
struct Sample {
  static constexpr const char* kName = "sample";
  Batch batch{};
  Matrix logits{};                 // [rows, vocab] FP32, rows 16-byte aligned; left unchanged
  const LogitRow* rows = nullptr;  // [rows]
  const Slot* slots = nullptr;
  const std::int32_t* lists = nullptr;   // the list heap
  const std::uint32_t* masks = nullptr;  // [*, ceil(vocab / 32)]; a set bit allows a token
  std::int32_t* results = nullptr;
  void* workspace = nullptr;  // `sample_workspace_bytes`, in any state
  RelaxedRule relaxed{};

  Cost cost() const { return {static_cast<double>(logits.bytes()), 0}; }
};

// Serves every call of up to `max_rows` rows.
std::int64_t sample_workspace_bytes(int max_rows, int vocab, DeviceKind device);
void run_cpu(const Sample& op, ThreadPool& pool);
void run_cuda(const Sample& op, CudaStream& stream);

}  // namespace tokenmill
