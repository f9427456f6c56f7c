#include "models/towers/vision_tower.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "kernels/tower/tower.h"
#include "models/towers/frame_layout.h"

namespace tokenmill {
namespace {

constexpr int kUploadedPatches = 4096;  // at a time

template <class T>
T* keep_array(Step& step, std::int64_t count) {
  return static_cast<T*>(step.keep_bytes(count * std::int64_t{sizeof(T)}));
}

template <class T>
void upload_array(const std::vector<T>& values, void* place, Stream& stream) {
  if (values.empty()) return;
  stream.copy(place, values.data(), std::ssize(values) * std::int64_t{sizeof(T)});
}

std::int64_t product_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

Shape table_shape_of(const TowerSpec& spec) {
  const std::int64_t side = spec.positions.side;
  if (spec.positions.kind == PositionTableSpec::kPerAxis) return {2, side};
  if (spec.positions.kind == PositionTableSpec::kCropped) return {1, side * side};
  return {spec.class_tokens() + side * side};
}

void require_unit_scale(const Scope& scale) {
  const StoredTensor* stored = scale.context().weights.find(scale.path());
  const auto is_one = [](float value) { return value == 1; };
  require<CheckpointError>(stored == nullptr || std::ranges::all_of(stored->read_floats(), is_one),
                           "{} is not all 1, and layer scales are not supported", scale.path());
}

}  // namespace

TowerInfo tower_info(const TowerSpec& spec, int width, int max_tokens) {
  const int side = spec.positions.kind == PositionTableSpec::kFixed ? spec.positions.side : 0;
  const int most = side > 0 ? side / spec.merge * (side / spec.merge) : spec.max_tokens;
  return {.patch_values = static_cast<int>(product_of(spec.patches.shape)),
          .merge = spec.merge,
          .side = side,
          .max_tokens = most > 0 ? std::min(most, max_tokens) : max_tokens,
          .width = width * static_cast<int>(spec.projectors.size())};
}

// A `FrameLayout` on the device.
struct VisionTower::Frame {
  int patches = 0;
  int tokens = 0;
  Batch whole{};
  int windows = 0;  // their spans follow that of the whole
  std::int32_t* patch_order = nullptr;
  std::int32_t* token_order = nullptr;
  BatchSpan* spans = nullptr;
  std::int32_t* row_spans = nullptr;  // zeros: attention asks only whether a row is live
  std::int32_t* taps = nullptr;
  float* tap_weights = nullptr;
  Matrix angles{};

  void upload(const FrameLayout& layout, Stream& stream) {
    windows = static_cast<int>(layout.spans.size()) - 1;
    upload_array(layout.patches, patch_order, stream);
    upload_array(layout.tokens, token_order, stream);
    upload_array(layout.spans, spans, stream);
    upload_array(layout.taps, taps, stream);
    upload_array(layout.tap_weights, tap_weights, stream);
    upload_array(layout.angles, angles.data, stream);
    stream.fill(row_spans, 0, whole.rows * std::int64_t{sizeof(std::int32_t)});
  }
  Batch in_windows() const {
    Batch batch = whole;
    batch.spans = spans + 1;
    batch.span_count = windows;
    return batch;
  }
};

VisionTower::VisionTower(const BuildContext& model, TowerSpec spec, const TowerInfo& info)
    : spec_(std::move(spec)),
      info_(info),
      width_(info.width / static_cast<int>(spec_.projectors.size())),
      dtype_(model.dtype) {
  const SingleRank alone;
  BuildContext context{.weights = model.weights,
                       .state = model.state,
                       .ranks = alone,
                       .dtype = dtype_,
                       .hidden = spec_.hidden,
                       .keep_wide = true};
  const Scope top(context);
  const Scope root = top / spec_.root;
  // A tower often stores layers and heads that its projector does not read.
  context.weights.leave_to_others(root.path() + ".");
  load_embeddings(root);
  if (spec_.first_norm) first_norm_.emplace(root, *spec_.first_norm, spec_.hidden);
  context.clamped_linears = spec_.clamped_linears;
  for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    const Scope scope = root / spec_.layers_name / layer;
    blocks_.emplace_back(scope, spec_.layers[layer], layer);
    for (const std::string& name : spec_.unit_scales) require_unit_scale(scope / name);
  }
  context.clamped_linears = false;
  if (spec_.last_norm) last_norm_.emplace(root, *spec_.last_norm, spec_.hidden);
  for (const ProjectorSpec& projector : spec_.projectors) {
    projectors_.emplace_back(top, spec_, projector, width_);
  }
}

