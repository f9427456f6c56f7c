#include "layers/block.h"

#include <algorithm>

#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace {

bool narrows(const LayerSpec& spec) {
  const auto is_plain_mlp = [](const BranchSpec& branch) {
    return std::holds_alternative<MlpSpec>(branch.op) && !branch.parallel;
  };
  return std::holds_alternative<AttentionSpec>(spec.front().op) &&
         std::all_of(spec.begin() + 1, spec.end(), is_plain_mlp);
}

}  // namespace

Block::Block(const Scope& scope, const LayerSpec& spec, int index) : can_narrow_(narrows(spec)) {
  BuildContext& context = scope.context();
  context.layer = index;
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
                         load_norm(branch.after), branch.parallel});
  }
}

void Block::operator()(Step& step, Residual& x, const RowChoice& wanted,
                       const Matrix& input) const {
  if (!x.spare_.present()) x.spare_ = step.keep(x.sum_.rows, x.sum_.cols, x.sum_.dtype);
  for (auto branch = branches_.begin(); branch != branches_.end();) {
    const auto end = std::find_if_not(branch + 1, branches_.end(), std::mem_fn(&Branch::parallel));
    const bool first = branch == branches_.begin();
    if (end - branch > 1) {
      run_parallel(step, x, {branch, end});
    } else if (first && input.present()) {
      x.settled(step);
      run_branch(step, x, *branch, BranchInput(input), {});
    } else {
      run_branch(step, x, *branch,
                 branch->before ? BranchInput(x, *branch->before) : BranchInput(x.settled(step)),
                 first && can_narrow_ ? wanted : RowChoice{});
    }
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

// Nothing is pending once the op has its input.
void Block::run_branch(Step& step, Residual& x, const Branch& branch, const BranchInput& input,
                       const RowChoice& wanted) {
  const Step::Frame frame(step);
  const BranchCall call{.input = input,
                        .out = x.spare_,
                        .add_to = branch.after ? Matrix{} : x.sum_,
                        .unread = wanted.rows != nullptr && wanted.count == 0,
                        .may_narrow = wanted.rows != nullptr};
  auto [last, in, added] = std::visit([&](const auto& op) { return op(step, call); }, branch.op);
  if (last != nullptr) {
    if (wanted.rows != nullptr) in = narrow(step, x, in, wanted);
    added = !branch.after && last->try_add(step, in, x.sum_);
    if (!added) (*last)(step, in, x.spare_);
  }
  if (branch.after) (*branch.after)(step, x.spare_, {x.spare_});
  if (!added) x.pending_ = x.spare_;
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
