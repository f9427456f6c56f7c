// Hopper's GEMM for many rows. A resident block per SM takes tiles of 128 rows of x by 256 of the
// weight: one warp feeds a ring of buffers, and two warpgroups multiply 64 rows each. The two
// blocks of a cluster take the same weights, and each loads half of them for both. Scales, bias,
// activations, RoPE and quantisation are applied in registers.

#include <algorithm>

#include "kernels/gemm/cuda/gemm_kernels.h"
#include "kernels/gemm/cuda/sm90/held_tile.cuh"
#include "kernels/pointwise/cuda/activator.cuh"

namespace tokenmill::linear {
namespace {

// kBiased has a bias, an activation or both. Under kRope a half is a head.
enum class TiledMode : std::uint8_t { kPlain, kBiased, kGated, kRope };

// A GLU's tiles may have halves of this many weights instead, where that evens out the last round.
constexpr int kNarrowHalfRows = 112;

// A work item is two tiles, one for each block of a cluster. Most are two row tiles under one
// column tile; an odd row tile at the end is taken two column tiles at a time, with nothing shared.
struct TiledArgs {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap out;
  Gemm op;
  FusedRope rope;
  int slices;
  int col_tiles;
  int row_tiles;
  int items;
  bool rounds;  // kGlu gives the bits of the separate ops; otherwise its gate is plain SiLU
  Gate gate;
  Activator activator;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T, class Out, TiledMode kMode, int kHalfRows>
class TiledBlock {
  static constexpr bool kGated = kMode == TiledMode::kGated;
  static constexpr int kHalfBytes = kHalfRows * kSliceBytes;
  static constexpr int kTileCols = kGated ? kHalfRows : 2 * kHalfRows;  // of the output
  static constexpr int kBandPairs = 8;
  static constexpr bool kRotates = kMode == TiledMode::kRope;
  static constexpr bool kBiased = kMode == TiledMode::kBiased;
  using Held = std::conditional_t<kRotates, HeldHeads<Out>, HeldTile<Out>>;
  // A GLU's outputs are few enough to wait in shared memory, and FP32 is too wide for registers.
  static constexpr int kHeldSteps = kGated || sizeof(Out) == 4 ? 0 : Held::kSteps;

  // A tile's sums, as far as they have been started.
  struct Product {
    float sums[kHalfRows];
    int slice = 0;
    Barrier last_read{};
  };

  struct Tile {
    int row;
    int col;  // of the output, and the first row of the weight's first half
    bool shares_weights;
  };

 public:
  __device__ TiledBlock(const TiledArgs& args, TiledShared& shared)
      : args_(args),
        op_(args.op),
        shared_(shared),
        ring_{shared_address(shared.barriers), kTiledBuffers},
        output_(shared_address(shared.out[threadIdx.x / 32])) {}

  __device__ void run() {
    if (threadIdx.x == 0) {
      prefetch_map(args_.x);
      prefetch_map(args_.weight);
      prefetch_map(args_.out);
      ring_.init_all(16);  // the warps that multiply, in both blocks
    }
    cluster_arrive();
    cluster_wait();
    wait_for_previous_kernel();
    release_next_kernel();
    if (threadIdx.x >= 256) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (threadIdx.x == 256) produce();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
      for (int item = blockIdx.x / 2; item < args_.items; item += gridDim.x / 2)
        consume(tile_of(item));
      write_held([](int /*step*/) {});
      output_.drain();
    }
  }

 private:
  __device__ int second_half() const {
    return kGated ? static_cast<int>(op_.out.values.cols) : kTiledRows;
  }

  // Work items cross a band of rows before they move to the next two column tiles, so that those
  // running together share both operands in the L2 cache. An odd row tile belongs to the last band.
  __device__ Tile tile_of(int item) const {
    const int rank = blockIdx.x % 2;
    const int row_pairs = args_.row_tiles / 2;
    const int band = min(item / (kBandPairs * args_.col_tiles), (row_pairs - 1) / kBandPairs);
    const int first_pair = band * kBandPairs;
    const int pairs = min(kBandPairs, row_pairs - first_pair);
    const int odd = first_pair + pairs == row_pairs ? args_.row_tiles % 2 : 0;
    const int in_band = item - first_pair * args_.col_tiles;
    const int first_col = in_band / (2 * pairs + odd) * 2;
    const int place = in_band % (2 * pairs + odd) - odd;
    if (place < 0) return {2 * row_pairs * kTiledRows, (first_col + rank) * kTileCols, false};
    return {(2 * (first_pair + place % pairs) + rank) * kTiledRows,
            (first_col + place / pairs) * kTileCols, true};
  }

