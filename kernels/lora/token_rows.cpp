#include "kernels/lora/token_rows.h"

#include "base/error.h"

namespace tokenmill {

void validate(const ReplaceLogits& op) {
  require(op.x.dtype != DType::kFp8 && op.x.cols % 8 == 0 && op.x.stride % 8 == 0,
          "lora_head_rows: x is {} and {} wide, not unquantised in multiples of 8",
          name_of(op.x.dtype), op.x.cols);
  require_matrix(op.out, op.x.rows, op.out.cols, DType::kF32, ReplaceLogits::kName, "out");
}

}  // namespace tokenmill
