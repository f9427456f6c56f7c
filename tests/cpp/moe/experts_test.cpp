#include "kernels/moe/experts.h"

#include <numeric>
#include <set>
#include <utility>

#include "gemm/linear_test.h"
#include "kernels/moe/combine_norm.h"
#include "kernels/moe/expert_gemv.h"
#include "kernels/moe/expert_mlp.h"
#include "kernels/pointwise/pointwise.h"
#include "support/bad_input.h"

namespace tokenmill {
namespace {

struct Choice {
  int expert;
  double weight;
};

// The rule, by sorting and in double precision.
std::vector<Choice> expected_choices(const RouterRule& rule, const float* stored,
                                     const std::vector<float>& bias,
                                     const std::vector<float>& scales = {}) {
  const auto bias_as = [&](RouterBias use, int e) {
    return !bias.empty() && rule.bias == use ? bias[e] : 0;
  };
  std::vector<double> logits(rule.experts);
  for (int e = 0; e < rule.experts; ++e)
    logits[e] = stored[e] * rule.logit_scale + bias_as(RouterBias::kLogits, e);
  std::vector<double> scores(rule.experts);
  double mass = 0;
  for (int e = 0; e < rule.experts; ++e) mass += scores[e] = std::exp(logits[e]);
  for (double& score : scores) score /= rule.sigmoid ? 1 + score : mass;
  const auto best_first = [](int first, int count, const auto& merit) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), first);
    std::ranges::stable_sort(order, std::greater{}, merit);
    return order;
  };
  const auto key = [&](int e) {
    const bool by_logit = rule.bias == RouterBias::kLogitChoice;
    return by_logit ? logits[e] + bias_as(rule.bias, e)
                    : scores[e] + bias_as(RouterBias::kScoreChoice, e);
  };
  const int size = rule.experts / rule.groups;
  const std::vector<int> groups = best_first(0, rule.groups, [&](int group) {
    const std::vector<int> members = best_first(group * size, size, key);
    return key(members[0]) + (rule.group_top == 2 ? key(members[1]) : 0);
  });
  const std::set<int> kept(groups.begin(), groups.begin() + rule.kept_groups);
  std::vector<Choice> choices;
  double sum = 0;
  for (const int e : best_first(0, rule.experts, key)) {
    if (!kept.contains(e / size) || std::ssize(choices) == rule.choices) continue;
    if (rule.sparse_mixer) {
      double rivals = 0;
      for (const double logit : logits) {
        const double margin = 2 * rule.jitter * std::max(std::abs(logit), logits[e]);
        if (std::isfinite(logit) && logits[e] - logit <= margin) rivals += std::exp(logit);
      }
      scores[e] = std::exp(std::exchange(logits[e], -INFINITY)) / rivals;
    }
    choices.push_back({e, scores[e] * rule.scale * (scales.empty() ? 1 : scales[e])});
    sum += scores[e];
  }
  for (Choice& choice : choices) choice.weight /= rule.normalise ? sum + rule.epsilon : 1;
  return choices;
}

struct GemmCase {
  DType dtype = DType::kBF16;
  Scaling x = Scaling::kNone;
  Scaling weight = Scaling::kNone;
  Scaling out = Scaling::kNone;
  int inputs = 0;
  int cols = 0;
  bool gated = false;  // and gathered, as in a layer
  Activation activation{};
  bool bias = false;
};

// What a layer may have besides its rule and its weights.
struct Extras {
  bool shared = false;
  bool biases = false;  // of the router and the experts, and factors for those and the shared one
  Activation activation{};
};

class ExpertsTest : public LinearOpTest {
 protected:
  static bool is_inert(int row) { return row % 7 == 5; }

  // Inert rows have NaN for logits.
  RouteTokens prepare(const RouterRule& rule, std::vector<float> logits, int first = 0,
                      int held = 0) {
    const auto rows = static_cast<int>(logits.size() / rule.experts);
    std::vector<std::int32_t> positions(rows);
    for (int row = 0; row < rows; ++row) {
      positions[row] = is_inert(row) ? -1 : row;
      if (is_inert(row)) std::fill_n(&logits[row * rule.experts], rule.experts, NAN);
    }
    Routes routes{rows, rule.choices, rule.experts, first, held > 0 ? held : rule.experts};
    routes.place_at(poisoned(routes.bytes()));
    return {.batch = {.rows = rows, .cache_index = upload(positions)},
            .rule = rule,
            .logits = upload(logits, rows, DType::kF32),
            .routes = routes};
  }

