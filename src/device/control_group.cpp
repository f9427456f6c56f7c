#include "device/control_group.h"

#include <algorithm>
#include <fstream>
#include <vector>

#include "base/format.h"
#include "base/portable.h"

namespace tokenmill {
namespace {

// The folders of the process's group and its parents, in v1's hierarchy for `controller` and in
// v2's. A container may see its own group as the top one, and then lacks those below.
std::vector<std::string> group_folders(const std::string& root, const std::string& controller) {
  const std::string unified = root + "/sys/fs/cgroup";
  const std::string separate = text("{}/{}", unified, controller);
  std::vector<std::string> folders{unified, separate};
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool listed =
        text(",{},", controllers).find(text(",{},", controller)) != std::string::npos;
    if (!listed && !controllers.empty()) continue;
    for (; path.size() > 1 && path.front() == '/'; path.resize(path.rfind('/'))) {
      folders.push_back((listed ? separate : unified) + path);
    }
  }
  return folders;
}

// None for "max", and for v1's -1.
std::optional<std::int64_t> read_limit(const std::string& path) {
  std::int64_t limit = 0;
  if (std::ifstream(path) >> limit && limit > 0) return limit;
  return std::nullopt;
}

void lower_to(std::optional<std::int64_t>& least, std::int64_t value) {
  least = std::min(least.value_or(value), value);
}

}  // namespace

std::optional<std::int64_t> control_group_free_bytes(const std::string& root) {
  std::optional<std::int64_t> free;
  for (const std::string& folder : group_folders(root, "memory")) {
    for (const auto& [file, used] :
         {std::pair{"/memory.max", "anon"}, {"/memory.limit_in_bytes", "total_rss"}}) {
      if (const std::optional<std::int64_t> limit = read_limit(folder + file)) {
        lower_to(free, *limit - read_counter(folder + "/memory.stat", used).value_or(0));
      }
    }
  }
  return free;
}

std::optional<std::int64_t> control_group_cores(const std::string& root) {
  std::optional<std::int64_t> cores;
  for (const std::string& folder : group_folders(root, "cpu")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
      quota = read_limit(folder + "/cpu.cfs_quota_us").value_or(0);
      period = read_limit(folder + "/cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) lower_to(cores, ceil_div(quota, period));
  }
  return cores;
}

std::optional<std::int64_t> read_counter(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    std::int64_t value = 0;
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

}  // namespace tokenmill
