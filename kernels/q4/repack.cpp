#include "kernels/q4/repack.h"

#include <numeric>

#include "base/error.h"

namespace tokenmill {
namespace {

void require_q4_rows(const Q4Weight& weight, std::int64_t first, std::int64_t rows,
                     const char* op) {
  validate(weight, op);
  require(first >= 0 && rows >= 0 && first + rows <= weight.experts * weight.outputs,
          "{}: {} rows from row {} on are not among the weight's {}", op, rows, first,
          weight.experts * weight.outputs);
}

}  // namespace

int q4_integer_group(std::int64_t stored_group, std::int64_t first_input) {
  if (stored_group == 0) return q4::kChunkInputs;
  return static_cast<int>(std::gcd(std::gcd(stored_group, first_input), q4::kChunkInputs));
}

void validate(const Q4Weight& weight, const char* op) {
  const Q4Format& format = weight.format;
  const bool integer = format.codes == Q4Codes::kInteger && format.scales != DType::kFp8 &&
                       (format.group == 32 || format.group == 64 || format.group == 128);
  require(integer || format == kNvFp4 || format == kMxFp4,
          "{}: no kernel takes these 4-bit codes with {} scales for groups of {}", op,
          name_of(format.scales), format.group);
  require(weight.inputs > 0 && weight.inputs % 8 == 0, "{}: {} inputs are not a multiple of 8", op,
          weight.inputs);
  require(weight.experts > 0 && weight.outputs > 0 && weight.experts * weight.outputs < 1 << 30 &&
              weight.inputs < 1 << 22,
          "{}: cannot hold {} 4-bit matrices of [{}, {}]", op, weight.experts, weight.outputs,
          weight.inputs);
  require(reinterpret_cast<std::uintptr_t>(weight.data) % 16 == 0,
          "{}: the weight does not start at a multiple of 16 bytes", op);
}

void validate(const RepackQ4& op) {
  require_q4_rows(op.to, op.first_row, op.rows, RepackQ4::kName);
  const Q4Format& format = op.to.format;
  require(op.output_step > 0 && op.first_input >= 0 && op.stored_group >= 0,
          "repack_q4: the place in the stored tensor is negative");
  if (op.plane == Q4Plane::kCodes) return;
  require(op.plane != Q4Plane::kZeros || format.zeros, "repack_q4: this format has no zero points");
  require(op.plane != Q4Plane::kScales ||
              (op.from.dtype == DType::kFp8) == (format.codes != Q4Codes::kInteger),
          "repack_q4: these codes cannot have {} scales", name_of(op.from.dtype));
  require(op.groups != nullptr || op.stored_group == 0 ||
              (op.stored_group % format.group == 0 && op.first_input % format.group == 0),
          "repack_q4: groups of {} from input {} on do not lie within stored groups of {}",
          format.group, op.first_input, op.stored_group);
}

void validate(const FillQ4& op) { require_q4_rows(op.out, op.first_row, op.rows, FillQ4::kName); }

void validate(const DequantiseQ4& op) {
  require_q4_rows(op.in, op.first_row, op.out.rows, DequantiseQ4::kName);
  require(op.out.dtype != DType::kFp8 && (op.in.order != nullptr || op.out.cols == op.in.inputs),
          "dequantise_q4: cannot write {} inputs as {} values of {}", op.in.inputs, op.out.cols,
          name_of(op.out.dtype));
  require(op.in.format != kNvFp4 || op.in.output_scales != nullptr,
          "dequantise_q4: NVFP4 needs a scale for each output");
}

}  // namespace tokenmill