  // Of six experts, nearly all rows take the second, and none the fourth.
  Routes uneven_routes(int rows) {
    std::vector<float> logits = random_values(rows * 6, rows);
    for (int row = 0; row < rows; ++row) {
      logits[row * 6 + 1] += 4;
      logits[row * 6 + 3] = -30;
    }
    const RouteTokens op = prepare({.experts = 6, .choices = 2}, logits);
    run(op, stream());
    return op.routes;
  }

  // A rule that scales its logits also gets a factor for each expert, as in Gemma 4.
  void check_choices(const RouterRule& rule, int rows, bool biased, int first = 0, int held = 0) {
    SCOPED_TRACE(testing::Message() << rows << " rows, " << rule.experts << " experts");
    // Logits lie on a grid, so that scores either tie exactly or differ by more than rounding.
    std::vector<float> logits = random_values(rows * rule.experts, rows);
    for (float& logit : logits) logit = std::round(logit * 16) / 16;
    const std::vector<float> bias = random_values(biased ? rule.experts : 0, 1, 0.2F);
    RouteTokens op = prepare(rule, logits, first, held);
    if (biased) op.bias = upload(bias);
    const std::vector<float> scales = random_values(rule.logit_scale != 1 ? rule.experts : 0, 2);
    if (!scales.empty()) op.expert_scales = upload(scales);
    run(op, stream());
    const auto chosen = download(op.routes.chosen, op.routes.pairs());
    const auto weights = download(op.routes.weights, op.routes.pairs());
    for (int row = 0; row < rows; ++row) {
      const auto expected = is_inert(row)
                                ? std::vector<Choice>(rule.choices, {-1, 0})
                                : expected_choices(rule, &logits[row * rule.experts], bias, scales);
      for (int i = 0; i < rule.choices; ++i) {
        ASSERT_EQ(chosen[row * rule.choices + i], expected[i].expert) << "row " << row;
        ASSERT_NEAR(weights[row * rule.choices + i], expected[i].weight, 2e-6) << "row " << row;
      }
    }
    check_places(op.routes);
  }

  // The rank holds all experts but the first two and the last.
  void check_gemv(const RouterRule& rule, int rows, DType dtype, Scaling scaling,
                  const Extras& extras) {
    SCOPED_TRACE(testing::Message() << rows << " rows, " << rule.experts << " experts");
    constexpr int kHidden = 256;
    constexpr int kWidth = 128;
    const int held = rule.experts - 3;
    const auto [shared, biases, activation] = extras;
    const std::vector<float> bias = random_values(biases ? rule.experts : 0, 1, 0.2F);
    const std::vector<float> scales = random_values(biases ? rule.experts : 0, 2);
    const auto bias_of = [&](int outputs) {
      return extras.biases ? random_operand(1, held * outputs, dtype, Scaling::kNone)
                           : KnownOperand{{}, std::vector<float>(held * outputs)};
    };
    const KnownOperand gate_up_bias = bias_of(2 * kWidth);
    const KnownOperand down_bias = bias_of(kHidden);
    std::vector<float> logits = random_values(rows * rule.experts, rows);
    for (float& logit : logits) logit = std::round(logit * 16) / 16;
    const RouteTokens routing = prepare(rule, logits);
    const KnownOperand x = random_operand(rows, kHidden, dtype, Scaling::kNone);
    const KnownOperand extra = random_operand(rows, kHidden, dtype, Scaling::kNone, 0.2F);
    const KnownOperand gates = random_operand(rows, 1, DType::kF32, Scaling::kNone);
    const KnownOperand gate_up = random_operand(held * 2 * kWidth, kHidden, dtype, scaling, 0.06F);
    const KnownOperand down = random_operand(held * kHidden, kWidth, dtype, scaling, 0.2F);
    const ExpertGemv op{.batch = routing.batch,
                        .rule = rule,
                        .logits = routing.logits,
                        .bias = biases ? upload(bias) : nullptr,
                        .logits_settled = shared,
                        .first_expert = 2,
                        .held_experts = held,
                        .x = {x.operand.values},
                        .gate_up = gate_up.operand,
                        .down = down.operand,
                        .gated = poisoned(rows * rule.choices, kWidth, dtype),
                        .shared = shared ? extra.operand.values : Matrix{},
                        .shared_gate = shared ? gates.operand.values : Matrix{},
                        .out = shared ? x.operand.values : poisoned(rows, kHidden, dtype),
                        .adds = shared,
                        .expert_scales = biases ? upload(scales) : nullptr,
                        .activation = activation,
                        .gate_up_bias = gate_up_bias.operand.values,
                        .down_bias = down_bias.operand.values,
                        .shared_scale = biases ? 0.5F : 1};
    run(op, stream());

    std::vector<float> expected(rows * kHidden);
    for (int i = 0; shared && i < rows * kHidden; ++i) {
      expected[i] = x.values[i] +
                    op.shared_scale * extra.values[i] / (1 + std::exp(-gates.values[i / kHidden]));
    }
    for (int row = 0; row < rows; ++row) {
      if (is_inert(row)) continue;
      const float* in = &x.values[row * kHidden];
      for (const Choice& choice :
           expected_choices(rule, &logits[row * rule.experts], bias, scales)) {
        const int expert = choice.expert - op.first_expert;
        if (expert < 0 || expert >= held) continue;
        const double before = rule.weighs_inputs ? choice.weight : 1;
        const double after = rule.weighs_inputs ? 1 : choice.weight;
        const auto sum = [&](int output) {
          const int index = expert * 2 * kWidth + output;
          return before *
                     std::inner_product(in, in + kHidden, &gate_up.values[index * kHidden], 0.0) +
                 gate_up_bias.values[index];
        };
        for (int i = 0; i < kHidden; ++i) {
          expected[row * kHidden + i] +=
              static_cast<float>(after * down_bias.values[expert * kHidden + i]);
        }
        for (int j = 0; j < kWidth; ++j) {
          const double gated = after * expected_glu(activation, sum(j), sum(kWidth + j));
          for (int i = 0; i < kHidden; ++i) {
            expected[row * kHidden + i] +=
                static_cast<float>(gated * down.values[(expert * kHidden + i) * kWidth + j]);
          }
        }
      }
    }
    // The activations between the two products are rounded too.
    EXPECT_LT(relative_error(download(op.out), expected), 1.5 * rounding(dtype));
  }

