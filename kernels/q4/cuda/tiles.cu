// The GEMM for any number of rows, dense or grouped. The weight takes the tensor cores' left side,
// because that may come from registers, where it is unpacked. A resident block per SM has up to 8
// warps that multiply two strips each, and others that fill a ring with chunks and with x.

#include <algorithm>

#include "kernels/q4/cuda/chunk_product.cuh"
#include "kernels/q4/cuda/sm90/wgmma.cuh"
#include "kernels/q4/cuda/tile_loader.cuh"
#include "kernels/q4/cuda/tile_output.cuh"

namespace tokenmill::q4 {
namespace {

// A lane's words of one block of each of its warp's strips.
template <class T, Q4Codes kCodes>
class BlockWords {
 public:
  __device__ explicit BlockWords(const LanePlaces& places) : unpacker_(places) {}

  __device__ void fetch(std::uint32_t first_chunk, int chunk_bytes, int block) {
    block_ = block;
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      chunks_[s] = first_chunk + s * chunk_bytes;
      words_[s] = unpacker_.block(chunks_[s], block);
    }
  }

  // The words from `first` on, which calls must take in order.
  template <int kWords>
  __device__ void unpack(int first, Fragment (&fragments)[kWords][kWarpStrips]) {
#pragma unroll
    for (int i = 0; i < kWords * kWarpStrips; ++i) {
      const int word = first + i / kWarpStrips;
      const int s = i % kWarpStrips;
      if (word % 2 == 0) scales_[s] = unpacker_.scales(chunks_[s], 2 * block_ + word / 2);
      const std::uint32_t four[4] = {words_[s].x, words_[s].y, words_[s].z, words_[s].w};
      unpacker_.unpack(four[word], scales_[s], word % 2, fragments[word - first][s]);
    }
  }

 private:
  Unpacker<T, kCodes> unpacker_;
  int block_;
  std::uint32_t chunks_[kWarpStrips];
  uint4 words_[kWarpStrips];
  typename Unpacker<T, kCodes>::Scales scales_[kWarpStrips];
};

template <class T, class Form>
class TileWarp {
  template <int kTokens>
  using Sums = float[kWarpStrips][kTokens / 2];

 public:
  __device__ TileWarp(const TileArgs& args, int warp)
      : args_(args), ring_(args), places_(args.op.weight.format, args.layout), warp_(warp) {}

  __device__ void run(const Tiles& tiles) {
    const Schedule& schedule = tiles.schedule();
#pragma unroll 1
    for (int index = 0; index < uniform(schedule.pieces()); ++index) {
      const Schedule::Piece piece = schedule.piece(index);
      const Tile tile = tiles.at(args_, piece.tile);
      const int tokens = uniform(tile.tokens);
      if (tokens == 0) continue;
      if (!Form::kWgmma || tokens > 64) {
        run_piece<Form::kMostTokens>(schedule, piece, tile);
      } else if constexpr (Form::kWgmma) {
        tokens > 32 ? run_piece<64>(schedule, piece, tile) : run_piece<32>(schedule, piece, tile);
      }
    }
#pragma unroll 1
    for (int index = 0; index < schedule.split_pieces(); ++index) {
      const Schedule::Piece piece = schedule.piece(index);
      if (schedule.is_whole(piece)) continue;
      const Tile tile = tiles.at(args_, piece.tile);
      if (is_idle(tile)) continue;
      const TileOutput<T> output(args_, tile, warp_);
      SplitTile(args_, schedule.sharers(piece), tile, warp_)
          .template add_up<Form::kFew ? 7 : 3>(
              [&](PassSums& own, int pass) { output.finish(own, pass); });
    }
  }

 private:
  template <int kTokens>
  __device__ void run_piece(const Schedule& schedule, const Schedule::Piece& piece,
                            const Tile& tile) {
    if (is_idle(tile)) return pass_over(piece);
    TileOutput<T>::prefetch(args_, tile, warp_);
    const int first = uniform(2 * piece.first);
    const int end = uniform(min(2 * piece.end, args_.layout.blocks));
    Sums<kTokens> sums = {};
    if constexpr (Form::kFew) {
      multiply_few(sums, uniform(piece.end - piece.first));
    } else {
      with_codes(args_.op.weight.format.codes, [&]<Q4Codes kCodes>() {
        if constexpr (Form::kWgmma) {
          multiply_by_group<kCodes, kTokens>(sums, first, end);
        } else {
          multiply_by_warp<kCodes, kTokens>(sums, uniform(tile.tokens), first, end);
        }
      });
    }
    if (uniform(schedule.is_whole(piece))) {
      const TileOutput<T> output(args_, tile, warp_);
      for_each_pass<kTokens>(sums, tile,
                             [&](PassSums& own, int pass) { output.finish(own, pass); });
    } else {
      const SplitTile split(args_, schedule.sharers(piece), tile, warp_);
      for_each_pass<kTokens>(sums, tile, [&](PassSums& own, int pass) { split.put(own, pass); });
      split.publish();
    }
  }

