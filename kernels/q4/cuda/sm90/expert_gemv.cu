// As kernels/moe/cuda/sm90/expert_gemv.cu, on the strips of gemv.cuh.

#include "kernels/moe/cuda/sm90/block_router.cuh"
#include "kernels/q4/cuda/sm90/gemv.cuh"
#include "kernels/q4/expert_gemv.h"

namespace tokenmill {
namespace q4 {
namespace {

struct ExpertArgs {
  ExpertGemv op;
  Q4Weight weight;
  GemvShape shape;
  GemvInput x;
  linear::Gate gate;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

static_assert(kGemvConsumers == gemv::kConsumers);

struct ExpertShared {
  // By the consumers, after routing. A barrier must follow.
  __device__ void keep_weights(const gemv::BlockRouter& router, const ExpertGemv& op) {
    if (gemv_warp() >= op.batch.rows || lane() >= op.rule.choices) return;
    weights[gemv_warp() * op.rule.choices + lane()] = router.weight();
  }

  GemvRing ring;
  gemv::ChosenExperts chosen;
  float weights[ExpertGemv::kMostPairs];  // by pair
};

// The block's strips of the first kernel.
struct ChosenStrip {
  __device__ explicit ChosenStrip(int strips) : strips(strips), strip(blockIdx.x) { carry(); }
  __device__ void advance() {
    strip += gridDim.x;
    carry();
  }
  __device__ void carry() {
    for (; strip >= strips; strip -= strips) ++index;
  }

  int strips;  // of an expert
  int strip;
  int index = 0;  // among the chosen experts
};

#endif

template <class T>
__global__ void __launch_bounds__(kGemvThreads, 2)
    q4_gate_up_kernel(const __grid_constant__ ExpertArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) std::byte gate_up_shared[];
  __shared__ ExpertShared shared;
  const ExpertGemv& op = args.op;
  const GemvShape& shape = args.shape;
  const gemv::ChosenExperts& chosen = shared.chosen;
  shared.ring.init();
  const GemvRows<T> rows(args.x, shape, gate_up_shared);
  gemv::BlockRouter router(op, shared.chosen);
  ChosenStrip at(shape.layout.strips);
  if (!op.logits_settled) wait_for_previous_kernel();
  const int count = router.route(gate_up_shared);
  if (threadIdx.x >= kGemvConsumers) {
    StripLoader loader(args.weight, shape, shared.ring, gate_up_shared);
    for (; lane() == 0 && count > at.index; at.advance()) {
      loader.load(chosen.experts[at.index] * at.strips + at.strip);
    }
    return;
  }
  wait_for_previous_kernel();
  release_next_kernel();
  shared.keep_weights(router, op);
  rows.load();

