#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

namespace tokenmill {

// The versions of a model's config and weight files at one moment. A trainer or a download may
// write to the folder while it loads, and an MoE layer of two checkpoints would run without
// complaint.
class CheckpointStamp {
 public:
  explicit CheckpointStamp(const std::string& folder);

  // Throws `CheckpointError` if any of them has been written, replaced or removed since.
  void require_unchanged() const;

 private:
  using Version = std::array<std::int64_t, 6>;  // zeros for a file that is not there

  static Version version_of(const std::string& path);

  std::map<std::string, Version> versions_;  // by path
};

}  // namespace tokenmill
