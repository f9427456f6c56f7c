#include "kernels/q4/gemm.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/common/cpu/rows.h"
#include "kernels/norm/norm.h"
#include "kernels/pointwise/cpu/glu.h"
#include "kernels/q4/cpu/panel.h"

namespace tokenmill {
namespace q4 {
namespace {

constexpr int kMostPanelRows = 8;
constexpr int kPanelCols = kPanelStrips * kHalfRows;  // of each half of the outputs

// Multiplies as many of `rows` as one tile holds, and returns how many that was.
int multiply_rows(const Panel& panel, std::int64_t rows) {
  return simd::dispatch([&]<class V>() {
    if constexpr (V::kRegisters >= 32) {
      if (rows >= 8) return multiply_panel<V, 8, 2>(panel);
      if (rows >= 3) return multiply_panel<V, 3, 2>(panel);
    } else if constexpr (V::kRegisters >= 8) {
      if (rows >= 4) return multiply_panel<V, 4, 1>(panel);
      if (rows >= 2) return multiply_panel<V, 2, 1>(panel);
    }
    return multiply_panel<V, 1, (V::kRegisters >= 32 ? 4 : V::kRegisters / 4)>(panel);
  });
}

// One expert's product. Row r of `out` is made from row sources[r] of x, or row r if that is null.
class CpuProduct {
 public:
  CpuProduct(const Q4Gemm& op, int expert, const std::int32_t* sources)
      : op_(op),
        layout_(op.weight),
        expert_(expert),
        sources_(sources),
        x_stride_(layout_.chunks * (kChunkInputs + layout_.groups)),
        x_(thread_floats(ScratchUse::kActivations, op.out.rows * x_stride_)) {}

  void run(ThreadPool& pool) const {
    const std::int64_t rows = op_.out.rows;
    constexpr std::int64_t kPackRows = 8;
    pool.for_each(ceil_div(rows, kPackRows), [&](std::int64_t task, int /*thread*/) {
      const std::int64_t end = std::min(rows, (task + 1) * kPackRows);
      for (std::int64_t row = task * kPackRows; row < end; ++row) pack(row);
    });

    // As in the 16-bit GEMM, a task's activations stay in the second-level cache.
    constexpr std::int64_t kTaskFloats = std::int64_t{64} * 1024;
    const std::int64_t most_rows = std::max<std::int64_t>(kTaskFloats / x_stride_, 16);
    const std::int64_t task_rows =
        round_up(ceil_div(rows, ceil_div(rows, most_rows)), kMostPanelRows);
    const std::int64_t row_tasks = ceil_div(rows, task_rows);
    const std::int64_t wanted = ceil_div(std::int64_t{rows > 1 ? 12 : 4} * pool.size(), row_tasks);
    const int task_strips = round_up(ceil_div(layout_.strips, wanted), kPanelStrips);
    const int col_tasks = ceil_div(layout_.strips, task_strips);
    pool.for_each(row_tasks * col_tasks, [&](std::int64_t task, int /*thread*/) {
      const std::int64_t row = task / col_tasks * task_rows;
      const auto first = static_cast<int>(task % col_tasks) * task_strips;
      const int end = std::min(first + task_strips, layout_.strips);
      for (int strip = first; strip < end; strip += kPanelStrips) {
        run_panel(row, std::min(row + task_rows, rows), strip);
      }
    });
  }

 private:
  void pack(std::int64_t row) const {
    float* values = x_ + row * x_stride_;
    float* sums = values + layout_.chunks * kChunkInputs;
    load_row({op_.x.values}, sources_ != nullptr ? sources_[row] : row, values);
    std::fill(values + op_.weight.inputs, sums, 0.0F);
    simd::dispatch([&]<class V>() {
      for (int group = 0; group < layout_.chunks * layout_.groups; ++group) {
        V total;
        for (int i = 0; i < op_.weight.format.group; i += simd::kLanes, values += simd::kLanes) {
          const V run = V::load(values);
          total = total + run;
          (run * V::splat(kInputFactor)).store(values);
        }
        sums[group] = -kSumUnit * sum(total);
      }
    });
  }

  void run_panel(std::int64_t row, std::int64_t row_end, int strip) const {
    alignas(64) float sums[kMostPanelRows][kPanelStrips * kStripRows];
    Panel panel{op_.weight.format, layout_, {}, nullptr, x_stride_, sums[0]};
    for (int i = 0; i < kPanelStrips; ++i) {
      const std::int64_t own = std::min(strip + i, layout_.strips - 1);
      panel.strips[i] = op_.weight.data + (expert_ * layout_.strips + own) * layout_.strip_bytes;
    }
    while (row < row_end) {
      panel.x = x_ + row * x_stride_;
      const int done = multiply_rows(panel, row_end - row);
      for (int r = 0; r < done; ++r) finish(sums[r], row++, strip * kHalfRows);
    }
  }

