// The dense GEMM for up to 16 rows on Hopper. It multiplies as the tiled kernel does, but lasts so
// briefly that the instructions before its first load and after its last product count: a warp
// alone takes a microsecond for 400. So blocks take equal runs of the tiles' chunks, as in
// stream-K, and a run needs two divisions to start and one round trip to L2 to end.

#include <algorithm>

#include "kernels/pointwise/cuda/gate.cuh"
#include "kernels/q4/cuda/chunk_product.cuh"
#include "kernels/q4/cuda/kernels.h"
#include "kernels/q4/cuda/sm90/chunk_load.cuh"

namespace tokenmill::q4 {
namespace {

constexpr int kSkinnyWarps = 4;  // that multiply
constexpr int kSkinnyThreads = 32 * kSkinnyWarps + 32;
constexpr int kSkinnyStrips = 2;  // of a warp
constexpr int kTileStrips = kSkinnyWarps * kSkinnyStrips;
// With room for a third block, those of a kernel get placed unevenly. A deeper ring is slower.
constexpr int kSkinnyBlocksPerSm = 2;
constexpr int kSkinnySharedBytes = 80 * 1024;
constexpr int kMostSkinnyBuffers = 6;
constexpr int kSkinnySliceBytes = kMaxSkinnyRows * kSliceBytes;
constexpr int kSkinnyBarrierBytes = 2 * kMostSkinnyBuffers * sizeof(ptx::Barrier);
// A fragment is the result of one mma, and fragment 2 * s + j of a warp has its strip s and tokens
// 8 * j on. A lane's x and y are of its row in the first half and two tokens, z and w in the
// second.
constexpr int kWarpFragments = 2 * kSkinnyStrips;
constexpr int kTileFragments = kSkinnyWarps * kWarpFragments;

struct SkinnyArgs {
  CUtensorMap weight;  // a box is a chunk of a tile's strips
  CUtensorMap x;
  Layout layout;
  unsigned units;  // the chunks of all tiles
  // Shared memory has all buffers' x as two swizzled slices, then their weights, then the barriers.
  int buffers;
  int weight_bytes;
  int weights_at;
  int barriers_at;
  Q4Gemm op;
  linear::Gate gate;
  float sum_factor;
  // [blocks, 2, fragments, 32 lanes]. A block's second place is for a piece that starts its tile.
  // Between kernels all bits are set, which is a NaN that no arithmetic gives.
  float4* partial_sums;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A block's units, and its place in them and in the ring.
class SkinnyRun {
 public:
  __device__ SkinnyRun(const SkinnyArgs& args, std::uint32_t memory)
      : args_(args), memory_(memory) {
    const unsigned begin = start_of(args, blockIdx.x);
    left = start_of(args, blockIdx.x + 1) - begin;
    tile = begin / args.layout.chunks;
    chunk = begin - tile * args.layout.chunks;
  }

  __device__ static unsigned start_of(const SkinnyArgs& args, unsigned block) {
    return block * args.units / gridDim.x;
  }

  __device__ BarrierAt full() const { return {memory_ + args_.barriers_at + 8 * at.slot}; }
  __device__ BarrierAt empty() const { return {full().at + 8 * kMostSkinnyBuffers}; }
  __device__ std::uint32_t x() const { return memory_ + 2 * kSkinnySliceBytes * at.slot; }
  __device__ std::uint32_t weights() const {
    return memory_ + args_.weights_at + at.slot * args_.weight_bytes;
  }

  __device__ void load_weights() const {
    full().arrive_expecting(args_.weight_bytes + 2 * kSkinnySliceBytes);
    ChunkBox{args_.weight, chunk * args_.layout.chunk_bytes, tile * kTileStrips, 0}.load(
        weights(), full(), kEvictFirst);
  }
  __device__ void load_x() const {
    linear::Box{args_.x, 2 * chunk, 0}.load(x(), {full().at});
    linear::Box{args_.x, 2 * chunk + 1, 0}.load(x() + kSkinnySliceBytes, {full().at});
  }
  __device__ void advance() {
    --left;
    at.advance(args_.buffers);
    if (++chunk < args_.layout.chunks) return;
    chunk = 0;
    ++tile;
  }

  int left;
  int tile;
  int chunk;
  ptx::RingCursor at;

