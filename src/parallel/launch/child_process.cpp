#include "parallel/launch/child_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>

#include "base/format.h"
#include "parallel/launch/socket.h"

namespace tokenmill {
namespace {

std::vector<char*> as_c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (std::size_t i = 0; i < strings.size(); ++i)
    pointers[i] = const_cast<char*>(strings[i].c_str());
  return pointers;
}

// posix_spawn cannot ask for a signal at the parent's death, and fork would copy the page tables of
// a process that may be huge. That signal comes when the calling thread ends.
[[gnu::noinline]] pid_t spawn_program(char* const* arguments, char* const* environment, int input) {
  sigset_t none;
  sigemptyset(&none);
  const pid_t id = vfork();
  if (id != 0) return id;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setsid();
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(input, STDIN_FILENO);
  fcntl(STDIN_FILENO, F_SETFD, 0);  // it may be `input` itself
  execve(arguments[0], arguments, environment);
  _exit(127);
}

}  // namespace

ChildProcess::ChildProcess(Command command, std::function<void(const std::string&)> on_exit) {
  watcher_ = std::thread([this, command = std::move(command), on_exit = std::move(on_exit)] {
    on_exit(text("{} {}", command.arguments.front(), run(command)));
    const std::lock_guard lock(mutex_);
    ended_ = true;
    changed_.notify_all();
  });
}

std::string ChildProcess::run(const Command& command) {
  std::array<int, 2> input{};
  if (pipe2(input.data(), O_CLOEXEC) != 0) return "could not start: " + last_system_error();
  pid_t id = -1;
  if (write(input[1], command.input.data(), command.input.size()) >= 0) {
    const std::lock_guard lock(mutex_);
    id_ = id = spawn_program(as_c_strings(command.arguments).data(),
                             as_c_strings(command.environment).data(), input[0]);
    changed_.notify_all();
  }
  const std::string error = last_system_error();
  for (const int end : input) close(end);
  if (id < 0) return "could not start: " + error;

  // It is reaped only once no one can signal it, so a signal never meets another with its id.
  siginfo_t status{};
  while (waitid(P_PID, id, &status, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
  const std::lock_guard lock(mutex_);
  id_ = 0;
  waitpid(id, nullptr, WNOHANG);
  return text("ended with {} {}", status.si_code == CLD_EXITED ? "status" : "signal",
              status.si_status);
}

void ChildProcess::await_exit(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return ended_; });
}

ChildProcess::~ChildProcess() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_ || id_ > 0; });
  if (id_ > 0) kill(id_, SIGKILL);
  lock.unlock();
  watcher_.join();
}

std::optional<std::string> find_program(const std::string& name) {
  const auto runs = [](const std::string& path) { return access(path.c_str(), X_OK) == 0; };
  if (name.find('/') != std::string::npos) return runs(name) ? std::optional(name) : std::nullopt;
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/local/bin:/usr/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (std::string file = text("{}/{}", folder, name); !folder.empty() && runs(file)) return file;
  }
  return std::nullopt;
}

}  // namespace tokenmill
