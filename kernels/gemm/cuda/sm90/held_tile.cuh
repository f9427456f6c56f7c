#pragma once

// A warp's rows of a finished tile, narrowed and held in registers. All SMs end their tiles
// together, and L2 takes several microseconds over so many stores. So a tile goes out in short
// steps, while the next one is multiplied. Pairs are numbered as in warp_output.cuh.

#include "kernels/attention/cuda/rotate.cuh"
#include "kernels/attention/rope.h"
#include "kernels/gemm/cuda/sm90/wide_tile.cuh"

namespace tokenmill::linear {

// With the divisions done, since the registers leave no room for their calls.
struct FusedRope : RopeAndCache {
  float key_factor = 1 / cache.key_scale;
  float value_factor = 1 / cache.value_scale;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Out>
class HeldTile {
 public:
  static constexpr int kSteps = 4;  // a box each
  struct Loaded {};

  __device__ bool present() const { return row_ >= 0; }

  template <class Pairs>
  __device__ void take(int row, int col, const Pairs& pairs) {
    row_ = row;
    col_ = col;
#pragma unroll
    for (int pair = 0; pair < kSteps * kBoxPairs; ++pair)
      codes_[pair] = narrow_pair<Out>(pairs(pair));
  }

  template <class Function>
  __device__ void apply(int box, const Function& function) {
#pragma unroll
    for (int pair = box * kBoxPairs; pair < (box + 1) * kBoxPairs; ++pair) {
      const float2 values = widen_pair<Out>(codes_[pair]);
      codes_[pair] = narrow_pair<Out>({function(values.x), function(values.y)});
    }
  }

  __device__ void write(int box, WarpOutput& output, const CUtensorMap& map, bool add) const {
    buffer<Out>(box, output);
    output.send({map, col_ / kBoxCols + box, row_}, add);
  }

 protected:
  static constexpr int kBoxCols = kSliceBytes / 2;
  static constexpr int kBoxPairs = kBoxCols / 4;

  template <class Stored>
  __device__ void buffer(int box, WarpOutput& output) const {
    output.buffer<Stored>([&](int pair) { return codes_[box * kBoxPairs + pair]; });
  }

  std::uint32_t codes_[kSteps * kBoxPairs];
  int row_ = -1;
  int col_ = 0;
};

// Two heads of 128, on their way through `RopeAndCache` and with its bits: queries go to the
// output, and keys and values to the cache. What a step loads is first used by the next.
template <class Out>
class HeldHeads : public HeldTile<Out> {
  using Tile = HeldTile<Out>;
  static constexpr int kHeadDim = 128;
  static constexpr int kHalfPairs = kHeadDim / 8;
  static constexpr int kTurnSteps = 4;
  static constexpr int kStepPairs = kHalfPairs / kTurnSteps;

 public:
  static constexpr int kSteps = kTurnSteps + Tile::kSteps;

  struct Loaded {
    float2 cosines[kStepPairs];
    float2 sines[kStepPairs];
    int cache_index;  // these two of row `lane % 16`
    int link;         // its span, then its page table, then its page
  };

  __device__ void write(int step, Loaded& loaded, WarpOutput& output, const CUtensorMap& queries,
                        const FusedRope& op) {
    if (step > 0 && step <= kTurnSteps) {
      turn(0, (step - 1) * kStepPairs, loaded, op);
      turn(1, (step - 1) * kStepPairs, loaded, op);
    }
    if (step >= kTurnSteps) return write_box(step - kTurnSteps, loaded, output, queries, op);
    load_angles(step * kStepPairs, loaded, op);
    find_page(step, loaded, op);
  }

 private:
  // Of the cache; negative for queries.
  __device__ int part_of(int head, const FusedRope& op) const {
    return this->col_ / kHeadDim + head - op.shape.heads;
  }

  __device__ void load_angles(int first_pair, Loaded& loaded, const FusedRope& op) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kStepPairs; ++i) {
      const int row = min(this->row_ + lane / 4 + i % 2 * 8, op.batch.rows - 1);
      const auto* angles = op.angles.at<const float2>(row) + (first_pair + i) / 2 * 4 + lane % 4;
      loaded.cosines[i] = __ldg(angles);
      loaded.sines[i] = __ldg(angles + kHeadDim / 4);
    }
  }

  __device__ void find_page(int step, Loaded& loaded, const FusedRope& op) const {
    const Batch& batch = op.batch;
    if (step == 0) {
      const int row = this->row_ + threadIdx.x % kWarpBoxRows;
      const bool cached = row < batch.rows && part_of(1, op) >= 0;
      loaded.cache_index = cached ? batch.cache_index[row] : -1;
      loaded.link = cached ? batch.row_spans[row] : -1;
    } else if (step == 1 && loaded.cache_index >= 0) {
      loaded.link = batch.spans[loaded.link].table[op.cache.state.kind];
    } else if (step == 2 && loaded.cache_index >= 0) {
      loaded.link = batch.page_tables[loaded.link + (loaded.cache_index >> batch.page_shift)];
    }
  }

  // Rotates some pairs and their partners, and narrows them to where they go.
  __device__ void turn(int head, int first_pair, const Loaded& loaded, const FusedRope& op) {
    std::uint32_t* codes = this->codes_ + 2 * head * kHalfPairs + first_pair;
    const auto code = [&](int i) -> std::uint32_t& { return codes[i / 2 + i % 2 * kHalfPairs]; };
    float2 pairs[2 * kStepPairs];
#pragma unroll
    for (int i = 0; i < 2 * kStepPairs; ++i) pairs[i] = widen_pair<Out>(code(i));
    const bool is_value = part_of(head, op) >= op.shape.kv_heads;
    if (!is_value) {
#pragma unroll
      for (int i = 0; i < kStepPairs; ++i) {
        attention::rotate(pairs[2 * i].x, pairs[2 * i + 1].x, loaded.cosines[i].x,
                          loaded.sines[i].x);
        attention::rotate(pairs[2 * i].y, pairs[2 * i + 1].y, loaded.cosines[i].y,
                          loaded.sines[i].y);
      }
    }
    if (part_of(head, op) >= 0 && op.cache.dtype == DType::kFp8) {
      const float factor = is_value ? op.value_factor : op.key_factor;
#pragma unroll
      for (int i = 0; i < 2 * kStepPairs; ++i) {
        code(i) = narrow_pair<Fp8>({pairs[i].x * factor, pairs[i].y * factor});
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kStepPairs; ++i) code(i) = narrow_pair<Out>(pairs[i]);
    }
  }

  __device__ void write_box(int box, const Loaded& loaded, WarpOutput& output,
                            const CUtensorMap& queries, const FusedRope& op) const {
    const int part = part_of(box / 2, op);
    if (part < 0) return Tile::write(box, output, queries, false);
    if (part >= 2 * op.shape.kv_heads) return;
    const Batch& batch = op.batch;
    const std::int64_t page =
        std::int64_t{static_cast<std::uint32_t>(loaded.link)} * kStateAlignment;
    const int line = (part << batch.page_shift) + (loaded.cache_index & (batch.page_tokens() - 1));
    std::byte* row = nullptr;
    if (loaded.cache_index >= 0) {
      row = batch.pool + page + op.cache.state.offset + line * kHeadDim * size_of(op.cache.dtype);
    }
    if (op.cache.dtype != DType::kFp8) {
      this->template buffer<Out>(box, output);
      output.scatter(row, box % 2 * kSliceBytes);
    } else if (box % 2 == 0) {
      this->template buffer<Fp8>(box, output);
      output.scatter(row, 0);
    }
  }
};

#endif

}  // namespace tokenmill::linear
