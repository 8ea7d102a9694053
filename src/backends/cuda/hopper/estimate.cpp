// What a dense forward call takes on the Hopper family, by how it is divided. The rates are an H100's.
#include <algorithm>
#include <cmath>

#include "backends/cuda/hopper/hopper.h"
#include "base/numbers.h"

namespace foveal::cuda::hopper {
namespace {

constexpr double kBytesInMicrosecond = 2.7e6;
/// A call that is bound by memory also waits for its last tiles, while little is being read.
constexpr double kLongestTail = 4;

/// One tile, in which `busy` groups have rows. Fewer than three leave the tensor cores idle during their softmax.
double tile_time(const AttentionProblem& problem, Division division, int64_t busy) {
  constexpr double kEachTile = 1.2, kEachStep = 0.09;
  // Narrower heads are bound by the exponentials.
  const auto columns = static_cast<double>(std::max<int64_t>(problem.dim + problem.dim_v, 112));
  const double each_key = std::max(static_cast<double>(busy) * (columns + 80) * 1.3e-5 + 1e-3, (columns + 560) * 1e-5);
  const int64_t keys = std::min(problem.seq_k, typical_keys(problem) + busy * kGroupRows - 1);
  const int64_t steps = ceil_div(ceil_div<int64_t>(keys, division.block), division.splits);
  return kEachTile + static_cast<double>(steps) * (kEachStep + each_key * division.block);
}

/// A warp combines a row at a time, and waits for its loads.
double combine_time(const AttentionProblem& problem, const runtime::Limits& limits, int64_t splits) {
  constexpr double kLaunch = 3.5, kEachRow = 0.8, kWarpsOnSm = 16;
  const auto rows = static_cast<double>(count_batch_heads(problem, 1) * problem.seq_q);
  const double bytes = 2 * rows * static_cast<double>(splits * problem.dim_v) * sizeof(float);
  return kLaunch + kEachRow * rows / (kWarpsOnSm * limits.processors) + bytes / kBytesInMicrosecond;
}

}  // namespace

double estimate_forward(const AttentionProblem& problem, const runtime::Limits& limits, Division division) {
  const int64_t units = ceil_div<int64_t>(problem.seq_q, kGroupRows), tiles = ceil_div<int64_t>(units, division.groups);
  const double longest = tile_time(problem, division, std::min<int64_t>(units, division.groups));
  const double shortest = tile_time(problem, division, units - (tiles - 1) * division.groups);
  const double mean = longest + (shortest - longest) / static_cast<double>(tiles);
  const double waves = static_cast<double>(count_batch_heads(problem, 1) * tiles * division.splits) / limits.processors;

  // Tiles that differ in length fill the last wave for each other.
  const double share =
      1 - static_cast<double>(std::min(problem.seq_q, problem.seq_k)) / static_cast<double>(2 * problem.seq_k);
  const double rounds = is_triangle(problem) ? share * waves
                        : shortest < longest ? (waves + std::ceil(waves)) / 2
                                             : std::ceil(waves);

  const int64_t rows = problem.batch * (problem.heads * problem.seq_q + problem.kv_heads * typical_keys(problem));
  const double moving =
      2 * static_cast<double>(rows) * static_cast<double>(problem.dim + problem.dim_v) / kBytesInMicrosecond;
  return std::max({longest, rounds * mean, moving + std::min(longest / 2, kLongestTail)}) +
         (division.splits > 1 ? combine_time(problem, limits, division.splits) : 0);
}

}  // namespace foveal::cuda::hopper
