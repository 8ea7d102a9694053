// The kernel that calibrates each KV head of each sequence, and lists its blocks.
//
// It centres the keys, evens out each channel between q and k, and for int8 turns down the values' loud channels. None
// of that changes exact attention, so a sample of the tokens will do. A group of threads takes each of q, k and v.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/rows.cuh"
#include "backends/cuda/common/kernels/eight_bit/sequences.cuh"

enum Tensor { QUERIES, KEYS, VALUES };

struct Sample {
  static constexpr int TOKENS = 32, TENSORS = INTEGER_VALUES ? 3 : 2, THREADS = TENSORS * kCalibratingThreads;
  static constexpr int CHANNELS = DIM > 128 || DIM_V > 128 ? 256 : DIM > 64 || DIM_V > 64 ? 128 : 64;
  static constexpr int LANES = CHANNELS / 8, ROWS = kCalibratingThreads / LANES, PASSES = TOKENS / ROWS;
  // No channel's power counts as less than this share of the mean, since tokens outside the sample may use it.
  static constexpr float FLOOR = 1.0f / 256;

  int exponents[TENSORS][TOKENS];  // of each token's largest element; 0 if it is of no use
  alignas(16) float sums[TENSORS][2][ROWS][CHANNELS];
  float centre[CHANNELS], power[TENSORS][CHANNELS];

  // The exponent field of the largest element, as a float has it, or 0 if the token is tiny, huge or not finite.
  FV_INLINE static int exponent_of(const Vector& x) {
    u32 bits = 0;
#pragma unroll
    for (const u32 pair : x.pairs) bits = max(bits, max(pair & 0x7fff, pair >> 16 & 0x7fff));
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) bits = max(bits, __shfl_xor_sync(ALL_LANES, bits, step));
    const int exponent = __float_as_uint(widen<ELEMENT>(bits)) >> 23;
    return exponent > 20 && exponent < 245 ? exponent : 0;
  }

  // Fills `centre`, and `power` with mean squares in an arbitrary unit. Those of the keys are about their centre.
  // Tokens far larger than is typical take no part.
  template <class RowAt>
  FV_INLINE void measure(const Array& array, int columns, RowAt row_at) {
    const int tensor = threadIdx.x / kCalibratingThreads, thread = threadIdx.x % kCalibratingThreads;
    const int row = thread / LANES, column = thread % LANES * 8;
    Vector tokens[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; ++i) tokens[i] = Vector::load(array, row_at(i * ROWS + row), column, columns);
#pragma unroll
    for (int i = 0; i < PASSES; ++i) exponents[tensor][i * ROWS + row] = exponent_of(tokens[i]);
    __syncthreads();

    const int own = exponents[tensor][threadIdx.x % TOKENS], useful = __popc(__ballot_sync(ALL_LANES, own != 0));
    const int typical = useful == 0 ? 127 : __reduce_add_sync(ALL_LANES, own) / useful;
    const u32 ordinary = __ballot_sync(ALL_LANES, own != 0 && own <= typical + 2);
    const float unit = __int_as_float(typical << 23), inverse = fast_rcp(unit);
    Floats first = {}, second = {};
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      if (!(ordinary >> (i * ROWS + row) & 1)) continue;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const float x = tokens[i][c] * inverse;
        first.of[c] += x;
        second.of[c] = fmaf(x, x, second.of[c]);
      }
    }
    *reinterpret_cast<Floats*>(&sums[tensor][0][row][column]) = first;
    *reinterpret_cast<Floats*>(&sums[tensor][1][row][column]) = second;
    __syncthreads();

    const float share = fast_rcp(max(__popc(ordinary), 1));
#pragma unroll 1
    for (int c = thread; c < CHANNELS; c += kCalibratingThreads) {
      float mean = 0, square = 0;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        mean = fmaf(sums[tensor][0][r][c], share, mean);
        square = fmaf(sums[tensor][1][r][c], share, square);
      }
      // What is left of a large mean's square is rounding.
      power[tensor][c] = tensor == KEYS ? fmaxf(square - mean * mean, square * 0x1p-20f) : square;
      if (tensor == KEYS) centre[c] = mean * unit;
    }
    __syncthreads();
  }

  // The mean of f(power) over a tensor's channels. A whole warp must call it.
  template <class F>
  FV_INLINE float mean_of(Tensor tensor, int columns, F f) const {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < CHANNELS; c += 32) {
      const int channel = c + threadIdx.x % 32;
      sum += channel < columns ? f(power[tensor][channel]) : 0;
    }
