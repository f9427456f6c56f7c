#include "runner/segment_table.h"

#include <cmath>

#include "kernels/common/cpu/simd.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {

SegmentTable::SegmentTable(Device& device, const Model& model, const StepLimits& limits,
                           bool first_stage)
    : model_(model),
      table_{nullptr, model.info().dtype, limits.rows + limits.feature_rows, limits.segment_width} {
  const char* const purpose = "the rows of segments (lower max_num_tokens)";
  rows_ = device.allocate(limits.rows * std::int64_t{sizeof(SegmentRow)}, purpose);
  if (first_stage) memory_ = device.allocate_releasable(table_.bytes(), purpose);
  table_.data = memory_.data();
}

// A copy from pageable memory has taken its bytes by the time it returns.
void SegmentTable::fill(const StepSegments& segments, const AdapterTables& adapters, Stream& stream,
                        const Arena& arena) {
  const std::span rows(segments.rows);
  if (!rows.empty()) stream.copy(rows_.data(), rows.data(), std::ssize(std::as_bytes(rows)));
  if (!table_.present()) return;
  if (const std::int64_t count = std::ssize(segments.given); count > 0) {
    const Matrix given = table_.row_range(0, count / table_.cols);
    narrowed_.resize(given.bytes());
    simd::narrow(segments.given.data(), narrowed_.data(), given.dtype, count);
    stream.copy(given.data, narrowed_.data(), given.bytes());
    scale(given, stream);
  }
  if (segments.tower_runs.empty()) return;
  const TowerInfo& tower = model_.info().tower.value();
  std::vector<TowerInput> inputs;
  inputs.reserve(segments.tower_runs.size());
  for (const auto& [image, first_row, adapter] : segments.tower_runs) {
    inputs.push_back({image.get(), table_.row_range(first_row, tower.tokens(image->grid)),
                      adapter.slot, adapter.rank_groups});
  }
  model_.tower()->run(inputs, adapters, stream, arena);
  for (const TowerInput& input : inputs) scale(input.out, stream);
}

void SegmentTable::warm_up(Stream& stream, const Arena& arena) const {
  constexpr int kUsualTokens = 1024;
  const std::optional<TowerInfo>& tower = model_.info().tower;
  if (!tower || !table_.present()) return;
  const auto across = static_cast<int>(std::sqrt(std::min(tower->max_tokens, kUsualTokens)));
  const int side = across * tower->merge;
  SegmentContent blank{.kind = SegmentKind::kPatches, .grid = {1, side, side}};
  blank.values.resize(blank.grid.patches() * tower->patch_values);
  const TowerInput input{&blank, table_.row_range(0, tower->tokens(blank.grid))};
  model_.tower()->run({&input, 1}, {}, stream, arena);
}

void SegmentTable::scale(const Matrix& rows, Stream& stream) const {
  const SegmentRules& rules = model_.info().segments;
  if (rules.scale == 1) return;
  const Matrix embeddings = rows.col_range(0, rules.embedding_width);
  run(Pointwise{.in = embeddings, .factor = rules.scale, .out = embeddings}, stream);
}

}  // namespace tokenmill