  // `sums` are a row's, by slots. `col` is the first output of the first half.
  void finish(const float* sums, std::int64_t row, int col) const {
    const Q4Weight& weight = op_.weight;
    float values[2][kPanelCols];
    float others[kPanelCols];
    for (int half = 0; half < 2; ++half) {
      const std::int64_t first = half * layout_.half() + col;
      const auto count =
          std::min<std::int64_t>({kPanelCols, layout_.half() - col, weight.outputs - first});
      if (count <= 0) return;
      const std::int64_t output = expert_ * weight.outputs + first;
      float* own = values[half];
      for (int i = 0; i < count; ++i) own[i] = sums[2 * i + half] / kSumUnit;
      if (weight.format.codes == Q4Codes::kNvFp4) {
        for (int i = 0; i < count; ++i) own[i] *= weight.output_scales[output + i];
      }
      if (op_.bias.present()) {
        simd::widen(op_.bias.at(0, output), op_.bias.dtype, others, count);
        for (int i = 0; i < count; ++i) own[i] += others[i];
      }
      if (op_.epilogue != Epilogue::kStore) round_values(own, count, op_.out.dtype);
      if (op_.epilogue == Epilogue::kAdd) {
        simd::widen(op_.out.at(row, first), op_.out.dtype, others, count);
        for (int i = 0; i < count; ++i) own[i] += others[i];
      }
      if (op_.epilogue != Epilogue::kGlu) {
        simd::narrow(own, op_.out.at(row, first), op_.out.dtype, count);
      } else if (half == 1) {
        apply_glu(op_.activation, values[0], own, count);
        simd::narrow(values[0], op_.out.at(row, col), op_.out.dtype, count);
      }
    }
  }

  const Q4Gemm& op_;
  Layout layout_;
  std::int64_t expert_;
  const std::int32_t* sources_;
  std::int64_t x_stride_;
  float* x_;  // [rows, x_stride_], as in `Panel`
};

template <class T>
void permute_row(const PermuteInputs& op, const PermuteInputs::Move& move) {
  const T* from = op.x.at<T>(move.from);
  T* to = op.out.at<T>(move.to);
  for (int k = 0; k < op.out.cols; ++k) to[k] = move.order[k] < 0 ? T{} : from[move.order[k]];
}

}  // namespace
}  // namespace q4

void run_cpu(const Q4Gemm& op, ThreadPool& pool) {
  validate(op);
  if (op.out.rows == 0) return;
  if (!op.x.norm.present()) return q4::CpuProduct(op, 0, nullptr).run(pool);
  const Matrix& x = op.x.values;
  std::vector<std::byte> memory(x.bytes());
  Q4Gemm plain = op;
  plain.x = {{memory.data(), x.dtype, x.rows, x.cols}};
  run_cpu(
      NormOp{.residual = x, .weight = op.x.norm, .epsilon = op.x.epsilon, .out = {plain.x.values}},
      pool);
  q4::CpuProduct(plain, 0, nullptr).run(pool);
}

void run_cpu(const Q4ExpertGemm& op, ThreadPool& pool) {
  validate(op);
  for (int index = 0; index < op.routes.most_tiles(); ++index) {
    const ExpertTile& tile = op.routes.tiles[index];
    if (tile.places == 0 || tile.first_tile != index) continue;
    const Q4Gemm one{.x = {op.gather ? op.x : op.x.row_range(tile.first_place, tile.places)},
                     .weight = op.weight,
                     .bias = op.bias,
                     .out = op.out.row_range(tile.first_place, tile.places),
                     .epilogue = op.epilogue,
                     .activation = op.activation};
    q4::CpuProduct(one, tile.expert, op.gather ? op.routes.sources + tile.first_place : nullptr)
        .run(pool);
  }
}

void run_cpu(const PermuteInputs& op, ThreadPool& pool) {
  validate(op);
  pool.for_each(op.out.rows, [&](std::int64_t item, int /*thread*/) {
    const PermuteInputs::Move move = op.move(static_cast<int>(item));
    if (move.order == nullptr) return;
    simd::with_element(op.x.dtype, [&]<class T>(T) { q4::permute_row<T>(op, move); });
  });
}

}  // namespace tokenmill
