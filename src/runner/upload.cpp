#include "runner/upload.h"

#include <cstring>

#include "kernels/step/step.h"

namespace tokenmill {
namespace {

template <class T>
constexpr int kWordsOf = sizeof(T) / sizeof(std::int32_t);

}  // namespace

std::int64_t upload_words(const StepLimits& limits) {
  std::int64_t per_slot = kWordsOf<SlotSetup> + kWordsOf<Span> + 1;  // 1: the next token
  if (limits.beam_width > 1) per_slot += kWordsOf<BeamGroup> + kWordsOf<PlannedBeam>;
  return round_up(kWordsOf<UploadHeader>, 2) + limits.slots * per_slot + limits.rows +
         limits.upload_list_words + limits.table_entries +
         (limits.encodes ? limits.slots + limits.rows : 0);
}

std::int64_t pack_plan(const StepPlan& plan, const SlabLayout& layout, int records,
                       std::int32_t* words) {
  int used = round_up(kWordsOf<UploadHeader>, 2);
  const auto append = [&]<class T>(const std::vector<T>& values) {
    const int offset = used;
    if (!values.empty()) std::memcpy(words + offset, values.data(), values.size() * sizeof(T));
    used += static_cast<int>(values.size()) * kWordsOf<T>;
    return offset;
  };
  UploadHeader header{.span_count = static_cast<int>(plan.spans.size()),
                      .rows = plan.totals.rows,
                      .logit_rows = plan.totals.logit_rows,
                      .records = records,
                      .pool = plan.totals.pool,
                      .beam_group_count = static_cast<int>(plan.beam_groups.size()),
                      .beam_count = static_cast<int>(plan.beams.size())};
  header.setups = append(plan.setups);  // first, because it holds 64-bit seeds
  header.spans = append(plan.spans);
  header.tokens = append(plan.tokens);
  header.lists = append(plan.lists);
  header.beam_groups = append(plan.beam_groups);
  header.beams = append(plan.beams);
  for (int kind = 0; kind < layout.kind_count(); ++kind) {
    header.tables[kind] = used;
    for (const PageId page : plan.pages[kind]) {
      words[used++] = static_cast<std::int32_t>(layout.offset(kind, page) / kStateAlignment);
    }
  }
  std::memcpy(words, &header, sizeof(header));
  return used;
}

}  // namespace tokenmill
