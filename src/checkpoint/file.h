#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace tokenmill {

// A regular file, or bytes that are read like one, from any number of threads. Failures throw
// `CheckpointError`.
class File {
 public:
  using Reader = std::function<void(void* destination, std::int64_t offset, std::int64_t bytes)>;

  explicit File(std::string path);
  // `origin` is its path in messages. `resident` is its bytes, if the device can copy from there as
  // quickly as from its own memory.
  File(std::string origin, std::int64_t size, Reader reader, const void* resident = nullptr);
  static std::shared_ptr<const File> holding(std::string origin, std::string bytes);
  File(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  std::int64_t size() const { return size_; }
  const std::byte* resident() const { return resident_; }
  void read(void* destination, std::int64_t offset, std::int64_t bytes) const;
  std::string read(std::int64_t offset, std::int64_t bytes) const;

 private:
  std::string path_;
  int descriptor_ = -1;
  std::int64_t size_ = 0;
  Reader reader_;
  const std::byte* resident_ = nullptr;
};

// True for a dangling link too, so that an unfinished download is reported and not passed over.
bool path_exists(const std::string& path);
bool is_folder(const std::string& path);

}  // namespace tokenmill