#pragma unroll
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    return sum * fast_rcp(columns);
  }
  FV_INLINE float floor_of(Tensor tensor, int columns) const {
    return fmaf(mean_of(tensor, columns, [](float x) { return x; }), FLOOR, LEAST_SIZE);
  }

  FV_INLINE void write(const QuantizeParams& p, Calibration& to) const {
    const int c = threadIdx.x;
    const float query_floor = floor_of(QUERIES, p.dim), key_floor = floor_of(KEYS, p.dim);
    if (c < DIM) {
      const float ratio =
          __fdividef(fmaf(power[KEYS][c], fast_rcp(key_floor), 1), fmaf(power[QUERIES][c], fast_rcp(query_floor), 1));
      // The signs keep a token whose channels are alike from being mixed into a single loud one.
      const float exponent = rintf(fast_log2(ratio) / 4), unit = scramble(c) >> 31 ? -HEADROOM : HEADROOM;
      const float key_factor = unit * fast_exp2(-exponent);
      const u16 rounded_centre = pack<ELEMENT>(centre[c], 0);
      to.query_factors[c] = pack<ELEMENT>(unit * fast_exp2(exponent), 0);
      to.key_centre[c] = rounded_centre;
      to.key_factors[c] = pack<ELEMENT>(key_factor, 0);
      to.key_offsets[c] = pack<ELEMENT>(-key_factor * widen<ELEMENT>(rounded_centre), 0);
    }
    if constexpr (INTEGER_VALUES) {
      const float floor = floor_of(VALUES, p.dim_v);
      const auto level = [&](float x) { return fast_log2(x + floor) / 2; };
      const float typical = mean_of(VALUES, p.dim_v, level);
      if (c < DIM_V) to.value_factors[c] = fast_exp2(fminf(typical - level(power[TENSORS - 1][c]), 0));
    }
  }
};

// The blocks are quantised in the order of their numbers, which is that in which attention comes to them: a dense
// batch goes row by row, and a packed one head by head.
FV_INLINE void list_blocks(const QuantizeParams& p, Placed placed, int kv_head, const Sequence& s) {
  const Quantized& all = p.quantized;
  const int first = p.cu_seqlens_q.data ? kv_head * all.placement.totals->blocks + placed.first_block
                                        : placed.first_block * all.kv_heads + kv_head * s.blocks();
  if (threadIdx.x == 0) all.heads[blockIdx.x] = {first, s.blocks(), s.keys.origin, 0, kMaxOffset, -1};
#pragma unroll 1
  for (int block = threadIdx.x; block < s.blocks(); block += Sample::THREADS) {
    const int key = block * BLOCK_N, start = s.keys.origin + key;
    all.sources[first + block] = {int(blockIdx.x),
                                  placed.batch,
                                  kv_head,
                                  s.first_k + start,
                                  max(s.keys.first - start, 0),
                                  min(s.keys.end - start, BLOCK_N),
                                  key};
  }
}

extern "C" __global__ void __launch_bounds__(Sample::THREADS)
    calibrate_heads(const __grid_constant__ QuantizeParams p) {
  __shared__ Sample sample;
  await_earlier_kernel();
  admit_next_kernel();
  const Placement& placement = p.quantized.placement;
  const int rank = blockIdx.x / p.quantized.kv_heads, kv_head = blockIdx.x % p.quantized.kv_heads;
  if (placement.totals && rank >= placement.totals->sequences) return;
  const Placed placed = placement.totals ? placement.placed[rank] : Placed{rank, rank * placement.blocks_each};
  const Sequence s = Sequence::at(p, placed.batch);
  list_blocks(p, placed, kv_head, s);
  if (s.blocks() == 0) return;

  const int tensor = threadIdx.x / kCalibratingThreads;
  const Array& array = tensor == QUERIES ? p.q : tensor == KEYS ? p.k : p.v;
  sample.measure(array, tensor == VALUES ? p.dim_v : p.dim, [&](u32 token) {
    // One token from each of as many equal stretches, at uneven places in case the data has a period.
    const u32 place = token << 27 | scramble(token) >> 5;
    if (tensor != QUERIES) {
      return key_address(p, array, placed.batch, s.first_k + s.keys.first + __umulhi(place, s.keys.end - s.keys.first),
                         kv_head);
    }
    const u32 head = kv_head * p.heads_per_kv + __umulhi(token * 0x9e3779b9u, p.heads_per_kv);
    return static_cast<const char*>(
        address_of<ELEMENT>(array, placed.batch, s.first_q + __umulhi(place, s.queries), head));
  });
  sample.write(p, calibration_of(p.quantized, blockIdx.x));
}
