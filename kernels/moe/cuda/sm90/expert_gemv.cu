// Two kernels on the tiles of gemv.cuh. Every block of both chooses all rows' experts for
// itself, which takes less time than hearing of them. The first multiplies all tokens by each
// expert that any chose. In the second a tile's slices run over all those experts, so its sums are
// final.

#include "kernels/gemm/cuda/sm90/gemv_input.cuh"
#include "kernels/moe/cuda/sm90/block_router.cuh"

namespace tokenmill {
namespace gemv {
namespace {

struct ExpertArgs {
  ExpertGemv op;
  Weight weight;
  Layout layout;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The block's tiles of the first kernel. An expert has one for each 8 of its gate rows.
struct GateUpTile {
  __device__ explicit GateUpTile(int width) : width(width), col(blockIdx.x * kHalfRows) { carry(); }
  __device__ void advance() {
    col += gridDim.x * kHalfRows;
    carry();
  }
  __device__ void carry() {
    for (; col >= width; col -= width) ++index;
  }

  int width;
  int col;
  int index = 0;  // among the chosen experts
};

// Copies `gated` to shared memory, a warp for each pair's row.
class GatedRows {
 public:
  __device__ GatedRows(const Matrix& gated, const Layout& layout, std::uint32_t shared)
      : from_(held(gated.at<std::byte>(warp(), 8 * lane()))),
        to_(held(shared + layout.x_at + warp() * layout.x_stride + 16 * lane())),
        pairs_(held(static_cast<int>(gated.rows) - warp())),
        bytes_(held(2 * static_cast<int>(gated.cols) - 16 * lane())),
        from_stride_(held(2 * static_cast<int>(gated.stride))),
        to_stride_(held(layout.x_stride)) {}

