// The kernels that find shared prefixes for CUDA and Metal, run on the simulator under its checker.
#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "backends/gpu_common/kernels/token_params.h"
#include "backends/gpu_common/prefix_plan.h"
#include "backends/metal/sources.h"
#include "metal_sim/device.h"

namespace foveal::gpu {
namespace {

using runtime::Argument;
using testing::ElementsAre;

constexpr int kPage = 16, kPages = 520;

class PrefixLists : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = metal_sim::why_unavailable()) GTEST_SKIP() << *reason;
  }

  /// Sequences with nothing in common, and one query each.
  void make_batch(int batch, int length) {
    table_.resize(static_cast<size_t>(batch) * kPages);
    std::iota(table_.begin(), table_.end(), 0);
    lengths_.assign(batch, length);
    boundaries_.resize(batch + 1);
    std::iota(boundaries_.begin(), boundaries_.end(), 0);
  }

  int& page(int sequence, int key) { return table_[sequence * kPages + key / kPage]; }
  void share(int from, int to, int keys) { std::copy_n(&page(from, 0), keys / kPage, &page(to, 0)); }

  template <class T>
  const T* list(int start) const {
    return reinterpret_cast<const T*>(scratch_.data() + start);
  }
  const abi::PrefixSequence& sequence(int number) const {
    return list<abi::PrefixSequence>(plan_.params.sequences)[number];
  }
  std::span<const abi::PrefixTile> tiles() const {
    return {list<abi::PrefixTile>(plan_.params.tiles), static_cast<size_t>(scratch_[0])};
  }

  /// Runs the kernels, checks their lists, and gives each sequence's shared keys.
  std::vector<int> find(int64_t window_left = kUnbounded) {
    AttentionProblem problem{.batch = std::ssize(lengths_), .seq_q = boundaries_.back(), .seq_k = kPages * kPage};
    problem.heads = kTiling.pack;
    problem.window_left = window_left;
    problem.cu_seqlens_q = {boundaries_.data(), false, 1};
    problem.paging = {.table = {table_.data(), DType::int32, kPages, 0, 0, 1},
                      .seq_lens = {lengths_.data(), false, 1},
                      .page = kPage,
                      .share_prefixes = true};
    problem.most_queries = 64;
    EXPECT_TRUE(may_share_prefixes(problem));
    PrefixTiling tiling = kTiling;
    tiling.side_by_side = side_by_side_;
    plan_ = plan_prefixes(problem, tiling);
    scratch_.assign(plan_.scratch_words, -1);
    const auto array = [](std::vector<int>& values, bool written = false) {
      return Argument{Argument::Kind::host, values.data(), values.size() * sizeof(int), written};
    };
    const std::array arguments = {Argument::of(plan_.params), array(scratch_, true), array(table_), array(lengths_),
                                  array(boundaries_)};
    const auto library = metal_sim::device().compile(metal::source_of("prefixes.h"), plan_.defines);
    library->kernel("match_prefixes").launch({{lengths_.size()}, {abi::kGroupThreads}}, arguments);
    library->kernel("list_shared_tiles").launch({{1}, {abi::kGroupThreads}}, std::span(arguments).first(2));
    check_lists();
    std::vector<int> keys(lengths_.size());
    for (int i = 0; i < std::ssize(keys); ++i) keys[i] = sequence(i).shared_keys;
    return keys;
  }

  static constexpr PrefixTiling kTiling = {.pack = 4, .tile_rows = 64, .places = 16, .key_step = 64};
  std::vector<int> table_, lengths_, boundaries_;
  bool side_by_side_ = false;
  int own_places() const { return scratch_[abi::kPrefixOwnPlaces]; }

 private:
  struct Slot {
    int token, first_key, keys;
  };

  /// What the tiles would leave in each slot.
  std::map<int, Slot> fill_slots() {
    std::map<int, Slot> slots;
    EXPECT_LE(std::ssize(tiles()), plan_.most_tiles);
    for (const auto& [group, row, split] : tiles()) {
      for (int m = row / kTiling.pack; m < std::min(group.members, (row + kTiling.tile_rows) / kTiling.pack); ++m) {
        const abi::PrefixMember member = list<abi::PrefixMember>(plan_.params.members)[group.first_member + m];
        EXPECT_EQ(member.token, boundaries_[member.sequence] + member.query);
        EXPECT_EQ(member.position, lengths_[member.sequence] - boundaries_[member.sequence + 1] + member.token);
        const int end = group.first_key + group.keys, slot = group.first_slot + m * group.splits + split;
        EXPECT_LE(end, member.position);
        EXPECT_TRUE(std::equal(&page(group.sequence, 0), &page(group.sequence, end), &page(member.sequence, 0)));
        EXPECT_LT(slot, plan_.most_slots);
        EXPECT_TRUE(slots.try_emplace(slot, Slot{member.token, group.first_key, group.keys}).second);
      }
    }
    return slots;
  }

  /// The slots that a query will combine are its own, and have each of its shared keys once.
  void check_lists() {
    const std::map<int, Slot> slots = fill_slots();
    std::set<int> own_slots;
    for (int i = 0; i < std::ssize(lengths_); ++i) {
      for (int query = 0; query < boundaries_[i + 1] - boundaries_[i]; ++query) {
        int key = 0;
        for (int level = 0; level < sequence(i).levels; ++level) {
          const auto& group = list<abi::PrefixGroup>(plan_.params.groups)[sequence(i).groups[level]];
          for (int split = 0; split < group.splits; ++split) {
            const Slot slot = slots.at(group.first_slot + (sequence(i).members[level] + query) * group.splits + split);
            ASSERT_EQ(std::pair(slot.token, slot.first_key), std::pair(boundaries_[i] + query, key));
            key += slot.keys;
          }
        }
        ASSERT_EQ(key, sequence(i).shared_keys);
        if (key == 0) continue;
        ASSERT_LT(sequence(i).own_slot + query, plan_.params.most_own_slots);
        ASSERT_TRUE(own_slots.insert(sequence(i).own_slot + query).second);
      }
    }
  }

  PrefixPlan plan_;
  std::vector<int> scratch_;
};

