#include "kernels/q4/cuda/sm90/gemv.cuh"

namespace tokenmill::q4 {
namespace {

struct GemvArgs {
  Q4Gemm op;
  GemvShape shape;
  linear::Gate gate;
};

template <class T>
__global__ void __launch_bounds__(kGemvThreads, 2)
    q4_gemv_kernel(const __grid_constant__ GemvArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) std::byte gemv_shared[];
  __shared__ GemvRing ring;
  const Q4Gemm& op = args.op;
  const GemvShape& shape = args.shape;
  const Layout& layout = shape.layout;
  ring.init();
  __syncthreads();
  if (threadIdx.x >= kGemvConsumers) {
    if (lane() != 0) return;
    release_next_kernel();
    StripLoader loader(op.weight, shape, ring, gemv_shared);
#pragma unroll 1
    for (int strip = blockIdx.x; strip < layout.strips; strip += gridDim.x) loader.load(strip);
    return;
  }
  if (blockIdx.x >= layout.strips) return wait_for_previous_kernel();
  const GemvRows<T> rows(op.x, shape, gemv_shared);
  StripConsumer<T> consumer(op.weight.format, shape, ring, gemv_shared);
  wait_for_previous_kernel();
  rows.load();

#pragma unroll 1
  for (int strip = blockIdx.x; strip < layout.strips; strip += gridDim.x) {
    // Whatever the end needs from memory is asked for first.
    const int token = consumer.token();
    const int col = strip * kHalfRows + lane() % kHalfRows + lane() / kHalfRows % 2 * layout.half();
    const bool stores = token < shape.tokens && lane() < kStripRows && col < op.out.cols;
    const std::int64_t index = token * op.out.stride + col;
    const OutputTerms<T> terms(op.weight, op.bias.data,
                               min(col, static_cast<int>(op.weight.outputs) - 1));
    T* const out = static_cast<T*>(op.out.data);
    T earlier{};
    if (stores && op.epilogue == Epilogue::kAdd) earlier = __ldcg(out + index);

    float sums[4];
    consumer.multiply(sums, min(lane() % 8, shape.tokens - 1));
    float value = consumer.finish(sums);
    if (token >= shape.tokens) continue;
    value = terms(value);
    if (op.out.dtype == DType::kF32) {
      if (stores) static_cast<float*>(op.out.data)[index] = value;
      continue;
    }
    value = rounded<T>(value);
    if (op.epilogue == Epilogue::kGlu) {
      value = args.gate(value, __shfl_down_sync(kAllLanes, value, kHalfRows));
    }
    if (op.epilogue == Epilogue::kAdd) value += static_cast<float>(earlier);
    if (stores) out[index] = static_cast<T>(value);
  }
#endif
}

}  // namespace

void run_gemv(const Q4Gemm& op, const GemvPlan& plan, CudaStream& stream) {
  const Matrix& x = op.x.values;
  const GemvShape shape(op.weight, x.dtype, x.rows, x.rows, op.x.norm.present(), plan);
  // A block on every SM, even with no strip, keeps two of the next kernel's from sharing one.
  with_half_type(x.dtype, Q4Gemm::kName, [&]<class T>(T) {
    launch(q4_gemv_kernel<T>,
           {.blocks = dim3(plan.blocks_per_sm * stream.gpu().sms),
            .threads = kGemvThreads,
            .shared = shape.bytes,
            .pdl = true},
           stream, GemvArgs{op, shape, linear::Gate::of(op.activation)});
  });
}

}  // namespace tokenmill::q4
