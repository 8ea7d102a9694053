// The two kernels that go ahead of 8-bit attention: `calibrate_heads`, and then `quantize_blocks`, which writes K as
// int8 and V transposed as e4m3 or int8.
//
// A CTA is TEAMS teams. A team takes the keys and then the values of a block, 16 keys to a warp, and fetches the next
// as soon as these are in registers.
//
// Macros, beside those of blocks.cuh, rows.cuh and tile.cuh:
//   ELEMENT  the dtype
//   TEAMS
//   RESIDENTS  the CTAs that an SM should have the registers for
#include "backends/cuda/common/kernels/async_copy.cuh"
#include "backends/cuda/common/kernels/eight_bit/calibration.cuh"
#include "backends/cuda/common/kernels/eight_bit/outlier_search.cuh"

constexpr int RAW_ROW = 2 * (DIM > DIM_V ? DIM : DIM_V);
// How many times the size of all other keys an outlier has. e4m3 has range to spare.
constexpr float KEY_GAP = 3, VALUE_GAP = INTEGER_VALUES ? 4 : 256;
// The sums of attention's weights are in the unit of the values, and a smaller step could make them overflow.
constexpr float LEAST_VALUE_STEP = INTEGER_VALUES ? 0x1p-88f : 0x1p-84f;
constexpr float MOST_GAIN = 6;  // All gains up to it divide the top weight's code.

FV_INLINE u32 to_e4m3(float a, float b, float c, float d, float factor) {
  u32 codes = 0;
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "f"(a * factor), "f"(b * factor), "f"(c * factor), "f"(d * factor));
#endif
  return codes;
}

// In each half, the larger of `a` and the magnitude of `b`, or NaN.
FV_INLINE u32 larger_of_pairs(u32 a, u32 b) {
#define FV_LARGER(type) asm("{.reg .b32 b; abs." type " b, %1; max.NaN." type " %0, %0, b;}" : "+r"(a) : "r"(b))
  if (ELEMENT == kFloat16) FV_LARGER("f16x2");
  if (ELEMENT == kBfloat16) FV_LARGER("bf16x2");
  return a;
}

struct Team {
  struct alignas(128) Memory {
    u8 raw[BLOCK_N][RAW_ROW];
    alignas(128) u8 values[ValueTile::BYTES];
    alignas(128) u16 key_factors[DIM];
    u16 key_offsets[DIM];
    float value_factors[DIM_V];
    OutlierSearch search;
    BlockSource sources[2];
    u16 outliers[BLOCK_N / 16];  // of each warp
  };
  static_assert(sizeof(Memory) == SHAPE.team_bytes(), "the host's size");

  const QuantizeParams& p;
  Memory& memory;
  const u32 number, warp, lane;
  // A bit for each of the warp's keys
  u32 absent, outliers;

  FV_INLINE u32 thread() const { return 32 * warp + lane; }
  // The quad's key r, among the warp's
  FV_INLINE u32 own_key(int r) const { return lane / 4 + 8 * r; }
  FV_INLINE void sync() const { sync_team(number); }
  // Among the warp's rows, in which odd keys lie 64 bytes aside so that two quads read different banks.
  FV_INLINE u32 raw(u32 at) const { return shared_address(memory.raw[16 * warp]) + at; }
  FV_INLINE u32 raw_vector(int r, int v) const {
    u32 first = raw(lane / 4 * RAW_ROW + lane % 8 * 16);
    asm("" : "+r"(first));  // keeps the compiler from working out each address anew
    return (first ^ v % 2 * 64) + v / 2 * 128 + 8 * r * RAW_ROW;
  }

