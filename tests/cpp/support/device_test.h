#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "base/matrix.h"
#include "device/device.h"

namespace tokenmill {

// A stream of a device, and memory there that lasts as long as this does.
class DeviceMemory {
 public:
  explicit DeviceMemory(Device& device) : device_(&device), stream_(device.make_stream()) {}

  Device& device() { return *device_; }
  Stream& stream() { return *stream_; }

  // Filled with 0xff, which is NaN in every floating-point type.
  void* poisoned(std::int64_t bytes);
  Matrix poisoned(std::int64_t rows, std::int64_t cols, DType dtype);
  // Rounds `values`, [rows, values.size() / rows], to `dtype`.
  Matrix upload(const std::vector<float>& values, std::int64_t rows, DType dtype);
  std::vector<float> download(const Matrix& matrix);

  template <class T>
  T* upload(const std::vector<T>& values) {
    const auto bytes = static_cast<std::int64_t>(values.size() * sizeof(T));
    void* memory = poisoned(bytes);
    copy_now(memory, values.data(), bytes);
    return static_cast<T*>(memory);
  }
  template <class T>
  std::vector<T> download(const T* memory, std::int64_t count) {
    std::vector<T> values(count);
    copy_now(values.data(), memory, count * sizeof(T));
    return values;
  }
  void copy_now(void* destination, const void* source, std::int64_t bytes);

 protected:
  DeviceMemory() = default;

  std::unique_ptr<Device> owned_device_;  // here, so that it outlives the rest
  Device* device_ = nullptr;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_;
};

// A fixture whose tests run once per device. Without a GPU its half is skipped, or fails if
// TOKENMILL_REQUIRE_GPU=1.
class DeviceTest : public testing::TestWithParam<DeviceKind>, public DeviceMemory {
 protected:
  void SetUp() override;
  bool on_gpu() const { return GetParam() == DeviceKind::kCuda; }
};

std::string device_test_name(const testing::TestParamInfo<DeviceKind>& info);

#define TM_TEST_ON_EACH_DEVICE(Fixture)                                                     \
  INSTANTIATE_TEST_SUITE_P(, Fixture, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda), \
                           device_test_name)

// Seeded normal values, rounded to `dtype`.
std::vector<float> random_values(std::int64_t count, std::uint64_t seed, float deviation = 1,
                                 DType dtype = DType::kF32);

// |actual - expected| / |expected| in the Euclidean norm; infinite if anything is NaN.
double relative_error(const std::vector<float>& actual, const std::vector<float>& expected);

}  // namespace tokenmill
