#include "kernels/lora/token_rows.h"

#include <cmath>
#include <cstring>
#include <map>

#include "support/device_test.h"

namespace tokenmill {
namespace {

// Four adapters: with a few rows, with none, with more groups than a GPU has blocks, and with a
// smaller vocabulary.
class TokenRowsTest : public DeviceTest {
 protected:
  static constexpr int kVocab = 4001;
  static constexpr int kWidest = kVocab + 12;
  static constexpr int kVocabs[4] = {kVocab + 3, 0, kWidest, 700};

  struct Row {
    std::vector<float> values{};
    float bias = 0;
  };

  static bool has_row(int slot, int token) {
    if (slot == 0) return token % 500 == 1 || (token >= kVocab && token < kVocabs[0]);
    return slot == 2 || (slot == 3 && token == 6);
  }

  // The rows of `slots_`: -1 is a span without an adapter, and -2 is an inert row.
  Batch make_batch(const std::vector<std::pair<int, int>>& runs) {
    std::vector<BatchSpan> spans;
    std::vector<std::int32_t> row_spans;
    slots_.clear();
    for (const auto& [slot, count] : runs) {
      row_spans.insert(row_spans.end(), count, slot == -2 ? -1 : static_cast<int>(spans.size()));
      slots_.insert(slots_.end(), count, slot);
      if (slot != -2) spans.push_back({.adapter = slot});
    }
    return {.rows = static_cast<int>(slots_.size()),
            .span_count = static_cast<int>(spans.size()),
            .spans = upload(spans),
            .row_spans = upload(row_spans)};
  }

  // With `large`, the third has all its rows.
  AdapterTables make_tables(int width, DType dtype, bool large) {
    std::vector<std::byte> pool(kAdapterUnit);
    const auto take = [&](std::int64_t bytes) {
      const std::size_t start = pool.size();
      pool.resize(start + round_up(bytes, kAdapterUnit));
      return static_cast<std::uint32_t>(start / kAdapterUnit);
    };
    std::vector<std::byte> directory(std::size_t{4} * 2 * AdapterEntry::bytes(1));
    rows_.clear();
    for (int slot = 0; slot < 4; ++slot) {
      std::vector<RowGroup> groups;
      for (int token = 0, count = 0; token < (large || slot != 2 ? kWidest : 19); ++token) {
        if (!has_row(slot, token)) continue;
        const int member = count++ % kRankGroup;
        if (member == 0) {
          groups.push_back({.values = take(kRankGroup * width * size_of(dtype))});
          std::ranges::fill(groups.back().tokens, RowGroup::kNoToken);
        }
        const Row& row = rows_[{slot, token}] = {
            random_values(width, 4 * token + slot, 0.1F, dtype), static_cast<float>(token % 3)};
        groups.back().tokens[member] = token;
        groups.back().biases[member] = row.bias;
        narrow(row.values.data(),
               &pool[groups.back().values * kAdapterUnit + member * width * size_of(dtype)], dtype,
               width);
      }
      const std::span bytes = std::as_bytes(std::span(groups));
      const AdapterEntry entry{.row_groups = static_cast<int>(groups.size()),
                               .rows = take(std::ssize(bytes)),
                               .vocab = kVocabs[slot]};
      std::ranges::copy(bytes, pool.begin() + entry.rows * kAdapterUnit);
      std::memcpy(&directory[(2 * slot + 1) * AdapterEntry::bytes(1)], &entry, sizeof(entry));
    }
    return {upload(pool), upload(directory), 2, 1};
  }

