// |w + s u D|^2 = |w|^2 + s u . (2 w D^T + s u D D^T), so no updated row is ever formed, and nearly
// all the work is one GEMM.

#include "lora/dora.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/gemm/gemm.h"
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

// `count` stored rows from `first` on, side by side in `wide`.
void load_base_rows(const AdaptedRows& rows, std::int64_t first, std::int64_t count, float* wide,
                    Stream& stream, ThreadPool& pool) {
  const Matrix& weight = rows.weight.values();
  if (const std::int64_t stored = std::min(count, weight.rows - rows.first - first); stored > 0) {
    const FetchedRows fetched(rows.weight, rows.first + first, stored, stream);
    pool.for_each(stored, [&](std::int64_t row, int /*thread*/) {
      fetched.load(row, wide + row * weight.cols);
    });
  }
  for (std::int64_t row = 0; rows.replace && row < count; ++row)
    rows.replace(first + row, wide + row * weight.cols);
}

// left * right^T
std::vector<float> host_product(const Matrix& left, const Matrix& right, ThreadPool& pool) {
  std::vector<float> product(left.rows * right.rows);
  const Matrix out{product.data(), DType::kF32, left.rows, right.rows};
  run_cpu(Gemm{.x = {left}, .weight = {right}, .out = {out}}, pool);
  return product;
}

// Adds to `squares[i]` what the update adds to the squared norm of row `first + i`. `shrunk` is
// w D^T of those rows, as [rank, rows], and `gram` is D D^T.
void add_update_squares(const AdaptedRows& rows, std::int64_t first,
                        const std::vector<float>& shrunk, const std::vector<float>& gram,
                        double* squares) {
  const std::int64_t rank = rows.up.cols;
  const std::int64_t count = std::ssize(shrunk) / rank;
  for (std::int64_t row = 0; row < count; ++row) {
    const float* up = rows.up.at<float>(first + row);
    for (std::int64_t i = 0; i < rank; ++i) {
      const double own = std::inner_product(up, up + rank, &gram[i * rank], 0.0);
      squares[row] +=
          double{rows.scale} * up[i] * (2.0 * shrunk[i * count + row] + rows.scale * own);
    }
  }
}

}  // namespace

std::vector<double> adapted_norms(const AdaptedRows& rows, Stream& stream, ThreadPool& pool) {
  const std::int64_t inputs = rows.down.cols;
  const std::vector<float> gram = host_product(rows.down, rows.down, pool);
  const std::int64_t most = std::min(FetchedRows::most_rows(rows.weight), rows.up.rows);
  std::vector<float> wide(most * inputs);
  std::vector<double> norms(rows.up.rows);
  for (std::int64_t first = 0; first < rows.up.rows; first += most) {
    const std::int64_t count = std::min(most, rows.up.rows - first);
    load_base_rows(rows, first, count, wide.data(), stream, pool);
    pool.for_each(count, [&](std::int64_t row, int /*thread*/) {
      norms[first + row] = sum_of_squares(&wide[row * inputs], inputs);
    });
    add_update_squares(rows, first,
                       host_product(rows.down, {wide.data(), DType::kF32, count, inputs}, pool),
                       gram, &norms[first]);
  }
  for (double& norm : norms) norm = std::sqrt(norm);
  return norms;
}

// All three terms are sums over the inputs, so each fetch of tokens adds its own.
std::vector<double> adapted_embedding_norms(const AdaptedRows& rows, Stream& stream,
                                            ThreadPool& pool) {
  const std::int64_t rank = rows.down.rows;
  const std::int64_t width = rows.up.rows;
  const std::int64_t most = FetchedRows::most_rows(rows.weight);
  std::vector<float> embeddings(most * width);
  std::vector<double> norms(width);
  for (std::int64_t first = 0; first < rows.down.cols; first += most) {
    const std::int64_t count = std::min(most, rows.down.cols - first);
    const std::int64_t padded = round_up(count, 8);
    load_base_rows(rows, first, count, embeddings.data(), stream, pool);
    std::vector<float> wide(width * padded);
    for (std::int64_t token = 0; token < count; ++token) {
      for (std::int64_t row = 0; row < width; ++row)
        wide[row * padded + token] = embeddings[token * width + row];
    }
    for (std::int64_t row = 0; row < width; ++row) {
      norms[row] += sum_of_squares(&wide[row * padded], padded);
    }
    std::vector<float> downs(rank * padded);
    for (std::int64_t i = 0; i < rank; ++i) {
      std::copy_n(rows.down.at<float>(i, first), count, &downs[i * padded]);
    }
    const Matrix down{downs.data(), DType::kF32, rank, padded};
    add_update_squares(rows, 0, host_product(down, {wide.data(), DType::kF32, width, padded}, pool),
                       host_product(down, down, pool), norms.data());
  }
  for (double& norm : norms) norm = std::sqrt(norm);
  return norms;
}

}  // namespace tokenmill
