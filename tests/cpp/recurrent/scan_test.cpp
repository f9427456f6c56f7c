// A recurrent layer's ops, from the plan to the scan, against its equations in double precision.

#include "kernels/recurrent/scan.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels/recurrent/convolve.h"
#include "support/device_test.h"

namespace tokenmill {
namespace {

constexpr int kLength = 150;  // of every sequence
constexpr float kLeastStep = 0.02F;
constexpr float kMostStep = 1.5F;

struct ScanCase {
  ScanShape shape{};
  DType dtype = DType::kF16;
  DType state = DType::kF32;
  std::int64_t stride = 0;  // of the activations, if positive
  // If positive, the convolution is gated and runs alone. Its input gate is the inputs from the
  // ninth on, and its output gate the inputs themselves.
  int gated_taps = 0;
};

// One layer's weights, and the inputs of the one text that all sequences read.
struct KnownLayer {
  explicit KnownLayer(const ScanCase& c)
      : shape(c.shape),
        dtype(c.dtype),
        width(round_up(shape.channels() + 2 * shape.heads, 8)),
        inputs(random_values(kLength * width, 1, 1, dtype)),
        taps(random_values(shape.channels() * kMostGatedTaps, 2, 0.5F)),
        bias(random_values(shape.channels(), 3, 0.3F)),
        step_bias(random_values(shape.heads, 4)),
        skip(random_values(shape.heads, 5, 0.3F)) {
    for (int head = 0; head < shape.heads; ++head) log_rates.push_back(head % 3 * 2.5F - 4.5F);
  }

  std::vector<float> convolved(int position) const {
    std::vector<float> out(shape.channels());
    for (int i = 0; i < shape.channels(); ++i) {
      double sum = shape.delta ? 0 : bias[i];
      for (int back = 0; back < kConvolutionTaps && back <= position; ++back) {
        sum += taps[(i + 1) * kConvolutionTaps - 1 - back] * inputs[(position - back) * width + i];
      }
      out[i] = static_cast<float>(sum / (1 + std::exp(-sum)));
    }
    std::vector<float> codes(out.size());
    narrow(out.data(), codes.data(), dtype, shape.channels());
    widen(codes.data(), dtype, out.data(), shape.channels());
    return out;
  }

  std::vector<float> convolved_with_gates(int count, int position) const {
    std::vector<float> out(shape.channels());
    for (int i = 0; i < shape.channels(); ++i) {
      double sum = bias[i];
      for (int back = 0; back < count && back <= position; ++back) {
        const float* input = &inputs[(position - back) * width + i];
        sum += double{taps[(i + 1) * count - 1 - back]} * input[0] * input[8];
      }
      out[i] = static_cast<float>(sum * inputs[position * width + i]);
    }
    return out;
  }

  // [kLength, value_width]
  std::vector<float> outputs() const {
    const int size = shape.key_dim;
    std::vector<double> state(shape.state_values());
    std::vector<float> out;
    for (int position = 0; position < kLength; ++position) {
      const std::vector<float> x = convolved(position);
      const auto vector_at = [&](int first) {
        std::vector<double> vector(&x[first], &x[first] + size);
        double squares = 1e-6;
        for (const double value : vector) squares += value * value;
        for (double& value : vector) value /= shape.delta ? std::sqrt(squares) : 1;
        return vector;
      };
      for (int head = 0; head < shape.heads; ++head) {
        const float* extra = &inputs[position * width + shape.channels() + head];
        const double step = std::clamp<double>(std::log1p(std::exp(extra[0] + step_bias[head])),
                                               kLeastStep, kMostStep);
        const double decay = std::exp(-std::exp(log_rates[head]) * step);
        const double beta = 1 / (1 + std::exp(-extra[shape.heads]));
        const int group = head / (shape.heads / shape.groups);
        const std::vector<double> key = vector_at(shape.first_key() + group * size);
        const std::vector<double> query = vector_at(shape.first_query() + group * size);
        for (int row = head * shape.value_dim; row < (head + 1) * shape.value_dim; ++row) {
          double* line = &state[row * size];
          const double value = x[shape.first_value() + row];
          double recalled = 0;
          double answer = 0;
          for (int i = 0; i < size; ++i) recalled += (line[i] *= decay) * key[i];
          const double written = shape.delta ? beta * (value - recalled) : step * value;
          for (int i = 0; i < size; ++i) answer += (line[i] += written * key[i]) * query[i];
          out.push_back(shape.delta ? answer / std::sqrt(size) : answer + skip[head] * value);
        }
      }
    }
    return out;
  }

