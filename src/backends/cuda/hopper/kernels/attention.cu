// Attention forward for sm_90a, on 16-bit inputs that TMA can address.
//
// It is warp-specialised, as FlashAttention-3 is. A persistent CTA has a producer warpgroup, with a scheduler, a loader
// and a storer, and GROUPS consumer warpgroups of 64 query rows each. The consumers ping-pong on the tensor cores: in
// its MMA step a group issues O += P V for one block of keys and S = Q K^T for the next, then does its softmax during
// the others' steps. The ping-pong runs on across tile boundaries.
//
// The tensor cores bound it at dim 128 and 256. At dim 64 the exponentials are equally busy. The last wave of tiles
// leaves some SMs idle.
//
// Macros, beside those of scores.cuh, dropout.cuh and tile.cuh:
//   ELEMENT, OUTPUT  dtypes
//   STORED           the dtype of k and v
//   COPIES_ROWS      k and v are caches that row_loader.cuh copies
//   PADDED           with that, whether either head size is no multiple of 64
//   DIM, DIM_V       head sizes, rounded up to multiples of 16
//   GROUPS           consumer warpgroups, 2 to 4
//   BLOCK_N          keys in a block
//   TILE_UNIT        see UNIT_ROWS in tile.cuh
//   SPLITS_KEYS      several CTAs divide a tile's keys, and combine.cu merges their results
//   STAGES           stages of the K and V pipeline
//   Q_STAGES         Q buffers for each group, 1 or 2
//   Q_IN_REGS        hold Q in registers, which frees its buffer at once
//   O_SLOTS          staging buffers for the output, a divisor of GROUPS; with none, it is stored from registers
//   SHARED_BYTES     the shared memory that the launch will ask for
#define UNPACKED 1
#include "backends/cuda/hopper/kernels/consumer.cuh"
#include "backends/cuda/hopper/kernels/loader.cuh"
#include "backends/cuda/hopper/kernels/producers.cuh"
#include "backends/cuda/hopper/kernels/row_loader.cuh"

// The registers that each consumer gives up, so that a loader can have many rows under way.
constexpr int LENT_REGS = COPIES_ROWS ? kLentRegisters : 0;

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    attention(const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
              const __grid_constant__ TensorMap v_map, const __grid_constant__ TensorMap o_map,
              const __grid_constant__ HopperParams p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared sm = {shared_address(memory)};
  const int warp = uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) sm.init_barriers();
  if (threadIdx.x == 32) {
    prefetch_map(q_map);
    if (!COPIES_ROWS) prefetch_map(k_map);
    if (!COPIES_ROWS) prefetch_map(v_map);
    if (STAGED_OUTPUT) prefetch_map(o_map);
  }
  __syncthreads();
  if (HAS_BLOCK_MASK) await_earlier_kernel();
  if (SPLITS_KEYS) admit_next_kernel();

  if (warp < 4) {
    shrink_registers<producer_registers(GROUPS) + GROUPS * LENT_REGS>();
    if constexpr (COPIES_ROWS) {
      if (warp == 0) RowLoader<false>{p, sm}.run();
      if (warp == 3) RowLoader<true>{p, sm}.run();
    } else {
      if (warp == 0) Loader<true, LOADERS == 1>{p, sm, {k_map, p.k}, {v_map, p.v}}.run();
      if (LOADERS == 2 && warp == 3) Loader<false, true>{p, sm, {k_map, p.k}, {v_map, p.v}}.run();
    }
    if (warp == 1 && elect_one()) Scheduler{p, sm, q_map}.run();
    if (STAGED_OUTPUT && warp == 2 && elect_one()) store_outputs(p, sm, o_map);
  } else {
    grow_registers<consumer_registers(GROUPS) - LENT_REGS>();
    Consumer{p, sm, warp / 4 - 1, warp % 4, int(threadIdx.x % 32)}.run();
  }
}
