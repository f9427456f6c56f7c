#pragma once

#include <set>

#include "engine/assembly.h"

namespace tokenmill {

// Carries out updates and sleep, and knows whether the ranks hold one whole version of the weights.
class WeightKeeper {
 public:
  explicit WeightKeeper(const Assembly& parts) : parts_(parts) {}

  // These two need a scheduler with no request.
  void update(const Bucket& bucket, bool more);
  void sleep(const SleepOptions& options);

  void note_refusal(const Bucket& bucket, bool more);
  void abandon_update();
  void wake_up(const WakeOptions& options);
  const Readiness& readiness() const { return readiness_; }  // never `paused`

 private:
  void change(const std::function<void()>& work);
  void require_same_as_earlier_twins(const Bucket& bucket, bool more);
  void write(const Bucket& bucket, bool more);
  void write_to_ranks(const TensorIndex& tensors);
  template <class Tensors>
  void add_names(const Tensors& tensors, std::set<std::string>& names) const;
  void count_missing();

  const Assembly& parts_;
  Readiness readiness_;
  std::set<std::string> missing_;
  std::set<std::string> written_;  // by the open update
  std::set<std::string> refused_;  // in a first bucket; missing if its update goes on
  TensorIndex deferred_;           // copies of its FP8 tensors that wait for others
  // Of its tied tensors: the trainer's name for each, and hashes of its values.
  std::map<std::string, std::pair<std::string, std::vector<std::size_t>>> tied_hashes_;
  bool adapters_outdated_ = false;
};

}  // namespace tokenmill
