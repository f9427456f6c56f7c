#pragma once

#include <utility>
#include <vector>

#include "kernels/sampling/sample.h"
#include "support/device_test.h"

namespace tokenmill {

// One row of logits with all that decides its token.
struct SampleCase {
  std::vector<float> logits{};
  SamplingSettings settings{};
  std::vector<int> history{};
  std::vector<int> stop_tokens{};
  std::vector<std::vector<int>> bad_sequences{};
  std::vector<std::pair<int, float>> bias{};
  std::vector<bool> allowed{};  // empty: no mask
  RowFormat format{};
  int given = -1;
  bool inert = false;
  int draft = -1;  // follows the history
};

// A record, decoded. Words that were not written read as -1 or NaN.
struct SampleOutcome {
  int token = 0;
  float logprob = 0;
  int rank = 0;
  std::vector<int> top_tokens;
  std::vector<float> top_logprobs;
  std::vector<std::int32_t> words;
};

class SampleTest : public DeviceTest {
 protected:
  // Runs the cases as one batch, with a poisoned workspace, and checks that nothing else changed.
  std::vector<SampleOutcome> sample_all(const std::vector<SampleCase>& cases,
                                        const RelaxedRule& relaxed = {});
  SampleOutcome sample_one(const SampleCase& one) { return sample_all({one})[0]; }
  // The probability of each token of a small vocabulary after all processing.
  std::vector<double> probabilities(SampleCase one);
};

// The same batch on the CPU, whichever device is under test.
std::vector<SampleOutcome> sample_on_cpu(const std::vector<SampleCase>& cases);

}  // namespace tokenmill
