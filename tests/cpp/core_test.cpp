#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "burnish/error.h"
#include "core/cpu_quota.h"
#include "core/file.h"
#include "core/npy.h"
#include "core/tensor.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "engine_harness.h"

namespace burnish::core_cases {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// IEEE 754's definition of a non-negative value, continued past the greatest finite one.
double decode(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits;
  const int fraction = bits % (1 << fraction_bits);
  const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
  return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
}

template <class Half>
void expect_nearest_even(int fraction_bits, int bias) {
  const int infinity = (2 * bias + 1) << fraction_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    const double exact = decode(bits, fraction_bits, bias);
    const auto tie = static_cast<float>((exact + decode(bits + 1, fraction_bits, bias)) / 2);
    const Half half(static_cast<float>(exact));
    ASSERT_EQ(half.bits, bits);
    ASSERT_EQ(static_cast<float>(half), exact);
    ASSERT_EQ(Half(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(Half(tie).bits, bits + bits % 2);
    ASSERT_EQ(Half(-std::nextafter(tie, INFINITY)).bits, 0x8000 + bits + 1);
  }
  EXPECT_EQ(static_cast<float>(Half(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(NAN))));
}

TEST(Halves, Float16RoundsToNearestEvenEverywhere) { expect_nearest_even<Float16>(10, 15); }
TEST(Halves, BFloat16RoundsToNearestEvenEverywhere) { expect_nearest_even<BFloat16>(7, 127); }

TEST(Conversion, FloatsBecomeIntegersWithoutUndefinedCases) {
  EXPECT_EQ(convert<int64_t>(-2.9F), -2);
  EXPECT_EQ(convert<int64_t>(NAN), 0);
  EXPECT_EQ(convert<int64_t>(1e30), std::numeric_limits<int64_t>::max());
  EXPECT_EQ(convert<std::uint8_t>(257.0F), 1);
  EXPECT_TRUE(convert<bool>(0.25F));
}

TEST(Tensors, StridedCopyTransposesAcrossTiles) {
  const Shape shape{3, 37, 70};
  const Tensor source(DType::int64, shape);
  for (int64_t i = 0; i < source.size(); ++i) source.data<int64_t>()[i] = i;
  const Tensor turned = dense_copy(strided_view(source, {70, 3, 37}, {1, int64_t{37} * 70, 70}));
  for (int64_t i = 0; i < turned.size(); ++i) {
    ASSERT_EQ(turned.data<int64_t>()[i], i % 111 * 70 + i / 111);
  }
}

TEST(Text, GlobsMatchWholeNames) {
  EXPECT_TRUE(matches_glob("/head/*", "/head/fc/Gemm"));
  EXPECT_TRUE(matches_glob("*a*ab", "aaab"));
  EXPECT_FALSE(matches_glob("head", "/head/fc"));
  EXPECT_FALSE(matches_glob("*fc", "/fc/Gemm"));
}

std::string npy_file(const std::string& header, const std::string& data) {
  return std::string(kNpyMagic) + std::string{1, 0, static_cast<char>(header.size()), 0} + header +
         data;
}

TEST(Npy, WritesNumPysHeader) {
  const std::string fields = "{'descr': '<f2', 'fortran_order': False, 'shape': (3,), }";
  EXPECT_EQ(npy_header(DType::float16, {3}),
            npy_file(fields + std::string(117 - fields.size(), ' ') + "\n", ""));
}

TEST(Npy, ReadsColumnMajorBigEndianArrays) {
  const Tensor tensor =
      parse_npy(npy_file("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n",
                         {0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0}));
  EXPECT_EQ(tensor.dtype(), DType::int16);
  EXPECT_THAT(tensor.shape(), ElementsAre(2, 3));
  EXPECT_THAT(to_integers(tensor), ElementsAre(1, 2, 3, 4, 5, 256));
}

TEST(Npy, RefusesEveryTruncationAndObjectArrays) {
  const std::string whole = npy_header(DType::boolean, {}) + '\1';
  EXPECT_THAT(to_integers(parse_npy(whole)), ElementsAre(1));
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(parse_npy(whole.substr(0, size)), InputError) << size;
  }
  EXPECT_THAT([] { parse_npy(npy_file("{'descr': '|O', 'shape': (1,), }\n", "12345678")); },
              ThrowsMessage<InputError>(HasSubstr("not a plain number")));
}

class Files : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path path() const { return folder_ / "file"; }
  auto file_count() const {
    return std::distance(std::filesystem::directory_iterator(folder_), {});
  }

