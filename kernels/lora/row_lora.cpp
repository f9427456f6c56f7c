#include "kernels/lora/row_lora.h"

#include "base/error.h"

namespace tokenmill {

void validate(const AdaptExperts& op) {
  const int rows = op.gather ? op.routes.rows : op.routes.pairs();
  const int outputs = op.targets.columns[op.targets.count];
  require(op.x.dtype != DType::kFp8 && op.x.rows == rows && op.x.cols % 8 == 0 &&
              op.routes.rows == op.batch.rows,
          "lora_experts: x is {} [{}, {}], not {} unquantised rows in multiples of 8",
          name_of(op.x.dtype), op.x.rows, op.x.cols, rows);
  require(op.out.dtype == op.x.dtype && op.out.rows == op.routes.pairs() && op.out.cols == outputs,
          "lora_experts: out is {} [{}, {}], not {} [{}, {}]", name_of(op.out.dtype), op.out.rows,
          op.out.cols, name_of(op.x.dtype), op.routes.pairs(), outputs);
}

void validate(const AdaptHeads& op) {
  const Matrix& wide = op.wide.first;
  const Matrix& narrow = op.narrow.first;
  require(wide.dtype != DType::kFp8 && wide.dtype == narrow.dtype && wide.cols % 8 == 0 &&
              wide.rows == op.batch.rows && narrow.rows == op.batch.rows,
          "lora_heads: {} [{}, {}] and {} [{}, {}] do not fit {} unquantised rows",
          name_of(wide.dtype), wide.rows, wide.cols, name_of(narrow.dtype), narrow.rows,
          narrow.cols, op.batch.rows);
  require(op.first_output + narrow.cols <= op.head_outputs,
          "lora_heads: {} outputs from {} leave a head of {}", narrow.cols, op.first_output,
          op.head_outputs);
}

}  // namespace tokenmill
