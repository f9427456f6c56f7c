#include "engine/segments.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"

namespace tokenmill {
namespace {

constexpr int kMaxGridSide = 1 << 16;
// That videos may add to a prompt's. Above it, FP32 no longer counts them.
constexpr int kMaxFramePositions = 1 << 24;

void check_values(const SegmentContent& content, std::int64_t rows, int width) {
  require(std::ssize(content.values) == rows * width, "it has {} values, and needs {} rows of {}",
          content.values.size(), rows, width);
  // Without an early exit, the loop is vectorised.
  constexpr std::uint32_t kExponent = 0x7f800000;
  std::uint32_t largest = 0;
  for (const float value : content.values) {
    largest = std::max(largest, std::bit_cast<std::uint32_t>(value) & kExponent);
  }
  require(largest != kExponent, "its values hold NaN or an infinity");
}

void check_pixels(const SegmentContent& content, const TowerInfo& tower) {
  const auto& [bytes, scale, shift] = content.pixels;
  const int side = tower.patch_side;
  const int depth = tower.patch_depth;
  require(tower.patch_values == 3 * depth * side * side, "the tower does not read RGB pixels");
  const std::int64_t height = std::int64_t{content.grid.rows} * side;
  const std::int64_t width = std::int64_t{content.grid.columns} * side;
  const std::int64_t pictures = std::ssize(bytes) / (height * width * 3);
  require(pictures * height * width * 3 == std::ssize(bytes) &&
              ceil_div(pictures, depth) == content.grid.frames,
          "it has {} bytes of pixels, and needs pictures of {} x {} x 3, {} to a frame",
          bytes.size(), height, width, depth);
  const auto is_finite = [](float value) { return std::isfinite(value); };
  require(std::ranges::all_of(scale, is_finite) && std::ranges::all_of(shift, is_finite),
          "its scale or shift holds NaN or an infinity");
}

void check_grid(const PatchGrid& grid, const TowerInfo& tower) {
  const auto [frames, rows, columns] = grid;
  const std::string shape = text("its grid is {} x {} x {} patches", frames, rows, columns);
  require(
      std::min({frames, rows, columns}) > 0 && std::max({frames, rows, columns}) <= kMaxGridSide,
      "{}; each must be from 1 to {}", shape, kMaxGridSide);
  require(rows % tower.merge == 0 && columns % tower.merge == 0,
          "{}; rows and columns must be multiples of {}", shape, tower.merge);
  require(tower.side == 0 || (frames == 1 && rows == tower.side && columns == tower.side),
          "{}, and the tower takes 1 x {} x {}", shape, tower.side, tower.side);
}

// Its tokens see each other, so they must all run in one step.
void check_whole_image(int tokens, const OutputParams& output, const SegmentLimits& limits) {
  const int most = std::min(limits.step.rows, limits.tower.value().max_tokens);
  require(tokens <= most,
          "it has {} tokens, and this model runs an image in one step, of at most {}; raise "
          "max_num_tokens or use a smaller image",
          tokens, most);
  if (!output.prompt_logprobs && !output.context_logits) return;
  const bool returns_logits = output.context_logits || output.generation_logits;
  const int scored = returns_logits ? limits.step.returned_rows : limits.step.logit_rows;
  require(tokens <= scored,
          "it has {} tokens, which this model runs in one step, and a step has {} for {}; do "
          "without prompt_logprobs and context_logits",
          tokens, returns_logits ? "logits" : "log-probabilities", scored);
}

void check_segment(const InputSegment& segment, const Request& request,
                   const SegmentLimits& limits) {
  require(segment.content != nullptr, "it has no content");
  const SegmentContent& content = *segment.content;
  const int tokens = segment.end - segment.begin;
  if (content.kind == SegmentKind::kEmbeddings) {
    return check_values(content, tokens, limits.rules.embedding_width);
  }
  require(limits.tower.has_value(), "it is an image, and the engine has loaded no vision tower: {}",
          limits.tower_obstacle);
  const TowerInfo& tower = limits.tower.value();
  const PatchGrid& grid = content.grid;
  check_grid(grid, tower);
  require(tower.tokens(grid) == tokens,
          "its grid is {} x {} x {} patches, which make {} tokens, and it covers {}", grid.frames,
          grid.rows, grid.columns, tower.tokens(grid), tokens);
  require(std::isfinite(content.frame_step) && content.frame_step >= 0,
          "frame_step is {}; it must be finite, and at least 0", content.frame_step);
  if (limits.rules.bidirectional_images) check_whole_image(tokens, request.output, limits);
  if (content.kind == SegmentKind::kFeatures) return check_values(content, tokens, tower.width);
  validate_image(content, tower);
}

Sha256 digest_of_segment(const SegmentContent& content, int tokens) {
  const bool is_named = !content.digest.empty();
  const std::array header{static_cast<int>(content.kind),
                          tokens,
                          content.grid.frames,
                          content.grid.rows,
                          content.grid.columns,
                          std::bit_cast<int>(content.frame_step),
                          is_named ? 1 : 0};
  const auto head = std::as_bytes(std::span(header));
  if (is_named) return sha256({head, std::as_bytes(std::span(content.digest))});
  if (content.kind != SegmentKind::kPixels) {
    return sha256({head, std::as_bytes(std::span(content.values))});
  }
  const auto& [bytes, scale, shift] = content.pixels;
  return sha256({head, std::as_bytes(std::span(scale)), std::as_bytes(std::span(shift)),
                 std::as_bytes(std::span(bytes))});
}

}  // namespace

// The largest image fits, beside a step's worth of others.
void allow_segments(StepLimits& limits, const ModelInfo& model) {
  limits.segment_width = model.tower ? model.tower->width : model.segments.embedding_width;
  limits.feature_rows = model.tower ? model.tower->max_tokens + limits.rows : 0;
}

int longest_whole_span(const ModelInfo& model, int step_rows) {
  if (!model.tower || !model.segments.bidirectional_images) return 1;
  return std::min(model.tower->max_tokens, step_rows);
}

void validate_image(const SegmentContent& image, const TowerInfo& tower) {
  check_grid(image.grid, tower);
  const std::int64_t tokens = tower.tokens(image.grid);
  require(tokens <= tower.max_tokens,
          "it has {} tokens, and the tower takes at most {}; use a smaller image, or raise "
          "max_image_tokens",
          tokens, tower.max_tokens);
  if (image.kind == SegmentKind::kPixels) return check_pixels(image, tower);
  check_values(image, image.grid.patches(), tower.patch_values);
}

void validate_segments(const Request& request, const SegmentLimits& limits) {
  int covered = 0;
  double frame_positions = 0;
  for (const InputSegment& segment : request.segments) {
    try {
      require(segment.begin >= 0 && segment.begin < segment.end &&
                  segment.end <= std::ssize(request.prompt),
              "it must cover at least one of the prompt's {} tokens, and nothing else",
              request.prompt.size());
      require(segment.begin >= covered, "the one before it ends at {}; they must be in order",
              covered);
      check_segment(segment, request, limits);
      const SegmentContent& content = *segment.content;
      if (content.kind != SegmentKind::kEmbeddings) {
        frame_positions += (content.grid.frames - 1) * static_cast<double>(content.frame_step);
      }
      require(frame_positions <= kMaxFramePositions,
              "with a frame_step of {}, the prompt's frames take over {} positions",
              content.frame_step, kMaxFramePositions);
    } catch (const InvalidArgument& error) {
      fail("the segment from {} to {}: {}", segment.begin, segment.end, error.what());
    }
    covered = segment.end;
  }
}

void refuse_images_for_adapter(const Request& request) {
  const auto needs_tower = [](const InputSegment& one) { return one.content->needs_tower(); };
  require(
      std::ranges::none_of(request.segments, needs_tower),
      "the adapter takes only text, since it changes the vision tower by more than LoRA or DoRA "
      "on the linear layers of its blocks and projectors, or beyond max_lora_rank or "
      "lora_target_modules; merge it into the model");
}

PromptSegments settle_segments(const std::vector<InputSegment>& segments,
                               const SegmentLimits& limits) {
  std::vector<PromptSegment> settled;
  for (const auto& [begin, end, content] : segments) {
    PromptSegment& segment = settled.emplace_back(
        PromptSegment{begin, end, content, digest_of_segment(*content, end - begin)});
    if (content->kind == SegmentKind::kEmbeddings) continue;
    segment.whole = limits.rules.bidirectional_images;
    if (!limits.rules.mrope) continue;
    const int merge = limits.tower.value().merge;
    const auto [frames, rows, columns] = content->grid;
    segment.rope_grid = PatchGrid{frames, rows / merge, columns / merge};
  }
  return PromptSegments(std::move(settled));
}

}  // namespace tokenmill
