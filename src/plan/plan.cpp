#include "plan/plan.h"

#include <algorithm>

#include "base/portable.h"

namespace tokenmill {
namespace {

constexpr int kReturnedWords = 1 << 23;  // 32 MiB of logits per step

std::int64_t longest_table(int longest, const SlabLayout& layout) {
  return std::int64_t{ceil_div(longest, layout.page_tokens()) + 1} * layout.kind_count();
}

}  // namespace

StepLimits StepLimits::derive(int vocab, int slots, int rows, int longest,
                              const SlabLayout& layout) {
  constexpr int kLeastLogitRows = 256;  // so that scoring a prompt is not cut too fine
  constexpr std::int64_t kTableEntries = 1 << 20;
  StepLimits limits{.vocab = vocab, .slots = std::min(slots, rows), .rows = rows};
  limits.logit_rows = std::min(rows, std::max(limits.slots, kLeastLogitRows));
  limits.returned_rows = std::min(limits.logit_rows, std::max(kReturnedWords / vocab, 1));
  const std::int64_t one_table = longest_table(longest, layout);
  limits.table_entries =
      static_cast<int>(std::min(one_table * limits.slots, std::max(one_table, kTableEntries)));
  limits.upload_list_words = kMaxListWords + 2 * vocab;
  limits.heap_words =
      limits.slots * kSlotListWords + limits.upload_list_words * std::min(limits.slots, 16);
  return limits;
}

void StepLimits::allow_outputs(int words, int longest) {
  constexpr int kBacklogWords = 1 << 22;  // 16 MiB per step
  output_words = words;
  output_backlog = words > 0 ? std::min(longest, kBacklogWords / output_words) : 0;
}

void StepLimits::allow_encodings(const EncoderInfo& encoder, int longest) {
  encodes = true;
  whole_inputs = encoder.bidirectional;
  if (!encoder.is_per_token()) return;
  logit_rows = rows;
  returned_rows =
      std::clamp(kReturnedWords / vocab, whole_inputs ? std::min(longest, rows) : 1, rows);
}

// A request's beams run in one step.
void StepLimits::allow_beams(int width, int longest, const SlabLayout& layout) {
  beam_width = width;
  returned_rows = std::max(returned_rows, width);
  table_entries = static_cast<int>(
      std::clamp<std::int64_t>(width * longest_table(longest, layout), table_entries, 1 << 30));
}

int StepLimits::result_words() const {
  const int beam_words = beam_width > 1 ? sizeof(BeamRecord) / sizeof(std::int32_t) : 0;
  return slots * (SpanRecord::kWords + beam_words) +
         logit_rows * RowFormat{.top = kMaxTopLogprobs}.words(vocab) + returned_rows * vocab +
         (rows + output_backlog) * output_words;
}

}  // namespace tokenmill
