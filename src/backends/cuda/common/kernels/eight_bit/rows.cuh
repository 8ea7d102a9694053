// Reading rows of q, k and v in vectors of 8 channels, and rounding those of q and k to int8.
//
// Macros:
//   ALIGNED  every row of q, k, v and the output is whole vectors, which are contiguous and start on 16 bytes
#pragma once

#include "backends/cuda/common/kernels/eight_bit/blocks.cuh"
#include "backends/cuda/common/kernels/mma.cuh"
#include "backends/cuda/common/kernels/tile.cuh"

// 8 elements
struct alignas(16) Vector {
  u32 pairs[4];

  FV_INLINE float operator[](int i) const {
    return ELEMENT == kBfloat16 && i % 2 ? __uint_as_float(pairs[i / 2] & 0xffff0000)
                                         : widen<ELEMENT>(pairs[i / 2] >> i % 2 * 16);
  }

  // Zeros stand for what lies past the row's `columns`.
  FV_INLINE static Vector load(const Array& array, const char* row, int column, int columns) {
    Vector vector = {};
    if (ALIGNED && column < columns) {
      const uint4 words = __ldg(reinterpret_cast<const uint4*>(row + 2 * column));
      vector = {words.x, words.y, words.z, words.w};
    }
#pragma unroll
    for (int i = 0; !ALIGNED && i < 8; ++i) {
      const char* at = row + 2 * (column + i) * array.column_stride;
      if (column + i < columns) vector.pairs[i / 2] |= load_bits<ELEMENT>(at) << i % 2 * 16;
    }
    return vector;
  }

  FV_INLINE static Vector at(const u16* aligned) { return *reinterpret_cast<const Vector*>(aligned); }
  // It is volatile, or ptxas merges equal loads and holds on to their registers.
  FV_INLINE static Vector from_shared(u32 at) {
    Vector x;
    asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
                 : "r"(at)
                 : "memory");
    return x;
  }

  FV_INLINE void multiply_add(const Vector& factors, const Vector& offsets) {
#define FV_FMA(type) \
  asm("fma.rn." type " %0, %0, %1, %2;" : "+r"(pairs[i]) : "r"(factors.pairs[i]), "r"(offsets.pairs[i]))
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (ELEMENT == kFloat16) FV_FMA("f16x2");
      if (ELEMENT == kBfloat16) FV_FMA("bf16x2");
    }
  }
};

// A float for each of a vector's channels.
struct alignas(16) Floats {
  float of[8];
};

// The row of k or v that has a sequence's key; `row` counts slots in a cache. The list of tiles reports a bad page and
// makes its sequence NaN, so any other may stand in for it.
FV_INLINE const char* key_address(const AttentionParams& p, const Array& array, u32 batch, u32 row, u32 kv_head) {
  if (!PAGED) return address_of<ELEMENT>(array, batch, row, kv_head);
  const u32 entry = row / p.paging.page_size;
  const i64 page = load_page(p.paging, batch, entry);
  return address_of<ELEMENT>(array, is_page(p.paging, page) ? page : 0, row - entry * p.paging.page_size, kv_head);
}

// The four lanes of a quad share a row. This is the first channel of a lane's vector v.
FV_INLINE int channel_of(u32 lane, int v) { return 32 * v + lane % 4 * 8; }
constexpr int VECTORS = DIM / 32;  // of a row of q or k

// Unlike fmaxf, it keeps a NaN.
FV_INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FV_INLINE float quad_max_or_nan(float x) {
  x = max_or_nan(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max_or_nan(x, __shfl_xor_sync(ALL_LANES, x, 2));
}
FV_INLINE bool is_finite(float x) { return fabsf(x) < infinity(); }

constexpr float LEAST_SIZE = 1e-30f;

// Added to a number of up to 22 bits, this leaves it rounded in the low bits of the sum.
constexpr float ROUNDER = 0x1.8p23f;

// Byte BYTE of each word. The first lands at the lowest address.
template <int BYTE = 0>
FV_INLINE u32 gather_bytes(u32 a, u32 b, u32 c, u32 d) {
  return __byte_perm(__byte_perm(a, b, 0x40 + 0x11 * BYTE), __byte_perm(c, d, 0x40 + 0x11 * BYTE), 0x5410);
}

FV_INLINE u32 to_int8(float a, float b, float c, float d, float factor) {
  const auto code = [&](float x) { return __float_as_uint(fmaf(x, factor, ROUNDER)); };
  return gather_bytes(code(a), code(b), code(c), code(d));
}

// A quad's two rows of q or k, 8 apart. They are rounded after a Hadamard transform, which spreads out any channel that
// is loud in one row. It mixes groups of 32 channels from all over the head, and multiplies q . k by 32.
struct RowPair {
  static constexpr int GROUPS_OF_32 = DIM / 32;

  u32 lane;
  Vector rows[2][VECTORS];

  // The transform is a product on the tensor cores. The whole warp must call it.
  FV_INLINE void rotate(int group, Accumulator<32>& x, bool negated = false) const {
    const u32 column = lane / 4, sign = __popc(lane % 4 * 2 & column) % 2;
    const u32 of_eight = (ELEMENT == kFloat16 ? 0x3c003c00 : 0x3f803f80) | sign << 15 | (sign ^ column % 2) << 31;
    const auto pair = [&](int r, int eighth) {
      const int i = group + GROUPS_OF_32 * eighth;
      return rows[r][i / 4].pairs[i % 4];
    };
#pragma unroll
    for (int i = 0; i < 16; ++i) x[i] = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int k = i / 4 * 2, n = i % 4;
      const auto signs = [&](int both) {
        return (both == 1 || both == 2) != negated ? of_eight ^ 0x80008000 : of_eight;
      };
      const u32 hadamard[2] = {signs(k & n), signs((k + 1) & n)};
      mma(x + 4 * n, {pair(0, k), pair(1, k), pair(0, k + 1), pair(1, k + 1)}, hadamard);
    }
  }

  // Folds the magnitudes that this lane has of each rotated row.
  template <class Combine>
  FV_INLINE void fold(float (&results)[2], Combine combine) const {
#pragma unroll
    for (int group = 0; group < GROUPS_OF_32; ++group) {
      Accumulator<32> x;
      rotate(group, x);
#pragma unroll
      for (int i = 0; i < 16; ++i) results[row_of(i)] = combine(results[row_of(i)], fabsf(x[i]));
    }
  }
  FV_INLINE void find_largest(float (&largest)[2]) const {
    largest[0] = largest[1] = LEAST_SIZE;
    fold(largest, [](float a, float b) { return max_or_nan(a, b); });
  }

  // Calls store(r, chunk, codes) for this lane's chunks of the rotated rows, times their factors.
  // If there are no registers to keep those in since `fold`, it rotates AGAIN, with other signs so that ptxas does too.
  template <bool AGAIN, class Store>
  FV_INLINE void round(const float (&factors)[2], Store store) const {
#pragma unroll
    for (int group = 0; group < GROUPS_OF_32; group += 2) {
      u32 codes[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Accumulator<32> x;
        rotate(group + half, x, AGAIN);
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const auto of = [&](int byte) { return x[score_in_word(word, byte)]; };
          codes[word % 2][2 * half + word / 2] =
              to_int8(of(0), of(1), of(2), of(3), AGAIN ? -factors[word % 2] : factors[word % 2]);
        }
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        store(r, 2 * group + lane % 4, int4{int(codes[r][0]), int(codes[r][1]), int(codes[r][2]), int(codes[r][3])});
      }
    }
  }
};
