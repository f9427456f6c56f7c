#pragma once

#include "base/matrix.h"
#include "device/stream.h"

namespace tokenmill {

// A group of ranks: those that share each layer's weights, or one from each stage of a pipeline.
// Every rank runs the same plan, so calls come in the same order on all of them. Like an op, a call
// is work on the stream, and can be captured.
class Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Sums `values` over the ranks, in place, with the same bits on each. The gaps between its rows
  // must be only padding.
  virtual void all_reduce(const Matrix& values, Stream& stream) = 0;
  // `parts` has `bytes` for each rank in turn. Each has written its own, and gets the others'.
  virtual void all_gather(void* parts, std::int64_t bytes, Stream& stream) = 0;
  virtual void send(const void* data, std::int64_t bytes, int to, Stream& stream) = 0;
  virtual void receive(void* data, std::int64_t bytes, int from, Stream& stream) = 0;

 private:
  int rank_;
  int size_;
};

// A rank with no one to talk to: the only one, or one whose share of a model gets only a dry run.
class SingleRank final : public Communicator {
 public:
  SingleRank() : Communicator(0, 1) {}
  using Communicator::Communicator;

  void all_reduce(const Matrix& /*values*/, Stream& /*stream*/) override {}
  void all_gather(void* /*parts*/, std::int64_t /*bytes*/, Stream& /*stream*/) override {}
  void send(const void* /*data*/, std::int64_t /*bytes*/, int /*to*/, Stream& /*stream*/) override {
  }
  void receive(void* /*data*/, std::int64_t /*bytes*/, int /*from*/, Stream& /*stream*/) override {}
};

// What decides a rank's share of a model, besides the ranks that it shares layers with.
struct Placement {
  int stage = 0;
  int stages = 1;
  int expert_groups = 1;  // see `ParallelConfig::experts`
  int joined_layers = 1;  // so many last layers share state, so the last stage has them all

  bool is_first() const { return stage == 0; }
  bool is_last() const { return stage + 1 == stages; }
  // Rounded so that the last stage, which also has the head, never gets a spare layer.
  int first_layer(int layers) const {
    const auto evenly = [](int count, int part, int parts) {
      return (count * part + parts - 1) / parts;
    };
    const int free = layers - joined_layers;
    const bool fits = stage == stages || evenly(layers, stages - 1, stages) <= free;
    return fits ? evenly(layers, stage, stages) : evenly(free, stage, stages - 1);
  }
  int end_layer(int layers) const {
    return Placement{stage + 1, stages, expert_groups, joined_layers}.first_layer(layers);
  }
};

}  // namespace tokenmill
