#include "layers/block.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/pointwise/pointwise.h"
#include "kernels/tower/tower.h"

namespace tokenmill {
namespace {

bool narrows(const LayerSpec& spec) {
  const auto is_plain_mlp = [](const BranchSpec& branch) {
    return std::holds_alternative<MlpSpec>(branch.op) && !branch.parallel;
  };
  const OpSpec& first = spec.front().op;
  return (std::holds_alternative<AttentionSpec>(first) ||
          std::holds_alternative<EncoderAttentionSpec>(first)) &&
         std::all_of(spec.begin() + 1, spec.end(), is_plain_mlp);
}

void check_branches(const Scope& scope, const LayerSpec& spec) {
  for (std::size_t i = 0; i < spec.size(); ++i) {
    const BranchSpec& branch = spec[i];
    const bool last_of_group = i + 1 == spec.size() || !spec[i + 1].parallel;
    require(last_of_group || (branch.residual_factor.empty() && !branch.after_add),
            "{}: of parallel branches, only the last can have residual_factor or after_add",
            scope.path());
    const bool second_of_two = last_of_group && branch.parallel && i > 0 && !spec[i - 1].parallel;
    require(!branch.after_sum || (second_of_two && !branch.after_sum->layer_norm),
            "{}: after_sum must be an RMSNorm, on the second of two parallel branches",
            scope.path());
  }
}

const float* load_branch_factors(const Scope& scope, const std::string& name, int count) {
  if (name.empty()) return nullptr;
  WeightLoader& weights = scope.context().weights;
  const Matrix factor = weights.allocate(1, count, DType::kF32);
  weights.fill_vector((scope / name).path(), Slice::whole(count), factor, {0.9F, 0.05F});
  return factor.at<float>(0);
}

}  // namespace

Block::Block(const Scope& scope, const LayerSpec& spec, int index) : can_narrow_(narrows(spec)) {
  BuildContext& context = scope.context();
  context.layer = index;
  check_branches(scope, spec);
  const auto load_norm = [&](const std::optional<NormSpec>& norm) -> std::optional<Norm> {
    if (!norm) return std::nullopt;
    return Norm(scope, *norm, context.hidden);
  };
  std::optional<NormSpec> input_norm;
  for (const BranchSpec& branch : spec) {
    if (branch.before || !branch.parallel) input_norm = branch.before;
    const auto load_op = [&]<class Spec>(Spec op) -> decltype(Branch::op) {
      if constexpr (std::is_same_v<Spec, AttentionSpec>) {
        if (input_norm) op.input_norms = {*input_norm};
      }
      return typename Spec::Layer(scope, op);
    };
    branches_.push_back({load_norm(branch.before), std::visit(load_op, branch.op),
                         load_norm(branch.after), branch.parallel, load_norm(branch.after_sum),
                         load_branch_factors(scope, branch.residual_factor, 1),
                         load_norm(branch.after_add),
                         load_branch_factors(scope, branch.layer_scale, context.hidden)});
  }
}

void Block::operator()(Step& step, Residual& x, const RowChoice& wanted,
                       const Matrix& input) const {
  if (!x.spare_.present()) x.spare_ = step.keep(x.sum_.rows, x.sum_.cols, x.sum_.dtype);
  for (auto branch = branches_.begin(); branch != branches_.end();) {
    const auto end = std::find_if_not(branch + 1, branches_.end(), std::mem_fn(&Branch::parallel));
    const bool first = branch == branches_.begin();
    const Branch& last = end[-1];
    if (last.after_sum) {
      run_normed_pair(step, x, *branch, last);
    } else if (end - branch > 1) {
      run_parallel(step, x, {branch, end});
    } else if (first && input.present()) {
      x.settled(step);
      run_branch(step, x, *branch, BranchInput(input), {});
    } else {
      const bool ends_in_experts = end == branches_.end() && std::holds_alternative<Moe>(last.op);
      run_branch(step, x, *branch, branch->input(step, x),
                 (first && can_narrow_) || ends_in_experts ? wanted : RowChoice{});
    }
    if (last.after_add) x.normalise(step, *last.after_add, {x.sum_});
    branch = end;
  }
}

void Block::fill_cache(Step& step, const Matrix& input) const {
  std::get<Attention>(branches_.front().op).fill_cache(step, input);
}

// Every input is made before any result is added.
void Block::run_parallel(Step& step, Residual& x, std::span<const Branch> branches) {
  const Step::Frame frame(step);
  std::vector<Matrix> inputs;
  for (const Branch& branch : branches) {
    const bool shares = !branch.before && !inputs.empty();
    inputs.push_back(shares ? inputs.back() : step.scratch(x.sum_.rows, x.sum_.cols, x.sum_.dtype));
    if (branch.before) {
      x.normalise(step, *branch.before, {inputs.back()});
    } else if (!shares) {
      x.copy_to(step, inputs.back());
    }
  }
  for (std::size_t i = 0; i < branches.size(); ++i) {
    x.settled(step);
    run_branch(step, x, branches[i], BranchInput(inputs[i]), {});
  }
}

// The stream does not change between the two, so each op can make its own input.
void Block::run_normed_pair(Step& step, Residual& x, const Branch& first, const Branch& second) {
  const Step::Frame frame(step);
  AddNormed add{.residual = x.sum_,
                .parts = {step.scratch(x.sum_.rows, x.sum_.cols, x.sum_.dtype), x.spare_},
                .of_sum = second.after_sum->rms(),  // NOLINT(bugprone-unchecked-optional-access)
                .factor = second.residual_factor};
  const auto call = [&](int i) -> BranchCall {
    const Branch& reader = i == 1 && second.before ? second : first;
    return {.input = reader.input(step, x), .out = add.parts[i], .layer_inputs = x.layer_inputs};
  };
  const auto* mlp = std::get_if<Mlp>(&first.op);
  const auto* moe = std::get_if<Moe>(&second.op);
  if (mlp == nullptr || moe == nullptr || !moe->try_beside(step, call(1), *mlp, call(0))) {
    run_op(step, x, first, call(0), {});
    run_op(step, x, second, call(1), {});
  }
  add.norms[0] = first.norm_left_for_adding(step, add.parts[0]);
  add.norms[1] = second.norm_left_for_adding(step, add.parts[1]);
  step.run(add);
}

RmsNorm Block::Branch::norm_left_for_adding(Step& step, const Matrix& result) const {
  if (layer_scale != nullptr) {
    step.run(AdjustColumns{.in = result, .scale = layer_scale, .out = result});
  }
  if (!after) return {};
  if (!after->op().layer_norm) return after->rms();
  (*after)(step, result, {result});
  return {};
}

// Nothing is pending once the op has its input.
void Block::run_branch(Step& step, Residual& x, const Branch& branch, const BranchInput& input,
                       const RowChoice& wanted) {
  const bool adds_as_it_is =
      !branch.after && !branch.adds_normed() && branch.layer_scale == nullptr;
  const BranchCall call{.input = input,
                        .out = x.spare_,
                        .add_to = adds_as_it_is ? x.sum_ : Matrix{},
                        .unread = wanted.rows != nullptr && wanted.count == 0,
                        .may_narrow = wanted.rows != nullptr,
                        .layer_inputs = x.layer_inputs,
                        .wanted = wanted};
  if (run_op(step, x, branch, call, wanted)) return;
  const RmsNorm norm = branch.norm_left_for_adding(step, x.spare_);
  if (!branch.adds_normed()) {
    x.pending_ = x.spare_;
    return;
  }
  step.run(AddNormed{
      .residual = x.sum_, .parts = {x.spare_}, .norms = {norm}, .factor = branch.residual_factor});
}

// Returns whether the result has been added. If not, it is in `call.out`, or in the spare rows if
// some are `wanted`. A result that is only to be added may be left for the residual to write there.
bool Block::run_op(Step& step, Residual& x, const Branch& branch, const BranchCall& call,
                   const RowChoice& wanted) {
  const Step::Frame frame(step);
  auto [last, in, added, combine] =
      std::visit([&](const auto& op) { return op(step, call); }, branch.op);
  if (combine && call.add_to.present()) {
    x.combine_ = combine;
  } else if (combine) {
    step.run(*combine);
  }
  if (last == nullptr) return added;
  if (wanted.rows != nullptr) in = narrow(step, x, in, wanted);
  if (call.add_to.present() && last->try_add(step, in, x.sum_)) return true;
  (*last)(step, in, wanted.rows != nullptr ? x.spare_ : call.out);
  return false;
}

// Cuts the stream and `in` down to the wanted rows, where that pays.
Operand Block::narrow(Step& step, Residual& x, const Operand& in, const RowChoice& wanted) {
  const auto [rows, count] = wanted;
  // Taken even if it goes unused: the step that sizes the arena may not narrow.
  const Matrix kept =
      step.scratch(in.values.rows, in.values.cols, in.values.dtype).row_range(0, count);
  if (4 * count > 3 * x.sum_.rows) return in;
  const Matrix whole = std::exchange(x.sum_, x.spare_.row_range(0, count));
  step.run(Embed{in.values, rows, kept}, "gather rows");
  step.run(Embed{whole, rows, x.sum_}, "gather rows");
  x.spare_ = whole.row_range(0, count);
  x.narrowed_ = true;
  return {kept, in.scaling, in.scales};
}

}  // namespace tokenmill