  StripConsumer<T> consumer(args.weight.format, shape, shared.ring, gate_up_shared);
#pragma unroll 1
  for (; count > at.index; at.advance()) {
    const int pair = chosen.pairs[at.index][consumer.token()];
    const int col = at.strip * kHalfRows + lane() % kHalfRows;
    const int half = 2 * chosen.experts[at.index] + lane() / kHalfRows % 2;
    const OutputTerms<T> terms(args.weight, op.gate_up_bias.data, half * shape.layout.half() + col);
    float sums[4];
    consumer.multiply(sums, min(lane() % 8, shape.tokens - 1));
    const float sum = consumer.finish(sums);
    if (pair < 0) continue;
    const float value = terms(op.rule.weighs_inputs ? sum * shared.weights[pair] : sum);
    const float gated = args.gate(value, __shfl_down_sync(kAllLanes, value, kHalfRows));
    if (lane() < kHalfRows) static_cast<T*>(op.gated.data)[pair * op.gated.stride + col] = T(gated);
  }
#endif
}

// It starts once the first kernel has waited, so the logits are final.
template <class T>
__global__ void __launch_bounds__(kGemvThreads, 2)
    q4_down_kernel(const __grid_constant__ ExpertArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) std::byte down_shared[];
  __shared__ ExpertShared shared;
  const ExpertGemv& op = args.op;
  const GemvShape& shape = args.shape;
  const Layout& layout = shape.layout;
  const gemv::ChosenExperts& chosen = shared.chosen;
  shared.ring.init();
  gemv::BlockRouter router(op, shared.chosen);
  const int count = router.route(down_shared);
  if (threadIdx.x >= kGemvConsumers) {
    if (lane() != 0) return;
    StripLoader loader(args.weight, shape, shared.ring, down_shared);
    for (int strip = blockIdx.x; strip < layout.strips; strip += gridDim.x) {
#pragma unroll 1
      for (int index = 0; index < count; ++index) {
        loader.load(chosen.experts[index] * layout.strips + strip);
      }
    }
    return;
  }
  if (blockIdx.x == 0) router.write_log();
  shared.keep_weights(router, op);
  const GemvRows<T> rows(args.x, shape, down_shared);
  StripConsumer<T> consumer(args.weight.format, shape, shared.ring, down_shared);
  const void* biases = gemv_warp() == kGemvWarps - 1 ? op.down_bias.data : nullptr;
  wait_for_previous_kernel();
  release_next_kernel();
  rows.load();

#pragma unroll 1
  for (int strip = blockIdx.x; strip < layout.strips; strip += gridDim.x) {
    // Whatever the end needs from memory is asked for first.
    const int token = consumer.token();
    const int col = strip * kHalfRows + lane() % kHalfRows + lane() / kHalfRows * layout.half();
    const bool stores = token < shape.tokens && lane() < kStripRows;
    const gemv::Pending earlier(gemv::held_row<T>(op.out, token, stores && op.adds), col);
    const gemv::Pending extra(gemv::held_row<T>(op.shared, token, stores), col);
    const float* gate = gemv::held_row<float>(op.shared_gate, token, stores);
    const float shared_logit = gate != nullptr ? __ldcg(gate) : INFINITY;
    float totals[4] = {};
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const int output = 2 * chosen.experts[index] * layout.half() + strip * kHalfRows + lane() / 4;
      const OutputTerms<T> terms[2] = {{args.weight, biases, output},
                                       {args.weight, biases, output + layout.half()}};
      float sums[4];
      consumer.multiply(sums, max(chosen.pairs[index][lane() % 8], 0));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = chosen.pairs[index][lane() % 4 * 2 + i % 2];
        if (pair < 0) continue;
        totals[i] += terms[i / 2](sums[i]) * (op.rule.weighs_inputs ? 1 : shared.weights[pair]);
      }
    }
    const float sum = consumer.finish(totals);
    if (!stores) continue;
    const float shared_factor = __fdividef(op.shared_scale, 1 + __expf(-shared_logit));
    *op.out.at<T>(token, col) = T(sum + extra.value() * shared_factor + earlier.value());
  }
#endif
}

}  // namespace
}  // namespace q4

void run_cuda(const Q4ExpertGemv& op, CudaStream& stream) {
  validate(op);
  require(stream.gpu().wgmma, "q4_expert_gemv needs wgmma");
  const ExpertGemv& layer = op.layer;
  const auto run_kernel = [&](auto kernel, const Q4Weight& weight, const GemvInput& x) {
    q4::require_gpu_operands(weight, x.values, layer.out, Q4ExpertGemv::kName);
    const q4::GemvShape shape(weight, layer.out.dtype, layer.batch.rows, x.values.rows,
                              x.norm.present(), {});
    launch(kernel,
           {.blocks = dim3(stream.gpu().sms),
            .threads = q4::kGemvThreads,
            .shared = shape.bytes,
            .pdl = true},
           stream, q4::ExpertArgs{layer, weight, shape, x, linear::Gate::of(layer.activation)});
  };
  with_half_type(layer.out.dtype, Q4ExpertGemv::kName, [&]<class T>(T) {
    run_kernel(q4::q4_gate_up_kernel<T>, op.gate_up, layer.x);
    run_kernel(q4::q4_down_kernel<T>, op.down, {layer.gated});
  });
}

}  // namespace tokenmill
