#pragma once

// The mix test's requests, and how their answers are compared.

#include <random>

#include "engine_fixture.h"

namespace tokenmill {

constexpr Token kSpoiledToken = kTinyVocab - 1;
constexpr int kMixBeams = 4;

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }

 private:
  std::mt19937 random_;
};

Request random_request(Dice& dice);
// Of up to `kMixBeams`, in place of its sampling.
void add_random_beams(Request& request, Dice& dice);
// They are few, so that prompts share some, and differ in others behind the same tokens.
void add_random_segments(Request& request, const EngineInfo& info, Dice& dice);
// A request that reads the spoiled token, in its prompt or as its first output, or else never does.
void set_spoiling(Request& request, bool spoils, Dice& dice);

void expect_exact(const Answer& actual, const Answer& alone);
// Under teacher forcing. Returns how many tokens it checked.
int expect_close(const Answer& actual, const Request& request, EngineCore& cold);

}  // namespace tokenmill
