#pragma once

#include "base/portable.h"
#include "kernels/common/op.h"
#include "kernels/common/slot.h"

// The ops that only several ranks need.

namespace tokenmill {

// Token ids as rows of this rank's part of the vocabulary, or -1 for another rank's.
struct LocalIds {
  static constexpr const char* kName = "local_ids";
  const std::int32_t* ids = nullptr;  // [rows]
  int rows = 0;
  int first = 0;
  int count = 0;
  std::int32_t* out = nullptr;  // [rows]

  TM_PORTABLE int items() const { return rows; }
  TM_PORTABLE void run_item(int row) const {
    const int id = ids[row] - first;
    out[row] = id >= 0 && id < count ? id : -1;
  }
};

// Where sampling has left a slot. In a pipeline only the last stage sees that for itself.
struct SlotProgress {
  std::int32_t slot = 0;
  std::int32_t position = 0;
  std::int32_t newest = 0;
  std::int32_t draft_count = 0;
  std::int32_t drafts[kMaxDrafts] = {};
};

struct AdvanceSlots {
  static constexpr const char* kName = "advance_slots";
  const SlotProgress* progress = nullptr;  // [count], of different slots
  int count = 0;
  Slot* slots = nullptr;

  TM_PORTABLE int items() const { return count; }
  TM_PORTABLE void run_item(int index) const {
    const SlotProgress& from = progress[index];
    Slot& slot = slots[from.slot];
    slot.position = from.position;
    slot.newest = from.newest;
    slot.draft_count = from.draft_count;
    for (int i = 0; i < from.draft_count; ++i) slot.drafts[i] = from.drafts[i];
  }
};

void run_cpu(const LocalIds& op, ThreadPool& pool);
void run_cuda(const LocalIds& op, CudaStream& stream);
void run_cpu(const AdvanceSlots& op, ThreadPool& pool);
void run_cuda(const AdvanceSlots& op, CudaStream& stream);

}  // namespace tokenmill