  __device__ SharedAddress box_at(int box) const {
    return shared_address(shared_.buffers[ring_.buffer][box]);
  }

  __device__ void produce() {
    const int rank = blockIdx.x % 2;
    for (int item = blockIdx.x / 2; item < args_.items; item += gridDim.x / 2) {
      const Tile tile = tile_of(item);
      for (int slice = 0; slice < args_.slices; ++slice, ring_.advance()) {
        const auto weights = [&](int half) {
          return Box{args_.weight, slice, tile.col + half * second_half()};
        };
        ring_.read().wait(ring_.parity ^ 1);
        ring_.filled().arrive_expecting(kTiledBoxBytes + 2 * kHalfBytes);
        if (tile.shares_weights) {
          weights(rank).load_to_pair(box_at(1) + rank * kHalfBytes, ring_.filled());
        } else {
          weights(0).load(box_at(1), ring_.filled());
          weights(1).load(box_at(1) + kHalfBytes, ring_.filled());
        }
        Box{args_.x, slice, tile.row}.load(box_at(0), ring_.filled());
      }
    }
    // The block must outlive the other's last signals to it.
    for (int i = 0; i < kTiledBuffers; ++i, ring_.advance()) ring_.read().wait(ring_.parity ^ 1);
  }

  __device__ static void release(const Product& product) {
    if (threadIdx.x % 32 < 2) product.last_read.arrive_in_block(threadIdx.x % 32);
  }

  // The last of these slices is still under way on return.
  __device__ void multiply(Product& product, int end_slice) {
    const int group_offset = threadIdx.x / 128 * 64 * kSliceBytes;
#pragma unroll 1
    for (; product.slice < end_slice; ++product.slice, ring_.advance()) {
      ring_.filled().wait(ring_.parity);
      multiply_slice<T>(product.sums, box_at(0) + group_offset, box_at(1), product.slice > 0);
      wait_for_slices<1>(product.sums);
      if (product.slice > 0) release(product);
      product.last_read = ring_.read();
    }
  }

  // Calls `before(step)` for each step, also if no tile is held.
  template <class Before>
  __device__ void write_held(const Before& before) {
    [[maybe_unused]] typename Held::Loaded loaded;
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      before(step);
      if (!held_.present()) continue;
      if constexpr (kRotates) {
        held_.write(step, loaded, output_, args_.out, args_.rope);
      } else if constexpr (kHeldSteps > 0) {
        if constexpr (kBiased) activate(step);
        held_.write(step, output_, args_.out, op_.epilogue == Epilogue::kAdd);
      }
    }
  }

  __device__ void activate(int box) {
    if (args_.activator.form == Activator::kGelu) {
      held_.apply(box, [](float x) { return Activator::gelu(x); });
    } else if (args_.activator.form == Activator::kSigmoidal) {
      held_.apply(box, [&](float x) { return args_.activator.sigmoidal(x); });
    }
  }

