// What the quantising kernels leave for attention: a calibration for each head, and blocks of codes that the tensor
// cores read as they are.
//
// Macros:
//   DIM             the head size, rounded up to a multiple of 64
//   DIM_V           that of the values, rounded up to 64, 128 or 256
//   BLOCK_N         keys in a block
//   INTEGER_VALUES  the values' codes are int8, and not e4m3
#pragma once

#include "backends/cuda/common/kernels/eight_bit/params.h"
#include "backends/cuda/common/kernels/prelude.cuh"

constexpr BlockShape SHAPE = {DIM, DIM_V, BLOCK_N};

// A tile of bytes whose columns are the dimension that a product sums over. It is cut into panels of WIDTH columns,
// each swizzled as wgmma expects, which also suits ldmatrix. A panel has SPARE rows after the tile's own.
template <int ROWS, int COLUMNS, int SPARE = 0>
struct ByteTile {
  static constexpr int WIDTH = COLUMNS % 128 == 0 ? 128 : 64, CHUNKS = WIDTH / 16;
  static constexpr int PANELS = COLUMNS / WIDTH, PANEL = (ROWS + SPARE) * WIDTH, BYTES = PANELS * PANEL;

  // The byte offset of a row's 16-byte chunk.
  FV_INLINE static u32 at(u32 row, u32 chunk) {
    return chunk / CHUNKS * PANEL + row * WIDTH + (chunk ^ row * WIDTH / 128) % CHUNKS * 16;
  }
  // An even number of chunks on from the address of a row's chunk 0 or 1, in a tile that starts on 128 bytes.
  FV_INLINE static u32 further(u32 address, u32 chunks) {
    return (address ^ chunks % CHUNKS * 16) + chunks / CHUNKS * PANEL;
  }
};

using KeyTile = ByteTile<BLOCK_N, DIM>;
// The values are transposed. The spare row has a one for each key, so that P V also gives the sums of P's rows. A key
// that is left out of the block has zeros there and in its values, and so counts for nothing.
//
// In int8 a quiet key, such as an attention sink, would have few codes. So its values and its one are multiplied by a
// small whole number, its gain, by which attention divides its weight.
using ValueTile = ByteTile<DIM_V, BLOCK_N, 1>;

struct alignas(16) BlockHeader {
  float key_step;
  float value_log2, value_inverse;  // of the values' step
  u32 has_outliers;
  u64 outliers[BLOCK_N / 64];  // a bit for each key
};

// Gives the outliers among a thread's scores the `lowest`, so that they are no row's highest.
template <class Score>
FV_INLINE void hide_outliers(Score (&s)[BLOCK_N / 2], u32 header, Score lowest) {
#pragma unroll
  for (int word = 0; word < BLOCK_N / 32; ++word) {
    const u32 bits = load_word(header + 16 + 4 * word) >> first_column();
#pragma unroll
    for (int i = 0; i < 16; ++i) s[16 * word + i] = bits & 1 << column_of(i) ? lowest : s[16 * word + i];
  }
}

struct Block {
  alignas(128) u8 values[ValueTile::BYTES];
  alignas(128) u8 keys[KeyTile::BYTES];
  BlockHeader header;
  // With INTEGER_VALUES, the inverse of each key's gain. They are float16, in the order of the columns of a quad's
  // lanes.
  alignas(128) u16 inverse_gains[64];
};

// Keeps float16 from overflowing when a channel is turned up.
constexpr float HEADROOM = ELEMENT == kFloat16 ? 0x1p-5f : 1;

// A key is quantised as key * key_factors + key_offsets, which centres it, and a query as query * query_factors. The
// two factors of a channel are powers of two whose product is HEADROOM squared. So only the centre changes the scores,
// and all of a row's alike.
struct Calibration {
  u16 query_factors[DIM], key_centre[DIM];  // in the inputs' dtype
  u16 key_factors[DIM], key_offsets[DIM];
  float value_factors[DIM_V];  // only with INTEGER_VALUES
};

static_assert(sizeof(Block) == SHAPE.bytes() && sizeof(Calibration) == SHAPE.calibration_bytes(), "the host's sizes");

FV_INLINE Block& block_at(const Quantized& all, u32 block) { return reinterpret_cast<Block*>(all.blocks)[block]; }
FV_INLINE Calibration& calibration_of(const Quantized& all, u32 head) {
  return reinterpret_cast<Calibration*>(all.calibrations)[head];
}

// The row of ValueTile that has this channel. It is such that a lane of an accumulator gets 8 neighbouring channels.
FV_INLINE int value_row(int channel) { return (channel & ~30) | (channel & 6) << 2 | (channel & 24) >> 2; }
// Likewise within a chunk, whose word w has the keys that lane w of a quad has the scores of.
FV_INLINE constexpr int key_in_chunk(int word, int byte) { return 2 * word + byte % 2 + byte / 2 * 8; }
// So these scores of a thread make word `word` of P's fragments.
FV_INLINE constexpr int score_in_word(int word, int byte) {
  return word / 2 * 8 + word % 2 * 2 + byte % 2 + byte / 2 * 4;
}
