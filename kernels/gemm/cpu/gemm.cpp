#include "kernels/gemm/gemm.h"

#include <algorithm>

#include "kernels/common/cpu/rows.h"
#include "kernels/gemm/cpu/outer_tile.h"
#include "kernels/pointwise/cpu/glu.h"

namespace tokenmill {
namespace {

using simd::kPanelOutputs;

constexpr int kMostTileRows = 6;
// With fewer, transposing the weights costs more than it saves.
constexpr int kLeastOuterRows = 96;
static_assert(simd::kOuterRows == kMostTileRows);

// Multiplies as many of `rows` as one tile holds, and returns how many that was.
template <class T>
int multiply_tile(const simd::DotPanel<T>& panel, std::int64_t rows) {
  return simd::dispatch([&]<class V>() {
    if constexpr (V::kRegisters >= 32) {
      if (rows >= 6) return simd::dot_panel<V, 6, 4>(panel), 6;
      if (rows >= 4) return simd::dot_panel<V, 4, 4>(panel), 4;
      if (rows >= 2) return simd::dot_panel<V, 2, 4>(panel), 2;
    } else if constexpr (V::kRegisters >= 8) {
      if (rows >= 5) return simd::dot_panel<V, 5, 1>(panel), 5;
      if (rows >= 2) return simd::dot_panel<V, 2, 2>(panel), 2;
    }
    return simd::dot_panel<V, 1, (V::kRegisters >= 8 ? 4 : 2)>(panel), 1;
  });
}

// These three do nothing but with AVX2.
void transpose_activations(const float* rows, std::int64_t stride, int count, std::int64_t inputs,
                           float* tile) {
  simd::dispatch([=]<class V>() {
    if constexpr (simd::kHasOuterTile<V>) {
      transpose_rows<simd::kOuterRows>(V(), rows, stride, count, inputs, simd::kOuterRows, tile);
    }
  });
}

template <class T>
void transpose_weights(const simd::DotPanel<T>& panel, float* tiles) {
  simd::dispatch([&]<class V>() {
    if constexpr (simd::kHasOuterTile<V>) {
      const std::int64_t size = simd::OuterLayout(panel.inputs).tile_floats(simd::kLanes);
      for (int col = 0; col < round_up(panel.outputs, simd::kLanes); col += 8) {
        const int first = std::min(col, panel.outputs - 1);
        transpose_rows<8>(V(), panel.weights + first * panel.weight_stride, panel.weight_stride,
                          panel.outputs - first, panel.inputs, simd::kLanes,
                          tiles + col / simd::kLanes * size + col % simd::kLanes);
      }
    }
  });
}

template <class T>
void multiply_transposed(const simd::DotPanel<T>& panel, const float* tiles) {
  simd::dispatch([&]<class V>() {
    if constexpr (simd::kHasOuterTile<V>) {
      const simd::OuterLayout layout(panel.inputs);
      for (int col = 0; col < panel.outputs; col += simd::kLanes) {
        outer_tile(V(), panel.x, tiles + col / simd::kLanes * layout.tile_floats(simd::kLanes),
                   layout.steps, panel.sums + col);
      }
    }
  });
}

// T is the type that the weights are multiplied in: their own, or float for FP8.
template <class T>
class CpuGemm {
 public:
  explicit CpuGemm(const Gemm& op)
      : op_(op),
        inputs_(op.x.values.cols),
        transposes_(op.x.values.rows >= kLeastOuterRows && cpu_level() == CpuLevel::kAvx2),
        // The extra line keeps rows from falling into the same cache sets.
        x_stride_(round_up(inputs_, simd::kDotStep) + simd::kLanes),
        x_(thread_floats(ScratchUse::kActivations,
                         round_up(op.x.values.rows, kMostTileRows) * x_stride_)) {}

