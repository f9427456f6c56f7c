// What the ops of MLA check on every device.

#include "kernels/mla/mla.h"

#include "base/error.h"
#include "kernels/common/operand.h"
#include "kernels/mla/prefill.h"

namespace tokenmill {
namespace {

void require_mla_shape(const MlaShape& shape, const LatentCache& cache, const char* op) {
  require(shape.heads > 0 && shape.rank > 0 && shape.rank % 8 == 0 &&
              shape.rank <= kMaxLatentRank && shape.rope_dim > 0 && shape.rope_dim % 8 == 0 &&
              shape.rope_dim <= kMaxLatentRopeDim,
          "{}: a latent of {} with {} rotated values; they must be multiples of 8, up to {} and {}",
          op, shape.rank, shape.rope_dim, kMaxLatentRank, kMaxLatentRopeDim);
  require(!cache.fp8() || shape.rank % 16 == 0,
          "{}: an FP8 latent must be a multiple of 16, not {}", op, shape.rank);
}

bool has_aligned_shape(const Matrix& matrix, std::int64_t rows, std::int64_t cols, DType dtype) {
  return matrix.rows == rows && matrix.cols == cols && matrix.dtype == dtype &&
         dtype != DType::kFp8 && has_aligned_rows(matrix);
}

}  // namespace

void validate(const CacheLatent& op) {
  const MlaShape& shape = op.shape;
  require_mla_shape(shape, op.cache, CacheLatent::kName);
  const int rows = op.batch.rows;
  const DType dtype = op.latent.dtype;
  const std::int64_t head = std::max<std::int64_t>(op.projected.cols / shape.heads, shape.rope_dim);
  require(has_aligned_shape(op.latent, rows, shape.line(), dtype) &&
              has_aligned_shape(op.norm, 1, shape.rank, dtype) &&
              has_aligned_shape(op.projected, rows, shape.heads * head, dtype) &&
              has_aligned_shape(op.angles, rows, shape.rope_dim, DType::kF32) &&
              has_aligned_shape(op.queries, rows, shape.heads * shape.line(), dtype),
          "cache_latent: the matrices do not fit {} rows of {} heads", rows, shape.heads);
}

void validate(const HeadGemm& op) {
  const Matrix& x = op.x.first;
  const std::int64_t outputs = op.out.first.cols;
  require((x.cols | outputs | op.x.step | op.weight.step | op.out.step) % 8 == 0 &&
              has_aligned_shape(x, x.rows, x.cols, x.dtype) &&
              has_aligned_shape(op.out.first, x.rows, outputs, x.dtype) &&
              has_aligned_shape(op.weight.first, op.transposed ? x.cols : outputs,
                                op.transposed ? outputs : x.cols, x.dtype),
          "head_gemm: the matrices do not fit {} inputs and {} outputs, in multiples of 8", x.cols,
          outputs);
}

void validate(const AttendAbsorbed& op) {
  const MlaShape& shape = op.shape;
  require_mla_shape(shape, op.cache, AttendAbsorbed::kName);
  const int rows = op.batch.rows;
  require(op.softmax_scale > 0, "absorbed_attention: the softmax scale must be positive, not {}",
          op.softmax_scale);
  require(has_aligned_shape(op.queries, rows, shape.heads * shape.line(), op.out.dtype) &&
              has_aligned_shape(op.out, std::min<std::int64_t>(op.out.rows, rows),
                                shape.heads * shape.rank, op.out.dtype) &&
              has_aligned_shape(op.partials, AttendAbsorbed::kPartialRows,
                                shape.rank + AttendAbsorbed::kPartialExtra, DType::kF32),
          "absorbed_attention: the matrices do not fit {} rows of {} heads", rows, shape.heads);
}

void validate(const GatherLatents& op) {
  const Matrix& lines = op.lines;
  require((op.first | lines.rows) % WideSpans::kAlignment == 0 && size_of(lines.dtype) == 2 &&
              lines.cols % 16 == 0 && lines.cols > kExpandedRopeDim &&
              has_aligned_shape(lines, lines.rows, lines.cols, lines.dtype),
          "gather_latents: {} lines from {} on must be whole tiles of {}, in a 16-bit type",
          lines.rows, op.first, WideSpans::kAlignment);
}

void validate(const AttendExpanded& op) {
  const int rows = op.batch.rows;
  const std::int64_t chunk = op.keys_values.rows;
  const DType dtype = op.out.dtype;
  require(op.softmax_scale > 0, "expanded_attention: the softmax scale must be positive, not {}",
          op.softmax_scale);
  require((op.first | chunk) % WideSpans::kAlignment == 0 &&
              (op.queries.step | op.rotated_queries.step) % 8 == 0 &&
              has_aligned_shape(op.queries.first, rows, kExpandedKeyDim, dtype) &&
              has_aligned_shape(op.rotated_queries.first, rows, kExpandedRopeDim, dtype) &&
              has_aligned_shape(op.keys_values, chunk,
                                op.heads * (kExpandedKeyDim + kExpandedValueDim), dtype) &&
              has_aligned_shape(op.rotated_keys, chunk, kExpandedRopeDim, dtype) &&
              has_aligned_shape(op.log_sums, rows, op.heads, DType::kF32) &&
              has_aligned_shape(op.out, rows, op.heads * kExpandedValueDim, dtype),
          "expanded_attention: the matrices do not fit {} rows of {} heads", rows, op.heads);
}

std::int64_t mla_plan_bytes(int rows, Stream& stream) {
  if constexpr (kHasCuda) {
    if (stream.kind() == DeviceKind::kCuda) return cuda_mla_plan_bytes(rows);
  }
  return 0;
}

bool prefers_expanded(Stream& stream) {
  if constexpr (kHasCuda) {
    if (stream.kind() == DeviceKind::kCuda) return prefers_expanded_cuda(as_cuda(stream));
  }
  return false;
}

}  // namespace tokenmill
