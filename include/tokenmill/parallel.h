#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tokenmill/export.h"

namespace tokenmill {

/// Where ranks that you start yourself meet their engine. It serves one engine.
class TOKENMILL_API Rendezvous {
 public:
  /// `host` is this machine's name or IPv4 address, as the ranks reach it. If it is empty they all
  /// run here, and nothing listens beyond loopback.
  explicit Rendezvous(const std::string& host = "");
  Rendezvous(const Rendezvous&) = delete;
  ~Rendezvous();

  /// For `serve_rank`. It holds the job's secret, so keep it off command lines and out of logs.
  std::string ticket() const;
  /// Makes an engine that still waits for its ranks throw `Error`. Any thread may call it.
  void cancel(const std::string& reason);

  class Impl;

 private:
  std::unique_ptr<Impl> impl_;
};

/// The model runs on `tensor * pipeline` ranks. If there are several, each is a process of its own.
///
/// Unless it is given a `rendezvous`, the engine starts them on this machine. In a program that
/// OpenMPI's mpirun has started with that many processes it joins those instead: the first gets the
/// engine, and in the others `Engine`'s constructor serves it and then exits.
struct ParallelConfig {
  int tensor = 1;    ///< Ranks that share each layer.
  int pipeline = 1;  ///< Stages, each with a range of the layers.
  /// A layer's ranks form this many groups, each with a range of the routed experts, which its
  /// ranks cut by width. It divides `tensor`. Unset: the least that the model allows.
  std::optional<int> experts{};
  /// A machine's ranks take its first this many GPUs in turn, and share them if they are more.
  /// Unset: each needs a GPU of its own.
  std::optional<int> gpus_per_node{};

  /// A program that calls `serve_launched_rank`, and its arguments. Empty: tokenmill-rank, from
  /// beside this library or from PATH.
  std::vector<std::string> rank_command{};
  std::shared_ptr<Rendezvous> rendezvous{};
};

/// Runs one rank until its engine shuts down. `gpu` counts among the visible ones; if it is unset,
/// the engine chooses. If the engine or any rank dies or fails, this ends the process with status
/// 1, since nothing else is sure to stop a collective that waits for the dead.
TOKENMILL_API void serve_rank(const std::string& ticket, int rank,
                              std::optional<int> gpu = std::nullopt);

/// `serve_rank` for a process that the engine or mpirun has started.
TOKENMILL_API void serve_launched_rank();

}  // namespace tokenmill
