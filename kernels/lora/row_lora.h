#pragma once

#include "kernels/lora/lora.h"
#include "kernels/mla/mla.h"
#include "kernels/moe/experts.h"

// Low-rank updates of layers in which a row meets several matrices: routed experts, and the heads
// of MLA's expansion. Rows share little there, so each op is a list of independent
// `RowUpdate`s, which it finds from device memory alone. Rows without an adapter are never written.

namespace tokenmill {

// One vector's way through a range of the adapted matrix's rows, summed in FP32.
struct RowUpdate {
  enum class Form : std::uint8_t {
    kForward,     // narrow = gains * (narrow + scale * up * down * wide)
    kTransposed,  // wide += scale * narrow * up * down; `kGains` has been applied to `narrow`
    kGains,       // narrow *= gains
  };

  const AdapterEntry* entry = nullptr;  // null if there is nothing to do
  Form form = Form::kForward;
  Matrix wide{};         // [1, the matrix's inputs], a multiple of 8
  Matrix narrow{};       // [1, the rows in the range]
  int first_output = 0;  // of that range
};

// Null unless the row has an adapter that changes the target.
TM_PORTABLE const AdapterEntry* entry_of_row(const AdapterTables& tables, const Batch& batch,
                                             int row, int target) {
  const AdapterEntry* entry = tables.entry_of_row(batch, row, target);
  return entry != nullptr && entry->groups > 0 ? entry : nullptr;
}

// Updates what an `ExpertGemm` without an epilogue wrote.
//
// A target is one projection of all held experts, so that the directory stays small for adapters
// that leave them alone. Its entry has the most groups of any expert, and its first `down` leads to
// a table in the pool: an entry for each held expert, with room for that many groups.
struct AdaptExperts {
  static constexpr const char* kName = "lora_experts";
  AdapterTables tables{};
  TargetRange targets{};
  Batch batch{};
  Routes routes{};
  Matrix x{};           // [pairs, inputs], unquantised
  bool gather = false;  // x is [rows, inputs] instead
  Matrix out{};         // [pairs, outputs], of x's type

  Cost cost() const { return {static_cast<double>(x.bytes() + 2 * out.bytes()), 0}; }

  TM_PORTABLE int updates() const { return routes.pairs() * targets.count; }
  TM_PORTABLE RowUpdate update(int index) const {
    const int pair = index / targets.count;
    const int target = index % targets.count;
    const int row = pair / routes.choices;
    const int place = routes.places[pair];
    if (place < 0) return {};
    const AdapterEntry* all = entry_of_row(tables, batch, row, targets.first + target);
    if (all == nullptr) return {};
    const int at = (routes.chosen[pair] - routes.first_expert) * AdapterEntry::bytes(all->groups);
    const auto* own =
        reinterpret_cast<const AdapterEntry*>(tables.at<std::byte>(all->group(0).down) + at);
    if (own->groups == 0) return {};
    const int first = targets.columns[target];
    return {own, RowUpdate::Form::kForward, x.row_range(gather ? row : place, 1),
            out.row_range(place, 1).col_range(first, targets.columns[target + 1] - first)};
  }
};

// Updates one side of a `HeadGemm` whose weights are rows of one adapted matrix. For values, it
// follows that op as `kForward`. For keys, which are absorbed into the queries, `kGains` comes
// before it and `kTransposed` after.
struct AdaptHeads {
  static constexpr const char* kName = "lora_heads";
  AdapterTables tables{};
  int target = 0;
  Batch batch{};
  RowUpdate::Form form = RowUpdate::Form::kForward;
  int heads = 0;
  HeadMatrices wide{};    // [rows, the latent's rank]
  HeadMatrices narrow{};  // [rows, a key's or a value's size], of the same type
  int first_output = 0;   // the matrix's row for head 0
  int head_outputs = 0;   // its rows from one head to the next

  Cost cost() const {
    return {static_cast<double>(heads * (wide.first.bytes() + narrow.first.bytes())), 0};
  }

  TM_PORTABLE int updates() const { return batch.rows * heads; }
  TM_PORTABLE RowUpdate update(int index) const {
    const int row = index / heads;
    const int head = index % heads;
    const AdapterEntry* entry = entry_of_row(tables, batch, row, target);
    if (entry == nullptr) return {};
    if (form == RowUpdate::Form::kGains && entry->gains == AdapterEntry::kNoGains) return {};
    return {entry, form, wide[head].row_range(row, 1), narrow[head].row_range(row, 1),
            first_output + head * head_outputs};
  }
};

void validate(const AdaptExperts& op);
void validate(const AdaptHeads& op);
void run_cpu(const AdaptExperts& op, ThreadPool& pool);
void run_cuda(const AdaptExperts& op, CudaStream& stream);
void run_cpu(const AdaptHeads& op, ThreadPool& pool);
void run_cuda(const AdaptHeads& op, CudaStream& stream);

}  // namespace tokenmill
