#include "problem/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "base/numbers.h"
#include "support/array.h"

namespace foveal::test {
namespace {

class Overlap : public testing::Test {
 protected:
  static constexpr int64_t kBytes = 1024;

  TensorView random_view() {
    const DType dtype = arrays_.draw(0, 1) == 0 ? DType::float16 : DType::float32;
    std::vector<int64_t> shape(arrays_.draw(0, 3)), strides(shape.size());
    for (int64_t& size : shape) size = arrays_.draw(1, 4);
    for (int64_t& stride : strides) stride = arrays_.draw(-9, 9);
    return {middle_ + arrays_.draw(-8, 8) * size_of(dtype), dtype, shape, strides};
  }

  /// How many of the view's elements cover each byte of the buffer.
  std::vector<int> coverage(const TensorView& view) const {
    std::vector<int> counts(kBytes);
    for_each_index(view, [&](const Index& index) {
      int64_t first = static_cast<char*>(view.data) - middle_ + kBytes / 2;
      for (int axis = 0; axis < view.rank; ++axis) first += index[axis] * view.strides[axis] * size_of(view.dtype);
      for (int byte = 0; byte < size_of(view.dtype); ++byte) ++counts[first + byte];
    });
    return counts;
  }

  Arrays arrays_;
  const TensorView whole_ = arrays_.make(DType::float32, {4, 4, 4, 4});
  char* const middle_ = static_cast<char*>(whole_.data) + kBytes / 2;
};

TEST_F(Overlap, OfTwoViewsIsNeverMissed) {
  for (int trial = 0; trial < 5000; ++trial) {
    const TensorView first = random_view(), second = random_view();
    if (may_overlap(first, second)) continue;
    const std::vector<int> a = coverage(first), b = coverage(second);
    ASSERT_TRUE(std::equal(a.begin(), a.end(), b.begin(), [](int x, int y) { return x == 0 || y == 0; })) << trial;
  }
}

TEST_F(Overlap, WithinAViewIsNeverMissed) {
  for (int trial = 0; trial < 5000; ++trial) {
    const TensorView view = random_view();
    if (may_overlap_itself(view)) continue;
    const std::vector<int> counts = coverage(view);
    ASSERT_EQ(*std::max_element(counts.begin(), counts.end()), 1) << trial;
  }
}

TEST_F(Overlap, InAListIsNeverMissed) {
  const auto share_a_byte = [&](const TensorView& first, const TensorView& second) {
    const std::vector<int> a = coverage(first), b = coverage(second);
    return !std::equal(a.begin(), a.end(), b.begin(), [](int x, int y) { return x == 0 || y == 0; });
  };
  for (int trial = 0; trial < 500; ++trial) {
    // Columns of one matrix, in turn from any of them, and a stranger.
    std::vector<TensorView> views;
    for (int64_t i = 0; i < 12; ++i) {
      const int64_t column = (trial + i * 5) % 48;
      views.emplace_back(middle_ + (column - 96) * 4, DType::float32, std::array<int64_t, 1>{4},
                         std::array<int64_t, 1>{48});
    }
    const TensorView stranger = random_view();
    const bool shared = std::ranges::any_of(views, [&](const TensorView& v) { return share_a_byte(v, stranger); });
    std::vector<const TensorView*> list(views.size());
    std::ranges::transform(views, list.begin(), [](const TensorView& view) { return &view; });
    ASSERT_FALSE(find_overlap(list, list.size())) << trial;
    list.insert(list.begin() + arrays_.draw(0, 12), &stranger);
    ASSERT_TRUE(!shared || find_overlap(list, list.size())) << trial;
  }
}

TEST_F(Overlap, InAListCountsOnlyWithAWrittenView) {
  const TensorView written = slice(whole_, 1, 0, 1), read = slice(whole_, 1, 1, 4);
  std::vector<const TensorView*> list(20, &read);
  list[0] = &written;
  EXPECT_FALSE(find_overlap(list, 1));
  list[17] = &whole_;
  EXPECT_EQ(find_overlap(list, 1), (std::pair<size_t, size_t>{0, 17}));
}

TEST_F(Overlap, SlicesAlongAnyAxisAreToldApart) {
  for (int axis = 0; axis < 4; ++axis) {
    EXPECT_FALSE(may_overlap(slice(whole_, axis, 0, 1), slice(whole_, axis, 1, 4))) << axis;
    EXPECT_FALSE(may_overlap(slice(whole_, axis, 2, 4), slice(whole_, axis, 0, 2))) << axis;
    EXPECT_TRUE(may_overlap(slice(whole_, axis, 0, 2), slice(whole_, axis, 1, 4))) << axis;
  }
}

TEST_F(Overlap, SlicesOfRowsInPaddedPagesAreToldApart) {
  const std::vector<int64_t> shape = {3, 2, 2, 6}, strides = {61, 29, 12, 1};
  const TensorView keys = {middle_, DType::float16, shape, strides};
  for (int64_t shift = -70; shift <= 70; ++shift) {
    const TensorView values = {middle_ + 2 * shift, DType::float16, shape, strides};
    const std::vector<int> a = coverage(keys), b = coverage(values);
    const bool apart = std::equal(a.begin(), a.end(), b.begin(), [](int x, int y) { return x == 0 || y == 0; });
    EXPECT_EQ(may_overlap(keys, values), !apart) << shift;
  }
}

TEST_F(Overlap, TransposedReversedAndPaddedViewsDoNotOverlapThemselves) {
  Arrays scattered(Layout::scattered);
  for (int trial = 0; trial < 200; ++trial)
    EXPECT_FALSE(may_overlap_itself(scattered.make(DType::float16, {2, 1, 3, 4})));
}

TEST_F(Overlap, AnEmptyViewOverlapsNothing) {
  TensorView empty = slice(whole_, 1, 0, 0);
  empty.strides = {};
  EXPECT_FALSE(may_overlap(empty, whole_));
  EXPECT_FALSE(may_overlap_itself(empty));
}

}  // namespace
}  // namespace foveal::test
