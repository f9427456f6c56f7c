#pragma once

#include <cstdint>
#include <optional>
#include <string>

// What a container allows this process: the least limit of its control group and that group's
// parents, under cgroup v1 or v2. `root` stands for the file system's, which tests replace.

namespace tokenmill {

// The limit less what cannot be reclaimed.
std::optional<std::int64_t> control_group_free_bytes(const std::string& root = "");
// The quota, rounded up.
std::optional<std::int64_t> control_group_cores(const std::string& root = "");

// The number after `key` in a file of "key number ..." lines.
std::optional<std::int64_t> read_counter(const std::string& path, const std::string& key);

}  // namespace tokenmill
