#pragma once

#include <functional>
#include <vector>

#include "device/device.h"

namespace tokenmill {

constexpr std::int64_t kUploadBytes = 8 << 20;

// A piece of a checkpoint on its way to the device.
struct Upload {
  std::int64_t bytes = 0;
  std::function<void(std::byte* host)> read{};  // on any thread
  // Where the bytes go. If it is null they go to scratch on the device, for `convert`.
  void* target = nullptr;
  std::function<void(std::byte* scratch, Stream& stream)> convert{};
  std::int64_t spare_bytes = 0;  // that `convert` needs behind them
  // For bytes that are resident, as in `File`. It takes the place of `read`, and puts them at
  // `target` or in the scratch.
  std::function<void(std::byte* to, Stream& stream)> fetch{};
};

// Each of a few threads reads into an upload buffer of its own. The stream is idle afterwards, even
// after an error.
void run_uploads(const std::vector<Upload>& uploads, Device& device, Stream& stream);

}  // namespace tokenmill
