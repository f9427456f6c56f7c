#include "layers/recurrent/recurrent.h"

#include "kernels/recurrent/gated_norm.h"

namespace tokenmill {
namespace {

// A field of a stored matrix: this many rows for each head, or for each group.
struct ScanField {
  bool per_head = false;
  int width = 0;
};

// This rank's rows of fields that are stored one after another. Neighbours are joined, so that a
// matrix that is not cut stays one part.
std::vector<Slice> held_rows(const ScanShare& share, const std::vector<ScanField>& fields) {
  std::vector<Slice> rows;
  std::int64_t total = 0;
  for (const auto& [per_head, width] : fields) {
    const Slice& held = per_head ? share.heads : share.groups;
    const std::int64_t first = total + held.first * width;
    if (rows.empty() || rows.back().first + rows.back().count != first) rows.push_back({first});
    rows.back().count += held.count * width;
    total += held.total * width;
  }
  for (Slice& slice : rows) slice.total = total;
  return rows;
}

void add_held_rows(LinearSpec& linear, const Scope& module, const ScanShare& share,
                   const std::vector<ScanField>& fields) {
  for (const Slice& rows : held_rows(share, fields)) linear.parts.push_back({module.path(), rows});
}

// A stored matrix repeats the fields for each group. The parts take them in `order`, each over all
// of this rank's groups.
std::vector<LinearPart> deinterleave(const Scope& module, const ScanShare& share,
                                     const std::vector<ScanField>& fields,
                                     std::initializer_list<int> order) {
  const std::int64_t stored_heads = share.heads.total / share.groups.total;
  const std::int64_t held_heads = share.heads.count / share.groups.count;
  std::vector<std::int64_t> firsts{0};
  for (const auto& [per_head, width] : fields) {
    firsts.push_back(firsts.back() + width * (per_head ? stored_heads : 1));
  }
  std::vector<LinearPart> parts;
  for (const int field : order) {
    const auto [per_head, width] = fields[field];
    const std::int64_t skipped = per_head ? share.heads.first % stored_heads * width : 0;
    for (std::int64_t i = 0; i < share.groups.count; ++i) {
      parts.push_back({module.path(),
                       {(share.groups.first + i) * firsts.back() + firsts[field] + skipped,
                        width * (per_head ? held_heads : 1), share.groups.total * firsts.back()}});
    }
  }
  return parts;
}

std::vector<ScanField> channel_fields(const ScanShape& shape) {
  const ScanField values{true, shape.value_dim};
  const ScanField keys{false, shape.key_dim};
  if (shape.delta) return {keys, keys, values};
  return {values, keys, keys};
}

LinearSpec recurrent_input_spec(const Scope& scope, const RecurrentSpec& spec,
                                const ScanShare& share) {
  const ScanField values{true, spec.shape.value_dim};
  const ScanField keys{false, spec.shape.key_dim};
  LinearSpec linear{.inputs = Slice::whole(scope.context().hidden), .bias = spec.projection_bias};
  if (!spec.shape.delta) {
    add_held_rows(linear, scope / "in_proj", share, {values, values, keys, keys, {true, 1}});
  } else if (spec.interleaved) {
    linear.parts =
        deinterleave(scope / "in_proj_qkvz", share, {keys, keys, values, values}, {3, 0, 1, 2});
  } else {
    add_held_rows(linear, scope / "in_proj_z", share, {values});
    add_held_rows(linear, scope / "in_proj_qkv", share, channel_fields(spec.shape));
  }
  return linear;
}

LinearSpec gdn_input_spec(const Scope& scope, const RecurrentSpec& spec, const ScanShare& share) {
  LinearSpec linear{.parts = {{(scope / "in_proj_b").path(), share.heads},
                              {(scope / "in_proj_a").path(), share.heads}},
                    .inputs = Slice::whole(scope.context().hidden),
                    .keep_wide = true,
                    .always_dequantise = true};
  if (spec.interleaved) {
    linear.parts = deinterleave(scope / "in_proj_ba", share, {{true, 1}, {true, 1}}, {0, 1});
  }
  return linear;
}

const float* load_floats(const Scope& tensor, const std::vector<Slice>& slices,
                         const DummyValues& dummy) {
  return load_slices(tensor, slices, DType::kF32, dummy).at<float>(0);
}

ScanShare share_scan(const Scope& scope, const ScanShape& whole) {
  const int heads = scope.own_heads(whole.heads, "recurrent");
  ScanShare share{scope.share_heads(whole.heads, 1), scope.share_heads(whole.groups, 1), whole};
  share.shape.heads = heads;
  share.shape.groups = static_cast<int>(share.groups.count);
  return share;
}

ScanState declare_scan_state(BuildContext& context, const RecurrentSpec& spec,
                             const ScanShape& shape) {
  ScanState state{.dtype = context.recurrent_dtype.value_or(spec.state_dtype),
                  .drafts = context.max_drafts};
  const std::int64_t checkpoint_bytes = shape.state_values() * size_of(state.dtype);
  const std::int64_t ring_bytes = state.drafts * Scan::draft_bytes(shape, context.dtype);
  state.checkpoint = context.state.declare_fixed(checkpoint_bytes + ring_bytes).offset;
  state.ring = state.checkpoint + checkpoint_bytes;
  return state;
}

}  // namespace

Recurrent::Recurrent(const RecurrentSpec& spec, const Scope& scope)
    : recurrence_(scope),
      share_(share_scan(scope, spec.shape)),
      input_(recurrent_input_spec(scope, spec, share_), scope, "gemm recurrent input"),
      output_({.parts = {{(scope / "out_proj").path(), Slice::whole(scope.context().hidden)}},
               .inputs = scope.share_heads(spec.shape.heads, spec.shape.value_dim),
               .bias = spec.projection_bias},
              scope, "gemm recurrent output"),
      convolve_(load_convolution(scope / "conv1d", held_rows(share_, channel_fields(spec.shape)),
                                 kConvolutionTaps, spec.convolution_bias)),
      // Dummy heads remember from a few tokens to a few hundred.
      gates_{.shape = share_.shape,
             .step_bias = load_floats(scope / "dt_bias", {share_.heads}, {-1, 0.5F}),
             .log_rates = load_floats(scope / "A_log", {share_.heads}, {-2.5F, 1}),
             .least_step = spec.least_step,
             .most_step = spec.most_step},
      scan_{.shape = share_.shape,
            .state = declare_scan_state(scope.context(), spec, share_.shape)},
      norm_(load_slices(
          scope / "norm.weight",
          {spec.shape.delta ? Slice::whole(spec.shape.value_dim)
                            : scope.share_heads(spec.shape.heads, spec.shape.value_dim)},
          scope.context().dtype, Norm::kDummyWeight)),
      epsilon_(spec.epsilon) {
  if (spec.shape.delta) {
    gdn_input_.emplace(gdn_input_spec(scope, spec, share_), scope, "gemm gdn gates");
  } else {
    scan_.skip = load_floats(scope / "D", {share_.heads}, {1, 0.1F});
  }
}

void Recurrent::normalise(Step& step, const Matrix& values, const Matrix& gate) const {
  const ScanShape& shape = share_.shape;
  GatedNorm norm{.in = values,
                 .gate = gate,
                 .weight = norm_,
                 .group = shape.delta ? shape.value_dim : shape.value_width() / shape.groups,
                 .gate_first = !shape.delta,
                 .epsilon = epsilon_};
  // Mamba's norm is of a whole group, which is on several ranks if there are more of those.
  const Communicator& ranks = step.ranks();
  if (const std::int64_t sharers = ranks.size() / share_.groups.total;
      !shape.delta && sharers > 1) {
    const Matrix squares = step.scratch(ranks.size(), values.rows, DType::kF32);
    norm.squares = squares.row_range(ranks.rank(), 1);
    step.run(norm);
    step.all_gather(squares);
    norm.squares = squares.row_range(share_.groups.first * sharers, sharers);
  }
  norm.out = values;
  step.run(norm);
}

BranchResult Recurrent::operator()(Step& step, const BranchCall& call) const {
  const ScanShape& shape = scan_.shape;
  const int rows = step.batch().rows;
  const int width = shape.value_width();
  const DType dtype = norm_.dtype;
  Convolve convolve = convolve_;
  MakeGates gates = gates_;
  Scan scan = scan_;
  convolve.batch = scan.batch = step.batch();
  convolve.plan = scan.plan = recurrence_.plan(step);

  const LinearInput in = call.input.read_by(gdn_input_ ? *gdn_input_ : input_, step);
  const Matrix projected = step.scratch(rows, input_.outputs(), dtype);
  input_(step, in, projected);
  if (gdn_input_) {
    const Matrix both = step.scratch(rows, gdn_input_->outputs(), DType::kF32);
    (*gdn_input_)(step, in, both);
    gates.strengths = both.col_range(0, shape.heads);
    gates.steps = both.col_range(shape.heads, shape.heads);
  } else {
    gates.steps = projected.col_range(width + shape.channels(), shape.heads);
  }
  convolve.in = projected.col_range(width, shape.channels());
  convolve.out = gates.channels = scan.channels = step.scratch(rows, shape.channels(), dtype);
  scan.gates = gates.out =
      step.scratch(rows, shape.heads * sizeof(Gates), DType::kFp8).at<Gates>(0);
  scan.out = step.scratch(rows, width, dtype);
  step.run(convolve);
  step.run(gates);
  step.run(scan);
  normalise(step, scan.out, projected.col_range(0, width));
  return {&output_, {scan.out}};
}

}  // namespace tokenmill
