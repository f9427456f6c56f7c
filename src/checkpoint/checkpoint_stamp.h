#pragma once

#include <map>
#include <string>

namespace tokenmill {

// The versions of a model's config and weight files at one moment. A trainer or a download may
// write to the folder while it loads, and a mix of two checkpoints would run without complaint.
class CheckpointStamp {
 public:
  explicit CheckpointStamp(const std::string& folder);

  // Throws `CheckpointError` if any of them has been written, replaced or removed since.
  void require_unchanged() const;

 private:
  std::map<std::string, std::string> versions_;  // by path
};

}  // namespace tokenmill