  // Starts to fetch the quad's rows of k or v. An absent key repeats one that is present.
  template <int COLUMNS>
  FV_INLINE void fetch(const BlockSource& source, const Array& array, int columns) const {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int key = min(max(int(16 * warp + own_key(r)), source.first), source.end - 1);
      const char* row = key_address(p, array, source.batch, source.first_row + key, source.kv_head);
#pragma unroll
      for (int v = 0; v < COLUMNS / 32; ++v) {
        if (ALIGNED) {
          copy_or_zero(raw_vector(r, v), row + lane % 4 * 16 + 64 * v, channel_of(lane, v) >= columns);
        } else {
          const Vector x = Vector::load(array, row, channel_of(lane, v), columns);
          store_shared(raw_vector(r, v), {int(x.pairs[0]), int(x.pairs[1]), int(x.pairs[2]), int(x.pairs[3])});
        }
      }
    }
  }
  FV_INLINE void fetch_bytes(void* to, const void* from, u32 bytes) const {
    copy_or_zero(shared_address(to) + 16 * thread(), static_cast<const char*>(from) + 16 * thread(), false,
                 16 * thread() < bytes);
  }
  FV_INLINE void fetch_keys(const BlockSource& source) const {
    fetch<DIM>(source, p.k, p.dim);
    fetch_bytes(memory.key_factors, calibration_of(p.quantized, source.head).key_factors, 4 * DIM);
  }
  FV_INLINE void fetch_values(const BlockSource& source) const {
    fetch<DIM_V>(source, p.v, p.dim_v);
    if (!INTEGER_VALUES) return;
    fetch_bytes(memory.value_factors, calibration_of(p.quantized, source.head).value_factors, 4 * DIM_V);
  }

  FV_INLINE void quantize_keys(const BlockSource& source, Block& block) {
    RowPair keys = {lane};
#pragma unroll
    for (int i = 0; i < 2 * VECTORS; ++i) keys.rows[i % 2][i / 2] = Vector::from_shared(raw_vector(i % 2, i / 2));
    fetch_values(source);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Vector factors = Vector::at(memory.key_factors + channel_of(lane, v));
      const Vector offsets = Vector::at(memory.key_offsets + channel_of(lane, v));
      keys.rows[0][v].multiply_add(factors, offsets);
      keys.rows[1][v].multiply_add(factors, offsets);
    }
    float largest[2];
    keys.find_largest(largest);
    const auto before = [&](int key) { return (1u << min(max(key - int(16 * warp), 0), 16)) - 1; };
    absent = before(source.end) ^ before(source.first) ^ 0xffff;
    const auto size = [&](int r) { return absent >> own_key(r) & 1 ? 0 : largest[r]; };
    const auto size_of_key = [&](int key) {
      const float first = __shfl_sync(ALL_LANES, quad_max_or_nan(size(0)), key % 8 * 4);
      const float second = __shfl_sync(ALL_LANES, quad_max_or_nan(size(1)), key % 8 * 4);
      return key < 8 ? first : second;
    };
    const Outliers found = memory.search.run(number, warp, max_or_nan(size(0), size(1)), size_of_key, KEY_GAP, source);
    const float step = fmaxf(found.largest_other, LEAST_SIZE) * (1.0f / 127);
    outliers = found.bits;
    u8* rows = block.keys + 16 * warp * KeyTile::WIDTH;
    keys.round<true>({fast_rcp(step), fast_rcp(step)}, [&](int r, int chunk, int4 codes) {
      *reinterpret_cast<int4*>(rows + KeyTile::at(lane / 4, chunk) + 8 * r * KeyTile::WIDTH) = codes;
    });
    if (thread() == 0) block.header.key_step = step;
  }

  // `gain` is that of key lane % 16.
  FV_INLINE void write_ones_and_outliers(const BlockSource& source, Block& block, u32 gain) const {
    const u32 key = lane % 16, one = INTEGER_VALUES ? gain : 0x38, place = key % 8 / 2 * 4 + key / 8 * 2 + key % 2;
    memory.values[ValueTile::at(DIM_V, warp) + place] = (absent | outliers) >> key & 1 ? 0 : one;
    if (INTEGER_VALUES) block.inverse_gains[place / 4 * 16 + 4 * warp + place % 4] = pack<kFloat16>(fast_rcp(gain), 0);
    memory.outliers[warp] = outliers;
    if (outliers == 0 || lane != 0) return;
    QuantizedHead& head = p.quantized.heads[source.head];
    atomicMin(&head.first_outlier, source.key + 16 * warp + __ffs(outliers) - 1);
    atomicMax(&head.last_outlier, source.key + 16 * warp + 31 - __clz(outliers));
  }

  // A lane transposes a few channels of all the warp's keys. It goes on to fetch the `next` block's keys, if there is
  // one.
  FV_INLINE void quantize_values(const BlockSource& source, Block& block, const BlockSource* next) {
    constexpr int CHANNELS = DIM_V / 32;
    struct alignas(2 * CHANNELS) Channels {
      u32 pairs[CHANNELS / 2];

      FV_INLINE float operator[](int c) const { return Vector{pairs[c / 2]}[c % 2]; }
    } keys[16];
    u32 first = raw(2 * CHANNELS * lane);
    asm("" : "+r"(first));
#pragma unroll
    for (int key = 0; key < 16; ++key) {
      keys[key] = *static_cast<Channels*>(__cvta_shared_to_generic((first ^ key % 2 * 64) + key * RAW_ROW));
    }
    if (next) fetch_keys(*next);
    const auto clear = [&](u32 bits) {
      if (__builtin_expect(bits == 0, 1)) return;
#pragma unroll
      for (int key = 0; key < 16; ++key) keys[key] = bits >> key & 1 ? Channels{} : keys[key];
    };
    const auto factor_of = [&](int c) { return INTEGER_VALUES ? memory.value_factors[CHANNELS * lane + c] : 1; };
    const auto size = [&](const Channels& x) {
      float largest = 0;
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) largest = max_or_nan(largest, fabsf(x[c] * factor_of(c)));
      return largest;
    };
    const auto size_of_key = [&](int wanted) {
      float found = 0;
#pragma unroll
      for (int key = 0; key < 16; ++key) {
        const float largest = warp_max_or_nan(size(keys[key]));
        found = key == wanted ? largest : found;
      }
      return found;
    };
    clear(absent | outliers);
    Channels largest = {};