  void check_places(const Routes& routes) {
    const auto chosen = download(routes.chosen, routes.pairs());
    const auto places = download(routes.places, routes.pairs());
    const auto sources = download(routes.sources, routes.pairs());
    const auto tiles = download(routes.tiles, routes.most_tiles());
    std::vector<std::set<int>> by_expert(routes.held_experts);
    for (int pair = 0; pair < routes.pairs(); ++pair) {
      const int expert = chosen[pair] - routes.first_expert;
      ASSERT_EQ(places[pair] >= 0, expert >= 0 && expert < routes.held_experts);
      if (places[pair] < 0) continue;
      ASSERT_EQ(sources.at(places[pair]), pair / routes.choices);
      ASSERT_TRUE(by_expert[expert].insert(places[pair]).second);
    }
    int tile = 0;
    for (int expert = 0, place = 0; expert < routes.held_experts; ++expert) {
      const auto count = static_cast<int>(by_expert[expert].size());
      if (count == 0) continue;
      ASSERT_EQ(*by_expert[expert].begin(), place);
      ASSERT_EQ(*by_expert[expert].rbegin(), place + count - 1);
      for (const int first = tile; tile < first + ceil_div(count, routes.tile_rows()); ++tile) {
        const ExpertTile& entry = tiles.at(tile);
        ASSERT_EQ(std::vector({entry.expert, entry.first_tile, entry.first_place, entry.places}),
                  std::vector({expert, first, place, count}));
      }
      place += count;
    }
    for (; tile < routes.most_tiles(); ++tile) ASSERT_EQ(tiles[tile].places, 0);
  }

  void check_gemm(const Routes& routes, const GemmCase& c) {
    SCOPED_TRACE(testing::Message() << routes.rows << " rows, " << c.inputs << " to " << c.cols
                                    << ", gated " << c.gated << ", " << name_of(c.dtype)
                                    << ", scalings " << int(c.x) << int(c.weight));
    const int outputs = c.gated ? 2 * c.cols : c.cols;
    const KnownOperand x =
        random_operand(c.gated ? routes.rows : routes.pairs(), c.inputs, c.dtype, c.x);
    const KnownOperand weight = random_operand(routes.held_experts * outputs, c.inputs, c.dtype,
                                               c.weight, 1 / std::sqrt(float(c.inputs)));
    const Operand out = output(routes.pairs(), c.cols, c.dtype, c.out, 0.25F);
    KnownOperand bias{{}, std::vector<float>(routes.held_experts * outputs)};
    if (c.bias) bias = random_operand(1, routes.held_experts * outputs, c.dtype, Scaling::kNone);
    const ExpertGemm op{.routes = routes,
                        .x = x.operand,
                        .gather = c.gated,
                        .weight = weight.operand,
                        .out = out,
                        .epilogue = c.gated ? Epilogue::kGlu : Epilogue::kStore,
                        .activation = c.activation,
                        .bias = bias.operand.values};
    if (!can_fuse(op, stream())) {
      EXPECT_THROW(run(op, stream()), Error);
      return;
    }
    run(op, stream());
    expect_products(op, x.values, weight.values, bias.values);
  }