  ScanShape shape;
  DType dtype;
  int width;  // of a token's inputs: its channels, steps and strengths
  std::vector<float> inputs;
  std::vector<float> taps;
  std::vector<float> bias;
  std::vector<float> step_bias;
  std::vector<float> skip;
  std::vector<float> log_rates;
};

// A span. Its drafts after the accepted ones are other tokens than the text's.
struct Move {
  int page = 0;
  int start = 0;
  int certain = 0;
  int drafts = 0;
  int accepted = 0;
  int snapshot_at = 0;
  int snapshot_page = 0;
};

using Script = std::vector<std::vector<Move>>;

// Every page starts as NaN. Pages 4 to 7 go on from snapshots: in the middle of a chunk, at a long
// span's end, among the first tokens and just after replayed drafts.
const Script kEveryCut{
    {{0, 0, 70, 0, 0, 37, 4}, {1, 0, 1}, {}, {2, 0, 2, 0, 0, 1, 6}, {3, 0, 32, 0, 0, 32, 5}},
    {{1, 1, 1, 3, 2}, {0, 70, 1, 15, 15}, {4, 37, 113}, {2, 2, 17}, {5, 32, 16}},
    {{0, 86, 1, 4, 0}, {1, 4, 1}, {6, 1, 9}, {3, 32, 1, 2, 1}},
    {{1, 5, 1, 5, 5}, {0, 87, 1, 2, 1}, {3, 34, 40}},
    {{0, 89, 1}, {1, 11, 2, 0, 0, 12, 7}},
    {{0, 90, 1}, {7, 12, 1}},
    {{7, 13, 20}, {0, 91, 59}}};

using Check = std::function<void(int, const std::vector<float>&)>;

class ScanTest : public DeviceTest {
 protected:
  // Calls `check(position, output)` for each token of the text in each span.
  void play(const ScanCase& c, const KnownLayer& layer, const Script& script, const Check& check);
  void expect_the_equations(const ScanCase& c, const Script& script);
};
TM_TEST_ON_EACH_DEVICE(ScanTest);

void ScanTest::play(const ScanCase& c, const KnownLayer& layer, const Script& script,
                    const Check& check) {
  const ScanShape& shape = c.shape;
  StateLayout layout(4);
  const auto declare = [&](std::int64_t bytes) { return layout.declare_fixed(bytes).offset; };
  Convolve convolve{.taps = c.gated_taps > 0 ? c.gated_taps : kConvolutionTaps,
                    .weights = upload(layer.taps),
                    .bias = shape.delta ? nullptr : upload(layer.bias)};
  convolve.window = declare(convolve.window_bytes(shape.channels(), c.dtype, kMaxDrafts));
  PlanRecurrence plan{.position = layout.declare_fixed(sizeof(std::int32_t))};
  MakeGates gates{.shape = shape,
                  .step_bias = upload(layer.step_bias),
                  .log_rates = upload(layer.log_rates),
                  .least_step = kLeastStep,
                  .most_step = kMostStep};
  Scan scan{.shape = shape,
            .skip = shape.delta ? nullptr : upload(layer.skip),
            .state = {c.state, kMaxDrafts, declare(shape.state_values() * size_of(c.state)),
                      declare(kMaxDrafts * Scan::draft_bytes(shape, c.dtype))}};
  const std::int64_t page_bytes = layout.kinds().back().page_bytes;
  auto* pool = static_cast<std::byte*>(poisoned(24 * page_bytes));

  for (const std::vector<Move>& moves : script) {
    std::vector<BatchSpan> spans;
    std::vector<std::int32_t> row_spans;
    std::vector<std::uint32_t> tables;
    std::vector<float> rows;
    Batch batch{.pool = pool};
    for (const Move& move : moves) {
      BatchSpan span{.first_row = static_cast<int>(row_spans.size()),
                     .tokens = move.certain + move.drafts,
                     .start = move.start,
                     .certain = move.certain,
                     .snapshot_at = move.snapshot_at};
      span.table[plan.position.kind] = static_cast<int>(tables.size());
      for (const int page : {move.page, move.snapshot_page}) {
        tables.push_back(page * page_bytes / kStateAlignment);
      }
      for (int i = 0; i < span.tokens; ++i) {
        const int position = i < move.certain + move.accepted ? move.start + i : i;
        const auto first = layer.inputs.begin() + position * layer.width;
        rows.insert(rows.end(), first, first + layer.width);
        row_spans.push_back(static_cast<int>(spans.size()));
      }
      rows.insert(rows.end(), layer.width, NAN);
      row_spans.push_back(-1);
      spans.push_back(span);
      batch.max_span_tokens = std::max(batch.max_span_tokens, span.tokens);
    }
    batch.rows = static_cast<int>(row_spans.size());
    batch.span_count = static_cast<int>(spans.size());
    batch.spans = upload(spans);
    batch.row_spans = upload(row_spans);
    batch.page_tables = upload(tables);

    // The inputs, the channels and the outputs lie side by side.
    const std::int64_t cols = layer.width + shape.channels() + shape.value_width();
    const Matrix all = poisoned(batch.rows, std::max(c.stride, cols), c.dtype);
    const Matrix packed = upload(rows, batch.rows, c.dtype);
    for (int row = 0; row < batch.rows; ++row) {
      stream().copy(all.at(row), packed.at(row), packed.row_range(0, 1).bytes());
    }
    plan.batch = convolve.batch = scan.batch = batch;
    plan.plan = convolve.plan = scan.plan =
        RecurrentPlan::at(poisoned(RecurrentPlan::bytes(batch)), batch);
    convolve.in = all.col_range(0, shape.channels());
    gates.steps = all.col_range(shape.channels(), shape.heads);
    gates.strengths = all.col_range(shape.channels() + shape.heads, shape.heads);
    convolve.out = gates.channels = scan.channels = all.col_range(layer.width, shape.channels());
    scan.gates = gates.out =
        static_cast<Gates*>(poisoned(batch.rows * shape.heads * sizeof(Gates)));
    scan.out = all.col_range(layer.width + shape.channels(), shape.value_width());
    if (c.gated_taps > 0) {
      convolve.in_gate = all.col_range(8, shape.channels());
      convolve.out_gate = convolve.in;
    }
    run(plan, stream());
    run(convolve, stream());
    if (c.gated_taps == 0) {
      run(gates, stream());
      run(scan, stream());
    }
    for (std::size_t i = 0; i < moves.size(); ++i) {
      for (int token = 0; token < moves[i].certain + moves[i].accepted; ++token) {
        Matrix row =
            (c.gated_taps > 0 ? convolve.out : scan.out).row_range(spans[i].first_row + token, 1);
        row.stride = row.cols;
        SCOPED_TRACE(testing::Message()
                     << "page " << moves[i].page << " at " << moves[i].start + token);
        check(moves[i].start + token, download(row));
        if (HasFailure()) return;
      }
    }
  }
}

std::vector<float> row_of(const std::vector<float>& matrix, int row, std::size_t cols) {
  return {&matrix[row * cols], &matrix[row * cols] + cols};
}

void ScanTest::expect_the_equations(const ScanCase& c, const Script& script) {
  SCOPED_TRACE(testing::Message() << c.shape.heads << " heads of " << c.shape.value_dim << " x "
                                  << c.shape.key_dim << ", delta " << c.shape.delta << ", "
                                  << name_of(c.dtype) << " with " << name_of(c.state) << " state");
  // A few roundings of the narrower type. A state that is rounded at every token gathers more.
  const auto unit = [](DType dtype) {
    if (dtype == DType::kF32) return 2e-6;
    return dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
  };
  const double bound = 3 * unit(c.dtype) + 10 * unit(c.state);
  const KnownLayer layer(c);
  const std::vector<float> expected = layer.outputs();
  play(c, layer, script, [&](int position, const std::vector<float>& actual) {
    EXPECT_LT(relative_error(actual, row_of(expected, position, actual.size())), bound);
  });
}

TEST_P(ScanTest, EveryCutDraftAndSnapshotFollowsTheEquations) {
  for (const bool delta : {false, true}) {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      expect_the_equations({{6, 2, 32, 128, delta}, dtype}, kEveryCut);
    }
    expect_the_equations({{3, 1, 80, 40, delta}, on_gpu() ? DType::kF16 : DType::kF32}, kEveryCut);
    expect_the_equations({{5, 5, 24, 24, delta}}, kEveryCut);
    expect_the_equations({{2, 1, 16, 256, delta}}, kEveryCut);
    expect_the_equations({{36, 1, 16, 8, delta}}, kEveryCut);
  }
}

TEST_P(ScanTest, AGatedConvolutionOfAnyLengthFollowsThemToo) {
  for (const int taps : {1, 3, 4, 7, 8}) {
    const ScanCase c{.shape = {3, 1, 80, 40}, .gated_taps = taps};
    const KnownLayer layer(c);
    play(c, layer, kEveryCut, [&](int position, const std::vector<float>& actual) {
      EXPECT_LT(relative_error(actual, layer.convolved_with_gates(taps, position)), 0x1p-10)
          << taps;
    });
  }
}

TEST_P(ScanTest, StateMayHave16Bits) {
  for (const bool delta : {false, true}) {
    expect_the_equations({{3, 1, 32, 72, delta}, DType::kF16, DType::kBF16}, kEveryCut);
    expect_the_equations({{3, 1, 32, 72, delta}, DType::kBF16, DType::kF16}, kEveryCut);
  }
}

TEST_P(ScanTest, ManyPromptsShareAStep) {
  Script script(2);
  for (int page = 0; page < 20; ++page) {
    script[0].push_back({page, 0, 17 + page});
    script[1].push_back({page, 17 + page, 1});
  }
  expect_the_equations({{3, 1, 16, 16}}, script);
}

TEST_P(ScanTest, RowsMayLiePast2To31Elements) {
  if (!on_gpu()) GTEST_SKIP() << "it fills 5 GiB";
  expect_the_equations({.shape = {3, 1, 16, 16}, .stride = 1 << 26}, {{{0, 0, 34}, {1, 0, 3}}});
}

TEST_P(ScanTest, OnTheCpuNoCutChangesABit) {
  if (on_gpu()) GTEST_SKIP() << "chunks and single tokens round differently";
  for (const ScanCase& c :
       {ScanCase{{4, 2, 8, 24}, DType::kF32}, {{4, 2, 8, 24, true}, DType::kF32, DType::kBF16}}) {
    const KnownLayer layer(c);
    std::vector<float> whole;
    play(c, layer, {{{0, 0, kLength}}}, [&](int /*position*/, const std::vector<float>& row) {
      whole.insert(whole.end(), row.begin(), row.end());
    });
    play(c, layer, kEveryCut, [&](int position, const std::vector<float>& row) {
      EXPECT_EQ(row, row_of(whole, position, row.size()));
    });
  }
}

}  // namespace
}  // namespace tokenmill
