// The GEMM for any number of rows, dense or grouped. The weight takes the tensor cores' left side,
// because that may come from registers, where it is unpacked. A resident block per SM has up to 8
// warps that multiply two strips each, and others that fill a ring with chunks and with x.

#include <algorithm>

#include "kernels/q4/cuda/sm90/wgmma.cuh"
#include "kernels/q4/cuda/tile_loader.cuh"
#include "kernels/q4/cuda/tile_output.cuh"

namespace tokenmill::q4 {
namespace {

template <class T, class Form>
class TileWarp {
  static constexpr int kPasses = Form::kMostTokens / kPassTokens;
  using Sums = float[kWarpStrips][Form::kMostTokens / 2];

 public:
  __device__ TileWarp(const TileArgs& args, const TileRing& ring, int warp)
      : args_(args), ring_(ring), warp_(warp) {}

  __device__ void run(const Tiles& tiles) {
    const Schedule& schedule = tiles.schedule();
#pragma unroll 1
    for (int index = 0; index < schedule.pieces(); ++index) {
      const Schedule::Piece piece = schedule.piece(index);
      const Tile tile = tiles.at(piece.tile);
      if (tile.tokens == 0) continue;
      const TileOutput<T> output(args_, tile, warp_);
      Sums sums = {};
      multiply(sums, tile, piece);
      if (schedule.is_whole(piece)) {
        for_each_pass(sums, tile, [&](PassSums& own, int pass) { output.finish(own, pass); });
      } else {
        const SplitTile split(args_, schedule.sharers(piece), tile, warp_);
        for_each_pass(sums, tile, [&](PassSums& own, int pass) { split.put(own, pass); });
        split.publish();
      }
    }
#pragma unroll 1
    for (int index = 0; index < schedule.split_pieces(); ++index) {
      const Schedule::Piece piece = schedule.piece(index);
      if (schedule.is_whole(piece)) continue;
      const Tile tile = tiles.at(piece.tile);
      const TileOutput<T> output(args_, tile, warp_);
      SplitTile(args_, schedule.sharers(piece), tile, warp_).add_up([&](PassSums& own, int pass) {
        output.finish(own, pass);
      });
    }
  }

 private:
  // The body is long, so the loop stays rolled, and only the choice of registers is spelled out.
  template <class Body>
  __device__ static void for_each_pass(const Sums& sums, const Tile& tile, const Body& body) {
#pragma unroll 1
    for (int pass = 0; pass < kPasses && pass * kPassTokens < tile.tokens; ++pass) {
      PassSums own;
      copy_pass<0, kPasses>(own, sums, pass);
      body(own, pass);
    }
  }

  template <int kFirst, int kCount>
  __device__ static void copy_pass(PassSums& own, const Sums& sums, int pass) {
    if constexpr (kCount == 1) {
#pragma unroll
      for (int i = 0; i < 8 * kWarpStrips; ++i) {
        asm volatile("mov.f32 %0, %1;"
                     : "=f"(own[i / 8][i % 8])
                     : "f"(sums[i / 8][8 * kFirst + i % 8]));
      }
    } else if (pass < kFirst + kCount / 2) {
      copy_pass<kFirst, kCount / 2>(own, sums, pass);
    } else {
      copy_pass<kFirst + kCount / 2, kCount / 2>(own, sums, pass);
    }
  }

  __device__ void release(int slot) const {
    if (lane() == 0) ring_.barriers().empty[slot].arrive();
  }

  __device__ void multiply(Sums& sums, const Tile& tile, const Schedule::Piece& piece) {
    // Through a shuffle, so that the compiler knows that the warp takes one side.
    const int tokens = __shfl_sync(kAllLanes, tile.tokens, 0);
    const int first = __shfl_sync(kAllLanes, 2 * piece.first, 0);
    const int end = __shfl_sync(kAllLanes, min(2 * piece.end, args_.layout.blocks), 0);
    const int group_strip = __shfl_sync(kAllLanes, tile.strip + warp_ / 4 * 4 * kWarpStrips, 0);
    if (group_strip >= args_.layout.strips) return pass_over(piece);
    with_codes(args_.op.weight.format.codes, [&]<Q4Codes kCodes>() {
      if constexpr (!Form::kWgmma) {
        multiply_by_warp<kCodes>(sums, tokens, first, end);
      } else if constexpr (Form::kHalfSm) {
        multiply_by_group<kCodes, kPassTokens>(sums, first, end);
      } else if (tokens <= 32) {
        multiply_by_group<kCodes, 32>(sums, first, end);
      } else if (tokens <= 64) {
        multiply_by_group<kCodes, 64>(sums, first, end);
      } else {
        multiply_by_group<kCodes, 128>(sums, first, end);
      }
    });
  }

