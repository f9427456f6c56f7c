#include "kernels/lora/row_lora.h"

#include <array>
#include <cstring>

#include "support/device_test.h"

namespace tokenmill {
namespace {

// Two adapters of targets 1 and 2, in a pool and a directory that are built by hand.
class RowLoraTest : public DeviceTest {
 protected:
  static constexpr int kGroups = kMaxAdapterRank / kRankGroup;
  // Each row's adapter. -1 is a span without one, and -2 an inert row.
  static constexpr std::array kSlots{0, 1, -1, 1, -2, 0, 1};
  static constexpr int kRows = kSlots.size();

  // As a dense matrix.
  struct Update {
    std::vector<double> delta{};  // [outputs, inputs]; empty if there is none
    std::vector<float> gains{};

    float gain(int output) const { return gains.empty() ? 1 : gains[output]; }
  };

  void start(DType dtype, int inputs) {
    dtype_ = dtype;
    inputs_ = inputs;
    pool_.clear();
    directory_.assign(std::size_t{2} * 3 * AdapterEntry::bytes(kGroups), {});
  }
  std::byte* directory_entry(int slot, int target) {
    return &directory_[(slot * 3 + target) * AdapterEntry::bytes(kGroups)];
  }
  AdapterTables tables() { return {upload(pool_), upload(directory_), 3, kGroups}; }

  std::uint32_t add_bytes(const std::vector<std::byte>& bytes) {
    const std::size_t start = pool_.size();
    pool_.insert(pool_.end(), bytes.begin(), bytes.end());
    pool_.resize(round_up(pool_.size(), kAdapterUnit));
    return start / kAdapterUnit;
  }
  std::uint32_t add_values(const std::vector<float>& values, DType dtype) {
    std::vector<std::byte> bytes(values.size() * size_of(dtype));
    narrow(values.data(), bytes.data(), dtype, std::ssize(values));
    return add_bytes(bytes);
  }

  // Writes its entry to `out`.
  Update add_update(int groups, int outputs, bool dora, std::byte* out) {
    if (groups == 0) return {};
    Update update{std::vector<double>(outputs * inputs_)};
    AdapterEntry entry{groups, 0.25F * static_cast<float>(1 + seed_ % 3)};
    for (int index = 0; index < groups; ++index) {
      const std::vector<float> down = random_values(kRankGroup * inputs_, ++seed_, 0.1F, dtype_);
      const std::vector<float> up = random_values(outputs * kRankGroup, ++seed_, 0.4F, dtype_);
      const AdapterEntry::RankGroup group{add_values(down, dtype_), add_values(up, dtype_)};
      std::memcpy(out + AdapterEntry::bytes(index), &group, sizeof(group));
      for (int i = 0; i < outputs * kRankGroup; ++i) {
        double* row = &update.delta[i / kRankGroup * inputs_];
        const float* source = &down[i % kRankGroup * inputs_];
        for (int col = 0; col < inputs_; ++col) row[col] += entry.scale * up[i] * source[col];
      }
    }
    if (dora) {
      update.gains = random_values(outputs, ++seed_);
      entry.gains = add_values(update.gains, DType::kF32);
    }
    std::memcpy(out, &entry, sizeof(entry));
    return update;
  }

  void add_forward(const Update& update, int first, int count, const float* x, float* out) const {
    if (update.delta.empty()) return;
    for (int i = 0; i < count; ++i) {
      double sum = out[i];
      for (int col = 0; col < inputs_; ++col) {
        sum += update.delta[(first + i) * inputs_ + col] * x[col];
      }
      out[i] = static_cast<float>(update.gain(first + i) * sum);
    }
  }

  Batch batch() {
    std::vector<BatchSpan> spans;
    std::vector<std::int32_t> row_spans;
    for (const int slot : kSlots) {
      row_spans.push_back(slot == -2 ? -1 : static_cast<int>(spans.size()));
      if (slot != -2) spans.push_back({.adapter = slot});
    }
    return {.rows = kRows,
            .span_count = static_cast<int>(spans.size()),
            .spans = upload(spans),
            .row_spans = upload(row_spans)};
  }

  // Rows that `expected` leaves as they were `before` must be the same to the bit.
  void expect_rows(const Matrix& matrix, const std::vector<float>& before,
                   const std::vector<float>& expected) {
    const std::vector<float> actual = download(matrix);
    for (std::int64_t row = 0; row < matrix.rows; ++row) {
      const auto of_row = [&](const std::vector<float>& all) {
        return std::vector(all.begin() + row * matrix.cols, all.begin() + (row + 1) * matrix.cols);
      };
      const double rounding = dtype_ == DType::kBF16 ? 0x1p-8 : 0x1p-11;
      EXPECT_LE(relative_error(of_row(actual), of_row(expected)),
                of_row(before) == of_row(expected) ? 0 : rounding)
          << row;
    }
  }

