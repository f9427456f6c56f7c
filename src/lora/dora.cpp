// |w + s u D|^2 = |w|^2 + s u . (2 w D^T + s u D D^T), so no updated row is ever formed, and nearly
// all the work is one GEMM.

#include "lora/dora.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/gemm.h"
#include "lora/fetched_rows.h"

namespace tokenmill {
namespace {

// `count` is a multiple of 8.
double sum_of_squares(const float* values, std::int64_t count) {
  float sums[8] = {};  // which the compiler may keep in one vector
  for (std::int64_t i = 0; i < count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += values[i + lane] * values[i + lane];
  }
  return std::accumulate(sums, sums + 8, 0.0);
}

// left * right^T
std::vector<float> host_product(const Matrix& left, const Matrix& right, ThreadPool& pool) {
  std::vector<float> product(left.rows * right.rows);
  const Matrix out{product.data(), DType::kF32, left.rows, right.rows};
  run_cpu(Gemm{.x = {left}, .weight = {right}, .out = {out}}, pool);
  return product;
}

}  // namespace

std::vector<double> adapted_norms(const AdaptedRows& rows, Stream& stream, ThreadPool& pool) {
  const std::int64_t rank = rows.down.rows;
  const std::int64_t inputs = rows.down.cols;
  const std::vector<float> gram = host_product(rows.down, rows.down, pool);
  const std::int64_t most = std::min(FetchedRows::most_rows(rows.weight), rows.up.rows);
  std::vector<float> wide(most * inputs);
  std::vector<double> norms(rows.up.rows);
  for (std::int64_t first = 0; first < rows.up.rows; first += most) {
    const std::int64_t count = std::min(most, rows.up.rows - first);
    const FetchedRows fetched(rows.weight, rows.first + first, count, stream);
    pool.for_each(count, [&](std::int64_t row, int /*thread*/) {
      fetched.load(row, &wide[row * inputs]);
      norms[first + row] = sum_of_squares(&wide[row * inputs], inputs);
    });
    const std::vector<float> shrunk =  // [rank, count]
        host_product(rows.down, {wide.data(), DType::kF32, count, inputs}, pool);
    pool.for_each(count, [&](std::int64_t row, int /*thread*/) {
      const float* up = rows.up.at<float>(first + row);
      double& norm = norms[first + row];
      for (std::int64_t i = 0; i < rank; ++i) {
        const double own = std::inner_product(up, up + rank, &gram[i * rank], 0.0);
        norm += double{rows.scale} * up[i] * (2.0 * shrunk[i * count + row] + rows.scale * own);
      }
      norm = std::sqrt(norm);
    });
  }
  return norms;
}

}  // namespace tokenmill
