#include "scene.h"

#include <algorithm>
#include <random>

namespace tokenmill {

Scene::Scene(const SceneSettings& settings, const std::vector<TestSpan>& test_spans)
    : settings(settings),
      cache{{1, 3 * std::int64_t{kStateAlignment}},
            settings.fp8_cache ? DType::kFp8 : settings.dtype,
            settings.fp8_cache ? 0.03F : 1,
            settings.fp8_cache ? 0.02F : 1} {
  constexpr std::uint32_t kAbsent = 0xfffffff0;
  const int shift = settings.page_shift;
  std::vector<std::size_t> present;
  const auto add_row = [&](int position, int span) {
    positions.push_back(position);
    row_spans.push_back(span);
  };
  for (const TestSpan& given : test_spans) {
    const int index = static_cast<int>(spans.size());
    BatchSpan& span = spans.emplace_back(
        BatchSpan{static_cast<int>(positions.size()), given.tokens, given.start, given.tokens});
    sequences.push_back(given.sequence < 0 ? index : given.sequence);
    for (int i = 0; i < given.tokens; ++i) add_row(given.start + i, index);
    if (index % 3 == 2) add_row(-1, -1);
    counts.max_span_tokens = std::max(counts.max_span_tokens, given.tokens);

    page_tables.push_back(kAbsent);
    const int first = settings.shape.visibility.begin(given.start) >> shift;
    span.table[cache.state.kind] = static_cast<int>(page_tables.size()) - first;
    for (int at = first << shift; given.tokens > 0 && at < given.start + given.tokens;
         at += 1 << shift) {
      present.push_back(page_tables.size());
      page_tables.push_back(0);
    }
  }
  add_row(-1, -1);
  page_tables.push_back(kAbsent);

  const std::int64_t page_bytes =
      cache.state.offset +
      round_up(kv_bytes_per_token(settings.shape, cache.dtype) << shift, kStateAlignment);
  std::shuffle(present.begin(), present.end(), std::mt19937(present.size()));
  std::int64_t bytes = 0;
  for (const std::size_t entry : present) {
    page_tables[entry] = (settings.unused_bytes + bytes) / kStateAlignment;
    bytes += page_bytes;
  }
  pool.assign(std::max(bytes, page_bytes), std::byte{0xff});
  counts.rows = static_cast<int>(positions.size());
  counts.span_count = static_cast<int>(spans.size());
  counts.page_shift = shift;
  counts.pool_bytes = settings.unused_bytes + std::ssize(pool);
}

std::int64_t Scene::offset(int span, int part, int position) const {
  const int page_tokens = counts.page_tokens();
  const std::int64_t page =
      page_tables[spans[span].table[cache.state.kind] + position / page_tokens];
  return page * kStateAlignment - settings.unused_bytes + cache.state.offset +
         (std::int64_t{part} * page_tokens + position % page_tokens) * row_bytes();
}

Batch SceneTest::place(const Scene& scene) {
  Batch batch = scene.counts;
  batch.spans = upload(scene.spans);
  // Attention has no use for `batch.positions`, which stays null.
  batch.cache_index = batch.rope_positions = upload(scene.positions);
  batch.row_spans = upload(scene.row_spans);
  batch.page_tables = upload(scene.page_tables);
  batch.pool = pools_.emplace_back(device().allocate(batch.pool_bytes, "a test")).data();
  overwrite(batch.pool + scene.settings.unused_bytes, scene.pool);
  return batch;
}

void SceneTest::replace(const Batch& batch, Scene scene) {
  ASSERT_LE(scene.counts.rows, batch.rows);
  ASSERT_LE(scene.counts.span_count, batch.span_count);
  ASSERT_LE(scene.counts.max_span_tokens, batch.max_span_tokens);
  ASSERT_LE(scene.counts.pool_bytes, batch.pool_bytes);
  scene.spans.resize(batch.span_count);
  scene.positions.resize(batch.rows, -1);
  scene.row_spans.resize(batch.rows, -1);
  overwrite(batch.spans, scene.spans);
  overwrite(batch.cache_index, scene.positions);
  overwrite(batch.row_spans, scene.row_spans);
  overwrite(batch.page_tables, scene.page_tables);
  overwrite(batch.pool + scene.settings.unused_bytes, scene.pool);
}

}  // namespace tokenmill
