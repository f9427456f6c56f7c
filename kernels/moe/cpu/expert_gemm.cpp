// Each expert is one dense GEMM over a copy of its rows.

#include <cstring>
#include <vector>

#include "base/error.h"
#include "kernels/moe/experts.h"

namespace tokenmill {
namespace {

Operand expert_weight(const ExpertGemm& op, int expert) {
  const std::int64_t first = expert * op.outputs();
  return {op.weight.values.row_range(first, op.outputs()), op.weight.scaling,
          op.weight.scales + scale_index(op.weight, first, 0)};
}

// Holds one expert's inputs at a time.
class GatheredRows {
 public:
  Operand of(const ExpertGemm& op, const ExpertTile& tile) {
    const Operand& x = op.x;
    Operand own{{nullptr, x.values.dtype, tile.places, x.values.cols}, x.scaling};
    values_.resize(own.values.bytes());
    scales_.resize(scale_count(x.scaling, tile.places, x.values.cols));
    own.values.data = values_.data();
    own.scales = scales_.data();
    for (int row = 0; row < tile.places; ++row) {
      const int place = tile.first_place + row;
      const int source = op.gather ? op.routes.sources[place] : place;
      std::memcpy(own.values.at(row), x.values.at(source), x.values.row_range(0, 1).bytes());
      if (x.scaling == Scaling::kNone) continue;
      for (std::int64_t col = 0; col < x.values.cols; col += kScaleBlock) {
        own.scales[scale_index(own, row, col)] = x.scales[scale_index(x, source, col)];
      }
    }
    return own;
  }

 private:
  std::vector<std::byte> values_;
  std::vector<float> scales_;
};

}  // namespace

void run_cpu(const ExpertGemm& op, ThreadPool& pool) {
  validate(op);
  require(op.out.scaling != Scaling::kGroup, "expert_gemm: the CPU does not write group scales");
  GatheredRows rows;
  for (int index = 0; index < op.routes.most_tiles(); ++index) {
    const ExpertTile& tile = op.routes.tiles[index];
    if (tile.places == 0 || tile.first_tile != index) continue;
    Operand out = op.out;
    out.values = out.values.row_range(tile.first_place, tile.places);
    run_cpu(
        Gemm{.x = rows.of(op, tile),
             .weight = expert_weight(op, tile.expert),
             .bias = op.bias.present() ? op.bias.col_range(tile.expert * op.outputs(), op.outputs())
                                       : Matrix{},
             .out = out,
             .epilogue = op.epilogue,
             .activation = op.activation},
        pool);
  }
}

}  // namespace tokenmill