  __device__ void consume(const Tile tile) {
    // All but the sums' own arithmetic is done between slices, while the tensor cores work.
    constexpr int kParts = kHeldSteps + 2;
    Product product;
    // An activation takes long, so the warpgroups take turns, and one of them keeps multiplying.
    const int early = kBiased && threadIdx.x < 128 ? 1 : 0;
    write_held(
        [&](int step) { multiply(product, args_.slices * (2 * step + 2 - early) / (2 * kParts)); });
    const int warp_row = tile.row + threadIdx.x / 32 * 16;
    float weight_scales[2] = {};
    float token_scales[2] = {};
    float out_scale = 1;
    if constexpr (std::is_same_v<T, Fp8>) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int weight_row = tile.col + h * second_half() + threadIdx.x % 128;
        const int token = warp_row + threadIdx.x % 32 / 4 + 8 * h;
        if (weight_row < op_.weight.values.rows)
          weight_scales[h] = row_scale(op_.weight, weight_row);
        if (token < op_.x.values.rows) token_scales[h] = row_scale(op_.x, token);
      }
      out_scale = row_scale(op_.out, 0);
    }
    Out bias[2] = {};
    if constexpr (kBiased) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int col = tile.col + h * kHalfRows + threadIdx.x % 128;
        if (col < op_.bias.cols) bias[h] = static_cast<const Out*>(op_.bias.data)[col];
      }
    }
    multiply(product, args_.slices * (kParts - 1) / kParts);
    const float out_factor = inverse_scale(out_scale);  // other than 1 only under kGlu
    if constexpr (std::is_same_v<T, Fp8>) {
      if (!args_.rounds) weight_scales[1] *= out_factor;
      share_weight_scales<kHalfRows>(shared_, weight_scales);
    }
    if constexpr (kBiased) {  // 16-bit weights have no scales, so the bias takes their place
      const float wide[2] = {static_cast<float>(bias[0]), static_cast<float>(bias[1])};
      share_weight_scales(shared_, wide);
    }
    multiply(product, args_.slices);
    wait_for_slices<0>(product.sums);
    release(product);

    const auto scaled = [&](int pair) {
      return scaled_pair<T>(shared_, product.sums, pair, token_scales);
    };
    if constexpr (kBiased) {
      const auto* biases =
          reinterpret_cast<const float2*>(shared_.weight_scales[threadIdx.x / 128]);
      held_.take(warp_row, tile.col, [&](int pair) {
        const float2 own = biases[pair / 2 * 4 + threadIdx.x % 4];
        return float2{scaled(pair).x + own.x, scaled(pair).y + own.y};
      });
    } else if constexpr (kHeldSteps > 0) {
      held_.take(warp_row, tile.col, scaled);
    } else if constexpr (!kGated) {
      write(warp_row, tile.col, scaled);
    } else if (args_.rounds) {
      write(warp_row, tile.col, [&](int pair) {
        return rounded_glu(scaled(pair), scaled(pair + kHalfRows / 4), out_factor);
      });
    } else {
      write(warp_row, tile.col,
            [&](int pair) { return output_codes<Out, true, kHalfRows>(scaled, pair); });
    }
  }

  // The codes that a plain GEMM and `Glu` would give.
  __device__ std::uint32_t rounded_glu(float2 gate, float2 up, float out_factor) const {
    const auto rounded = [&](float2 pair) {
      return ptx::unpack(ptx::pack(pair.x, pair.y, op_.activations), op_.activations);
    };
    gate = rounded(gate);
    up = rounded(up);
    const float2 out = rounded({args_.gate(gate.x, up.x), args_.gate(gate.y, up.y)});
    return narrow_pair<Out>({out.x * out_factor, out.y * out_factor});
  }

  template <class Codes>
  __device__ void write(int row, int col, const Codes& codes) {
    constexpr int kBoxCols = kSliceBytes / sizeof(Out);
    const Matrix& out = op_.out.values;
#pragma unroll
    for (int box = 0; box < ceil_div(kTileCols, kBoxCols); ++box) {
      output_.buffer<Out>(
          [&](int pair) { return codes(min(box * kBoxCols / 4 + pair, kTileCols / 4 - 1)); });
      if constexpr (kTileCols % kBoxCols == 0) {
        output_.send({args_.out, col / kBoxCols + box, row}, false);
      } else {
        const int own_row = row + threadIdx.x % kWarpBoxRows;
        const int cols = min(kTileCols, static_cast<int>(out.cols) - col) - box * kBoxCols;
        output_.scatter(own_row < out.rows ? out.at<std::byte>(own_row, col) : nullptr,
                        box * kSliceBytes, cols * static_cast<int>(sizeof(Out)));
      }
    }
  }

  const TiledArgs& args_;
  const Gemm& op_;
  TiledShared& shared_;
  RingCursor ring_;
  WarpOutput output_;
  Held held_;
};

#endif

template <class T, class Out, TiledMode kMode, int kHalfRows = kTiledRows>
__global__ void __launch_bounds__(384, 1)
    tiled_gemm_kernel(const __grid_constant__ TiledArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte tiled_shared[];
  TiledBlock<T, Out, kMode, kHalfRows>(args, *reinterpret_cast<TiledShared*>(tiled_shared)).run();
#endif
}

template <class T>
auto tiled_kernel_for(const Gemm& op, bool rotates, bool activates, int half_rows) {
  using enum TiledMode;
  if (half_rows == kNarrowHalfRows) return tiled_gemm_kernel<T, T, kGated, kNarrowHalfRows>;
  const auto writing = [&]<class Out>(Out) {
    if (rotates) return tiled_gemm_kernel<T, Out, kRope>;
    return op.epilogue == Epilogue::kGlu ? tiled_gemm_kernel<T, Out, kGated>
                                         : tiled_gemm_kernel<T, Out, kPlain>;
  };
  if constexpr (std::is_same_v<T, Fp8>) {
    if (op.out.values.dtype == DType::kFp8) return tiled_gemm_kernel<T, Fp8, kGated>;
    return op.out.values.dtype == DType::kF16 ? writing(__half{}) : writing(__nv_bfloat16{});
  } else {
    if (activates || op.bias.present()) return tiled_gemm_kernel<T, T, kBiased>;
    return op.out.values.dtype == DType::kF32 ? tiled_gemm_kernel<T, float, kPlain> : writing(T{});
  }
}