 private:
  DType dtype_ = DType::kBF16;
  int inputs_ = 0;
  int seed_ = 100;
  std::vector<std::byte> pool_;
  std::vector<std::byte> directory_;
};
TM_TEST_ON_EACH_DEVICE(RowLoraTest);

TEST_P(RowLoraTest, EachPairGetsItsRowsAdapterOfItsExpert) {
  constexpr TargetRange kTargets{.first = 1, .count = 2, .columns = {0, 264, 288}};
  constexpr int kOutputs = 288;
  constexpr int kPairs = 2 * kRows;
  // By adapter, target and held expert. The rank holds experts 1 to 3 of 5.
  constexpr int kGroupsOf[2][2][3] = {{{1, 2, 0}, {0, 0, 0}}, {{3, 1, 1}, {1, kGroups, 2}}};
  const std::vector<std::int32_t> chosen{1, 3, 2, 0, 1, 2, 3, 1, -1, -1, 2, 4, 2, 3};
  const std::vector<std::int32_t> places{2, 9, 5, -1, 0, 3, 7, 1, -1, -1, 6, -1, 4, 8};
  for (const auto& [inputs, gather, dtype] :
       {std::tuple{1096, true, DType::kBF16}, {40, false, DType::kF16}}) {
    start(dtype, inputs);
    Update updates[2][2][3];
    for (int slot = 0; slot < 2; ++slot) {
      for (int target = 0; target < 2; ++target) {
        const AdapterEntry all{std::ranges::max(kGroupsOf[slot][target])};
        const int width = kTargets.columns[target + 1] - kTargets.columns[target];
        std::vector<std::byte> table(std::size_t{3} * AdapterEntry::bytes(all.groups));
        for (int expert = 0; expert < 3; ++expert) {
          updates[slot][target][expert] =
              add_update(kGroupsOf[slot][target][expert], width, /*dora=*/slot == 1,
                         &table[expert * AdapterEntry::bytes(all.groups)]);
        }
        const AdapterEntry::RankGroup link{.down = add_bytes(table)};
        std::memcpy(directory_entry(slot, 1 + target), &all, sizeof(all));
        std::memcpy(directory_entry(slot, 1 + target) + sizeof(all), &link, sizeof(link));
      }
    }
    const int x_rows = gather ? kRows : kPairs;
    const std::vector<float> known = random_values(x_rows * inputs, 1, 1, dtype);
    std::vector<float> x(known.size(), std::numeric_limits<float>::quiet_NaN());
    const std::vector<float> before = random_values(kPairs * kOutputs, 2, 1, dtype);
    std::vector<float> expected = before;
    for (int pair = 0; pair < kPairs; ++pair) {
      const int slot = kSlots[pair / 2];
      if (slot < 0 || places[pair] < 0) continue;
      const int at = (gather ? pair / 2 : places[pair]) * inputs;
      std::copy_n(&known[at], inputs, &x[at]);
      for (int target = 0; target < 2; ++target) {
        const int first = kTargets.columns[target];
        add_forward(updates[slot][target][chosen[pair] - 1], 0,
                    kTargets.columns[target + 1] - first, &x[at],
                    &expected[places[pair] * kOutputs + first]);
      }
    }
    const Matrix out = upload(before, kPairs, dtype);
    run(AdaptExperts{.tables = tables(),
                     .targets = kTargets,
                     .batch = batch(),
                     .routes = {.rows = kRows,
                                .choices = 2,
                                .experts = 5,
                                .first_expert = 1,
                                .held_experts = 3,
                                .chosen = upload(chosen),
                                .places = upload(places)},
                     .x = upload(x, x_rows, dtype),
                     .gather = gather,
                     .out = out},
        stream());
    expect_rows(out, before, expected);
  }
}

TEST_P(RowLoraTest, EachHeadGetsItsOwnRowsOfTheMatrixEitherWayRound) {
  using enum RowUpdate::Form;
  constexpr int kFirst = 3;  // of a head's outputs in the matrix
  constexpr int kGap = 8;    // between heads in the activations
  // The last has more updates than a GPU's launch has blocks.
  for (const auto& [heads, inputs, size, groups, dtype] :
       {std::tuple{3, 512, 40, kGroups, DType::kBF16}, {1200, 16, 8, 2, DType::kF16}}) {
    start(dtype, inputs);
    const int head_outputs = kFirst + size + 2;
    const Update updates[2] = {
        add_update(groups, heads * head_outputs, /*dora=*/false, directory_entry(0, 2)),
        add_update(1, heads * head_outputs, /*dora=*/true, directory_entry(1, 2))};
    const std::vector<float> wide = random_values(kRows * heads * (inputs + kGap), 1, 1, dtype);
    const std::vector<float> narrow = random_values(kRows * heads * (size + kGap), 2, 1, dtype);
    for (const RowUpdate::Form form : {kForward, kTransposed, kGains}) {
      SCOPED_TRACE(testing::Message() << heads << " heads, form " << static_cast<int>(form));
      std::vector<float> new_wide = wide;
      std::vector<float> new_narrow = narrow;
      for (int index = 0; index < kRows * heads; ++index) {
        if (kSlots[index / heads] < 0) continue;
        const Update& update = updates[kSlots[index / heads]];
        const int first = index % heads * head_outputs + kFirst;
        float* own_wide = &new_wide[index * (inputs + kGap)];
        float* own_narrow = &new_narrow[index * (size + kGap)];
        if (form == kForward) add_forward(update, first, size, own_wide, own_narrow);
        for (int i = 0; form == kGains && i < size; ++i) own_narrow[i] *= update.gain(first + i);
        for (int i = 0; form == kTransposed && i < size * inputs; ++i) {
          own_wide[i % inputs] += own_narrow[i / inputs] * update.delta[first * inputs + i];
        }
      }
      const Matrix all_wide = upload(wide, kRows, dtype);
      const Matrix all_narrow = upload(narrow, kRows, dtype);
      run(AdaptHeads{.tables = tables(),
                     .target = 2,
                     .batch = batch(),
                     .form = form,
                     .heads = heads,
                     .wide = {all_wide.col_range(0, inputs), inputs + kGap},
                     .narrow = {all_narrow.col_range(0, size), size + kGap},
                     .first_output = kFirst,
                     .head_outputs = head_outputs},
          stream());
      expect_rows(all_wide, wide, new_wide);
      expect_rows(all_narrow, narrow, new_narrow);
    }
  }
}

}  // namespace
}  // namespace tokenmill
