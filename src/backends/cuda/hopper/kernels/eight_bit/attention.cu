// 8-bit attention forward for sm_90a: Q K^T in int8 and P V in e4m3, on the blocks of common/kernels/eight_bit.
//
// A persistent CTA has a warp that picks tiles, a warp that feeds a ring of blocks, and two consumer warpgroups of 64
// rows, which quantise their own queries. It starts while the blocks are still being written, on the SMs left free.
//
// Every block has its own row maxima, and its P V is added to O in float32. So neither e4m3's range nor the short sums
// of its tensor cores, which truncate, span more than one block.
//
// Busy tensor cores halve the rate of other instructions, so those set the speed, and there is no exponential; see
// eight_bit/softmax.cuh.
//
// Macros, beside those of eight_bit/blocks.cuh, eight_bit/rows.cuh, scores.cuh, block_mask.cuh and tile.cuh:
//   ELEMENT, OUTPUT  dtypes
//   MAPS_QUERIES     TMA can address q
//   STAGES           blocks in the ring, at least 2
//   SHARED_BYTES     the shared memory that the launch will ask for
#include "backends/cuda/hopper/kernels/eight_bit/consumer.cuh"
#include "backends/cuda/hopper/kernels/eight_bit/producers.cuh"

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    attention(const __grid_constant__ TensorMap q_map, const __grid_constant__ HopperEightBitParams p) {
  extern __shared__ __align__(1024) char memory[];
  if (shared_address(memory) != Shared::START) __trap();
  if (tiles_per_head(p) == 0) return await_earlier_kernel();  // All the sequences were left to 16 bits.
  Shared::init();
  if (MAPS_QUERIES && threadIdx.x == 32) prefetch_map(q_map);
  __syncthreads();

  constexpr int SPARED = BLOCK_N == 256 || DIM_V == 256 ? 8 : 0;  // of the consumers' registers, which need every one
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<producer_registers(GROUPS) - GROUPS * SPARED>();
    if (warp == 0) Loader{p}.run();
    if (warp == 1 && elect_one()) pick_tiles(p, q_map);
  } else {
    grow_registers<consumer_registers(GROUPS) + SPARED>();
    Consumer{p, warp / 4 - 1, warp % 4}.run();
  }
}
