#include "kernels/lora/lora.h"

#include "kernels/common/cpu/rows.h"
#include "kernels/lora/cpu/dot.h"

namespace tokenmill {
namespace {

// Values [first, first + count) of a matrix in the pool.
void load_adapter_values(const LowRank& low, std::uint32_t offset, std::int64_t first,
                         std::int64_t count, float* values) {
  const Matrix all{low.tables.at(offset), low.dtype, 1, first + count};
  load_row({all.col_range(first, count)}, 0, values);
}

// Calls `body(tile, target, entry)` wherever a tile's adapter changes a target.
template <class Body>
void for_each_update(const LowRank& low, ThreadPool& pool, const Body& body) {
  const int targets = low.targets.count;
  pool.for_each(std::int64_t{low.tile_count} * targets, [&](std::int64_t task, int /*thread*/) {
    const AdapterTile& tile = low.tiles[task / targets];
    if (tile.rows == 0) return;
    const auto target = static_cast<int>(task % targets);
    const AdapterEntry& entry = low.tables.entry(tile.slot, low.targets.first + target);
    if (entry.groups > 0) body(tile, target, entry);
  });
}

}  // namespace

void run_cpu(const PlanAdapters& op, ThreadPool& /*pool*/) {
  int count = 0;
  for (int row = 0; row < op.rows; ++row) {
    if (const AdapterTile tile = op.tile_at(row); tile.rows > 0) op.tiles[count++] = tile;
  }
  std::fill(op.tiles + count, op.tiles + op.tile_count(), AdapterTile{});
}

void run_cpu(const Shrink& op, ThreadPool& pool) {
  validate(op);
  const LowRank& low = op.low;
  const std::int64_t inputs = op.x.cols;
  for_each_update(low, pool, [&](const AdapterTile& tile, int target, const AdapterEntry& entry) {
    float* x = thread_floats(ScratchUse::kActivations, inputs);
    float* down = thread_floats(ScratchUse::kWeights, kRankGroup * inputs);
    for (int group = 0; group < entry.groups; ++group) {
      const std::uint32_t offset = entry.group(group).down;
      if (op.token_ids == nullptr) load_adapter_values(low, offset, 0, kRankGroup * inputs, down);
      for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
        float* ranks = low.ranks_of(0, row, target) + group * kRankGroup;
        if (op.token_ids != nullptr && op.token_ids[row] < 0) {
          std::fill_n(ranks, kRankGroup, 0);
          continue;
        }
        if (op.token_ids != nullptr) {
          load_adapter_values(low, offset, op.token_ids[row] * kRankGroup, kRankGroup, ranks);
          continue;
        }
        load_row({op.x}, row, x);
        for (int i = 0; i < kRankGroup; ++i) ranks[i] = dot_by_eights(x, down + i * inputs, inputs);
      }
    }
  });
}

void run_cpu(const Expand& op, ThreadPool& pool) {
  validate(op);
  const LowRank& low = op.low;
  for_each_update(low, pool, [&](const AdapterTile& tile, int target, const AdapterEntry& entry) {
    const std::int64_t first = low.targets.columns[target];
    const std::int64_t cols = low.targets.columns[target + 1] - first;
    const Matrix out = op.out.col_range(first, cols).row_range(tile.first_row, tile.rows);
    float* sums = thread_floats(ScratchUse::kActivations, tile.rows * cols);
    float* up = thread_floats(ScratchUse::kWeights, kRankGroup * cols);
    for (int row = 0; row < tile.rows; ++row) load_row({out}, row, sums + row * cols);
    for (int group = 0; group < entry.groups; ++group) {
      load_adapter_values(low, entry.group(group).up, 0, kRankGroup * cols, up);
      for (int row = 0; row < tile.rows; ++row) {
        const float* ranks = low.ranks_of(0, tile.first_row + row, target) + group * kRankGroup;
        for (std::int64_t col = 0; col < cols; ++col) {
          sums[row * cols + col] +=
              entry.scale * dot_by_eights(ranks, up + col * kRankGroup, kRankGroup);
        }
      }
    }
    if (entry.gains != AdapterEntry::kNoGains) {
      const float* gains = low.tables.at<float>(entry.gains);
      float* bias = up;
      std::fill_n(bias, cols, 0.0F);
      if (op.bias.present()) load_row({op.bias.col_range(first, cols)}, 0, bias);
      for (std::int64_t i = 0; i < tile.rows * cols; ++i) {
        sums[i] = gains[i % cols] * (sums[i] - bias[i % cols]) + bias[i % cols];
      }
    }
    for (int row = 0; row < tile.rows; ++row) store_row(sums + row * cols, {out}, row, out.dtype);
  });
}

}  // namespace tokenmill