  // For a warpgroup past the weight's last strip, which leaves the tensor cores to the other.
  __device__ void pass_over(const Schedule::Piece& piece) {
#pragma unroll 1
    for (int chunk = piece.first; chunk < piece.end; ++chunk, ring_.advance()) {
      ring_.full().wait(ring_.at.parity);
      __syncwarp();
      release(ring_.at.slot);
    }
  }

  // Calls `body(step, fragments[strip][word])` for each 32 inputs of block `index` of the buffer.
  template <Q4Codes kCodes, class Body>
  __device__ void unpack_block(const Unpacker<T, kCodes>& unpacker, int index,
                               const Body& body) const {
    uint4 words[kWarpStrips];
    typename Unpacker<T, kCodes>::Scales scales[2][kWarpStrips];
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      const std::uint32_t chunk = ring_.chunk(warp_ * kWarpStrips + s);
      words[s] = unpacker.block(chunk, index);
      scales[0][s] = unpacker.scales(chunk, 2 * index);
      scales[1][s] = unpacker.scales(chunk, 2 * index + 1);
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      Fragment fragments[kWarpStrips][2];
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) {
        unpacker.unpack(step == 0 ? words[s].x : words[s].z, scales[step][s], 0, fragments[s][0]);
        unpacker.unpack(step == 0 ? words[s].y : words[s].w, scales[step][s], 1, fragments[s][1]);
      }
      body(step, fragments);
    }
  }

  // Blocks `first` to `end` of the tile's inputs, with mma.sync.
  template <Q4Codes kCodes>
  __device__ void multiply_by_warp(Sums& sums, int tokens, int first, int end) {
    const Unpacker<T, kCodes> unpacker(args_.op.weight.format, args_.layout);
    const int row = lane() / 16 * 8 + lane() % 8;
#pragma unroll 1
    for (int block = first; block < end; ++block) {
      if (block % 2 == 0) ring_.full().wait(ring_.at.parity);
      Fragment all[2][kWarpStrips][2];
      unpack_block(unpacker, block % 2, [&](int step, const Fragment(&fragments)[kWarpStrips][2]) {
        memcpy(all[step], fragments, sizeof(fragments));
      });
      const std::uint32_t x = ring_.x(block % 2) + row * kSliceBytes;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass > 0 && pass * kPassTokens >= tokens) break;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          std::uint32_t b[4];
          ptx::load_fragments(b, x + pass * kPassTokens * kSliceBytes +
                                     16 * ((2 * word + lane() / 8 % 2) ^ lane() % 8));
#pragma unroll
          for (int i = 0; i < 2 * kWarpStrips; ++i) {
            ptx::mma<T>(reinterpret_cast<float(&)[4]>(sums[i / 2][8 * pass + i % 2 * 4]),
                        all[word / 2][i / 2][word % 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
          }
        }
      }
      if (block % 2 == 0 && block + 1 < end) continue;
      __syncwarp();
      release(ring_.at.slot);
      ring_.advance();
    }
  }

  // The same with wgmma. A step is unpacked while the one before it is multiplied.
  template <Q4Codes kCodes, int kTokens>
  __device__ void multiply_by_group(Sums& totals, int first, int end) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const Unpacker<T, kCodes> unpacker(args_.op.weight.format, args_.layout);
    float sums[kWarpStrips][kTokens / 2] = {};
    int previous = -1;  // a buffer whose last step is still under way
#pragma unroll 1
    for (int block = first; block < end; ++block) {
      if (block % 2 == 0) {
        ring_.full().wait(ring_.at.parity);
        if (args_.box_tokens == 0) ptx::fence_async_proxy();
      }
      const std::uint64_t x = describe_slice(ring_.x(block % 2));
      unpack_block(unpacker, block % 2, [&](int step, Fragment(&fragments)[kWarpStrips][2]) {
#pragma unroll
        for (int i = 0; i < 8 * kWarpStrips; ++i) {
          asm volatile("" : "+r"(fragments[i / 8][i / 4 % 2][i % 4]));
        }
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int i = 0; i < 2 * kWarpStrips; ++i) {
          wgmma<T>(sums[i % 2], fragments[i % 2][i / 2], x + 2 * (2 * step + i / 2));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        linear::wait_for_slices<1>(sums[0]);
        if (step == 0 && previous >= 0) release(previous);
      });
      previous = -1;
      if (block % 2 == 0 && block + 1 < end) continue;
      previous = ring_.at.slot;
      ring_.advance();
    }
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      linear::wait_for_slices<0>(sums[s]);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) totals[s][i] = sums[s][i];
    }
    release(previous);
