#include "device/control_group.h"

#include <gtest/gtest.h>

#include "support/tiny_model.h"

namespace tokenmill {
namespace {

class ControlGroup : public testing::Test, protected TemporaryFolder {
 protected:
  void join(const std::string& groups) const { write("proc/self/cgroup", groups + "\n"); }
  void set(const std::string& name, const std::string& line) const {
    write("sys/fs/cgroup/" + name, line + "\n");
  }
};

TEST_F(ControlGroup, Version2TakesTheLeastOfTheGroupAndItsParents) {
  join("0::/jobs/ours");
  set("jobs/ours/memory.max", "max");
  set("jobs/ours/cpu.max", "max 100000");
  set("jobs/theirs/memory.max", "1");
  EXPECT_EQ(control_group_free_bytes(path()), std::nullopt);
  EXPECT_EQ(control_group_cores(path()), std::nullopt);

  set("jobs/ours/memory.max", "800");
  set("jobs/memory.max", "1000");
  set("jobs/memory.stat", "file 500\nanon 300");
  set("jobs/ours/cpu.max", "250000 100000");
  set("jobs/cpu.max", "800000 100000");
  EXPECT_EQ(control_group_free_bytes(path()), 700);
  EXPECT_EQ(control_group_cores(path()), 3);
}

TEST_F(ControlGroup, Version1HasAGroupForEachController) {
  join("5:cpuset:/pinned\n4:memory:/slurm/job\n3:cpu,cpuacct:/batch\n0::/");
  set("memory/memory.limit_in_bytes", "9223372036854771712");
  set("memory/slurm/job/memory.limit_in_bytes", "1000");
  set("memory/slurm/job/memory.stat", "rss 10\ntotal_rss 400");
  for (const auto& [group, quota] : {std::pair{"", "-1"}, {"batch/", "400"}, {"pinned/", "100"}}) {
    set(std::string("cpu/") + group + "cpu.cfs_quota_us", quota);
    set(std::string("cpu/") + group + "cpu.cfs_period_us", "100");
  }
  EXPECT_EQ(control_group_free_bytes(path()), 600);
  EXPECT_EQ(control_group_cores(path()), 4);
}

TEST_F(ControlGroup, AContainerMaySeeItsOwnGroupAtTheTop) {
  join("4:memory:/docker/abc");
  set("memory/memory.limit_in_bytes", "1000");
  EXPECT_EQ(control_group_free_bytes(path()), 1000);
}

}  // namespace
}  // namespace tokenmill