 private:
  const SkinnyArgs& args_;
  std::uint32_t memory_;
};

// For one thread. The first weights are on their way before the kernel ahead has ended.
__device__ void fill_skinny_ring(const SkinnyArgs& args, SkinnyRun run) {
#pragma unroll 1
  for (SkinnyRun early = run; early.left > max(run.left - args.buffers, 0); early.advance()) {
    early.load_weights();
  }
  linear::prefetch_map(args.x);
  wait_for_previous_kernel();
  release_next_kernel();
#pragma unroll 1
  for (int ahead = args.buffers; run.left > 0; run.advance()) {
    if (--ahead < 0) {
      run.empty().wait(run.at.parity ^ 1);
      run.load_weights();
    }
    run.load_x();
  }
}

// The epilogue of fragments `first`, `first + step` and so on of a tile, as far as a warp has sums.
template <class T>
class SkinnyOutput {
 public:
  __device__ SkinnyOutput(const SkinnyArgs& args, int tile, int first, int step)
      : args_(args), strip_(tile * kTileStrips), first_(first), step_(step) {}

  __device__ int fragment(int n) const { return first_ + n * step_; }
  __device__ bool has(int n) const {
    return fragment(n) < kTileFragments && fragment(n) % 2 * 8 < rows();
  }

  template <int kCount>
  __device__ void store(const float4 (&sums)[kCount]) const {
    const Q4Gemm& op = args_.op;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int strip = strip_ + fragment(n) / 2;
      const int token = fragment(n) % 2 * 8 + lane() % 4 * 2;
      if (!has(n) || strip >= args_.layout.strips || token >= rows()) continue;
      const int col = strip * kHalfRows + lane() / 4;
      const int other = col + args_.layout.half();
      const float2 first = with_terms({sums[n].x, sums[n].y}, col);
      const float2 second = with_terms({sums[n].z, sums[n].w}, other);
      if (op.epilogue == Epilogue::kGlu) {
        const float2 gate = linear::widen_pair<T>(ptx::pack<T>(first.x, first.y));
        const float2 up = linear::widen_pair<T>(ptx::pack<T>(second.x, second.y));
        put({args_.gate(gate.x, up.x), args_.gate(gate.y, up.y)}, token, col);
      } else {
        put(first, token, col);
        put(second, token, other);
      }
    }
  }

 private:
  __device__ int rows() const { return static_cast<int>(args_.op.out.rows); }

  __device__ float2 with_terms(float2 sums, int col) const {
    const Q4Gemm& op = args_.op;
    const int output = min(col, static_cast<int>(op.weight.outputs) - 1);
    float scale = args_.sum_factor;
    float bias = 0;
    if (op.weight.output_scales != nullptr) scale *= __ldg(op.weight.output_scales + output);
    if (op.bias.data != nullptr) bias = __ldg(static_cast<const T*>(op.bias.data) + output);
    return {fmaf(sums.x, scale, bias), fmaf(sums.y, scale, bias)};
  }

  // Of `token` and the next.
  __device__ void put(float2 values, int token, int col) const {
    const Matrix& out = args_.op.out;
    if (col >= static_cast<int>(out.cols)) return;
    const auto stride = static_cast<int>(out.stride);
    const int index = token * stride + col;
    const bool both = token + 1 < rows();
    if (out.dtype == DType::kF32) {
      static_cast<float*>(out.data)[index] = values.x;
      if (both) static_cast<float*>(out.data)[index + stride] = values.y;
      return;
    }
    T* const to = static_cast<T*>(out.data) + index;
    if (args_.op.epilogue == Epilogue::kAdd) {
      add(to, values.x);
      if (both) add(to + stride, values.y);
    } else {
      *to = static_cast<T>(values.x);
      if (both) to[stride] = static_cast<T>(values.y);
    }
  }

  // It need not wait for the old value. The word's other half gets -0, which changes nothing.
  __device__ static void add(T* to, float value) {
    const auto address = reinterpret_cast<std::uintptr_t>(to);
    const std::uint32_t pair = ptx::pack<T>(value, -0.0F);
    const std::uint32_t word = __funnelshift_l(pair, pair, 8 * address);
    if constexpr (std::is_same_v<T, __half>) {
      asm volatile("red.global.add.noftz.f16x2 [%0], %1;" ::"l"(address & ~3ULL), "r"(word));
    } else {
      asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(address & ~3ULL), "r"(word));
    }
  }