  // Of an op that has run, given the values of its inputs.
  void expect_products(const ExpertGemm& op, const std::vector<float>& x,
                       const std::vector<float>& weight, const std::vector<float>& bias = {}) {
    const Routes& routes = op.routes;
    const std::int64_t inputs = op.x.values.cols;
    const std::int64_t cols = op.out.values.cols;
    const bool gated = op.epilogue == Epilogue::kGlu;
    std::vector<float> actual = scaled_values(op.out);
    const auto chosen = download(routes.chosen, routes.pairs());
    const auto places = download(routes.places, routes.pairs());
    const auto used = std::ranges::count_if(places, [](int place) { return place >= 0; });
    std::vector<float> expected(used * cols);
    for (int pair = 0; pair < routes.pairs(); ++pair) {
      if (places[pair] < 0) continue;
      const float* row = &x[(op.gather ? pair / routes.choices : places[pair]) * inputs];
      const auto dot = [&](std::int64_t output) {
        const float* weights =
            &weight[((chosen[pair] - routes.first_expert) * op.outputs() + output) * inputs];
        return std::inner_product(
            row, row + inputs, weights,
            bias.empty() ? 0.0
                         : bias[(chosen[pair] - routes.first_expert) * op.outputs() + output]);
      };
      for (int col = 0; col < cols; ++col) {
        const double sum = dot(col);
        expected[places[pair] * cols + col] =
            gated ? expected_glu(op.activation, sum, dot(cols + col)) : sum;
      }
    }
    EXPECT_TRUE(std::all_of(actual.begin() + used * cols, actual.end(), [](float value) {
      return std::isnan(value);
    })) << "a place that is not in use was written";
    actual.resize(expected.size());
    // The CPU also rounds gate and up, as the unfused ops do.
    const bool rounds_thrice = gated && op.out.scaling == Scaling::kNone;
    EXPECT_LT(relative_error(actual, expected),
              rounding(op.out.values.dtype) * (rounds_thrice ? 2 : 1));
  }

  // A shared expert is checked as the only one of a second routing.
  void check_mlp(const Routes& routes, bool fp8, int hidden, int width, int shared_width = 0,
                 const Activation& activation = {}) {
    SCOPED_TRACE(testing::Message() << routes.rows << " rows, FP8 " << fp8);
    const Scaling groups = fp8 ? Scaling::kGroup : Scaling::kNone;
    const KnownOperand x = random_operand(routes.rows, hidden, DType::kBF16, groups);
    struct KnownMlp {
      ExpertMlp op;
      std::vector<float> gate_up;
      std::vector<float> down;
    };
    const auto make = [&](const Routes& own, int cols) {
      const auto weight = [&](int outputs, int inputs) {
        return random_operand(own.held_experts * outputs, inputs, DType::kBF16,
                              fp8 ? Scaling::kBlock : Scaling::kNone, 1 / std::sqrt(float(inputs)));
      };
      const KnownOperand gate_up = weight(2 * cols, hidden);
      const KnownOperand down = weight(hidden, cols);
      const Operand between = output(own.pairs(), cols, DType::kBF16, groups);
      const Operand out{poisoned(own.pairs(), hidden, DType::kBF16)};
      return KnownMlp{{{own, x.operand, true, gate_up.operand, between, Epilogue::kGlu, activation},
                       {own, between, false, down.operand, out}},
                      gate_up.values,
                      down.values};
    };
    std::vector mlps{make(routes, width)};
    ExpertMlp op = mlps[0].op;
    if (shared_width > 0) {
      Routes all{routes.rows, 1, 1, 0, 1};
      std::vector<std::int32_t> rows(routes.rows);
      all.chosen = upload(rows);
      std::iota(rows.begin(), rows.end(), 0);
      all.places = upload(rows);
      const ExpertMlp& shared = mlps.emplace_back(make(all, shared_width)).op;
      op.shared = {shared.gate_up.weight, shared.down.weight, shared.down.x,
                   shared.down.out.values};
    }
    run(op, stream());
    for (const auto& [own, gate_up, down] : mlps) {
      expect_products(own.gate_up, x.values, gate_up);
      expect_products(own.down, scaled_values(own.down.x), down);
    }
  }
};
TM_TEST_ON_EACH_DEVICE(ExpertsTest);