void VisionTower::load_embeddings(const Scope& root) {
  WeightLoader& weights = root.context().weights;
  const Slice hidden = Slice::whole(spec_.hidden);
  // All of a tensor's dimensions but the last make its rows.
  const auto load = [&](const std::string& tensor, Shape shape, float dummy_deviation) {
    const std::int64_t rows = product_of(shape);
    const Matrix values = weights.allocate(rows, hidden.count, dtype_);
    shape.push_back(hidden.count);
    weights.fill(tensor, shape, {.rows = Slice::whole(rows), .cols = hidden, .out = {values}},
                 {.deviation = dummy_deviation});
    return values;
  };

  const std::string module = (root / spec_.patches.name).path();
  const int values = info_.patch_values;
  Shape shape = spec_.patches.shape;
  shape.insert(shape.begin(), hidden.count);
  patch_weight_ = weights.allocate(hidden.count, round_up(values, 8), dtype_);
  weights.fill(
      module + ".weight", shape,
      {.rows = hidden, .cols = Slice::whole(values), .out = {patch_weight_.col_range(0, values)}},
      {.deviation = 1 / std::sqrt(static_cast<float>(values))});
  weights.fill_padding(patch_weight_.col_range(values, patch_weight_.cols - values));
  if (spec_.patches.bias) patch_bias_ = load(module + ".bias", {}, 0.1F);
  if (!spec_.class_token.empty()) {
    class_token_ = load((root / spec_.class_token).path(),
                        spec_.class_rows > 0 ? Shape{spec_.class_rows} : Shape{}, 0.1F);
  }
  if (spec_.positions.kind == PositionTableSpec::kNone) return;
  positions_ = load((root / spec_.positions.tensor).path(), table_shape_of(spec_), 0.5F);
}

// Its size depends only on the number of patches, and grows with it.
VisionTower::Frame VisionTower::allocate_frame(Step& step, int patches) const {
  const int rows = spec_.class_tokens() + patches;
  const int tokens = patches / (info_.merge * info_.merge);
  const std::int64_t taps = std::int64_t{rows} * FrameLayout::kTaps;
  Frame frame{.patches = patches,
              .tokens = tokens,
              .patch_order = keep_array<std::int32_t>(step, patches),
              .token_order = keep_array<std::int32_t>(step, tokens),
              .spans = keep_array<BatchSpan>(step, 1 + tokens),
              .row_spans = keep_array<std::int32_t>(step, rows),
              .taps = keep_array<std::int32_t>(step, taps),
              .tap_weights = keep_array<float>(step, taps)};
  frame.whole = {.rows = rows,
                 .span_count = 1,
                 .max_span_tokens = rows,
                 .spans = frame.spans,
                 .row_spans = frame.row_spans};
  if (const std::int64_t rotated = 4 * std::ssize(spec_.rope.frequencies); rotated > 0) {
    frame.angles = step.keep(rows, rotated, DType::kF32);
  }
  step.set_encoder_inputs({.angles = frame.angles, .split_angles = spec_.rope.split});
  return frame;
}

