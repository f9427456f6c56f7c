#include "speculation/head.h"

#include <limits>

#include "kernels/pointwise/pointwise.h"
#include "speculation/chain.h"

namespace tokenmill {

void HeadDrafter::propose(Step& step, const DraftInputs& in) const {
  const DraftRows rows = keep_draft_rows(step, std::numeric_limits<int>::max());
  const BeginDrafts begin{.memory = in.memory,
                          .batch = step.batch(),
                          .rows = rows,
                          .next_tokens = keep_words(step, step.batch().rows),
                          .sources = keep_words(step, rows.count)};
  step.run(begin);
  Batch shifted = step.batch();
  shifted.token_ids = begin.next_tokens;
  if (in.drafts == 0) {
    const Step::Pass pass(step, shifted);
    return fill_cache(step, first_state(step, in.features));
  }

  const Output out = output();
  const DType dtype = in.features.dtype;
  const Matrix state = step.keep(rows.count, out.hidden, dtype);
  const Matrix logits = in.logits.row_range(0, rows.count).col_range(0, out.logits.outputs());
  for (int depth = 0; depth < in.drafts; ++depth) {
    const bool first = depth == 0;
    const Step::Pass pass(step, first ? shifted : batch_of_draft_rows(shifted, rows));
    Residual x = run_layers(step, first ? first_state(step, in.features) : state);
    const Matrix normed = step.scratch(step.batch().rows, out.hidden, dtype);
    x.normalise(step, out.norm, {normed});
    // After the first pass, each row is its own span.
    const std::int32_t* sources = first ? begin.sources : rows.row_spans;
    const Matrix& fed_back = out.feeds_norm_back ? normed : x.settled(step);
    if (depth + 1 < in.drafts && fed_back.data != state.data) {
      step.run(Embed{fed_back, sources, state}, "gather rows");
    }
    const Matrix last = first ? step.scratch(rows.count, out.hidden, dtype) : normed;
    if (first) step.run(Embed{normed, sources, last}, "gather rows");
    out.logits(step, {last}, logits);
    step.run(PickDrafts{in.memory, rows, logits, out.tokens});
  }
}

Matrix join_norms(Step& step, const Norm& token_norm, const Matrix& tokens, const Norm& state_norm,
                  const Matrix& state) {
  const Matrix joined = step.scratch(state.rows, tokens.cols + state.cols, state.dtype);
  token_norm(step, tokens, {joined.col_range(0, tokens.cols)});
  state_norm(step, state, {joined.col_range(tokens.cols, state.cols)});
  return joined;
}

}  // namespace tokenmill
