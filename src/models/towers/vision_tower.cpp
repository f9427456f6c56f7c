#include "models/towers/vision_tower.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "kernels/tower/cut_patches.h"
#include "kernels/tower/tower.h"
#include "models/towers/frame_layout.h"

namespace tokenmill {
namespace {

constexpr int kUploadedPatches = 4096;  // at a time
constexpr int kPatchesInPass = 16384;   // more frames together would be no faster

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

LayerSpec with_stored_scales(LayerSpec layer, const Scope& scope) {
  for (BranchSpec& branch : layer) {
    if (scope.context().weights.find((scope / branch.layer_scale).path()) == nullptr) {
      branch.layer_scale.clear();
    }
  }
  return layer;
}

}  // namespace

TowerInfo tower_info(const TowerSpec& spec, int width, int max_tokens) {
  const int side = spec.positions.kind == PositionTableSpec::kFixed ? spec.positions.side : 0;
  const int most = side > 0 ? side / spec.merge * (side / spec.merge) : spec.max_tokens;
  return {.patch_values = static_cast<int>(product_of(spec.patches.shape)),
          .merge = spec.merge,
          .side = side,
          .max_tokens = most > 0 ? std::min(most, max_tokens) : max_tokens,
          .width = width * static_cast<int>(spec.projectors.size()),
          .patch_side = spec.patches.side,
          .patch_depth = spec.patches.depth};
}

// A still image, a tile, or one of a video's steps in time. It sees no other frame.
struct VisionTower::Frame {
  const TowerInput* input = nullptr;
  int index = 0;  // in its grid
  Matrix out{};

  int rows() const { return input->image->grid.rows; }
  int columns() const { return input->image->grid.columns; }
  int patches() const { return rows() * columns(); }
};

// Frames of one size and adapter, which run side by side, and their `FrameLayout` on the device.
struct VisionTower::Pass {
  std::span<const Frame> frames{};
  int patches = 0;  // these three are of one frame
  int rows = 0;
  int tokens = 0;
  Batch whole{};
  int windows = 0;  // at most this many, until the layout is known; their spans follow the frames'
  std::int32_t* patch_order = nullptr;
  std::int32_t* token_order = nullptr;
  BatchSpan* spans = nullptr;
  std::int32_t* row_spans =
      nullptr;  // zeros: it is only asked whether a row is live, and for its adapter
  std::int32_t* taps = nullptr;
  float* tap_weights = nullptr;
  float* axis_angles = nullptr;
  std::int32_t* angle_rows = nullptr;
  Matrix angles{};

