#include "checkpoint/checkpoint_stamp.h"

#include <sys/stat.h>

#include "base/error.h"
#include "checkpoint/safetensors.h"

namespace tokenmill {
namespace {

// A copy can set the time of modification, but not that of the last change.
std::string stamped_version(const std::string& path) {
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) return "";
  return text("{} {} {}.{} {}.{}", file.st_ino, file.st_size, file.st_mtim.tv_sec,
              file.st_mtim.tv_nsec, file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
}

}  // namespace

CheckpointStamp::CheckpointStamp(const std::string& folder) {
  std::vector<std::string> names = checkpoint_files(folder);
  names.insert(names.end(), {"config.json", "hf_quant_config.json"});
  for (const std::string& name : names) {
    const std::string path = text("{}/{}", folder, name);
    versions_[path] = stamped_version(path);
  }
}

void CheckpointStamp::require_unchanged() const {
  for (const auto& [path, version] : versions_) {
    require<CheckpointError>(stamped_version(path) == version,
                             "{} changed while the model was being loaded; load it again once "
                             "nothing writes to its folder",
                             path);
  }
}

}  // namespace tokenmill