TEST_P(ExpertsTest, ChoosesAndPlacesByEveryRule) {
  for (const int rows : {1, 16, 17, 150}) {
    check_choices({.experts = 8, .choices = 2, .normalise = true}, rows, false);
    check_choices({.experts = 60, .choices = 4}, rows, false);
    check_choices({.experts = 160, .choices = 6, .groups = 8, .kept_groups = 3, .scale = 2}, rows,
                  false);
    check_choices({256, 8, /*sigmoid=*/true, 8, 4, /*group_top=*/2, /*normalise=*/true, 2.5F}, rows,
                  true);
  }
  check_choices({.experts = kUsualExperts, .choices = kMaxExpertChoices}, 9, false);
  check_choices({.experts = kMaxExperts, .choices = kMaxExpertChoices}, 9, false);
  check_choices({.experts = 896, .choices = 16, .sigmoid = true, .normalise = true}, 140, true);
  check_choices({.experts = 24, .choices = 8}, 1700, false);
}

TEST_P(ExpertsTest, ScalesAndBiasesItsLogitsInEachWay) {
  using enum RouterBias;
  for (const int experts : {16, 384}) {
    check_choices({.experts = experts, .choices = 4, .normalise = true, .bias = kLogits}, 20, true);
    check_choices(
        {.experts = experts, .choices = 4, .groups = 4, .kept_groups = 2, .bias = kLogits}, 20,
        true);
    for (const bool sigmoid : {false, true}) {
      check_choices({.experts = experts, .choices = 3, .sigmoid = sigmoid, .bias = kLogitChoice},
                    20, true);
    }
    check_choices({.experts = experts,
                   .choices = 8,
                   .normalise = true,
                   .epsilon = 0.1F,
                   .logit_scale = 0.25F},
                  20, false);
    check_choices({.experts = experts, .choices = 2, .sparse_mixer = true, .jitter = 0.1371F}, 20,
                  false);
  }
}

TEST_P(ExpertsTest, WeighsInputsInPlaceOfResults) {
  constexpr int kRows = 13;
  constexpr int kHidden = 1032;
  const RouteTokens route =
      prepare({.experts = 6, .choices = 2, .sigmoid = true}, random_values(kRows * 6, 1), 1, 4);
  run(route, stream());
  const Routes& routes = route.routes;
  for (const DType dtype : activation_types()) {
    const Matrix x = random_operand(kRows, kHidden, dtype, Scaling::kNone).operand.values;
    const WeighInputs op{routes, x, poisoned(routes.pairs(), kHidden, dtype)};
    const CombineExperts sum{routes, op.out,          x, {}, poisoned(kRows, kHidden, dtype),
                             0.5F,   /*weighs=*/false};
    run(op, stream());
    run(sum, stream());
    const auto places = download(routes.places, routes.pairs());
    const auto weights = download(routes.weights, routes.pairs());
    std::vector<float> factors(kRows, sum.shared_scale);
    for (int pair = 0; pair < routes.pairs(); ++pair)
      factors[pair / 2] += places[pair] < 0 ? 0 : weights[pair];
    std::vector<float> expected = download(x);
    for (int i = 0; i < kRows * kHidden; ++i) expected[i] *= factors[i / kHidden];
    EXPECT_LT(relative_error(download(sum.out), expected), 1.5 * rounding(dtype));  // rounded twice
  }
}

TEST_P(ExpertsTest, PlacesOnlyTheRowsThatAreWanted) {
  constexpr int kRows = 90;
  RouteTokens op = prepare({.experts = 6, .choices = 2}, random_values(kRows * 6, 1));
  op.wanted_count = 40;  // which means nothing without the rows
  run(op, stream());
  const auto all = download(op.routes.chosen, op.routes.pairs());
  std::vector<std::int32_t> wanted(40, -1);
  wanted[0] = 88;
  wanted[35] = 3;
  op.wanted = upload(wanted);
  for (const int count : {40, 0}) {
    op.wanted_count = count;
    run(op, stream());
    auto expected = all;
    for (int pair = 0; pair < 2 * kRows; ++pair) {
      if (count == 0 || (pair / 2 != 3 && pair / 2 != 88)) expected[pair] = -1;
    }
    EXPECT_EQ(download(op.routes.chosen, op.routes.pairs()), expected);
    check_places(op.routes);
  }
}

