#include "layers/recurrent/short_convolution.h"

#include "base/error.h"

namespace tokenmill {

ShortConvolution::ShortConvolution(const Scope& parent, const ShortConvolutionSpec& spec)
    : ShortConvolution(parent / spec.name, spec, parent.share(parent.context().hidden)) {}

ShortConvolution::ShortConvolution(const Scope& scope, const ShortConvolutionSpec& spec,
                                   const Slice& channels)
    : recurrence_(scope),
      input_({.parts = scope.linear_parts(std::vector<NamedOutputs>(3, {"in_proj", channels})),
              .inputs = Slice::whole(channels.total),
              .bias = spec.bias},
             scope, "gemm recurrent input"),
      output_({.parts = scope.linear_parts({{"out_proj", Slice::whole(channels.total)}}),
               .inputs = channels,
               .bias = spec.bias},
              scope, "gemm recurrent output"),
      convolve_(load_convolution(scope / "conv", {channels}, spec.taps, spec.bias)) {
  const BuildContext& context = scope.context();
  require(context.recurrent_dtype.value_or(context.dtype) == context.dtype,
          "mamba_ssm_cache_dtype is set, and this model's short convolutions keep their state in "
          "its dtype; leave it at auto");
}

BranchResult ShortConvolution::operator()(Step& step, const BranchCall& call) const {
  Convolve op = convolve_;
  op.batch = step.batch();
  op.plan = recurrence_.plan(step);
  const Matrix projected = step.scratch(op.batch.rows, input_.outputs(), call.out.dtype);
  input_(step, call.input.read_by(input_, step), projected);
  const std::int64_t channels = projected.cols / 3;
  op.in_gate = projected.col_range(0, channels);
  op.out_gate = projected.col_range(channels, channels);
  op.in = projected.col_range(2 * channels, channels);
  op.out = step.scratch(op.batch.rows, channels, projected.dtype);
  step.run(op);
  return {&output_, {op.out}};
}

}  // namespace tokenmill
