// Decides which sequences take 8 bits, and gives each its room for blocks. It is for calls in which that depends on
// what only the device knows: lengths, key ranges, or how much a mask function hides. One CTA does it all.
//
// A dense batch takes them whole or not at all. In a packed one, each sequence that gains does, while there is room.
//
// Macros: those of the attention kernel
#include "backends/cuda/common/kernels/eight_bit/sequences.cuh"
#include "backends/cuda/common/kernels/functions.cuh"
#include "backends/cuda/common/kernels/scan.cuh"

constexpr int WARPS_PLACING = kPlacingThreads / 32;

// The share of the scores that the mask function shows, among those that their positions do. It comes from a sample.
FV_INLINE float density_of_mask(const QuantizeParams& p) {
  constexpr int SAMPLES = 16;
  const int batch = u64(threadIdx.x) * p.batch / kPlacingThreads;
  const Sequence s = Sequence::at(p, batch);
  float all = 0, shown = 0;
#pragma unroll 4
  for (int i = 0; i < SAMPLES; ++i) {
    const u32 seed = 3 * (SAMPLES * threadIdx.x + i);
    const int query = __umulhi(scramble(seed), s.queries), head = __umulhi(scramble(seed + 1), p.head_groups);
    const int first = max(s.keys.first, query + s.keys.offset - p.window_left);
    const int keys = max(min(s.keys.end, query + s.keys.offset + p.window_right + 1) - first, 0);
    const int key = first + __umulhi(scramble(seed + 2), keys);
    const float weight = float(keys) * s.queries;
    all += weight;
    shown += mask_function(p, {batch, head, query, key}).at[0].truth ? weight : 0;
  }
  return sum_of_threads<WARPS_PLACING>(shown) / fmaxf(sum_of_threads<WARPS_PLACING>(all), 1);
}

extern "C" __global__ void __launch_bounds__(kPlacingThreads)
    place_sequences(const __grid_constant__ QuantizeParams p) {
  const Placement& placement = p.quantized.placement;
  const bool packed = p.cu_seqlens_q.data != nullptr;
  const float density = HAS_MASK_FUNCTION ? density_of_mask(p) : 1;
  const auto gain_of = [&](const Sequence& s) {
    if (s.queries <= p.few_queries || s.blocks() == 0 || s.blocks() > placement.most_blocks) return -1.0f;
    return p.tradeoff.gain(s.queries, s.keys, density * p.tradeoff.visible_scores(s.queries, s.keys));
  };

  float gain = 0;
#pragma unroll 1
  for (int batch = threadIdx.x; batch < p.batch; batch += kPlacingThreads) {
    gain += fmaxf(gain_of(Sequence::at(p, batch)), packed ? 0 : -infinity());
  }
  const bool gains = sum_of_threads<WARPS_PLACING>(gain) >= p.tradeoff.call_cost;

  int wanted_blocks = 0, sequences = 0, blocks = 0;
#pragma unroll 1
  for (int first = 0; first < p.batch; first += kPlacingThreads) {
    const int batch = first + threadIdx.x;
    const Sequence s = batch < p.batch ? Sequence::at(p, batch) : Sequence{};
    const bool wants = gains && batch < p.batch && (!packed || gain_of(s) >= 0);
    const Scan room = scan<WARPS_PLACING>(wants ? s.blocks() : 0, wanted_blocks,
                                          [&](int a, int b) { return min(a + b, placement.most_blocks + 1); });
    const bool fits = wants && room.through <= placement.most_blocks;
    const Scan rank = scan<WARPS_PLACING>(fits, sequences, [](int a, int b) { return a + b; });
    const bool taken = fits && rank.before < placement.most_sequences;
    blocks = scan<WARPS_PLACING>(taken ? room.through : 0, blocks, [](int a, int b) { return max(a, b); }).total;
    wanted_blocks = room.total;
    sequences = rank.total;
    if (taken) placement.placed[rank.before] = {batch, room.before};
    if (batch >= p.batch) continue;
    placement.marks[batch] = taken;
    placement.ranks[batch] = rank.before;
  }
  if (threadIdx.x != 0) return;
  *placement.totals = {{gains ? 0 : ~0u, gains ? ~0u : 0}, min(sequences, placement.most_sequences), blocks};
}