TEST_F(PrefixLists, OneGroupFillsTheGpuOnceWithNeighboursOnTheSameKeys) {
  make_batch(64, 8300);
  for (int i = 1; i < 64; ++i) share(0, i, 8192);
  EXPECT_THAT(find(), testing::Each(8192));
  ASSERT_EQ(tiles().size(), 16);
  for (int i = 0; i < 16; ++i) EXPECT_EQ(tiles()[i].group.first_key, i / 4 * 2048);
}

TEST_F(PrefixLists, SideBySideTheOwnKeysGetPlacesByTheirShareOfTheWork) {
  side_by_side_ = true;
  int fewest = 0;
  for (const int shared : {8192, 7680, 4096}) {
    make_batch(16, 8200);
    for (int i = 1; i < 16; ++i) share(0, i, shared);
    find();
    EXPECT_EQ(std::ssize(tiles()) + own_places(), kTiling.places);
    EXPECT_GT(own_places(), fewest);
    fewest = own_places();
  }
}

TEST_F(PrefixLists, GroupsNestAndComeInAnyOrder) {
  make_batch(8, 5000);
  for (const int i : {1, 2, 4, 5, 7}) share(0, i, 512);
  share(1, 5, 2000);
  share(1, 7, 2000);
  share(5, 7, 4096);
  share(2, 4, 1024);
  share(3, 6, 128);
  EXPECT_THAT(find(), ElementsAre(512, 1984, 1024, 0, 1024, 4096, 0, 4096));
}

TEST_F(PrefixLists, SequencesThatLeaveEarlyDoNotEndThePrefix) {
  make_batch(12, 8300);
  for (int i = 0; i < 11; ++i) share(11, i, i < 5 ? 512 * (i + 1) : 8192);
  const std::vector<int> keys = find();
  EXPECT_THAT(std::span(keys).subspan(5), testing::Each(8192));
}

TEST_F(PrefixLists, OnlyKeysThatEveryQuerySeesAreShared) {
  make_batch(7, 2000);
  for (int i = 1; i < 7; ++i) share(0, i, 4096);
  lengths_ = {-1, 2000, 9000, 1027, 3500, 2000, 2000};
  boundaries_ = {0, 1, 2, 3, 7, 8, 108, 109};
  EXPECT_THAT(find(/*window_left=*/3000), ElementsAre(0, 1984, 0, 960, 0, 0, 1984));
}

TEST_F(PrefixLists, TablesThatPartAndMeetAgainShareUpToTheParting) {
  make_batch(3, 2000);
  for (const int i : {1, 2}) share(0, i, 2000);
  page(1, 1030) = page(2, 0) = -1;
  EXPECT_THAT(find(), ElementsAre(1024, 1024, 0));
}

TEST_F(PrefixLists, RandomTreesGiveSoundLists) {
  for (const int batch : {2, 37, 300, abi::kPrefixRun + 70}) {
    std::mt19937 random(batch);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    make_batch(batch, 0);
    for (int i = 0; i < batch; ++i) {
      lengths_[i] = 600 + below(3000);
      boundaries_[i + 1] = boundaries_[i] + 1 + below(batch < 100 ? 16 : 2);
      if (i > 0) share(below(std::min(i, 40)), i, 512 * (1 + below(6)));
    }
    EXPECT_THAT(find(), testing::Each(testing::Ge(512))) << batch;
  }
}

}  // namespace
}  // namespace foveal::gpu