TEST_P(ExpertsTest, PlacesOnlyTheExpertsOfThisRank) {
  for (const int rows : {3, 90}) check_choices({.experts = 12, .choices = 3}, rows, false, 4, 5);
}

TEST_P(ExpertsTest, LogitsThatAreNotNumbersStillGetDistinctExperts) {
  for (const bool sigmoid : {false, true}) {
    const RouteTokens op = prepare({40, 3, sigmoid, 4, 2, 2}, std::vector<float>(40, NAN));
    run(op, stream());
    EXPECT_EQ(download(op.routes.chosen, 3), std::vector({0, 1, 2}));
  }
}

// 1 and 30 rows make short tiles, and 170 tall ones; the busy expert needs more than one of either.
// The long rows go round the GPU's ring of buffers, and end inside a slice.
TEST_P(ExpertsTest, MultipliesEveryWideType) {
  for (const int rows : {1, 30, 170}) {
    const Routes routes = uneven_routes(rows);
    for (const DType dtype : activation_types()) {
      check_gemm(routes, {.dtype = dtype, .inputs = 456, .cols = 72, .gated = true});
      check_gemm(routes, {.dtype = dtype, .inputs = 24, .cols = 136});
    }
  }
}

// Outputs that fill Hopper's wide tiles; with 1,500 rows a block takes several.
TEST_P(ExpertsTest, MultipliesWideTiles) {
  using enum Scaling;
  for (const int rows : {170, 1500}) {
    if (!on_gpu() && rows > 170) break;
    const Routes routes = uneven_routes(rows);
    const int cols = rows > 170 ? 896 : 128;
    const int inputs = rows > 170 ? 144 : 656;
    check_gemm(routes, {DType::kBF16, kNone, kNone, kNone, inputs, cols, true});
    check_gemm(routes, {DType::kBF16, kNone, kNone, kNone, 72, 2 * cols});
    check_gemm(routes, {DType::kBF16, kTensor, kRow, kTensor, inputs, cols, true});
    check_gemm(routes, {DType::kBF16, kRow, kRow, kNone, 48, cols, true});
    check_gemm(routes, {DType::kBF16, kRow, kTensor, kNone, 48, 2 * cols});
    check_gemm(routes, {DType::kBF16, kGroup, kBlock, kNone, inputs, 2 * cols});
    check_gemm(routes, {DType::kBF16, kGroup, kBlock, kGroup, inputs, std::max(cols, 256), true});
  }
}

// On Hopper 170 rows take wide tiles, and an expert's last is ragged.
TEST_P(ExpertsTest, AddsBiasesAndAppliesOtherGates) {
  using enum Scaling;
  for (const int rows : {30, 170}) {
    const Routes routes = uneven_routes(rows);
    for (const Activation& gate : kOtherGates) {
      const bool bias = gate.limit > 0;
      for (const DType dtype : {DType::kBF16, DType::kF16}) {
        check_gemm(routes, {dtype, kNone, kNone, kNone, 24, 232, true, gate, bias});
        check_gemm(routes, {dtype, kNone, kNone, kNone, 8, 456, false, {}, bias});
      }
      check_gemm(routes, {DType::kBF16, kTensor, kRow, kTensor, 16, 240, true, gate, bias});
      check_gemm(routes, {DType::kBF16, kRow, kRow, kNone, 16, 120, true, gate});
      check_gemm(routes,
                 {DType::kBF16, kGroup, kBlock, bias ? kNone : kGroup, 16, 128, true, gate});
    }
    check_gemm(routes, {DType::kBF16, kRow, kRow, kNone, 16, 232});
  }
  if (!on_gpu()) return;
  check_gemm(uneven_routes(700),
             {DType::kBF16, kNone, kNone, kNone, 136, 704, true, kOtherGates[1], true});
  check_gemm(uneven_routes(700), {DType::kBF16, kNone, kNone, kNone, 72, 2880, false, {}, true});
}

// So many short work items that each pair of blocks claims several, and the second op reuses the
// counters.
TEST_P(ExpertsTest, SharesOutManyWideTiles) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no tiles to share out";
  const Routes routes = uneven_routes(1500);
  check_gemm(routes, {.dtype = DType::kBF16, .inputs = 8, .cols = 33 * 128, .gated = true});
  check_gemm(routes, {.dtype = DType::kBF16, .inputs = 8, .cols = 25 * 256});
}