  // It ends with a barrier.
  __device__ void load() const {
#pragma unroll 1
    for (int pair = 0; pair < pairs_; pair += kWarps) {
#pragma unroll 1
      for (int byte = 0; byte < bytes_; byte += 16 * 32) {
        ptx::copy_16(to_ + pair * to_stride_ + byte, from_ + pair * from_stride_ + byte);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    meet_consumers();
  }

 private:
  const std::byte* from_;
  std::uint32_t to_;
  int pairs_;
  int bytes_;
  int from_stride_;
  int to_stride_;
};

#endif

// It writes `gated` as what the second kernel multiplies: FP16, if that kernel's weight is FP8.
template <class T, class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    expert_gate_up_kernel(const __grid_constant__ ExpertArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte gate_up_shared[];
  __shared__ Ring ring;
  __shared__ ChosenExperts chosen;
  const std::uint32_t shared = ptx::shared_address(gate_up_shared);
  const ExpertGemv& op = args.op;
  const Weight& weight = args.weight;
  init_ring(ring, weight);
  const InputRows<T, Stored> input(op.x, args.layout, shared);
  BlockRouter router(op, chosen);
  GateUpTile tile(held(weight.gap));
  HalfLoader loader(weight, args.layout, ring, shared);
  if (!op.logits_settled) wait_for_previous_kernel();
  const int count = router.route(gate_up_shared);
  if (threadIdx.x >= kConsumers) {
    for (; lane() == 0 && count > tile.index; tile.advance()) {
      loader.load(chosen.experts[tile.index] * 2 * tile.width + tile.col, [] {});
    }
    return;
  }
  const linear::Gate gate = held_gate(op.activation);
  const T* biases = held_row<T>(op.gate_up_bias, 0, true);
  const int weighs_inputs = held(static_cast<int>(op.rule.weighs_inputs));
  wait_for_previous_kernel();
  release_next_kernel();
  input.load();
  const float own_weight = router.weight();

  TileConsumer<Stored> consumer(weight, args.layout, ring, shared);
  const std::uint32_t x = InputRows<T, Stored>::own_row(args.layout, shared);
#pragma unroll 1
  for (; count > tile.index; tile.advance()) {
    const int pair = chosen.pairs[tile.index][warp()];
    const float factor = __shfl_sync(kAllLanes, own_weight, pair - warp() * op.rule.choices);
    const int half = 2 * chosen.experts[tile.index] + lane() / kHalfRows % 2;
    const Pending bias(biases, half * tile.width + tile.col + lane() % kHalfRows);
    consumer.add(x);
    float sum = consumer.finish();
    if (pair < 0) continue;
    sum = sum * (weighs_inputs != 0 ? factor : 1) + bias.value();
    const float value =
        gate(sum, __shfl_down_sync(kAllLanes, sum, kHalfRows)) * (weighs_inputs != 0 ? 1 : factor);
    if (lane() >= kHalfRows) continue;
    static_cast<std::uint16_t*>(op.gated.data)[pair * op.gated.stride + tile.col + lane()] =
        op.down.values.dtype == DType::kFp8 ? ptx::pack_finite_fp16(value, 0)
                                            : ptx::pack<T>(value, 0);
  }
#endif
}

// It starts once the first kernel has waited, so the logits are final.
template <class T, class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    expert_down_kernel(const __grid_constant__ ExpertArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte down_shared[];
  __shared__ Ring ring;
  __shared__ ChosenExperts chosen;
  const std::uint32_t shared = ptx::shared_address(down_shared);
  const ExpertGemv& op = args.op;
  const Layout& layout = args.layout;
  const int hidden = held(static_cast<int>(op.out.cols));
  init_ring(ring, args.weight);
  BlockRouter router(op, chosen);
  const int count = router.route(down_shared);
  if (threadIdx.x >= kConsumers) {
    HalfLoader loader(args.weight, layout, ring, shared);
    if (lane() != 0) return;
    for (int row = blockIdx.x * kTileRows; row < hidden; row += gridDim.x * kTileRows) {
#pragma unroll 1
      for (int index = 0; index < count; ++index)
        loader.load(chosen.experts[index] * hidden + row, [] {});
    }
  }
  if (threadIdx.x >= kConsumers) return;
  if (blockIdx.x == 0) router.write_log();
  TileConsumer<Stored> consumer(args.weight, layout, ring, shared);
  const GatedRows gated(op.gated, layout, shared);
  const bool finishes = consumer.finishes() && lane() < kTileRows;
  T* out = held_row<T>(op.out, warp(), finishes);
  const T* sums = held_row<T>(op.out, warp(), finishes && op.adds);
  const T* shared_expert = held_row<T>(op.shared, warp(), finishes);
  const float* gate = held_row<float>(op.shared_gate, warp(), finishes);
  const float shared_factor =
      held(gate != nullptr ? op.shared_scale / (1 + __expf(-__ldcg(gate))) : op.shared_scale);
  const T* biases = held_row<T>(op.down_bias, 0, consumer.finishes());
  const std::uint32_t first_x = held(shared + layout.x_at);
  const int x_stride = held(layout.x_stride);
  const std::int8_t* own_pairs = &chosen.pairs[0][lane() / 4];
  wait_for_previous_kernel();
  release_next_kernel();
  gated.load();

#pragma unroll 1
  for (int col = blockIdx.x * kTileRows + lane() % kTileRows; col < hidden;
       col += gridDim.x * kTileRows) {
    const Pending earlier(sums, col);
    const Pending extra(shared_expert, col);
    const float bias = biases != nullptr ? router.weighted_bias(biases, hidden, col) : 0;
    int pair = own_pairs[0];
#pragma unroll 1
    for (int index = 1; index <= count; ++index) {
      const std::uint32_t x = pair < 0 ? 0 : first_x + pair * x_stride;
      pair = own_pairs[min(index, count - 1) * kMaxGemvRows];
      consumer.add(x);
    }
    const float sum = consumer.finish() + bias;
    if (out != nullptr)
      out[col] = static_cast<T>(sum + extra.value() * shared_factor + earlier.value());
  }
#endif
}

}  // namespace
}  // namespace gemv

void run_cuda(const ExpertGemv& op, CudaStream& stream) {
  using namespace gemv;
  validate(op);
  const int sms = stream.gpu().sms;
  require(stream.gpu().wgmma, "expert_gemv needs wgmma");
  const auto run_kernel = [&](auto kernel, const Weight& weight, const Matrix& x) {
    const Layout layout(weight, op.batch.rows, x.rows, x.cols);
    launch(kernel, {.blocks = dim3(sms), .threads = kThreads, .shared = layout.bytes, .pdl = true},
           stream, ExpertArgs{op, weight, layout});
  };
  with_types(op.out.dtype, op.gate_up.values.dtype, [&]<class T, class Stored>(T, Stored) {
    run_kernel(expert_gate_up_kernel<T, Stored>, Weight(op.gate_up, op.gated.cols), op.x.values);
  });
  with_types(op.out.dtype, op.down.values.dtype, [&]<class T, class Stored>(T, Stored) {
    run_kernel(expert_down_kernel<T, Stored>, Weight(op.down, kHalfRows), op.gated);
  });
}

}  // namespace tokenmill
