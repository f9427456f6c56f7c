#include "device/pinning.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "readback/fake_nvml/fake_nvml.h"

namespace tokenmill {
namespace {

constexpr int kNotSupported = 3;
constexpr int kUnknownError = 999;

// The stand-in has the real library's soname, so once it is loaded the engine finds it by name.
FakeNvml& load_fake_nvml() {
  void* library = dlopen(TOKENMILL_FAKE_NVML, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return *static_cast<FakeNvml*>(dlsym(library, "fake_nvml"));
}

bool detected_with(const FakeNvml& answers) {
  FakeNvml& nvml = load_fake_nvml() = answers;
  const bool on = confidential_compute_is_on(TOKENMILL_FAKE_NVML);
  EXPECT_EQ(nvml.inits, answers.init_status == 0 ? 1 : 0);
  EXPECT_EQ(nvml.shutdowns, nvml.inits);
  nvml = {};
  return on;
}

TEST(ConfidentialCompute, IsTheFeatureOrProtectedPcieButNotEncryptedNvlink) {
  EXPECT_FALSE(detected_with({}));
  EXPECT_TRUE(detected_with({.settings_feature = 1}));
  EXPECT_TRUE(detected_with({.multi_gpu_mode = 1}));
  EXPECT_FALSE(detected_with({.multi_gpu_mode = 2}));
  EXPECT_TRUE(detected_with({.settings_feature = 1, .multi_gpu_mode = 2}));
}

TEST(ConfidentialCompute, UsesTheOlderQueryOnlyWhereTheNewerIsNotSupported) {
  EXPECT_TRUE(detected_with({.settings_status = kNotSupported, .state_feature = 1}));
  EXPECT_FALSE(detected_with({.settings_status = kNotSupported, .settings_feature = 1}));
  EXPECT_FALSE(detected_with({.state_feature = 1}));
  EXPECT_FALSE(detected_with({.settings_status = kUnknownError, .state_feature = 1}));
}

TEST(ConfidentialCompute, IsOffWhenNvmlFailsOrIsAbsent) {
  EXPECT_FALSE(detected_with({.init_status = kUnknownError, .settings_feature = 1}));
  EXPECT_FALSE(detected_with({.settings_status = kUnknownError, .settings_feature = 1}));
  EXPECT_FALSE(detected_with(
      {.settings_status = kNotSupported, .state_status = kUnknownError, .state_feature = 1}));
  EXPECT_FALSE(confidential_compute_is_on("/nonexistent/libnvidia-ml.so.1"));
  EXPECT_FALSE(confidential_compute_is_on("libm.so.6"));
}

// Exits with a decimal digit each for: pins, pins again, pins when told not to; or 2 if NVML was
// not asked exactly once.
[[noreturn]] void exit_with_pinning_decisions(unsigned feature) {
  const FakeNvml& nvml = load_fake_nvml() = {.settings_feature = feature};
  unsetenv("TOKENMILL_NO_PINNED_MEMORY");
  int code = should_pin_host_memory() ? 100 : 0;
  code += should_pin_host_memory() ? 10 : 0;
  setenv("TOKENMILL_NO_PINNED_MEMORY", "1", 1);
  code += should_pin_host_memory() ? 1 : 0;
  std::_Exit(nvml.inits == 1 ? code : 2);
}

TEST(PinningDeathTest, IsDecidedOncePerProcess) {
  testing::GTEST_FLAG(death_test_style) =
      "threadsafe";  // a fresh process, which has not decided yet
  EXPECT_EXIT(exit_with_pinning_decisions(0), testing::ExitedWithCode(110), "");
  EXPECT_EXIT(exit_with_pinning_decisions(1), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tokenmill