TEST_P(ExpertsTest, MultipliesEveryFormOfFp8) {
  using enum Scaling;
  for (const int rows : {30, 170}) {
    const Routes routes = uneven_routes(rows);
    check_gemm(routes, {DType::kBF16, kTensor, kRow, kTensor, 144, 80, true});
    check_gemm(routes, {DType::kBF16, kRow, kTensor, kNone, 912, 24, true});
    check_gemm(routes, {DType::kBF16, kRow, kRow, kNone, 48, 136});
    check_gemm(routes, {DType::kBF16, kGroup, kBlock, kNone, 272, 256, true});
    check_gemm(routes, {DType::kBF16, kGroup, kBlock, kNone, 912, 128});
  }
}

// The busy expert's tokens fill each width of tile, and then need several.
TEST_P(ExpertsTest, RunsBothGemmsAndASharedExpertAsOneOp) {
  if (on_gpu() && !device().profile().wgmma) GTEST_SKIP() << "it needs a Hopper GPU";
  const RouteTokens few = prepare({.experts = 4, .choices = 2}, random_values(3 * 4, 1), 1, 2);
  run(few, stream());
  check_mlp(few.routes, false, 256, 128, 128);
  if (!on_gpu()) return;
  for (const bool fp8 : {false, true}) {
    for (const int rows : {1, 30, 70, 110, 210})
      check_mlp(uneven_routes(rows), fp8, rows == 30 ? 768 : 256, 256, 128);
    check_mlp(uneven_routes(40), fp8, 256, 128, 0, kOtherGates[1]);
    // A block takes many tiles, and some experts are another rank's.
    const RouteTokens route =
        prepare({.experts = 90, .choices = 4}, random_values(300 * 90, 1), 10, 75);
    run(route, stream());
    check_mlp(route.routes, fp8, 256, 128);
  }
}

TEST_P(ExpertsTest, CombinesAndNormalisesAsTheTwoOpsDo) {
  constexpr int kRows = 7;
  const RouteTokens route =
      prepare({.experts = 16, .choices = 10}, random_values(kRows * 16, 1), 2, 12);
  run(route, stream());
  for (const auto& [dtype, hidden] :
       {std::pair{DType::kBF16, 1040}, {DType::kF16, 16}, {DType::kBF16, 8208}}) {
    const auto random = [&, dtype = dtype, hidden = hidden](int rows) {
      return random_operand(rows, hidden, dtype, Scaling::kNone).operand.values;
    };
    const CombineExperts combine{route.routes, random(route.routes.pairs()), random(kRows),
                                 upload(random_values(kRows, 2), kRows, DType::kF32),
                                 random(kRows)};
    const NormOp alone{random(kRows), combine.out, random(1), 1e-5F, {random(kRows)}};
    const Convert convert{alone.out, output(kRows, hidden, dtype, Scaling::kGroup)};
    NormOp fused = alone;
    fused.residual = upload(download(alone.residual), kRows, dtype);
    fused.out = {random(kRows)};
    fused.quantised = output(kRows, hidden, dtype, Scaling::kGroup);
    run(combine, stream());
    run(alone, stream());
    run(convert, stream());
    stream().fill(combine.out.data, 0xff, combine.out.bytes());
    run(CombineAndNorm{combine, fused}, stream());
    EXPECT_EQ(download(fused.residual), download(alone.residual));
    EXPECT_EQ(download(fused.out.values), download(alone.out.values));
    EXPECT_EQ(scaled_values(fused.quantised), scaled_values(convert.out));
  }
}

TEST_P(ExpertsTest, RunsAWholeMoeForFewRows) {
  if (on_gpu() && !has_gemv(stream())) GTEST_SKIP() << "it needs a Hopper GPU";
  const RouterRule plain{.experts = 9, .choices = 3, .normalise = true};
  check_gemv(plain, 1, DType::kBF16, Scaling::kNone, {});
  check_gemv(plain, 3, DType::kF16, Scaling::kNone, {.shared = true});
  check_gemv(plain, 2, DType::kF16, Scaling::kRow, {.shared = true});
  check_gemv({.experts = 40, .choices = 16, .sigmoid = true, .groups = 4, .kept_groups = 3}, 8,
             DType::kBF16, Scaling::kBlock, {});
  for (const Activation& gate : kOtherGates) {
    RouterRule rule{.experts = 9, .choices = 5, .sigmoid = true, .bias = RouterBias::kLogits};
    check_gemv(rule, 7, DType::kBF16, Scaling::kNone, {.biases = true, .activation = gate});
    rule.weighs_inputs = true;
    check_gemv(rule, 2, DType::kF16, Scaling::kRow, {true, true, gate});
  }
}

