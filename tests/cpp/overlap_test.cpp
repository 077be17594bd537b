// The plan of how launches overlap, and the limits that can be put on a card. Neither needs a GPU.
#include "cuda/overlap.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <tuple>

#include "cuda/limits.h"
#include "engine_harness.h"

namespace burnish::cuda::overlap_cases {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr std::array<char, 6> kBuffers{};

std::vector<Footprint> random_launches(unsigned seed) {
  std::mt19937 random(seed);
  const auto buffer = [&] { return &kBuffers.at(random() % kBuffers.size()); };
  std::vector<Footprint> launches(1 + random() % 24);
  for (Footprint& launch : launches) {
    if (random() % 8 == 0) continue;
    launch = {true, {buffer()}};
    if (random() % 4 == 0) launch.written.push_back(buffer());
    for (size_t count = random() % 3; count > 0; --count) launch.operands.push_back(buffer());
  }
  return launches;
}

/// How many launches are sure to have ended when this one starts.
size_t ended_before(size_t launch, const std::vector<Footprint>& launches,
                    const std::vector<std::uint8_t>& manners) {
  // Nothing is known of when a launch that takes no Manner releases the next.
  while (launch-- > 0) {
    if (launches[launch].is_guided && (manners[launch] & kReleasesEarly) == 0) return launch;
  }
  return 0;
}

TEST(PlanManners, WhateverIsReadEarlyHasBeenVouchedFor) {
  int early_readers = 0;
  for (unsigned seed = 0; seed < 2000; ++seed) {
    const std::vector<Footprint> launches = random_launches(seed);
    const std::vector<std::uint8_t> manners = plan_manners(launches, true);
    ASSERT_EQ(manners.size(), launches.size());
    for (size_t reader = 0; reader < launches.size(); ++reader) {
      if ((manners[reader] & kReadsEarly) == 0) continue;
      ++early_readers;
      const std::vector<const void*>& operands = launches[reader].operands;
      ASSERT_FALSE(operands.empty()) << "seed " << seed;
      // Some launch must also vouch for the work that came before the list.
      const size_t ended = ended_before(reader, launches, manners);
      ASSERT_TRUE(ended < reader && (manners[ended] & kReleasesEarly) == 0) << "seed " << seed;
      for (size_t running = ended; running < reader; ++running) {
        ASSERT_TRUE(launches[running].is_guided) << "seed " << seed;
        ASSERT_EQ(std::ranges::find_first_of(operands, launches[running].written), operands.end())
            << "seed " << seed;
      }
    }
  }
  EXPECT_GT(early_readers, 0);
}

TEST(PlanManners, NothingIsReadEarlyUnlessLaunchesMayRunSideBySide) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    for (const std::uint8_t manner : plan_manners(random_launches(seed), false))
      ASSERT_EQ(manner & kReadsEarly, 0) << "seed " << seed;
  }
}

TEST(PlanManners, TheSecondBranchOfAForkReadsEarlyAndTheJoinDoesNot) {
  const auto [x, left, right, sum] = std::array<char, 4>{};
  const std::vector<Footprint> launches{
      {true, {&x}}, {true, {&left}, {&x}}, {true, {&right}, {&x}}, {true, {&sum}, {&left, &right}}};
  std::vector<bool> early;
  for (const std::uint8_t manner : plan_manners(launches, true))
    early.push_back((manner & kReadsEarly) != 0);
  EXPECT_EQ(early, (std::vector{false, false, true, false}));
}

constexpr Hardware kHopper{90, 132, 227 * 1024, true};

auto fields(const Hardware& hardware) {
  return std::tuple(hardware.capability, hardware.multiprocessors, hardware.shared_bytes,
                    hardware.overlaps);
}

TEST(Limits, EachTakesAwayWhatItNames) {
  EXPECT_EQ(fields(limited(kHopper, "")), fields(kHopper));
  EXPECT_EQ(fields(limited(kHopper, "overlap=off")), fields({90, 132, 227 * 1024, false}));
  EXPECT_EQ(fields(limited(kHopper, "shared_kb=99")), fields({90, 132, 99 * 1024, true}));
  EXPECT_EQ(fields(limited(kHopper, "capability=8.6,shared_kb=99")),
            fields({86, 132, 99 * 1024, false}));
}

TEST(Limits, NoneAddsAnything) {
  constexpr Hardware kAmpere{86, 82, 99 * 1024, false};
  EXPECT_EQ(fields(limited(kAmpere, "capability=9.0,shared_kb=227,overlap=on")), fields(kAmpere));
  EXPECT_EQ(fields(limited(kHopper, "capability=12,shared_kb=1e12")), fields(kHopper));
  EXPECT_FALSE(limited(kHopper, "overlap=off,overlap=on").overlaps);
}

TEST(Limits, ALaterCardDoesNotPassForHopper) {
  EXPECT_NE(limited({120, 170, 99 * 1024, true}, "capability=9.0").capability, 90);
}

TEST(Limits, ABadEntryIsNamedBesideTheGoodOnes) {
  for (const std::string entry : {"capability=7.0", "capability=", "capability=nan", "shared_kb=48",
                                  "shared_kb=lots", "overlap", "overlap=no", "cores=2"}) {
    EXPECT_THAT(engine_test::refusal([&] { limited(kHopper, "overlap=on," + entry); }),
                AllOf(HasSubstr(kLimitsVariable), HasSubstr('"' + entry + '"'),
                      HasSubstr("use capability=")));
  }
}

}  // namespace
}  // namespace burnish::cuda::overlap_cases
