#include "kernels/lora/lora.h"

#include "base/error.h"

namespace tokenmill {
namespace {

void require_low_rank(const LowRank& low, const char* op) {
  require(low.groups > 0 && low.groups * kRankGroup <= kMaxAdapterRank &&
              low.ranks.dtype == DType::kF32 &&
              low.ranks.rows >= std::int64_t{low.splits} * low.rows &&
              low.ranks.cols >= low.targets.count * low.groups * kRankGroup,
          "{}: [{}, {}] cannot hold {} groups of ranks", op, low.ranks.rows, low.ranks.cols,
          low.groups);
}

}  // namespace

void validate(const Shrink& op) {
  require_low_rank(op.low, Shrink::kName);
  if (op.token_ids != nullptr) {
    return require(op.low.splits == 1 && op.low.targets.count == 1,
                   "lora_shrink: an embedding is one target, and is not split");
  }
  require(op.x.dtype == op.low.dtype && op.x.rows == op.low.rows && op.x.cols % 8 == 0,
          "lora_shrink: x is {} [{}, {}], not {} rows of {} in multiples of 8", name_of(op.x.dtype),
          op.x.rows, op.x.cols, op.low.rows, name_of(op.low.dtype));
}

void validate(const Expand& op) {
  require_low_rank(op.low, Expand::kName);
  const int outputs = op.low.targets.columns[op.low.targets.count];
  require(op.out.dtype != DType::kFp8 && op.out.rows == op.low.rows && op.out.cols == outputs,
          "lora_expand: out is {} [{}, {}], not [{}, {}] in 16 bits or more", name_of(op.out.dtype),
          op.out.rows, op.out.cols, op.low.rows, outputs);
}

}  // namespace tokenmill
