#include "kernels/gemm/cuda/sm90/gemv.cuh"

#include "kernels/gemm/cuda/sm90/few_row_rope.cuh"
#include "kernels/gemm/cuda/sm90/gemv_input.cuh"

namespace tokenmill {
namespace gemv {
namespace {

// A tile's halves are 16 rows in a row, gate rows and their up rows, or rows of a head's first half
// and their partners. The last tile steps back to end with the weight.
struct DenseWork {
  int tiles;
  int spacing;    // from tile to tile
  int last_row;   // that a tile may start with
  int half_head;  // under RoPE

  TM_PORTABLE int first_row(int tile) const {
    const int row = tile * spacing;
    return half_head > 0 ? 2 * row - row % half_head : (row < last_row ? row : last_row);
  }
};

struct DenseArgs {
  Gemv op;
  Weight weight;
  DenseWork work;
  Layout layout;
  int pause;  // cycles; see `pause_while`
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ void load_tiles(const DenseArgs& args, Ring& ring, std::uint32_t shared) {
  HalfLoader loader(args.weight, args.layout, ring, shared);
  const auto pause = [&] { linear::pause_while(ring.waiting, args.pause); };
  if (lane() != 0) return;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < args.work.tiles; tile += gridDim.x) {
    loader.load(args.work.first_row(tile), pause);
  }
}

#endif

template <class T, class Stored, bool kRotates>
__global__ void __launch_bounds__(kThreads, 2) gemv_kernel(const __grid_constant__ DenseArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte gemv_shared[];
  __shared__ Ring ring;
  const std::uint32_t shared = ptx::shared_address(gemv_shared);
  const Gemv& op = args.op;
  const DenseWork work{held(args.work.tiles), held(args.work.spacing), held(args.work.last_row),
                       kRotates ? held(args.work.half_head) : 0};
  init_ring(ring, args.weight);
  __syncthreads();
  if (!op.settles) release_next_kernel();
  if (threadIdx.x >= kConsumers) return load_tiles(args, ring, shared);
  if (blockIdx.x >= work.tiles) return wait_for_previous_kernel();
  const int token = warp();
  const bool finishes = held(args.layout.tokens) > token;
  linear::RopeColumns rope;
  if (kRotates && finishes && lane() < 2) rope.find_line(op.rope, token);
  TileConsumer<Stored> consumer(args.weight, args.layout, ring, shared);
  const std::uint32_t x = InputRows<T, Stored>::own_row(args.layout, shared);
  const bool gated = work.spacing == kHalfRows;
  [[maybe_unused]] const linear::Gate gate = kRotates ? linear::Gate{} : held_gate(op.activation);
  const auto out_type = static_cast<DType>(held(static_cast<int>(op.out.values.dtype)));
  const T* biases = held_row<T>(op.bias, 0, finishes);
  const T* sums =
      held_row<T>(op.out.values, token, !kRotates && finishes && op.epilogue == Epilogue::kAdd);
  void* out = held_row<void>(op.out.values, token, true);
  const float out_scale = linear::row_scale(op.out, 0);
  const int own_col = held(lane() / kHalfRows % 2 * args.weight.gap + lane() % kHalfRows);
  const InputRows<T, Stored> input(op.x, args.layout, shared);
  wait_for_previous_kernel();
  release_next_kernel();
  ring.waiting = 0;
  input.load();

#pragma unroll 1
  for (int tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
    // Whatever the end needs from memory is asked for first.
    const int first = work.first_row(tile);
    const int col = first + own_col;
    const Pending bias(biases, col);
    const Pending earlier(sums, col);
    if (kRotates) rope.load_angles(op.rope, first + 4 * lane());
    consumer.add(x);
    float sum = consumer.finish();
    if (!finishes) continue;
    sum += bias.value();
    if constexpr (kRotates) {
      float low[4];
      float high[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        low[i] = __shfl_sync(kAllLanes, sum, 4 * lane() + i);
        high[i] = __shfl_sync(kAllLanes, sum, 4 * lane() + i + kHalfRows);
      }
      rope.finish(op.rope, low, high);
    } else {
      sum = gated ? gate(sum, __shfl_down_sync(kAllLanes, sum, kHalfRows)) : sum + earlier.value();
      if (lane() >= work.spacing || col < tile * work.spacing) continue;
      if (out_type == DType::kF32) {
        static_cast<float*>(out)[col] = sum;
      } else if (out_type == DType::kFp8) {
        static_cast<std::uint8_t*>(out)[col] = ptx::pack<Fp8>(sum * inverse_scale(out_scale), 0);
      } else {
        static_cast<T*>(out)[col] = static_cast<T>(sum);
      }
    }
  }
#endif
}

}  // namespace
}  // namespace gemv

bool has_gemv_cuda(const CudaStream& stream) {
  return stream.gpu().wgmma && !stream.deterministic();
}

void run_cuda(const Gemv& op, CudaStream& stream) {
  using namespace gemv;
  validate(op);
  require(stream.gpu().wgmma, "gemv needs wgmma");
  const bool rotates = op.rope.qkv.present();
  const bool gated = op.epilogue == Epilogue::kGlu;
  const auto cols = static_cast<int>(op.out.values.cols);
  const int half_head = rotates ? op.rope.shape.head_dim / 2 : 0;
  const int spacing = rotates || gated ? kHalfRows : kTileRows;
  const Weight weight(op.weight, rotates ? half_head : (gated ? cols : kHalfRows));
  const Matrix& x = op.x.values;
  const Layout layout(weight, x.rows, x.rows, x.cols);
  // A block on every SM, even with no tile, keeps two of the next kernel's from sharing one.
  const int blocks = stream.gpu().sms;
  // In cycles, of which memory needs 1,200 to fill a buffer on every SM. They are for attention's
  // output, slower if the rings cannot hold it, and for the large MLP behind that.
  const std::int64_t bytes = op.weight.values.bytes();
  int pause =
      bytes <= std::int64_t{blocks} * layout.sums_at ? 1200 : (bytes <= 20 << 20 ? 1800 : 0);
  if (op.x.norm.present()) pause = gated && bytes > 32 << 20 ? 1000 : 0;
  const DenseArgs args{
      op,
      weight,
      {ceil_div(cols, gated ? kHalfRows : kTileRows), spacing, cols - spacing, half_head},
      layout,
      pause};
  with_types(x.dtype, op.weight.values.dtype, [&]<class T, class Stored>(T, Stored) {
    launch(rotates ? gemv_kernel<T, Stored, true> : gemv_kernel<T, Stored, false>,
           {.blocks = dim3(blocks), .threads = kThreads, .shared = args.layout.bytes, .pdl = true},
           stream, args);
  });
}

}  // namespace tokenmill
