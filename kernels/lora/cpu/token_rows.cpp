#include "kernels/lora/token_rows.h"

#include <cmath>
#include <cstring>

#include "kernels/common/cpu/rows.h"
#include "kernels/lora/cpu/dot.h"

namespace tokenmill {

void run_cpu(const ReplaceEmbeddings& op, ThreadPool& /*pool*/) {
  for (int row = 0; row < op.out.rows; ++row) {
    if (const std::byte* own = op.source(row)) {
      std::memcpy(op.out.at(row), own, op.out.cols * size_of(op.out.dtype));
    }
  }
}

void run_cpu(const ReplaceLogits& op, ThreadPool& pool) {
  validate(op);
  constexpr int kGroupsPerTask = 16;
  const std::int64_t width = op.x.cols;
  for (int index = 0; index < op.tile_count && op.tiles[index].rows > 0; ++index) {
    const AdapterTile& tile = op.tiles[index];
    const AdapterEntry& entry = op.tables.entry(tile.slot, op.target);
    if (entry.row_groups == 0) continue;
    const RowGroup* groups = op.tables.at<RowGroup>(entry.rows);
    pool.for_each(
        ceil_div(entry.row_groups, kGroupsPerTask), [&](std::int64_t task, int /*thread*/) {
          float* x = thread_floats(ScratchUse::kActivations, tile.rows * width);
          float* weights = thread_floats(ScratchUse::kWeights, width);
          for (int row = 0; row < tile.rows; ++row)
            load_row({op.x}, tile.first_row + row, x + row * width);
          const std::int64_t end =
              std::min<std::int64_t>((task + 1) * kGroupsPerTask, entry.row_groups);
          for (std::int64_t at = task * kGroupsPerTask; at < end; ++at) {
            const RowGroup& group = groups[at];
            const Matrix values{op.tables.at(group.values), op.x.dtype, kRankGroup, width};
            for (int i = 0; i < kRankGroup && group.tokens[i] != RowGroup::kNoToken; ++i) {
              load_row({values}, i, weights);
              for (int row = 0; row < tile.rows; ++row) {
                *op.out.at<float>(tile.first_row + row, group.tokens[i]) =
                    dot_by_eights(x + row * width, weights, width) + group.biases[i];
              }
            }
          }
        });
  }
}

void run_cpu(const BanAbsentTokens& op, ThreadPool& /*pool*/) {
  for (int row = 0; row < op.logits.rows; ++row) {
    float* logits = op.logits.at<float>(row);
    std::fill(logits + op.vocab_of(row), logits + op.logits.cols, -INFINITY);
  }
}

}  // namespace tokenmill
