#include "kernels/lora/lora.h"

#include <cstring>

#include "support/device_test.h"

namespace tokenmill {
namespace {

// Three adapters over three targets, in a pool and a directory that are built by hand.
class LoraOpsTest : public DeviceTest {
 protected:
  static constexpr int kGroups = kMaxAdapterRank / kRankGroup;
  static constexpr TargetRange kTargets{.first = 1, .count = 3, .columns = {0, 531, 538, 570}};
  static constexpr int kOutputs = 570;

  struct Update {
    float scale = 0;
    std::vector<std::vector<float>> downs{};  // per group
    std::vector<std::vector<float>> ups{};
    std::vector<float> gains{};
  };

  std::uint32_t add_to_pool(const std::vector<float>& values, DType dtype) {
    const std::size_t start = pool_.size();
    pool_.resize(start + round_up(values.size() * size_of(dtype), kAdapterUnit));
    narrow(values.data(), &pool_[start], dtype, std::ssize(values));
    return start / kAdapterUnit;
  }

  AdapterTables make_tables(int inputs, DType dtype) {
    constexpr int kGroupsOf[3][3] = {{2, 1, 2}, {1, 0, kGroups}, {0, 3, 1}};
    pool_.clear();
    std::vector<std::byte> directory(std::size_t{3} * 4 * AdapterEntry::bytes(kGroups));
    int seed = 100;
    for (int slot = 0; slot < 3; ++slot) {
      for (int target = 0; target < 3; ++target) {
        const int width = kTargets.columns[target + 1] - kTargets.columns[target];
        Update& update = updates_[slot][target] = {.scale = 0.5F + static_cast<float>(target)};
        AdapterEntry entry{kGroupsOf[slot][target], update.scale};
        std::byte* out = &directory[(slot * 4 + 1 + target) * AdapterEntry::bytes(kGroups)];
        for (int i = 0; i < entry.groups; ++i) {
          update.downs.push_back(random_values(kRankGroup * inputs, ++seed, 0.1F, dtype));
          update.ups.push_back(random_values(width * kRankGroup, ++seed, 0.2F, dtype));
          const AdapterEntry::RankGroup group{add_to_pool(update.downs.back(), dtype),
                                              add_to_pool(update.ups.back(), dtype)};
          std::memcpy(out + AdapterEntry::bytes(i), &group, sizeof(group));
        }
        if (slot == 2 && entry.groups > 0) {
          update.gains = random_values(width, ++seed);
          entry.gains = add_to_pool(update.gains, DType::kF32);
        }
        std::memcpy(out, &entry, sizeof(entry));
      }
    }
    return {upload(pool_), upload(directory), 4, kGroups};
  }

  void add_update(int slot, const float* x, int inputs, const float* bias, float* out) const {
    for (int target = 0; target < 3; ++target) {
      const Update& update = updates_[slot][target];
      const int first = kTargets.columns[target];
      for (std::size_t rank = 0; rank < update.downs.size() * kRankGroup; ++rank) {
        const float* down = &update.downs[rank / kRankGroup][rank % kRankGroup * inputs];
        double low = 0;
        for (int i = 0; i < inputs; ++i) low += down[i] * x[i];
        for (int col = 0; first + col < kTargets.columns[target + 1]; ++col) {
          out[first + col] += update.scale * low *
                              update.ups[rank / kRankGroup][col * kRankGroup + rank % kRankGroup];
        }
      }
      for (int col = first; col < first + std::ssize(update.gains); ++col) {
        out[col] = update.gains[col - first] * (out[col] - bias[col]) + bias[col];
      }
    }
  }

 private:
  std::vector<std::byte> pool_;
  Update updates_[3][3];
};
TM_TEST_ON_EACH_DEVICE(LoraOpsTest);

TEST_P(LoraOpsTest, EachRowGetsItsOwnAdapterAndTheRestAreUntouched) {
  // (adapter, rows). -1 is a span without one, and -2 is inert rows.
  const std::vector<std::pair<int, int>> runs{{0, 1},  {1, 1}, {-1, 2}, {2, 37}, {2, 1},
                                              {-2, 3}, {1, 2}, {0, 12}, {-2, 5}};
  std::vector<BatchSpan> spans;
  std::vector<std::int32_t> row_spans;
  std::vector<int> slots;
  for (const auto& [adapter, count] : runs) {
    row_spans.insert(row_spans.end(), count, adapter == -2 ? -1 : static_cast<int>(spans.size()));
    slots.insert(slots.end(), count, adapter);
    if (adapter != -2) spans.push_back({.adapter = adapter});
  }
  const auto rows = static_cast<int>(slots.size());
  PlanAdapters plan{.batch = {.rows = rows,
                              .span_count = static_cast<int>(spans.size()),
                              .spans = upload(spans),
                              .row_spans = upload(row_spans)},
                    .rows = rows};
  plan.tiles = static_cast<AdapterTile*>(poisoned(plan.tile_count() * sizeof(AdapterTile)));
  run(plan, stream());

  for (const auto& [inputs, splits, dtype, out_dtype] :
       {std::tuple{72, 1, DType::kBF16, DType::kBF16},
        {1304, 1, DType::kF16, DType::kF32},
        {1304, 3, DType::kBF16, DType::kF32},
        {2056, 8, DType::kF16, DType::kF16}}) {
    SCOPED_TRACE(testing::Message() << inputs << " inputs in " << splits);
    std::vector<float> x = random_values(rows * inputs, 1, 1, dtype);
    const std::vector<float> bias = random_values(kOutputs, 2, 1, dtype);
    std::vector<float> expected = random_values(rows * kOutputs, 3, 1, out_dtype);
    const Matrix out = upload(expected, rows, out_dtype);
    const LowRank low{.tables = make_tables(inputs, dtype),
                      .dtype = dtype,
                      .targets = kTargets,
                      .tiles = plan.tiles,
                      .tile_count = plan.tile_count(),
                      .rows = rows,
                      .groups = kGroups,
                      .splits = on_gpu() ? splits : 1,
                      .ranks = poisoned(splits * rows, 3 * kMaxAdapterRank, DType::kF32)};
    for (int row = 0; row < rows; ++row) {
      float* own = &x[row * inputs];
      if (slots[row] < 0) {
        std::fill_n(own, inputs, std::numeric_limits<float>::quiet_NaN());
      } else {
        add_update(slots[row], own, inputs, bias.data(), &expected[row * kOutputs]);
      }
    }
    run(Shrink{.low = low, .x = upload(x, rows, dtype)}, stream());
    run(Expand{.low = low, .bias = upload(bias, 1, dtype), .out = out}, stream());

    const std::vector<float> actual = download(out);
    const double rounding = out_dtype == DType::kBF16 ? 0x1p-8 : 0x1p-11;
    for (int row = 0; row < rows; ++row) {
      const auto of_row = [&](const std::vector<float>& all) {
        return std::vector(all.begin() + row * kOutputs, all.begin() + (row + 1) * kOutputs);
      };
      const double bound = out_dtype == DType::kF32 ? 1e-5 : rounding;
      EXPECT_LE(relative_error(of_row(actual), of_row(expected)), slots[row] < 0 ? 0 : bound)
          << row;
    }
  }
}

}  // namespace
}  // namespace tokenmill