  const SkinnyArgs& args_;
  int strip_;  // the tile's first
  int first_;
  int step_;
};

// The blocks that share the tile in which this block's run ends. Those whose runs end in it too,
// which are all or all but the last, add up its sums, in the order of the inputs.
class SkinnySharers {
 public:
  __device__ SkinnySharers(const SkinnyArgs& args, const SkinnyRun& run) : args_(args) {
    const int chunks = args.layout.chunks;
    const auto block_of = [&](unsigned unit) { return ((unit + 1) * gridDim.x - 1) / args.units; };
    const unsigned tile = run.tile + (run.chunk + run.left - 1U) / chunks;
    const unsigned end = (tile + 1) * chunks;
    const unsigned first = block_of(end - chunks);
    const unsigned last = block_of(end - 1);
    first_ = pinned(first);
    count_ = pinned(last - first + 1);
    finishers_ = pinned(last - first + (SkinnyRun::start_of(args, last + 1) == end ? 1 : 0));
  }

  // Of fragment 0.
  __device__ static float4* place(const SkinnyArgs& args, int block, bool starts_tile) {
    return args.partial_sums + ((2 * block + (starts_tile ? 1 : 0)) * kTileFragments * 32 + lane());
  }
  __device__ static void store(float4* to, const float4& sums) {
    asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(sums.x),
                 "f"(sums.y), "f"(sums.z), "f"(sums.w)
                 : "memory");
  }

  template <class T>
  __device__ void add_up(int tile, int warp) const {
    const SkinnyOutput<T> output(args_, tile, warp * finishers_ + blockIdx.x - first_,
                                 kSkinnyWarps * finishers_);
    if (count_ > 4) return add_up<1, 8>(output);
    count_ > 2 ? add_up<2, 4>(output) : add_up<4, 2>(output);
  }

 private:
  static constexpr unsigned kAbsent = ~0U;

  // It reads the sums until all are there, so no writer needs a fence or a flag.
  template <int kFragments, int kAtOnce, class Output>
  __device__ void add_up(const Output& output) const {
    float4 sums[kFragments] = {};
    int done = 0;
#pragma unroll 1
    do {
      const auto for_each = [&](const auto& body) {
#pragma unroll
        for (int i = 0; i < kFragments * kAtOnce; ++i) {
          const int n = i / kAtOnce;
          const int sharer = done + i % kAtOnce;
          float4* const at = place(args_, first_ + sharer, sharer == 0) + 32 * output.fragment(n);
          if (output.has(n) && sharer < count_) body(i, at);
        }
      };
      float4 parts[kFragments * kAtOnce] = {};
      for (unsigned most = kAbsent; most == kAbsent;) {
        for_each([&](int i, const float4* from) {
          asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                       : "=f"(parts[i].x), "=f"(parts[i].y), "=f"(parts[i].z), "=f"(parts[i].w)
                       : "l"(from)
                       : "memory");
        });
        most = 0;
#pragma unroll
        for (const float4& part : parts) {
          const uint4& bits = reinterpret_cast<const uint4&>(part);
          most = max(most, max(max(bits.x, bits.y), max(bits.z, bits.w)));
        }
      }
#pragma unroll
      for (int i = 0; i < kFragments * kAtOnce; ++i) {
        float4& sum = sums[i / kAtOnce];
        sum = {sum.x + parts[i].x, sum.y + parts[i].y, sum.z + parts[i].z, sum.w + parts[i].w};
      }
      const float absent = __uint_as_float(kAbsent);
      for_each([&](int, float4* to) { store(to, {absent, absent, absent, absent}); });
      done += kAtOnce;
    } while (kFragments == 1 && done < count_);
    output.store(sums);
  }

  const SkinnyArgs& args_;
  int first_;
  int count_;
  int finishers_;
};

template <class T>
__device__ void multiply_skinny_run(const SkinnyArgs& args, SkinnyRun run, int warp) {
  const Layout& layout = args.layout;
  const SkinnySharers sharers(args, run);
  const LanePlaces places(args.op.weight.format, layout);
  const int x_place = fragment_place();
  const int own_chunks = warp * kSkinnyStrips * layout.chunk_bytes;
  wait_for_previous_kernel();
#pragma unroll 1
  for (; run.left > 0; run.chunk = 0, ++run.tile) {
    const int chunks = min(run.left, layout.chunks - run.chunk);
    run.left -= chunks;
    float sums[kSkinnyStrips][8] = {};
    with_groups(args.op.weight.format, [&]<Q4Codes kCodes, bool kOneGroup>() {
      int left = chunks;
#pragma unroll 1
      do {
        run.full().wait(run.at.parity);
        add_sliced_chunk<T, kCodes, kOneGroup>(sums, places, run.weights() + own_chunks,
                                               layout.chunk_bytes, run.x() + x_place);
        __syncwarp();
        if (lane() == 0) run.empty().arrive();
        run.at.advance(args.buffers);
      } while (--left > 0);
    });
    float4 fragments[kWarpFragments];
#pragma unroll
    for (int n = 0; n < kWarpFragments; ++n) {
      const float* four = &sums[n / 2][n % 2 * 4];
      fragments[n] = {four[0], four[1], four[2], four[3]};
    }
    const SkinnyOutput<T> own(args, run.tile, warp * kWarpFragments, 1);
    if (chunks == layout.chunks) {
      own.store(fragments);
    } else {
      float4* const to = SkinnySharers::place(args, blockIdx.x, run.chunk == 0);
#pragma unroll
      for (int n = 0; n < kWarpFragments; ++n) {
        if (own.has(n)) SkinnySharers::store(to + 32 * own.fragment(n), fragments[n]);
      }
      if (run.left == 0) sharers.add_up<T>(run.tile, warp);
    }
  }
}