struct Tiling {
  Tiling(const Gemm& op, int half_rows)
      : half_rows(half_rows),
        row_tiles(static_cast<int>(ceil_div(op.x.values.rows, kTiledRows))),
        col_tiles(static_cast<int>(ceil_div(op.weight.values.rows, 2 * half_rows))),
        items(row_tiles / 2 * col_tiles + row_tiles % 2 * ceil_div(col_tiles, 2)) {}

  int time(const DeviceProfile& gpu) const { return ceil_div(items, gpu.sms / 2) * half_rows; }

  int half_rows;
  int row_tiles;
  int col_tiles;
  int items;
};

// Narrow tiles read more for each product, so they must save a sixteenth.
Tiling choose_tiling(const Gemm& op, const DeviceProfile& gpu) {
  const Tiling wide(op, kTiledRows);
  if (op.epilogue != Epilogue::kGlu || op.out.values.dtype != op.x.values.dtype) return wide;
  const Tiling narrow(op, kNarrowHalfRows);
  return 16 * narrow.time(gpu) <= 15 * wide.time(gpu) ? narrow : wide;
}

// `rope` has no `qkv` unless it is to be done.
void launch_tiled(const Gemm& op, const RopeAndCache& rope, const Activator& activator,
                  CudaStream& stream) {
  const Matrix& x = op.x.values;
  const Tiling tiling = choose_tiling(op, stream.gpu());
  const auto out_map = op.epilogue == Epilogue::kAdd ? typed_slice_map : slice_map;
  const TiledArgs args{.x = slice_map(x, kTiledRows),
                       .weight = slice_map(op.weight.values, tiling.half_rows),
                       .out = out_map(op.out.values, kWarpBoxRows),
                       .op = op,
                       .rope = {rope},
                       .slices = static_cast<int>(ceil_div(x.cols * size_of(x.dtype), kSliceBytes)),
                       .col_tiles = tiling.col_tiles,
                       .row_tiles = tiling.row_tiles,
                       .items = tiling.items,
                       .rounds = stream.deterministic() || !op.activation.is_plain_silu(),
                       .gate = Gate::of(op.activation),
                       .activator = activator};
  const int clusters = std::min(args.items, stream.gpu().sms / 2);
  with_operand_type(x.dtype, Gemm::kName, [&]<class T>(T) {
    launch(tiled_kernel_for<T>(op, rope.qkv.present(), activator.form != Activator::kNone,
                               tiling.half_rows),
           {.blocks = dim3(2 * clusters),
            .threads = 384,
            .shared = sizeof(TiledShared),
            .cluster = 2,
            .pdl = true},
           stream, args);
  });
}

bool can_be_biased(const Gemm& op) {
  const DType dtype = op.x.values.dtype;
  return dtype != DType::kFp8 && op.out.values.dtype == dtype && op.epilogue != Epilogue::kGlu;
}

}  // namespace

bool suits_tiled_gemm(const Gemm& op) {
  const Matrix& out = op.out.values;
  const bool fp8 = op.x.values.dtype == DType::kFp8;
  const bool types = out.dtype == DType::kF32 ? !fp8 && op.epilogue == Epilogue::kStore
                                              : fp8 || out.dtype == op.x.values.dtype;
  return (!op.bias.present() || can_be_biased(op)) && op.x.scaling != Scaling::kGroup && types &&
         out.cols * size_of(out.dtype) % 16 == 0;
}

bool suits_tiled_gemm(const GemmAndRope& op) {
  return suits_tiled_gemm(op.gemm) && !op.gemm.bias.present() &&
         op.gemm.out.values.dtype != DType::kF32 && op.rope.shape.head_dim == kTiledRows &&
         op.rope.angles.cols == kTiledRows && !op.rope.query_norm.present() &&
         !op.rope.key_norm.present();
}

bool suits_tiled_gemm(const GemmAndActivation& op) {
  const Activation& activation = op.gemm.activation;
  return suits_tiled_gemm(op.gemm) && can_be_biased(op.gemm) && activation.limit <= 0 &&
         (activation.is_sigmoidal() || activation.kind == Activation::kGelu);
}

double tiled_gemm_occupancy(const Gemm& op, const DeviceProfile& gpu) {
  const int items = choose_tiling(op, gpu).items;
  return static_cast<double>(items) / round_up(items, gpu.sms / 2);
}

void run_tiled_gemm(const Gemm& op, CudaStream& stream) { launch_tiled(op, {}, {}, stream); }
void run_tiled_gemm(const GemmAndRope& op, CudaStream& stream) {
  launch_tiled(op.gemm, op.rope, {}, stream);
}
void run_tiled_gemm(const GemmAndActivation& op, CudaStream& stream) {
  launch_tiled(op.gemm, {}, Activator::of(op.gemm.activation), stream);
}

}  // namespace tokenmill::linear
