// One pass of attention's backward for sm_90a, on 16-bit inputs that TMA can address. PassParams tells the passes
// apart.
//
// A persistent CTA has a loader thread and GROUPS consumer warpgroups of 64 own rows each. For each block of streamed
// rows a group recomputes the probabilities P and the score gradients dS, which in either pass are A operands as they
// stand. The results stay in registers.
//
// With ADDS_DQ the pass over keys is the only one: dS also goes to shared memory, where a step later one group reads
// all of it for a panel of dQ, and adds that to the sums. That is five products in place of seven, but the order of
// those additions varies.
//
// Where dK and dV do not both fit a group's registers, two PAIRED groups have the same keys. The first works out P and
// dV, and hands P to the second, which works out dS and dK.
//
// Macros, beside those of scores.cuh, dropout.cuh and backward/work_tile.cuh:
//   ELEMENT          the dtype
//   DIM, DIM_V       head sizes, rounded up to multiples of 16
//   GROUPS           consumer warpgroups, 2 or 3
//   ADDS_DQ, PAIRED
//   ADDENDS          whether the products add the queries' statistics; see backward/addends.cuh
//   PING_PONG        whether the groups ping-pong on the tensor cores
//   STAGES           stages of the streamed rows' pipeline
//   STAGING          panels that each warp has to stage its results in. With none, it uses its own rows' place.
//   SHARED_BYTES     the shared memory that the launch will ask for
#define UNPACKED 1
#include "backends/cuda/hopper/kernels/backward_consumer.cuh"
#include "backends/cuda/hopper/kernels/backward_loader.cuh"

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    backward_pass(const __grid_constant__ Maps maps, const __grid_constant__ HopperPassParams p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared sm = {shared_address(memory)};
  const int warp = uniform(threadIdx.x / 32), group = warp / 4 - 1, lane = threadIdx.x % 32;
  if (threadIdx.x == 0) sm.init_barriers();
  __syncthreads();
  admit_next_kernel();
  await_earlier_kernel();

  if (warp < 4) {
    shrink_registers<producer_registers(GROUPS)>();
    if (warp == 0 && elect_one()) Loader{p, maps, sm}.run();
  } else {
    grow_registers<consumer_registers(GROUPS)>();
    if (!PAIRED || group == 0) {
      Consumer<true, !PAIRED>{{p, sm, group, warp % 4, lane}, maps}.run();
    } else {
      Consumer<!PAIRED, true>{{p, sm, group, warp % 4, lane}, maps}.run();
    }
  }
}
