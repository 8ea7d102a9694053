// Attention forward for sm_90a, for 64 rows that read the same keys: a group's query heads, by their queries.
//
// An accumulator of 64 x 512 is too large for one warpgroup, so two divide its columns. The score warpgroup computes
// S = Q K^T and the softmax, passes the probabilities on through shared memory, and accumulates the columns from 256
// on. The value warpgroup accumulates the first 256. A third warpgroup loads the keys and values, and for an fp8 cache
// a fourth widens them. Where the values are the first columns of the keys, as in MLA, one copy serves both products.
//
// A tile of 64 rows is one CTA's, and its keys may be split. A tile of 128 is for prefill, which at 64 would be bound
// by L2: a cluster of two CTAs divides its rows, and each block is read once for both. Two CTAs that have different
// heads of one group can form such a cluster too.
//
// A model's other kernels push this code out of L2. By timings on an H100, the first 64 KiB or so are back as the
// kernel starts, and each further KiB that is run stalls it for about 0.3 microseconds. So the roles lie in the order
// in which a call first waits for them, which is the reverse of that of their branches.
//
// Macros, beside those of scores.cuh, block_mask.cuh, tile.cuh, stored.cuh and split_kv/work_tile.cuh:
//   ELEMENT, OUTPUT  dtypes
//   DIM, DIM_V       head sizes, rounded up to multiples of 64
//   PADDED           either was rounded
//   VALUES_IN_KEYS   v is a view of the first columns of k
//   CLUSTER          CTAs that load each block together, 1 or 2
//   STAGES           stages of the K and V pipeline
//   SHARED_BYTES     the shared memory that the launch will ask for
#define GROUPS 2
#define WARPS (STORED != ELEMENT ? 16 : 12)

#include "backends/cuda/common/kernels/lazy_softmax.cuh"
#include "backends/cuda/common/kernels/split_kv/combine.cuh"
#include "backends/cuda/grouped/kernels/consumers.cuh"
#include "backends/cuda/grouped/kernels/loaders.cuh"
#include "backends/cuda/grouped/kernels/split_queue.cuh"

static_assert(MASK == kAbsent && !DROPOUT, "macros");

constexpr int LOADER_REGS = FP8 ? 48 : 64, WIDENER_REGS = 40;
constexpr int SCORE_REGS = FP8 ? 224 : 232, VALUE_REGS = FP8 ? 200 : 208;

// The only split of a tile that a cluster divides by rows.
struct WholeTile {
  Split whole = {};
  bool waiting;

  FV_INLINE explicit WholeTile(const SplitKvParams& p) : waiting(whole.work.find(p, blockIdx.x / CLUSTER)) {
    whole.end = whole.work.blocks();
  }
  FV_INLINE bool next(Split& split) {
    const bool found = waiting;
    split = whole;
    waiting = false;
    return found;
  }
};

#if BLOCK_M == 64
using Splits = StreamK;
#else
using Splits = WholeTile;
#endif

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
        attention(const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map,
                  const __grid_constant__ SplitKvParams p) {
#else
    attention(const __grid_constant__ SplitKvParams p) {
#endif
  extern __shared__ __align__(1024) char memory[];
  const Shared sm = {u32(uniform(shared_address(memory)))};
  admit_combine();
  sm.init();
  Splits splits(p);
  __syncthreads();
  if (CLUSTER > 1) await_cluster();

  const int warp = uniform(threadIdx.x / 32);
  SplitQueue queue = {sm};
  if (warp >= 8 && (!FP8 || warp < 12)) {
    grow_registers<VALUE_REGS>();
    queue.serve(ValueGroup{p, sm}, [] {});
  } else if (warp >= 4 && warp < 8) {
    grow_registers<SCORE_REGS>();
    queue.serve(ScoreGroup{p, sm}, [] {});
  } else if (FP8 && warp >= 12) {
    shrink_registers<WIDENER_REGS>();
    if constexpr (FP8) queue.serve(Widener{p, sm}, [] {});
  } else {
    shrink_registers<LOADER_REGS>();
    if (warp >= LOADER_WARPS) return;
    const Part part = {warp / WARPS_FOR_PART};
#if CLUSTER > 1
    BoxLoader loader = {p, sm, part, part.of_values() ? v_map : k_map};
#else
    RowLoader loader = {p, sm, part, warp % WARPS_FOR_PART * RowLoader::ROWS};
#endif
    queue.serve(loader, [&] {
      if (warp == 0) queue.send_next(splits);
    });
    loader.finish();
  }
}
