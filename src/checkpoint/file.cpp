#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"

namespace tokenmill {

// Without O_NONBLOCK, opening a pipe would wait for a writer.
File::File(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    fail<CheckpointError>("cannot open {}: {}; check the folder, or download the model again",
                          path_, std::generic_category().message(errno));
  }
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail<CheckpointError>("{} is not a regular file", path_);
  }
  size_ = status.st_size;
}

File::File(std::string origin, std::int64_t size, Reader reader, const void* resident)
    : path_(std::move(origin)),
      size_(size),
      reader_(std::move(reader)),
      resident_(static_cast<const std::byte*>(resident)) {}

std::shared_ptr<const File> File::holding(std::string origin, std::string bytes) {
  const std::int64_t size = std::ssize(bytes);
  return std::make_shared<File>(
      std::move(origin), size,
      [held = std::move(bytes)](void* destination, std::int64_t offset, std::int64_t count) {
        std::memcpy(destination, &held[offset], count);
      });
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

void File::read(void* destination, std::int64_t offset, std::int64_t bytes) const {
  if (reader_ && bytes > 0) return reader_(destination, offset, bytes);
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(destination) + done, bytes - done, offset + done);
    if (count < 0) {
      if (errno == EINTR) continue;
      fail<CheckpointError>("cannot read {}: {}", path_, std::generic_category().message(errno));
    }
    require<CheckpointError>(count > 0, "{} is truncated at byte {}; download it again", path_,
                             offset + done);
    done += count;
  }
}

std::string File::read(std::int64_t offset, std::int64_t bytes) const {
  std::string contents(bytes, '\0');
  read(contents.data(), offset, bytes);
  return contents;
}

bool path_exists(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

bool is_folder(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

}  // namespace tokenmill
