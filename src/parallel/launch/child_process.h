#pragma once

#include <sys/types.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace tokenmill {

// A program that ends with this object, or with this process. It has a session of its own, so a
// terminal's Ctrl-C reaches only the engine.
class ChildProcess {
 public:
  struct Command {
    std::vector<std::string> arguments{};    // the first is a path
    std::vector<std::string> environment{};  // NAME=value
    std::string input{};                     // a few bytes, for its standard input
  };

  // `on_exit` is told, on another thread, how the program ended or why it never began.
  ChildProcess(Command command, std::function<void(const std::string&)> on_exit);
  ChildProcess(const ChildProcess&) = delete;
  // Kills it, which also ends one that has been stopped.
  ~ChildProcess();

  void await_exit(std::chrono::steady_clock::time_point deadline);

 private:
  std::string run(const Command& command);

  std::mutex mutex_;
  std::condition_variable changed_;
  pid_t id_ = 0;  // while it can be signalled
  bool ended_ = false;
  std::thread watcher_;
};

// The path of a program that is named by one, or is on PATH.
std::optional<std::string> find_program(const std::string& name);

}  // namespace tokenmill