  std::vector<int> slots_;
  std::map<std::pair<int, int>, Row> rows_;  // by slot and token
};
TM_TEST_ON_EACH_DEVICE(TokenRowsTest);

TEST_P(TokenRowsTest, OnlyAnAdaptersOwnTokensGetItsEmbeddings) {
  constexpr int kWidth = 264;
  const Batch batch = make_batch({{0, 6}, {-1, 1}, {1, 1}, {2, 4}, {3, 2}, {-2, 1}});
  const std::vector<std::int32_t> tokens{1, 2, kVocab + 2, kVocab + 3, -1, 3501, 1, 1,
                                         0, 8, 18,         19,         6,  7,    1};
  std::vector<float> expected = random_values(batch.rows * kWidth, 1, 1, DType::kBF16);
  const Matrix out = upload(expected, batch.rows, DType::kBF16);
  run(ReplaceEmbeddings{make_tables(kWidth, DType::kBF16, false), 1, batch, upload(tokens), out},
      stream());
  int replaced = 0;
  for (int row = 0; row < batch.rows; ++row) {
    const auto own = rows_.find({slots_[row], tokens[row]});
    if (own == rows_.end()) continue;
    std::ranges::copy(own->second.values, &expected[row * kWidth]);
    ++replaced;
  }
  EXPECT_EQ(replaced, 7);
  EXPECT_EQ(download(out), expected);
}

TEST_P(TokenRowsTest, OnlyAnAdaptersOwnTokensGetItsLogits) {
  std::vector<std::pair<int, int>> many_tiles;  // more than a block looks at in one pass
  many_tiles.reserve(270);
  for (int i = 0; i < 270; ++i) many_tiles.emplace_back(i % 2 == 0 ? 1 : i / 2 % 2 * 3, 1);
  const std::vector<std::pair<int, int>> mixed{{0, 1},  {-1, 2}, {2, 1}, {1, 1},
                                               {0, 24}, {-2, 2}, {2, 3}, {3, 1}};
  for (const auto& [runs, width, dtype, large] : {std::tuple{mixed, 24, DType::kBF16, true},
                                                  {mixed, 1304, DType::kF16, false},
                                                  {many_tiles, 8, DType::kBF16, false}}) {
    SCOPED_TRACE(width);
    const Batch batch = make_batch(runs);
    PlanAdapters plan{.batch = batch, .rows = batch.rows};
    plan.tiles = static_cast<AdapterTile*>(poisoned(plan.tile_count() * sizeof(AdapterTile)));
    run(plan, stream());
    const std::vector<float> x = random_values(batch.rows * width, 2, 1, dtype);
    std::vector<float> expected(std::size_t{kWidest} * batch.rows, -7);
    const Matrix out = upload(expected, batch.rows, DType::kF32);
    run(ReplaceLogits{make_tables(width, dtype, large), 1, plan.tiles, plan.tile_count(),
                      upload(x, batch.rows, dtype), out},
        stream());
    for (const auto& [key, own] : rows_) {
      for (int row = 0; row < batch.rows; ++row) {
        if (slots_[row] != key.first) continue;
        double sum = own.bias;
        for (int i = 0; i < width; ++i) sum += own.values[i] * x[row * width + i];
        expected[row * kWidest + key.second] = static_cast<float>(sum);
      }
    }
    EXPECT_LT(relative_error(download(out), expected), 1e-6);
  }
}

TEST_P(TokenRowsTest, EachRowEndsWithItsOwnVocabulary) {
  const Batch batch = make_batch({{3, 1}, {-1, 1}, {0, 2}, {1, 1}, {2, 1}});
  const std::vector<std::int32_t> gather{5, 3, 0, -1, 1, 4};
  const std::vector<int> ends{kWidest, kVocab + 3, 700, kVocab, kVocab, kVocab};
  std::vector<float> expected = random_values(std::ssize(gather) * kWidest, 3);
  const Matrix logits = upload(expected, std::ssize(gather), DType::kF32);
  run(BanAbsentTokens{make_tables(8, DType::kBF16, false), 1, batch, upload(gather), kVocab,
                      logits},
      stream());
  for (int i = 0; i < std::ssize(expected); ++i) {
    if (i % kWidest >= ends[i / kWidest]) expected[i] = -INFINITY;
  }
  EXPECT_EQ(download(logits), expected);
}

}  // namespace
}  // namespace tokenmill