TEST_P(ExpertsTest, CombinesWithAndWithoutASharedExpert) {
  constexpr int kRows = 13;
  constexpr int kHidden = 1032;
  const RouteTokens route =
      prepare({.experts = 16, .choices = 10}, random_values(kRows * 16, 1), 2, 12);
  run(route, stream());
  const Routes& routes = route.routes;
  const auto places = download(routes.places, routes.pairs());
  const auto weights = download(routes.weights, routes.pairs());
  const std::vector<float> gates = random_values(kRows, 2);
  for (const DType dtype : activation_types()) {
    const KnownOperand values = random_operand(routes.pairs(), kHidden, dtype, Scaling::kNone);
    const KnownOperand shared = random_operand(kRows, kHidden, dtype, Scaling::kNone);
    for (const auto& [has_shared, has_gate] :
         {std::pair{false, false}, {true, false}, {true, true}}) {
      const CombineExperts op{
          routes, values.operand.values, has_shared ? shared.operand.values : Matrix{},
          has_gate ? upload(gates, kRows, DType::kF32) : Matrix{}, poisoned(kRows, kHidden, dtype)};
      run(op, stream());
      std::vector<float> expected(std::size_t{kRows} * kHidden);
      for (int i = 0; i < kRows * kHidden; ++i) {
        const int row = i / kHidden;
        double sum = has_shared ? shared.values[i] / (has_gate ? 1 + std::exp(-gates[row]) : 1) : 0;
        for (int pair = row * routes.choices; pair < (row + 1) * routes.choices; ++pair) {
          if (places[pair] < 0) continue;
          sum += weights[pair] * values.values[places[pair] * kHidden + i % kHidden];
        }
        expected[i] = static_cast<float>(sum);
      }
      EXPECT_LT(relative_error(download(op.out), expected), rounding(dtype));
    }
  }
}

// One graph serves routings that it never saw, in matrices whose last rows lie past 2^31 values.
TEST_P(ExpertsTest, AGraphReplaysOtherRoutesPastTwoBillionValues) {
  constexpr int kRows = 40;
  constexpr int kWidth = 8;
  constexpr std::int64_t kStride = std::int64_t{1} << 26;
  const Buffer memory = device().allocate(kRows * kStride * 2, "a test");
  const auto far = [&](int index) {
    return Matrix{memory.data<std::uint16_t>() + index * kWidth, DType::kBF16, kRows, kWidth,
                  kStride};
  };
  const KnownOperand x = random_operand(kRows, kWidth, DType::kBF16, Scaling::kNone);
  const KnownOperand weight = random_operand(5 * kWidth, kWidth, DType::kBF16, Scaling::kNone);
  run(Convert{x.operand, {far(0)}}, stream());
  run(Convert{weight.operand, {far(1)}}, stream());
  const RouteTokens route =
      prepare({.experts = 5, .choices = 1, .normalise = true}, random_values(kRows * 5, 1));
  const Matrix out = poisoned(kRows, kWidth, DType::kBF16);
  const auto graph = stream().capture([&] {
    run(route, stream());
    run(ExpertGemm{route.routes, {far(0)}, true, {far(1)}, {far(2)}}, stream());
    run(CombineExperts{.routes = route.routes, .values = far(2), .out = far(3)}, stream());
    run(Convert{{far(3)}, {out}}, stream());
  });
  for (const int spread : {1, 5}) {  // first, all rows go to the last expert
    const auto expert_of = [&](int row) { return 4 - row % spread; };
    std::vector<float> logits(std::size_t{kRows} * 5);
    std::vector<float> expected(std::size_t{kRows} * kWidth);
    for (int row = 0; row < kRows; ++row) {
      logits[row * 5 + expert_of(row)] = 1;
      for (int col = 0; col < kWidth && !is_inert(row); ++col) {
        const float* values = &x.values[row * kWidth];
        expected[row * kWidth + col] =
            std::inner_product(values, values + kWidth,
                               &weight.values[(expert_of(row) * kWidth + col) * kWidth], 0.0F);
      }
    }
    run(Convert{{upload(logits, kRows, DType::kF32)}, {route.logits}}, stream());
    stream().replay(*graph);
    EXPECT_LT(relative_error(download(out), expected), rounding(DType::kBF16));
  }
}

TEST_P(ExpertsTest, RefusesMoreChoicesThanTheGroupsHold) {
  const RouteTokens op = prepare({8, 3, false, 4, 1}, random_values(8, 1));
  EXPECT_TRUE(refuses<InvalidArgument>("3 experts from 1 groups of 2", [&] { run(op, stream()); }));
}

}  // namespace
}  // namespace tokenmill