#endif

// The warp after those that multiply fills the ring.
template <class T>
__global__ void __launch_bounds__(kSkinnyThreads, kSkinnyBlocksPerSm)
    q4_skinny_kernel(const __grid_constant__ SkinnyArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte skinny_memory[];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const std::uint32_t memory = ptx::shared_address(skinny_memory);
  if (warp == kSkinnyWarps) {
    linear::prefetch_map(args.weight);
    if (lane() < 2 * kMostSkinnyBuffers) {
      BarrierAt{memory + args.barriers_at + 8 * lane()}.init(
          lane() < kMostSkinnyBuffers ? 1 : kSkinnyWarps);
    }
    linear::publish_barriers();
    __syncwarp();
    ptx::pass(1, kSkinnyThreads);
    const SkinnyRun run(args, memory);
    if (elected()) fill_skinny_ring(args, run);
  } else {
    ptx::meet(1, kSkinnyThreads);
    multiply_skinny_run<T>(args, SkinnyRun(args, memory), warp);
  }
#endif
}

struct SkinnySpace {
  explicit SkinnySpace(CudaStream& stream)
      : partial_sums(stream.device().allocate(
            2 * kSkinnyBlocksPerSm * stream.gpu().sms * kTileFragments * 32 * sizeof(float4),
            "4-bit GEMMs")) {
    const std::unique_ptr<Stream> own = stream.device().make_stream();  // `stream` may be capturing
    own->fill(partial_sums.data(), 255, partial_sums.bytes());
    own->synchronize();
  }

  Buffer partial_sums;
};

// They wait for each other, so all must be resident. With as many for each tile, none has two
// pieces.
int count_skinny_blocks(int tiles, int chunks, int sms) {
  const int most = std::min(kSkinnyBlocksPerSm * sms, tiles * std::clamp(chunks / 2, 1, 16));
  const int even = most / tiles * tiles;
  return 8 * even >= 7 * most ? even : most;
}

}  // namespace

void run_skinny(const Q4Gemm& op, CudaStream& stream) {
  const Layout layout(op.weight);
  const int weight_bytes = kTileStrips * layout.chunk_bytes;
  const int buffer_bytes = 2 * kSkinnySliceBytes + weight_bytes;
  const int buffers =
      std::min((kSkinnySharedBytes - kSkinnyBarrierBytes) / buffer_bytes, kMostSkinnyBuffers);
  const int tiles = ceil_div(layout.strips, kTileStrips);
  const SkinnyArgs args{
      .weight = chunk_map(op.weight, kTileStrips),
      .x = slice_map(op.x.values, kMaxSkinnyRows),
      .layout = layout,
      .units = static_cast<unsigned>(tiles * layout.chunks),
      .buffers = buffers,
      .weight_bytes = weight_bytes,
      .weights_at = buffers * 2 * kSkinnySliceBytes,
      .barriers_at = buffers * buffer_bytes,
      .op = op,
      .gate = linear::Gate::of(op.activation),
      .sum_factor = sum_factor(op.weight.format.codes, op.x.values.dtype),
      .partial_sums = stream.attachment<SkinnySpace>().partial_sums.data<float4>(),
  };
  with_half_type(op.x.values.dtype, Q4Gemm::kName, [&]<class T>(T) {
    launch(q4_skinny_kernel<T>,
           {.blocks = dim3(count_skinny_blocks(tiles, layout.chunks, stream.gpu().sms)),
            .threads = kSkinnyThreads,
            .shared = kSkinnySharedBytes,
            .pdl = true},
           stream, args);
  });
}

}  // namespace tokenmill::q4
