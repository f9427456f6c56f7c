#include "support/device_test.h"

#include <cmath>
#include <limits>
#include <random>

#include "base/log.h"
#include "tokenmill/error.h"

namespace tokenmill {

void DeviceTest::SetUp() {
  try {
    owned_device_ = on_gpu() ? open_cuda_device() : open_cpu_device(2);
  } catch (const DeviceError& error) {
    if (environment_flag("TOKENMILL_REQUIRE_GPU")) throw;
    GTEST_SKIP() << error.what();
  }
  device_ = owned_device_.get();
  stream_ = device_->make_stream();
}

void* DeviceMemory::poisoned(std::int64_t bytes) {
  const Buffer& buffer = buffers_.emplace_back(device_->allocate(bytes, "a test"));
  stream_->fill(buffer.data(), 0xff, bytes);
  return buffer.data();
}

Matrix DeviceMemory::poisoned(std::int64_t rows, std::int64_t cols, DType dtype) {
  const std::int64_t stride = round_up(cols, 16 / size_of(dtype));
  return {poisoned(rows * stride * size_of(dtype)), dtype, rows, cols, stride};
}

Matrix DeviceMemory::upload(const std::vector<float>& values, std::int64_t rows, DType dtype) {
  const Matrix matrix = poisoned(rows, static_cast<std::int64_t>(values.size()) / rows, dtype);
  std::vector<std::byte> bytes(rows * matrix.stride * size_of(dtype), std::byte{0xff});
  Matrix host = matrix;
  host.data = bytes.data();
  for (std::int64_t row = 0; row < rows; ++row) {
    narrow(&values[row * matrix.cols], host.at(row), dtype, matrix.cols);
  }
  copy_now(matrix.data, bytes.data(), static_cast<std::int64_t>(bytes.size()));
  return matrix;
}

std::vector<float> DeviceMemory::download(const Matrix& matrix) {
  const std::int64_t elements = (matrix.rows - 1) * matrix.stride + matrix.cols;
  std::vector<std::byte> bytes =
      download(matrix.at<std::byte>(0), elements * size_of(matrix.dtype));
  Matrix host = matrix;
  host.data = bytes.data();
  std::vector<float> values(matrix.rows * matrix.cols);
  for (std::int64_t row = 0; row < matrix.rows; ++row) {
    widen(host.at(row), matrix.dtype, &values[row * matrix.cols], matrix.cols);
  }
  return values;
}

void DeviceMemory::copy_now(void* destination, const void* source, std::int64_t bytes) {
  stream_->copy(destination, source, bytes);
  stream_->synchronize();
}

std::string device_test_name(const testing::TestParamInfo<DeviceKind>& info) {
  return info.param == DeviceKind::kCpu ? "cpu" : "cuda";
}

std::vector<float> random_values(std::int64_t count, std::uint64_t seed, float deviation,
                                 DType dtype) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  std::vector<float> codes(count);
  narrow(values.data(), codes.data(), dtype, count);
  widen(codes.data(), dtype, values.data(), count);
  return values;
}

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return kInfinity;
  double difference = 0;
  double norm = std::numeric_limits<double>::min();
  for (std::size_t i = 0; i < actual.size(); ++i) {
    difference += std::pow(double{actual[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  const double error = std::sqrt(difference / norm);
  return std::isnan(error) ? kInfinity : error;
}

}  // namespace tokenmill