#pragma unroll
    for (int i = 0; i < 8 * CHANNELS; ++i)
      largest.pairs[i / 16] = larger_of_pairs(largest.pairs[i / 16], keys[i % 16].pairs[i / 16]);
    const float own_size = INTEGER_VALUES ? size_of_key(lane % 16) : size(largest);
    const Outliers found = memory.search.run(
        number, warp, own_size, [&](int key) { return INTEGER_VALUES ? own_size : size_of_key(key); }, VALUE_GAP,
        source);
    clear(found.bits);
    outliers |= found.bits;
#pragma unroll
    for (int i = 0; i < 8 * CHANNELS; ++i) asm("" : "+r"(keys[i % 16].pairs[i / 16]));  // Widened, they would spill.

    const float step = fmaxf(found.largest_other * (INTEGER_VALUES ? 1.0f / 127 : 1.0f / 448), LEAST_VALUE_STEP);
    const float inverse = fast_rcp(step);
    // A gain takes from the weight's precision what it gives to the values', so the two meet half way.
    const float gain = fminf(fmaxf(floorf(rsqrtf(own_size * inverse * (1.0f / 127))), 1), MOST_GAIN);
    float gains[16];  // over the step
#pragma unroll
    for (int key = 0; key < 16; ++key) gains[key] = INTEGER_VALUES ? __shfl_sync(ALL_LANES, gain * inverse, key) : 1;
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      const auto codes = [&](int word) {
        const auto x = [&](int byte) { return keys[key_in_chunk(word, byte)][c] * gains[key_in_chunk(word, byte)]; };
        const float factor = INTEGER_VALUES ? factor_of(c) : inverse;
        return INTEGER_VALUES ? to_int8(x(0), x(1), x(2), x(3), factor) : to_e4m3(x(0), x(1), x(2), x(3), factor);
      };
      const u32 row = value_row(CHANNELS * lane) + value_row(c);
      *reinterpret_cast<uint4*>(memory.values + ValueTile::at(row, warp)) = {codes(0), codes(1), codes(2), codes(3)};
    }
    write_ones_and_outliers(source, block, u32(gain));
    sync();
#pragma unroll
    for (u32 i = 0; i < ValueTile::BYTES / 16; i += TEAM_THREADS) {
      if (i + TEAM_THREADS > ValueTile::BYTES / 16 && i + thread() >= ValueTile::BYTES / 16) break;
      (reinterpret_cast<uint4*>(block.values) + thread())[i] = (reinterpret_cast<uint4*>(memory.values) + thread())[i];
    }
    if (warp != 0) return;
    const u32 own = lane % (BLOCK_N / 16), bits = memory.outliers[own];
    reinterpret_cast<u16*>(block.header.outliers)[own] = bits;
    block.header.has_outliers = any_lane(bits != 0);
    block.header.value_log2 = fast_log2(step);
    block.header.value_inverse = inverse;
  }

  FV_INLINE void run(u32 blocks) {
    const u32 teams = gridDim.x * TEAMS;
    u32 block = blockIdx.x * TEAMS + number;
    if (block >= blocks) return;
    if (thread() == 0) memory.sources[0] = p.quantized.sources[block];
    fetch_keys(p.quantized.sources[block]);
    await_async_copies();
    sync();
#pragma unroll 1
    for (u32 slot = 0; block < blocks; block += teams, slot ^= 1) {
      const BlockSource &source = memory.sources[slot], &next = memory.sources[slot ^ 1];
      const bool more = block + teams < blocks;
      quantize_keys(source, block_at(p.quantized, block));
      fetch_bytes(&memory.sources[slot ^ 1], p.quantized.sources + block + teams, more ? sizeof(BlockSource) : 0);
      await_async_copies();
      sync();
      quantize_values(source, block_at(p.quantized, block), more ? &next : nullptr);
      await_async_copies();
      sync();
      if (thread() != 0) continue;
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&p.quantized.heads[source.head].ready) : "memory");
    }
  }
};

// Attention may start once every CTA has, and nothing here waits for it. So its own wait for these blocks must end,
// however few SMs there are.
extern "C" __global__ void __launch_bounds__(TEAMS* TEAM_THREADS, RESIDENTS)
    quantize_blocks(const __grid_constant__ QuantizeParams p) {
  extern __shared__ __align__(128) char memory[];
  await_earlier_kernel();
  admit_next_kernel();
  const Placement& placement = p.quantized.placement;
  const u32 number = uniform(threadIdx.x / TEAM_THREADS);
  Team team = {p, reinterpret_cast<Team::Memory*>(memory)[number], number,
               u32(uniform(threadIdx.x % TEAM_THREADS / 32)), threadIdx.x % 32};
  team.run((placement.totals ? placement.totals->blocks : placement.most_blocks) * p.quantized.kv_heads);
}