  std::int64_t count() const { return std::ssize(frames); }
  Batch in_windows() const {
    Batch batch = whole;
    batch.spans = spans + count();
    batch.span_count = windows;
    ++batch.row_spans;  // adapters' tiles are planned once for each address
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
                       .adapter_targets = model.adapter_targets,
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
    const LayerSpec& stated = spec_.layers[layer];
    blocks_.emplace_back(scope, spec_.optional_scales ? with_stored_scales(stated, scope) : stated,
                         layer);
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

// Its size depends only on the numbers of frames and patches, and grows with them.
VisionTower::Pass VisionTower::allocate_pass(Step& step, std::span<const Frame> frames) const {
  const auto count = static_cast<int>(frames.size());
  const int patches = frames.front().patches();
  const int rows = spec_.class_tokens() + patches;
  const int tokens = patches / (info_.merge * info_.merge);
  const std::int64_t all_rows = std::int64_t{count} * rows;
  const std::int64_t taps = std::int64_t{rows} * FrameLayout::kTaps;
  Pass pass{.frames = frames,
            .patches = patches,
            .rows = rows,
            .tokens = tokens,
            .windows = count * tokens,
            .patch_order = keep_array<std::int32_t>(step, patches),
            .token_order = keep_array<std::int32_t>(step, tokens),
            .spans = keep_array<BatchSpan>(step, std::int64_t{count} * (1 + tokens)),
            .row_spans = keep_array<std::int32_t>(step, all_rows + 1),
            .taps = keep_array<std::int32_t>(step, taps),
            .tap_weights = keep_array<float>(step, taps)};
  pass.whole = {.rows = count * rows,
                .span_count = count,
                .max_span_tokens = rows,
                .spans = pass.spans,
                .row_spans = pass.row_spans};
  if (const std::int64_t frequencies = std::ssize(spec_.rope.frequencies); frequencies > 0) {
    pass.axis_angles = keep_array<float>(step, 2 * frequencies * patches / info_.merge);
    pass.angle_rows = keep_array<std::int32_t>(step, std::int64_t{4} * rows);
    pass.angles = step.keep(all_rows, 4 * frequencies, DType::kF32);
  }
  step.set_encoder_inputs({.angles = pass.angles, .split_angles = spec_.rope.split});
  return pass;
}

void VisionTower::upload_layout(Step& step, Pass& pass) const {
  const FrameLayout layout(spec_, pass.frames.front().rows(), pass.frames.front().columns());
  std::vector<BatchSpan> spans;
  for (const auto own : {std::span(layout.spans).first(1), std::span(layout.spans).subspan(1)}) {
    for (int frame = 0; frame < pass.count(); ++frame) {
      for (const BatchSpan& span : own) spans.emplace_back(span).first_row += frame * pass.rows;
    }
  }
  for (BatchSpan& span : spans) span.adapter = pass.frames.front().input->adapter;
  pass.windows = static_cast<int>(std::ssize(spans) - pass.count());
  Stream& stream = step.stream();
  upload_array(spans, pass.spans, stream);
  upload_array(layout.patches, pass.patch_order, stream);
  upload_array(layout.tokens, pass.token_order, stream);
  upload_array(layout.taps, pass.taps, stream);
  upload_array(layout.tap_weights, pass.tap_weights, stream);
  upload_array(layout.axis_angles, pass.axis_angles, stream);
  upload_array(layout.angle_rows, pass.angle_rows, stream);
  stream.fill(pass.row_spans, 0, (pass.whole.rows + 1) * std::int64_t{sizeof(std::int32_t)});
  if (!pass.angles.present()) return;
  const std::int64_t frequencies = pass.angles.cols / 4;
  const Matrix axis{pass.axis_angles, DType::kF32, std::ssize(layout.axis_angles) / frequencies,
                    frequencies};
  for (std::int64_t frame = 0; frame < pass.count(); ++frame) {
    const Matrix quarters{pass.angles.at<float>(frame * pass.rows), DType::kF32,
                          std::ssize(layout.angle_rows), frequencies};
    step.run(BlendRows{.table = axis, .ids = pass.angle_rows, .out = quarters});
  }
}

// A copy from pageable memory has taken its bytes when it returns.
void VisionTower::multiply_patches(Step& step, const Frame& frame, const Matrix& products) const {
  const Step::Frame scratch(step);
  const std::int64_t patches = frame.patches();
  const std::int64_t values = info_.patch_values;
  const std::int64_t most = std::min<std::int64_t>(patches, kUploadedPatches);
  // Room for all of the frame's pixels, or for some of its patches.
  void* uploaded = step.scratch(std::max(most, ceil_div(patches, 4)), values, DType::kF32).data;
  const Matrix padded = step.scratch(most, patch_weight_.cols, dtype_);
  const SegmentContent& image = *frame.input->image;
  const bool has_pixels = image.kind == SegmentKind::kPixels;
  const auto& [bytes, scale, shift] = image.pixels;
  CutPatches cut{.pixels = static_cast<const std::uint8_t*>(uploaded),
                 .rows = frame.rows(),
                 .columns = frame.columns(),
                 .side = info_.patch_side,
                 .depth = info_.patch_depth,
                 .square = spec_.patches.in_squares ? info_.merge : 1,
                 .channels_last = spec_.patches.channels_last,
                 .scale = {scale[0], scale[1], scale[2]},
                 .shift = {shift[0], shift[1], shift[2]}};
  const std::int64_t start = frame.index * patches * values;
  if (has_pixels) {
    const std::int64_t own = std::min(patches * values, std::ssize(bytes) - start);
    cut.pictures = static_cast<int>(own * cut.depth / (patches * values));
    const std::uint8_t* source = &bytes[start];
    step.communicate("upload an image", own,
                     [&](Stream& stream) { stream.copy(uploaded, source, own); });
  } else if (padded.cols > values) {
    step.run(FillRandom{padded.col_range(values, padded.cols - values)});
  }
  for (; cut.first < patches; cut.first += kUploadedPatches) {
    cut.out = padded.row_range(0, std::min(most, patches - cut.first));
    if (has_pixels) {
      step.run(cut);
    } else {
      const Matrix wide{uploaded, DType::kF32, cut.out.rows, values};
      step.communicate("upload an image", wide.bytes(), [&](Stream& stream) {
        stream.copy(uploaded, &image.values[start + cut.first * values], wide.bytes());
      });
      step.run(Convert{.in = {wide}, .out = {cut.out.col_range(0, values)}});
    }
    step.run(Gemm{.x = {cut.out},
                  .weight = {patch_weight_},
                  .bias = patch_bias_,
                  .out = {products.row_range(cut.first, cut.out.rows)},
                  .activations = dtype_});
  }
}

Residual VisionTower::embed(Step& step, const Pass& pass) const {
  const Step::Frame scratch(step);
  const Matrix x = step.keep(pass.whole.rows, spec_.hidden, dtype_);
  const Matrix products = step.scratch(pass.patches, spec_.hidden, dtype_);
  for (std::int64_t frame = 0; frame < pass.count(); ++frame) {
    const Matrix own = x.row_range(frame * pass.rows, pass.rows);
    multiply_patches(step, pass.frames[frame], products);
    if (class_token_.present()) {
      step.run(Convert{.in = {class_token_}, .out = {own.row_range(0, class_token_.rows)}});
    }
    step.run(Embed{products, pass.patch_order, own.row_range(spec_.class_tokens(), pass.patches)});
    if (!positions_.present()) continue;
    step.run(BlendRows{.table = positions_,
                       .taps = FrameLayout::kTaps,
                       .ids = pass.taps,
                       .weights = pass.tap_weights,
                       .adds = true,
                       .out = own});
  }
  if (first_norm_) (*first_norm_)(step, x, {x});
  return Residual(x);
}

void VisionTower::project(Step& step, const Pass& pass, Residual& x, int plane) const {
  const Step::Frame scratch(step);
  const Matrix states = step.scratch(pass.whole.rows, spec_.hidden, dtype_);
  if (last_norm_) {
    x.normalise(step, *last_norm_, {states});
  } else {
    x.copy_to(step, states);
  }
  // Class tokens lie between the frames' patches, and are dropped.
  const int dropped = spec_.class_tokens();
  const std::int64_t together = dropped > 0 ? 1 : pass.count();
  const Matrix tokens = step.scratch(together * pass.tokens, width_, dtype_);
  for (std::int64_t frame = 0; frame < pass.count(); ++frame) {
    if (frame % together == 0) {
      const Step::Pass fewer_rows(step, pass.whole);
      projectors_[plane](
          step, states.row_range(frame * pass.rows + dropped, together * pass.patches), tokens);
    }
    step.run(Embed{tokens.row_range(frame % together * pass.tokens, pass.tokens), pass.token_order,
                   pass.frames[frame].out.col_range(plane * tokens.cols, tokens.cols)});
  }
}

void VisionTower::run_pass(Step& step, const Pass& pass) const {
  step.set_batch(pass.whole);
  Residual x = embed(step, pass);
  for (int layer = 0; layer <= std::ssize(blocks_); ++layer) {
    for (int plane = 0; plane < std::ssize(projectors_); ++plane) {
      if (spec_.projectors[plane].layers == layer) project(step, pass, x, plane);
    }
    if (layer == std::ssize(blocks_)) break;
    step.set_batch(spec_.window > 0 && spec_.windowed[layer] ? pass.in_windows() : pass.whole);
    blocks_[layer](step, x);
  }
}

// A dry run's addresses only have to be non-null.
std::int64_t VisionTower::pass_bytes(std::span<const Frame> frames, Stream& stream) const {
  constexpr std::int64_t kUnlimited = std::int64_t{1} << 44;
  SingleRank alone;
  Step step({stream, alone, nullptr, /*dry_run=*/true}, {},
            Arena(patch_weight_.at<std::byte>(0), kUnlimited));
  step.set_adapters({}, frames.front().input->lora_rank_groups);
  run_pass(step, allocate_pass(step, frames));
  return step.arena().peak_bytes();
}

std::int64_t VisionTower::activation_bytes(Stream& stream, int lora_rank_groups) const {
  const SegmentContent largest{.kind = SegmentKind::kPatches,
                               .grid = {1, info_.merge, info_.max_tokens * info_.merge}};
  const TowerInput input{.image = &largest, .lora_rank_groups = lora_rank_groups};
  const Frame frame{&input, 0, {patch_weight_.data, dtype_, info_.max_tokens, info_.width}};
  return pass_bytes({&frame, 1}, stream);
}

// Consecutive frames of one size and adapter share a pass, as far as the arena has room.
void VisionTower::run(std::span<const TowerInput> inputs, const AdapterTables& adapters,
                      Stream& stream, Arena arena) const {
  std::vector<Frame> frames;
  for (const TowerInput& input : inputs) {
    const int count = input.image->grid.frames;
    const std::int64_t tokens = input.out.rows / count;
    for (int index = 0; index < count; ++index) {
      frames.push_back({&input, index, input.out.row_range(index * tokens, tokens)});
    }
  }
  for (std::span<const Frame> left = frames; !left.empty();) {
    const Frame& first = left.front();
    const auto other = std::ranges::find_if(left, [&](const Frame& frame) {
      return frame.rows() != first.rows() || frame.columns() != first.columns() ||
             frame.input->adapter != first.input->adapter;
    });
    const std::int64_t alike = other - left.begin();
    const std::int64_t most = std::max(kPatchesInPass / first.patches(), 1);
    std::int64_t count = ceil_div(alike, ceil_div(alike, most));  // so that no pass is a remnant
    while (count > 1 && pass_bytes(left.first(count), stream) > arena.bytes()) {
      count = ceil_div(count, 2);
    }
    SingleRank alone;
    Step step({stream, alone}, {}, arena);
    step.set_adapters(adapters, first.input->lora_rank_groups);
    Pass pass = allocate_pass(step, left.first(count));
    upload_layout(step, pass);
    run_pass(step, pass);
    left = left.subspan(count);
  }
}

}  // namespace tokenmill
