#include "plan/plan.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "base/error.h"
#include "base/portable.h"

namespace tokenmill {
namespace {

template <class Plan, class Visit>
void for_each_list(Plan& plan, const Visit& visit) {
  visit(plan.spans);
  visit(plan.tokens);
  for (auto& pages : plan.pages) visit(pages);
  visit(plan.setups);
  visit(plan.lists);
  visit(plan.copies);
  visit(plan.offloads);
  visit(plan.onboards);
}

}  // namespace

std::vector<std::byte> to_bytes(const StepPlan& plan) {
  std::vector<std::byte> bytes;
  const auto write = [&]<class T>(const T* values, std::size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (count == 0) return;
    bytes.resize(bytes.size() + count * sizeof(T));
    std::memcpy(&bytes[bytes.size() - count * sizeof(T)], values, count * sizeof(T));
  };
  write(&plan.totals, 1);
  for_each_list(plan, [&](const auto& list) {
    const auto count = static_cast<std::uint32_t>(list.size());
    write(&count, 1);
    write(list.data(), count);
  });
  return bytes;
}

StepPlan plan_from_bytes(std::span<const std::byte> bytes) {
  const auto take = [&](std::size_t size) {
    require(size <= bytes.size(), "a step's plan is cut short");
    const std::byte* data = bytes.data();
    bytes = bytes.subspan(size);
    return data;
  };
  StepPlan plan;
  std::memcpy(&plan.totals, take(sizeof(plan.totals)), sizeof(plan.totals));
  for_each_list(plan, [&]<class T>(std::vector<T>& list) {
    std::uint32_t count = 0;
    std::memcpy(&count, take(sizeof(count)), sizeof(count));
    const std::byte* data = take(count * sizeof(T));
    list.resize(count);
    if (count > 0) std::memcpy(list.data(), data, count * sizeof(T));
  });
  require(bytes.empty(), "a step's plan has {} bytes too many", bytes.size());
  return plan;
}

StepLimits StepLimits::derive(int vocab, int slots, int rows, int longest,
                              const SlabLayout& layout) {
  constexpr int kLeastLogitRows = 256;     // so that scoring a prompt is not cut too fine
  constexpr int kReturnedWords = 1 << 23;  // 32 MiB of logits per step
  constexpr std::int64_t kTableEntries = 1 << 20;
  StepLimits limits{.vocab = vocab, .slots = std::min(slots, rows), .rows = rows};
  limits.logit_rows = std::min(rows, std::max(limits.slots, kLeastLogitRows));
  limits.returned_rows = std::min(limits.logit_rows, std::max(kReturnedWords / vocab, 1));
  const std::int64_t one_table =
      std::int64_t{ceil_div(longest, layout.page_tokens()) + 1} * layout.kind_count();
  limits.table_entries =
      static_cast<int>(std::min(one_table * limits.slots, std::max(one_table, kTableEntries)));
  limits.upload_list_words = kMaxListWords + 2 * vocab;
  limits.heap_words =
      limits.slots * kSlotListWords + limits.upload_list_words * std::min(limits.slots, 16);
  return limits;
}

void StepLimits::allow_routes(int ids, int longest) {
  constexpr int kBacklogWords = 1 << 22;  // 16 MiB per step
  route_ids = ids;
  route_backlog = ids > 0 ? std::min(longest, kBacklogWords / route_words()) : 0;
}

int StepLimits::result_words() const {
  return slots * SpanRecord::kWords + logit_rows * RowFormat{.top = kMaxTopLogprobs}.words(vocab) +
         returned_rows * vocab + (rows + route_backlog) * route_words();
}

}  // namespace tokenmill