  // The body is long, so the loop stays rolled, and only the choice of registers is spelled out.
  template <int kTokens, class Body>
  __device__ static void for_each_pass(const Sums<kTokens>& sums, const Tile& tile,
                                       const Body& body) {
#pragma unroll 1
    for (int pass = 0; pass * kPassTokens < min(kTokens, tile.tokens); ++pass) {
      PassSums own;
      copy_pass<0, kTokens / kPassTokens>(own, sums, pass);
      body(own, pass);
    }
  }

  template <int kFirst, int kCount, class AllSums>
  __device__ static void copy_pass(PassSums& own, const AllSums& sums, int pass) {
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

  __device__ static void release(const BarrierAt& empty) {
    if (lane() == 0) empty.arrive();
  }
  __device__ std::uint32_t own_chunks() const {
    return ring_.weights() + warp_ * kWarpStrips * args_.layout.chunk_bytes;
  }

  // A warpgroup past the weight's last strip leaves the tensor cores to the other.
  __device__ bool is_idle(const Tile& tile) const {
    return uniform(tile.strip + warp_ / 4 * 4 * kWarpStrips) >= args_.layout.strips;
  }
  __device__ void pass_over(const Schedule::Piece& piece) {
#pragma unroll 1
    for (int left = uniform(piece.end - piece.first); left > 0; --left, ring_.advance()) {
      ring_.full().wait(ring_.at.parity);
      __syncwarp();
      release(ring_.empty());
    }
  }

  __device__ void multiply_few(Sums<kPassTokens>& sums, int chunks) {
    const int place = fragment_place();
    with_groups(args_.op.weight.format, [&]<Q4Codes kCodes, bool kOneGroup>() {
#pragma unroll 1
      do {
        const std::uint32_t x = ring_.x(0) + place;
        ring_.full().wait(ring_.at.parity);
        add_sliced_chunk<T, kCodes, kOneGroup>(sums, places_, own_chunks(),
                                               args_.layout.chunk_bytes, x);
        __syncwarp();
        release(ring_.empty());
        ring_.advance();
      } while (--chunks > 0);
    });
  }

  // Blocks `first` to `end` of the tile's inputs, with mma.sync.
  template <Q4Codes kCodes, int kTokens>
  __device__ void multiply_by_warp(Sums<kTokens>& sums, int tokens, int first, int end) {
    BlockWords<T, kCodes> words(places_);
    const int place = fragment_place();
#pragma unroll 1
    for (int block = first; block < end; ++block) {
      if ((block & 1) == 0) ring_.full().wait(ring_.at.parity);
      const std::uint32_t x = ring_.x(block & 1) + place;
      Fragment fragments[4][kWarpStrips];
      words.fetch(own_chunks(), args_.layout.chunk_bytes, block & 1);
      words.unpack(0, fragments);
#pragma unroll
      for (int pass = 0; pass < kTokens / kPassTokens; ++pass) {
        if (pass > 0 && pass * kPassTokens >= tokens) break;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          Fragment b;
          ptx::load_fragments(b, (x ^ word * 32) + pass * kPassTokens * kSliceBytes);
#pragma unroll
          for (int i = 0; i < 2 * kWarpStrips; ++i) {
            ptx::mma<T>(reinterpret_cast<float(&)[4]>(sums[i / 2][8 * pass + i % 2 * 4]),
                        fragments[word][i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
          }
        }
      }
      if ((block & 1) == 0 && block + 1 < end) continue;
      __syncwarp();
      release(ring_.empty());
      ring_.advance();
    }
  }

  // The same with wgmma. A step is unpacked while the one before it is multiplied.
  template <Q4Codes kCodes, int kTokens>
  __device__ void multiply_by_group(Sums<kTokens>& sums, int first, int end) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr int kWords = kTokens == kMostTileTokens ? 1 : 2;  // as registers allow
    BlockWords<T, kCodes> words(places_);
    Fragment fragments[2][kWords][kWarpStrips];
    const auto start_block = [&](int block) {
      if ((block & 1) == 0) {
        ring_.full().wait(ring_.at.parity);
        if (args_.op.gather) ptx::fence_async_proxy();
      }
      words.fetch(own_chunks(), args_.layout.chunk_bytes, block & 1);
      words.unpack(0, fragments[0]);
    };
    int block = first;
    start_block(block);
    // ptxas serialises wgmma if the loop might have no rounds, or if any is under way between them.
#pragma unroll 1
    do {
      const std::uint32_t x = ring_.x(block & 1);
#pragma unroll
      for (int word = 0; word < 4; word += kWords) {
        auto& own = fragments[word / kWords % 2];
        if (word > 0) words.unpack(word, own);
#pragma unroll
        for (int i = 0; i < 4 * kWords * kWarpStrips; ++i)
          asm volatile("" : "+r"(own[i / 8][i / 4 % 2][i % 4]));
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int i = 0; i < kWords * kWarpStrips; ++i) {
          wgmma<T>(sums[i % 2], own[i / 2][i % 2], describe_slice(x, word + i / 2));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        if (word > 0) linear::wait_for_slices<1>(sums[0]);
      }
      const BarrierAt empty = ring_.empty();
      const bool ends_buffer = (++block & 1) == 0 || block == end;
      if (ends_buffer) ring_.advance();
      if (block < end) start_block(block);
      linear::wait_for_slices<0>(sums[0]);
      if (ends_buffer) release(empty);
    } while (block < end);
    linear::wait_for_slices<0>(sums[1]);
#endif
  }

  const TileArgs& args_;
  TileRing ring_;
  LanePlaces places_;
  int warp_;
};

template <class T, class Form>
__device__ void run_block(const TileArgs& args) {
  TileShared& shared = tile_shared(args);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < args.buffers) {
    shared.full[threadIdx.x].init(TileLoader<Form>::arrivals(args));
    shared.empty[threadIdx.x].init(args.plan.warps);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (Form::kTma && threadIdx.x == 0) linear::prefetch_map(args.weight);
    if (Form::kTma && threadIdx.x == 1)
      linear::prefetch_map(Form::kWgmma && args.plan.tokens < kMostTileTokens ? args.short_x
                                                                              : args.x);
    linear::publish_barriers();
#endif
  }
  if (warp == 1) {
    if (!args.dense() && !args.op.routes_settled) wait_for_previous_kernel();
    const Tiles tiles(args);
    if (lane() == 0) shared.tiles = tiles;
  }
  __syncthreads();
  if (warp >= kTileWarps) {
    if constexpr (Form::kWgmma) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    TileLoader<Form>(args).run(shared.tiles);
  } else {
    if constexpr (Form::kWgmma) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    TileWarp<T, Form> consumer(args, warp);
    wait_for_previous_kernel();
    if (warp < args.plan.warps) consumer.run(shared.tiles);
  }
}

template <class T, class Form>
__global__ void __launch_bounds__(Form::kThreads, 1)
    q4_tile_kernel(const __grid_constant__ TileArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<T, Form>(args);
#else
  if constexpr (!Form::kTma) run_block<T, Form>(args);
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
  constexpr int kFixedBytes = sizeof(TileShared);
  const int slice_bytes = plan.tokens * kSliceBytes;
  const int weight_bytes = plan.warps * kWarpStrips * layout.chunk_bytes;
  const int buffer_bytes = 2 * slice_bytes + weight_bytes;
  const int buffers = std::min((plan.shared_bytes - kFixedBytes) / buffer_bytes, kMostTileBuffers);
  const Routes& routes = op.routes;
  const bool read_once =
      routes.rows == 0 ? op.out.rows <= plan.tokens : routes.pairs() <= 96 * routes.experts;
  TileArgs args{.weight = {},
                .x = {},
                .short_x = {},
                .op = op,
                .plan = plan,
                .layout = layout,
                .gate = linear::Gate::of(op.activation),
                .sum_factor = sum_factor(op.weight.format.codes, op.x.dtype),
                .weight_policy = read_once ? kEvictFirst : kEvictNormal,
                .x_stride = static_cast<unsigned>(2 * op.x.stride),
                .tile_tokens = op.routes.rows == 0 ? plan.tokens
                                                   : std::min(plan.tokens, op.routes.tile_rows()),
                .col_tiles = ceil_div(layout.strips, plan.warps * kWarpStrips),
                .band = op.routes.rows == 0 ? 8 : 1,
                .slice_bytes = slice_bytes,
                .weight_bytes = weight_bytes,
                .buffers = buffers,
                .weights_at = 2 * buffers * slice_bytes,
                .ring_bytes = buffers * buffer_bytes,
                .partial_sums = space.sums.data<float4>(),
                .arrivals = space.arrivals.data<unsigned>()};
  if (plan.hopper) {
    args.weight = chunk_map(op.weight, plan.warps * kWarpStrips);
    args.x = slice_map(op.x, plan.tokens);
    args.short_x = slice_map(op.x, kShortBox);
  }
  const auto start = [&]<class T, class Form>(T, Form) {
    launch(q4_tile_kernel<T, Form>,
           {.blocks = dim3(plan.blocks),
            .threads = Form::kThreads,
            .shared = args.ring_bytes + kFixedBytes,
            .pdl = true},
           stream, args);
  };
  with_half_type(op.x.dtype, Q4Gemm::kName, [&]<class T>(T) {
    if (!plan.hopper) return start(T{}, PortableForm{});
    if (plan.tokens == NarrowForm::kMostTokens) return start(T{}, NarrowForm{});
    start(T{}, WideForm{});
  });
}

}  // namespace tokenmill::q4