 private:
  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("burnish-files-" + std::to_string(getpid()));
};

TEST_F(Files, ACommitReplacesTheFileAndSparesItsReaders) {
  std::ofstream(path()) << "old";
  const MappedFile reader(path());
  AtomicFile file(path());
  file.append("few bytes");
  file.overwrite(0, "n");
  EXPECT_EQ(MappedFile(path()).bytes(), "old");
  file.commit();
  EXPECT_EQ(MappedFile(path()).bytes(), "new bytes");
  EXPECT_EQ(reader.bytes(), "old");
  EXPECT_NO_THROW(reader.require_unchanged());
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Files, NoCommitLeavesNothing) {
  AtomicFile(path()).append("half");
  EXPECT_EQ(file_count(), 0);
}

TEST_F(Files, ARewriteInPlaceIsNoticed) {
  std::ofstream(path()) << "old";
  const MappedFile reader(path());
  std::ofstream(path()) << "longer";
  EXPECT_THROW(reader.require_unchanged(), InputError);
}

TEST_F(Files, ErrorsNameTheCause) {
  EXPECT_THAT([&] { MappedFile{path()}; }, ThrowsMessage<InputError>(HasSubstr("No such file")));
  EXPECT_THAT([&] { MappedFile{folder()}; }, ThrowsMessage<InputError>(HasSubstr("a folder")));
  EXPECT_THAT([&] { AtomicFile{folder()}; }, ThrowsMessage<InputError>(HasSubstr("a folder")));
  EXPECT_THAT([&] { AtomicFile{path() / "below"}; },
              ThrowsMessage<InputError>(HasSubstr("its folder exists")));
}

void expect_each_task_once(ThreadPool& pool, int count) {
  std::vector<int> runs(count);
  pool.run(count, [&](int64_t task, int thread) { runs[task] += thread < pool.size() ? 1 : 100; });
  EXPECT_THAT(runs, Each(1));
}

TEST(CpuQuota, IsTheLeastOfTheEnclosingGroups) {
  const engine_test::Scratch scratch;
  const auto put = [&](const std::string& name, const char* text) {
    std::filesystem::create_directories((scratch / name).parent_path());
    std::ofstream(scratch / name) << text;
  };
  const auto quota = [&] { return quota_cores(scratch / "groups", scratch / "list"); };
  EXPECT_EQ(quota(), std::nullopt);
  put("list", "0::/pod/box\n");
  put("groups/pod/box/cpu.max", "max 100000\n");
  EXPECT_EQ(quota(), std::nullopt);
  put("groups/cpu.max", "800000 100000\n");
  put("groups/pod/cpu.max", "350000 100000\n");
  EXPECT_EQ(quota(), 3);
  put("list", "5:memory:/box\n3:cpu,cpuacct:/box\n");
  put("groups/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  put("groups/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(quota(), std::nullopt);
  put("groups/cpu,cpuacct/cpu.cfs_quota_us", "20000\n");
  EXPECT_EQ(quota(), 1);
}

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 3}) {
    ThreadPool pool(threads);
    for (int count = 0; count < 200; ++count) expect_each_task_once(pool, count);
  }
}

TEST(ThreadPool, RunsEachTaskOnceWhenSharedByThread) {
  ThreadPool pool(3, ThreadPool::Sharing::by_thread);
  for (const int count : {0, 1, 2, 4, 1000}) {
    std::vector<int> runs(count);
    pool.run(count, [&](std::int64_t task, int) { ++runs[task]; });
    EXPECT_THAT(runs, Each(1));
  }
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  ThreadPool pool(3);
  const auto fail_once = [](int64_t task, int) {
    if (task == 17) throw InputError("task 17");
  };
  EXPECT_THROW(pool.run(100, fail_once), InputError);
  expect_each_task_once(pool, 100);
}

TEST(ThreadPool, ServesSeveralCallers) {
  ThreadPool pool(2);
  const auto call = [&] {
    for (int round = 0; round < 100; ++round) expect_each_task_once(pool, 50);
  };
  const std::jthread other(call);
  call();
}

}  // namespace
}  // namespace burnish::core_cases
