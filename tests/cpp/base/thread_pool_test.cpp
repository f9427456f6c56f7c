#include "device/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "support/bad_input.h"

namespace tokenmill {
namespace {

TEST(ThreadPool, ThrowsIfOnlySomeOfItsThreadsCanStart) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer cannot run under a limit on addresses";
#endif
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_AS, &usual), 0);
  rlim_t pages = 0;
  ASSERT_TRUE(std::ifstream("/proc/self/statm") >> pages);
  const rlimit tight{pages * getpagesize() + (64 << 20), usual.rlim_max};  // a few stacks' worth
  ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  EXPECT_TRUE(refuses<OutOfMemory>("of 1024 threads", [] { ThreadPool pool(1024); }));
  setrlimit(RLIMIT_AS, &usual);
}

}  // namespace
}  // namespace tokenmill
