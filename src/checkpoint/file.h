#pragma once

#include <cstdint>
#include <string>

namespace tokenmill {

// A regular file, open for reading from any number of threads. Failures throw `CheckpointError`.
class File {
 public:
  explicit File(std::string path);
  File(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  std::int64_t size() const { return size_; }
  void read(void* destination, std::int64_t offset, std::int64_t bytes) const;
  std::string read(std::int64_t offset, std::int64_t bytes) const;

 private:
  std::string path_;
  int descriptor_;
  std::int64_t size_ = 0;
};

// True for a dangling link too, so that an unfinished download is reported and not passed over.
bool path_exists(const std::string& path);
bool is_folder(const std::string& path);

}  // namespace tokenmill