#endif
  }

  const TileArgs& args_;
  TileRing ring_;
  int warp_;
};

template <class T, class Form>
__device__ void run_block(const TileArgs& args) {
  extern __shared__ __align__(1024) std::byte tile_shared[];
  constexpr bool kMovesRegisters = Form::kWgmma && !Form::kHalfSm;
  const TileRing ring(args, tile_shared);
  if (threadIdx.x < args.buffers) {
    ring.barriers().full[threadIdx.x].init(TileLoader<Form>::arrivals(args));
    ring.barriers().empty[threadIdx.x].init(args.plan.warps);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (threadIdx.x == 0 && args.box_tokens > 0) linear::prefetch_map(args.x);
    linear::publish_barriers();
#endif
  }
  __syncthreads();
  if (!args.dense() && !args.op.routes_settled) wait_for_previous_kernel();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp >= kTileWarps) {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    TileLoader<Form>(args, ring).run(Tiles(args));
  } else {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    const Tiles tiles(args);
    wait_for_previous_kernel();
    if (warp < args.plan.warps) TileWarp<T, Form>(args, ring, warp).run(tiles);
  }
}

template <class T, class Form>
__global__ void __launch_bounds__(Form::kThreads, Form::kHalfSm ? 2 : 1)
    q4_tile_kernel(const __grid_constant__ TileArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<T, Form>(args);
#else
  if constexpr (!Form::kWgmma) run_block<T, Form>(args);
#endif
}

// Where blocks add up the tiles that they split.
class SplitSpace {
 public:
  explicit SplitSpace(CudaStream& stream) {
    Device& device = stream.device();
    const std::int64_t warps = std::int64_t{kTileWarps} * stream.gpu().sms;
    const int tokens = stream.gpu().wgmma ? WideForm::kMostTokens : PortableForm::kMostTokens;
    sums = device.allocate(2 * warps * kWarpStrips * kStripRows * tokens * 4, "4-bit GEMMs");
    arrivals = device.allocate(4 * warps, "4-bit GEMMs");
    const std::unique_ptr<Stream> own = device.make_stream();  // `stream` may be capturing
    own->fill(arrivals.data(), 0, arrivals.bytes());
    own->synchronize();
  }

  Buffer sums;
  Buffer arrivals;
};

}  // namespace

void run_tiles(const Q4ExpertGemm& op, const TilePlan& plan, CudaStream& stream) {
  const Layout layout(op.weight);
  const SplitSpace& space = stream.attachment<SplitSpace>();
  TileArgs args{.x = {},
                .op = op,
                .plan = plan,
                .layout = layout,
                .gate = linear::Gate::of(op.activation),
                .sum_factor = sum_factor(op.weight.format.codes, op.x.dtype),
                .box_tokens = 0,
                .col_tiles = ceil_div(layout.strips, plan.warps * kWarpStrips),
                .band = op.routes.rows == 0 ? 8 : 1,
                .buffers = 0,
                .partial_sums = space.sums.data<float4>(),
                .arrivals = space.arrivals.data<unsigned>()};
  if (plan.wgmma && !op.gather) {
    args.box_tokens = args.dense() ? plan.tokens : std::min(plan.tokens, 32);
    args.x = slice_map(op.x, args.box_tokens);
  }
  constexpr int kBarrierBytes = sizeof(TileBarriers);
  args.buffers =
      std::min((plan.shared_bytes - kBarrierBytes) / args.buffer_bytes(), kMostTileBuffers);
  const auto start = [&]<class T, class Form>(T, Form) {
    launch(q4_tile_kernel<T, Form>,
           {.blocks = dim3(plan.blocks),
            .threads = Form::kThreads,
            .shared = args.buffers * args.buffer_bytes() + kBarrierBytes,
            .pdl = true},
           stream, args);
  };
  with_half_type(op.x.dtype, Q4Gemm::kName, [&]<class T>(T) {
    if (!plan.wgmma) return start(T{}, PortableForm{});
    if (plan.tokens == NarrowForm::kMostTokens) return start(T{}, NarrowForm{});
    start(T{}, WideForm{});
  });
}

}  // namespace tokenmill::q4
