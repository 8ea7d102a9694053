#include "problem/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <iterator>
#include <numeric>
#include <vector>

#include "base/numbers.h"

namespace foveal {
namespace {

int64_t byte_step(const TensorView& view, int axis) {
  return view.shape[axis] > 1 ? std::abs(view.strides[axis]) * size_of(view.dtype) : 0;
}

int64_t lowest_address(const TensorView& view) {
  auto address = static_cast<int64_t>(reinterpret_cast<intptr_t>(view.data));
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.strides[axis] < 0) address -= byte_step(view, axis) * (view.shape[axis] - 1);
  }
  return address;
}

/// The bytes from the lowest to the highest that the axes reach, leaving out those that step by a multiple of a
/// positive `period`.
int64_t extent(const TensorView& view, int64_t period = 0) {
  int64_t bytes = size_of(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t step = byte_step(view, axis);
    if (period == 0 || step % period != 0) bytes += step * (view.shape[axis] - 1);
  }
  return bytes;
}

/// The view without the axes that step by `period`.
TensorView within(TensorView view, int64_t period) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (byte_step(view, axis) == period) view.shape[axis] = 1;
  }
  return view;
}

/// Whether two views may share a byte, if the second's lowest address is `distance` past the first's.
bool may_meet(const TensorView& first, const TensorView& second, int64_t distance) {
  if (distance >= extent(first) || -distance >= extent(second)) return false;
  const auto phase_in = [&](int64_t period) { return (distance % period + period) % period; };
  // Slices of one buffer interleave. They are apart if they take different parts of some stride's period.
  int64_t longest = 0;
  for (const TensorView* view : {&first, &second}) {
    for (int axis = 0; axis < view->rank; ++axis) {
      const int64_t period = byte_step(*view, axis);
      if (period == 0) continue;
      const int64_t phase = phase_in(period);
      if (phase >= extent(first, period) && period - phase >= extent(second, period)) return false;
      longest = std::max(longest, period);
    }
  }
  // Padding, as after each page of a cache, may make the longest stride no multiple of the others. If each view's other
  // axes stay within that period, one page of the first can meet only two of the second.
  if (longest == 0 || extent(first, longest) > longest || extent(second, longest) > longest) return true;
  const TensorView a = within(first, longest), b = within(second, longest);
  return may_meet(a, b, phase_in(longest)) || may_meet(a, b, phase_in(longest) - longest);
}

using Views = std::span<const TensorView* const>;
/// Indices into a list of views.
using Group = std::vector<size_t>;

/// Splits a group into smaller ones that share no byte: by their addresses, or by those modulo a positive `period`.
std::vector<Group> split(Views views, const Group& group, int64_t period) {
  struct Interval {
    int64_t begin, end;
    size_t view;
  };
  const int64_t origin = lowest_address(*views[group[0]]);
  std::vector<Interval> intervals;
  for (const size_t i : group) {
    int64_t begin = lowest_address(*views[i]) - origin;
    if (period != 0) begin = (begin % period + period) % period;
    intervals.push_back({begin, begin + extent(*views[i], period), i});
  }
  std::sort(intervals.begin(), intervals.end(), [](const auto& a, const auto& b) { return a.begin < b.begin; });
  int64_t last_end = 0;
  for (const Interval& interval : intervals) last_end = std::max(last_end, interval.end);
  // An interval that runs past the period wraps round, and so joins the last part to the first.
  const bool wraps = period != 0 && last_end > period;
  int64_t reach = wraps ? last_end - period : intervals[0].begin;
  std::vector<Group> parts(wraps ? 1 : 0);
  for (const Interval& interval : intervals) {
    if (interval.begin >= reach) parts.emplace_back();
    parts.back().push_back(interval.view);
    reach = std::max(reach, interval.end);
  }
  if (wraps && parts.size() > 1) {
    parts[0].insert(parts[0].end(), parts.back().begin(), parts.back().end());
    parts.pop_back();
  }
  return parts;
}

/// Tries addresses, and then each step of `model` as a period. It gives one part if none of them splits the group.
std::vector<Group> split(Views views, const Group& group, const TensorView& model) {
  std::vector<Group> parts = split(views, group, 0);
  for (int axis = 0; axis < model.rank && parts.size() == 1; ++axis) {
    if (const int64_t period = byte_step(model, axis); period != 0) parts = split(views, group, period);
  }
  return parts;
}

}  // namespace

bool is_empty(const TensorView& view) {
  return std::any_of(view.shape.begin(), view.shape.begin() + view.rank, [](int64_t size) { return size == 0; });
}

int64_t count_of(const TensorView& view) {
  if (is_empty(view)) return 0;
  return std::accumulate(view.shape.begin(), view.shape.begin() + view.rank, int64_t{1}, std::multiplies());
}

Footprint footprint(const TensorView& view) {
  return {static_cast<uintptr_t>(lowest_address(view)), static_cast<size_t>(extent(view))};
}

bool starts_like(const TensorView& first, const TensorView& second) {
  if (first.data != second.data || first.device != second.device || first.dtype != second.dtype ||
      first.rank != second.rank)
    return false;
  for (int axis = 0; axis < first.rank; ++axis) {
    const bool steps = first.shape[axis] > 1 && second.shape[axis] > 1;
    if (steps && first.strides[axis] != second.strides[axis]) return false;
  }
  return true;
}

bool may_overlap_itself(const TensorView& view) {
  if (is_empty(view)) return false;
  // Each axis must step over all that the finer axes reach.
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    int64_t reach = size_of(view.dtype);
    for (int finer = 0; finer < view.rank; ++finer) {
      if (finer != axis && byte_step(view, finer) <= byte_step(view, axis)) {
        reach += byte_step(view, finer) * (view.shape[finer] - 1);
      }
    }
    if (byte_step(view, axis) < reach) return true;
  }
  return false;
}

bool may_overlap(const TensorView& first, const TensorView& second) {
  if (is_empty(first) || is_empty(second) || first.device != second.device) return false;
  return may_meet(first, second, lowest_address(second) - lowest_address(first));
}

std::optional<std::pair<size_t, size_t>> find_overlap(Views views, size_t written) {
  constexpr size_t kFew = 8;  // Up to here it is quicker to compare every pair.
  std::vector<Group> pending(1);
  for (size_t i = 0; i < views.size(); ++i) {
    if (!is_empty(*views[i])) pending[0].push_back(i);
  }
  while (!pending.empty()) {
    Group group = std::move(pending.back());
    pending.pop_back();
    std::sort(group.begin(), group.end());
    if (group.empty() || group[0] >= written) continue;
    if (group.size() > kFew) {
      if (std::vector<Group> parts = split(views, group, *views[group[0]]); parts.size() > 1) {
        std::move(parts.begin(), parts.end(), std::back_inserter(pending));
        continue;
      }
    }
    for (size_t a = 0; a < group.size() && group[a] < written; ++a) {
      for (size_t b = a + 1; b < group.size(); ++b) {
        if (may_overlap(*views[group[a]], *views[group[b]])) return std::pair{group[a], group[b]};
      }
    }
  }
  return std::nullopt;
}

}  // namespace foveal