  void run(ThreadPool& pool) const {
    const std::int64_t rows = op_.out.values.rows;
    const std::int64_t cols = op_.out.values.cols;
    constexpr std::int64_t kPackRows = std::int64_t{3} * kMostTileRows;
    pool.for_each(ceil_div(rows, kPackRows), [&](std::int64_t task, int /*thread*/) {
      for (std::int64_t row = task * kPackRows; row < std::min(rows, (task + 1) * kPackRows);
           row += kMostTileRows) {
        pack(row, static_cast<int>(std::min<std::int64_t>(kMostTileRows, rows - row)));
      }
    });
    if (transposes_) return run_transposed(pool);

    // A task's activations stay in the second-level cache while its weights pass by. Tasks are as
    // wide as balance allows, since each starts with its weights not yet on their way.
    constexpr std::int64_t kTaskFloats = std::int64_t{96} * 1024;
    const std::int64_t most_rows = std::max<std::int64_t>(kTaskFloats / x_stride_, 48);
    const std::int64_t task_rows =
        round_up(ceil_div(rows, ceil_div(rows, most_rows)), kMostTileRows);
    const std::int64_t row_tasks = ceil_div(rows, task_rows);
    const std::int64_t wanted = ceil_div(std::int64_t{rows > 1 ? 12 : 4} * pool.size(), row_tasks);
    const std::int64_t task_cols = round_up(ceil_div(cols, wanted), 8);
    const std::int64_t col_tasks = ceil_div(cols, task_cols);
    pool.for_each(row_tasks * col_tasks, [&](std::int64_t task, int /*thread*/) {
      const std::int64_t row = task / col_tasks * task_rows;
      const std::int64_t first = task % col_tasks * task_cols;
      const std::int64_t end = std::min(first + task_cols, cols);
      for (std::int64_t col = first; col < end; col += kPanelOutputs) {
        run_panel(row, std::min(row + task_rows, rows), col,
                  static_cast<int>(std::min<std::int64_t>(kPanelOutputs, end - col)));
      }
    });
  }

 private:
  // A task's weights stay in the second-level cache while its activations pass by.
  void run_transposed(ThreadPool& pool) const {
    constexpr std::int64_t kTaskFloats = std::int64_t{64} * 1024;
    const std::int64_t rows = op_.out.values.rows;
    const std::int64_t cols = op_.out.values.cols;
    const std::int64_t tasks = std::int64_t{4} * pool.size();
    const std::int64_t wanted = std::min(kTaskFloats / (parts() * inputs_), cols / tasks);
    const std::int64_t task_cols =
        std::clamp<std::int64_t>(wanted / simd::kLanes * simd::kLanes, simd::kLanes, kPanelOutputs);
    const std::int64_t col_tasks = ceil_div(cols, task_cols);
    const std::int64_t row_tasks = std::min(ceil_div(tasks, col_tasks), rows / kLeastOuterRows);
    const std::int64_t task_rows = round_up(ceil_div(rows, row_tasks), kMostTileRows);
    pool.for_each(row_tasks * col_tasks, [&](std::int64_t task, int /*thread*/) {
      const std::int64_t row = task / col_tasks * task_rows;
      const std::int64_t col = task % col_tasks * task_cols;
      run_panel(row, std::min(row + task_rows, rows), col,
                static_cast<int>(std::min(task_cols, cols - col)));
    });
  }

  int parts() const { return op_.epilogue == Epilogue::kGlu ? 2 : 1; }

  // One tile's rows, which take the same room if they are transposed.
  void pack(std::int64_t first, int count) const {
    float* tile = x_ + first * x_stride_;
    if (const Matrix& x = op_.x.values; transposes_ && x.dtype == DType::kF32) {
      return transpose_activations(x.at<float>(first), x.stride, count, inputs_, tile);
    }
    float* rows = transposes_ ? thread_floats(ScratchUse::kRow, count * x_stride_) : tile;
    const std::int64_t padded = round_up(inputs_, simd::kDotStep);
    for (int row = 0; row < count; ++row) {
      float* values = rows + row * x_stride_;
      load_row(op_.x, first + row, values);
      std::fill(values + inputs_, values + x_stride_, 0.0F);
      simd::dispatch([&]<class V>() { simd::pack_steps<V, T>(values, padded); });
    }
    if (transposes_) transpose_activations(rows, x_stride_, count, padded, tile);
  }