Residual VisionTower::embed(Step& step, const Frame& frame, const float* patches) const {
  const Step::Frame scratch(step);
  const Matrix x = step.keep(frame.whole.rows, spec_.hidden, dtype_);
  const Matrix products = step.scratch(frame.patches, spec_.hidden, dtype_);
  const std::int64_t values = info_.patch_values;
  const std::int64_t most = std::min(frame.patches, kUploadedPatches);
  void* uploaded = step.scratch(most, values, DType::kF32).data;
  const Matrix padded = step.scratch(most, patch_weight_.cols, dtype_);
  if (padded.cols > values) step.run(FillRandom{padded.col_range(values, padded.cols - values)});
  for (std::int64_t first = 0; first < frame.patches; first += most) {
    const Matrix wide{uploaded, DType::kF32, std::min(most, frame.patches - first), values};
    const Matrix narrow = padded.row_range(0, wide.rows);
    step.communicate("upload patches", wide.bytes(), [&](Stream& stream) {
      stream.copy(wide.data, patches + first * values, wide.bytes());
    });
    step.run(Convert{.in = {wide}, .out = {narrow.col_range(0, values)}});
    step.run(Gemm{.x = {narrow},
                  .weight = {patch_weight_},
                  .bias = patch_bias_,
                  .out = {products.row_range(first, wide.rows)},
                  .activations = dtype_});
  }
  if (class_token_.present())
    step.run(Convert{.in = {class_token_}, .out = {x.row_range(0, class_token_.rows)}});
  step.run(Embed{products, frame.patch_order, x.row_range(spec_.class_tokens(), frame.patches)});
  if (positions_.present()) {
    step.run(BlendRows{.table = positions_,
                       .taps = FrameLayout::kTaps,
                       .ids = frame.taps,
                       .weights = frame.tap_weights,
                       .adds = true,
                       .out = x});
  }
  if (first_norm_) (*first_norm_)(step, x, {x});
  return Residual(x);
}

void VisionTower::project(Step& step, const Frame& frame, Residual& x, int plane,
                          const Matrix& out) const {
  const Step::Frame scratch(step);
  const Matrix states = step.scratch(frame.whole.rows, spec_.hidden, dtype_);
  if (last_norm_) {
    x.normalise(step, *last_norm_, {states});
  } else {
    x.copy_to(step, states);
  }
  const int dropped = spec_.class_tokens();
  const Matrix tokens = step.scratch(frame.tokens, width_, dtype_);
  projectors_[plane](step, states.row_range(dropped, states.rows - dropped), tokens);
  step.run(Embed{tokens, frame.token_order, out.col_range(plane * tokens.cols, tokens.cols)});
}

void VisionTower::run_frame(Step& step, const Frame& frame, const float* patches,
                            const Matrix& out) const {
  const Step::Pass pass(step, frame.whole);
  Residual x = embed(step, frame, patches);
  for (int layer = 0; layer <= std::ssize(blocks_); ++layer) {
    for (int plane = 0; plane < std::ssize(projectors_); ++plane) {
      if (spec_.projectors[plane].layers == layer) project(step, frame, x, plane, out);
    }
    if (layer == std::ssize(blocks_)) break;
    step.set_batch(spec_.window > 0 && spec_.windowed[layer] ? frame.in_windows() : frame.whole);
    blocks_[layer](step, x);
  }
}

std::int64_t VisionTower::activation_bytes(Stream& stream) const {
  // A dry run's addresses only have to be non-null.
  constexpr std::int64_t kUnlimited = std::int64_t{1} << 44;
  SingleRank alone;
  Step step({stream, alone, nullptr, /*dry_run=*/true}, {},
            Arena(patch_weight_.at<std::byte>(0), kUnlimited));
  const Frame frame = allocate_frame(step, info_.max_tokens * info_.merge * info_.merge);
  run_frame(step, frame, nullptr, {patch_weight_.data, dtype_, frame.tokens, info_.width});
  return step.arena().peak_bytes();
}

// Frames do not see each other. A copy from pageable memory has taken its bytes when it returns.
void VisionTower::run(const SegmentContent& content, const Matrix& out, Stream& stream,
                      Arena arena) const {
  const PatchGrid& grid = content.grid;
  SingleRank alone;
  Step step({stream, alone}, {}, arena);
  Frame frame = allocate_frame(step, grid.rows * grid.columns);
  frame.upload(FrameLayout(spec_, grid.rows, grid.columns), stream);
  for (std::int64_t i = 0; i < grid.frames; ++i) {
    run_frame(step, frame, content.values.data() + i * frame.patches * info_.patch_values,
              out.row_range(i * frame.tokens, frame.tokens));
  }
}

}  // namespace tokenmill
