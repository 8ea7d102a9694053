// What the forward's plan and the backward's share: the shape of a threadgroup, and the grid of tiles and splits.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "backends/metal/families/simdgroup/kernels/params.h"
#include "backends/metal/host/watchdog.h"
#include "problem/problem.h"
#include "problem/tiling.h"
#include "runtime/device.h"

namespace foveal::metal::simdgroup {

constexpr int kSlab = 16;  ///< Columns of a head; kernels/tiles.h defines slabs, quads, row tiles and head slices.
/// The most registers that a lane's tiles may take. With more, occupancy is too low to hide latencies, and the kernel
/// soon spills.
constexpr int kLiveFloats = 100;
/// A threadgroup's threads share one core's registers, which hold the tiles of no more threads than these.
constexpr int kMostThreads = 512;
constexpr int kMostRowTiles = 4, kMostBlockRows = 32;
/// The threadgroups that fill a GPU. Metal does not say how many cores there are; this gives a few to each of the
/// largest's 80.
constexpr int64_t kBusyGroups = 256;
/// The most multiply-adds of one threadgroup, so that a launch that is short enough still fills the GPU.
constexpr int64_t kGroupProducts = (int64_t{1} << host::kUsualBudgetLog2) / kBusyGroups;
/// The cost of starting a threadgroup, even one that finds nothing to do.
constexpr double kStartCost = 1 << 15;
constexpr int64_t kAtomicCost = 1 << 10;

/// How many things of this `cost` a launch takes: at least one.
inline int64_t launch_share(double budget, double cost) {
  return std::max<int64_t>(static_cast<int64_t>(budget / cost), 1);
}

/// A threadgroup has a SIMD group for each head slice of each MMA row tile of 8 rows. See kernels/tiles.h.
struct Shape {
  int row_tiles = 1, slices = 1, block_rows = 0;
  int own_row_tiles = 1;  ///< Those that one SIMD group has
  int slab_step = 1;      ///< A head slice has a multiple of so many slabs.

  int rows() const { return 8 * row_tiles; }
  int threads() const { return abi::kLanes * row_tiles / own_row_tiles * slices; }
  /// The slabs in each head slice.
  int slabs(int64_t dim) const;
  /// The quads of a whole head, as it is padded.
  int quads(int64_t dim) const { return 4 * slices * slabs(dim); }
  /// The quads that a thread has of a block that is fetched `together` rows at a time.
  int fetched(int64_t dim, int together) const;
};

struct Footprint {
  size_t group_memory = 0;  ///< What the kernel's arrays take
  int live_floats = 0;      ///< A lane's 32-bit registers for Q, the scores, the accumulator and the fetched block
};

/// The threadgroup memory for one block and for the head slices' partial scores.
size_t block_memory(const AttentionProblem& problem, Shape shape, DType operand);
bool fits(Shape shape, const Footprint& footprint, const runtime::Limits& limits);
/// Whether a core can hold enough such threadgroups, or the block is too small to be worth shrinking.
bool has_good_occupancy(Shape shape, const Footprint& footprint);
[[noreturn]] void refuse_limits(std::string_view operation, const AttentionProblem& problem,
                                const runtime::Limits& limits);

/// Whether the rows are whole aligned quads, and the offsets within a block fit 32 bits.
bool streams_as_quads(const Strided& array, int64_t columns, Shape shape);

/// The macros of kernels/tiles.h and quads.h, MASK_DTYPE, BLOCK_MAP, CHOSEN_KEYS, and those of the call's functions.
runtime::Defines tile_defines(const AttentionProblem& problem, Shape shape, DType operand, bool aligned);

/// Each block added to an accumulator may round it by half an ulp. Over more keys than these the error would show, so
/// longer rows are split.
inline int64_t accurate_keys(DType operand) { return operand == DType::float32 ? 2048 : 32768; }

/// Work::score_cost. Each head slice evaluates the functions.
int64_t function_cost(const AttentionProblem& problem, Shape shape);

/// Whether the kernels skip blocks by a block map.
bool has_block_map(const AttentionProblem& problem);

/// The query heads that share a tile.
int64_t packed_heads(const AttentionProblem& problem);

/// A kernel's work on one tile, as far as the schedule depends on it.
struct Work {
  DType operand = DType::float32;
  int64_t pack = 1;
  int64_t passes = 1;      ///< Over those keys: for dK and dV, one for each query head of a KV head
  int product_quads = 0;   ///< The head sizes of all its matrix products, added up
  int partial_quads = 0;   ///< The size of one row's partial result in a split
  int64_t score_cost = 0;  ///< What the call's functions add to each score, in multiply-adds
};

/// The grid of work tiles and their split-KV, which launches.h cuts into launches.
struct Schedule {
  int64_t pack = 1, tiles_per_head = 0;  ///< See AttentionParams.
  int64_t tiles = 0;
  int64_t most_keys = 0;  ///< The most that a tile can see, whatever the index tensors say
  int block_rows = 0;
  int key_alignment = 1;      ///< A tile starts early, on a multiple of this many keys.
  bool in_any_order = false;  ///< Whether any launch may visit any tile, so that the block map must hold them all

  /// A tile's visible keys are split in `aimed_splits` to fill the GPU: in fewer if they would be too short, and in
  /// more if too long. kernels/splits.h applies the same rule to each tile.
  int64_t aimed_splits = 1, shortest_split = 0, longest_split = 0;
  int64_t split_bytes = 0;  ///< The size of a tile's partial result in one split

  double key_products = 0, key_bytes = 0;  ///< Multiply-adds and bytes, for one tile and one key
  double stored_keys = 0;                  ///< The keys in the tensors, over all heads

  int64_t splits_for(int64_t keys) const;
};

/// Throws std::invalid_argument if there are too many tiles.
Schedule schedule_tiles(const AttentionProblem& problem, Shape shape, const Work& work);

/// As in "metal bfloat16 32x32".
std::string describe(DType operand, Shape shape);
/// Appends a count such as ", 4 head slices", if it exceeds 1.
void append_count(std::string& text, int64_t number, std::string_view what);

}  // namespace foveal::metal::simdgroup