  // `part` is 1 for a GLU's up rows, and otherwise 0.
  simd::DotPanel<T> panel_at(int part, std::int64_t col, int count, float* sums) const {
    const Matrix& weight = op_.weight.values;
    const std::int64_t first = part * op_.out.values.cols + col;
    if (weight.dtype != DType::kFp8) {
      return {x_, x_stride_, weight.at<T>(first), weight.stride, inputs_, count, sums};
    }
    const std::int64_t size = kPanelOutputs * inputs_;
    float* widened = thread_floats(ScratchUse::kWeights, 2 * size) + part * size;
    for (int i = 0; i < count; ++i) load_row(op_.weight, first + i, widened + i * inputs_);
    return {x_, x_stride_, reinterpret_cast<const T*>(widened), inputs_, inputs_, count, sums};
  }

  // A panel writes a few lines of each row, in a pattern that the processor does not foresee.
  // GCC drops the call of a function that only prefetches, unless it is inlined first.
  [[gnu::always_inline]] void prefetch_output(std::int64_t row, std::int64_t row_end,
                                              std::int64_t col, int count) const {
    const Matrix& out = op_.out.values;
    for (; row < row_end; ++row) {
      for (int i = 0; i < count; i += simd::kLanes) __builtin_prefetch(out.at(row, col + i), 1);
    }
  }

  void run_panel(std::int64_t row, std::int64_t row_end, std::int64_t col, int count) const {
    const Matrix& out = op_.out.values;
    const int parts = this->parts();
    const std::int64_t part_floats = round_up(count, simd::kLanes) * x_stride_;
    float* transposed =
        transposes_ ? thread_floats(ScratchUse::kRow, parts * part_floats) : nullptr;
    float sums[2][kMostTileRows][kPanelOutputs];
    float bias[2][kPanelOutputs];
    simd::DotPanel<T> panels[2];
    for (int part = 0; part < parts; ++part) {
      panels[part] = panel_at(part, col, count, sums[part][0]);
      if (transposes_) transpose_weights(panels[part], transposed + part * part_floats);
      if (op_.bias.present()) {
        simd::widen(op_.bias.at(0, part * out.cols + col), op_.bias.dtype, bias[part], count);
      }
    }
    while (row < row_end) {
      int done = 0;
      if (transposes_) prefetch_output(row, std::min(row + kMostTileRows, row_end), col, count);
      for (int part = 0; part < parts; ++part) {
        panels[part].x = x_ + row * x_stride_;
        if (transposes_) multiply_transposed(panels[part], transposed + part * part_floats);
        done = transposes_ ? static_cast<int>(std::min<std::int64_t>(kMostTileRows, row_end - row))
                           : multiply_tile(panels[part], row_end - row);
        for (int r = 0; r < done; ++r) {
          if (op_.bias.present()) add_values(sums[part][r], bias[part], count);
          if (parts == 2 && out.dtype != DType::kFp8) round_values(sums[part][r], count, out.dtype);
        }
      }
      for (int r = 0; r < done; ++r) {
        if (parts == 2) apply_glu(op_.activation, sums[0][r], sums[1][r], count);
        const Operand columns{out.col_range(col, count), op_.out.scaling, op_.out.scales};
        if (op_.epilogue == Epilogue::kAdd) {
          round_values(sums[0][r], count, out.dtype);
          load_row(columns, row + r, sums[1][r]);
          add_values(sums[0][r], sums[1][r], count);
        }
        store_row(sums[0][r], columns, row + r, DType::kF32);
      }
      row += done;
    }
  }

  const Gemm& op_;
  std::int64_t inputs_;
  bool transposes_;  // see outer_tile.h
  std::int64_t x_stride_;
  float* x_;  // [rows, x_stride_]
};

}  // namespace

void run_cpu(const Gemm& op, ThreadPool& pool) {
  validate(op);
  if (op.out.values.rows == 0 || op.out.values.cols == 0) return;
  const DType dtype = op.weight.values.dtype;
  simd::with_element(dtype == DType::kFp8 ? DType::kF32 : dtype,
                     [&]<class T>(T) { CpuGemm<T>(op).run(pool); });
}

}  // namespace tokenmill
