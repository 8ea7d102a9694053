// The GEMM microkernel on AMX tiles, and the packing that feeds it.
//
// Each of the eight tile registers holds 16 by 16 words: sums in a result, and two bfloat16 or four bytes in an
// operand.
// Beside what vector.h lists, V has:
//
//   tile_zero<t>(), tile_load<t>(p, stride), tile_store<t>(p, stride)
//   tile_multiply<types, c, a, b>()   adds the product of tiles a and b to tile c
#pragma once

#include "backends/cpu/kernels/packing.h"
#include "backends/cpu/kernels/prefill/panel_tile.h"

namespace foveal::cpu {

constexpr int kAmxSide = kMaxLanes;
constexpr int64_t kAmxTileWords = int64_t{kAmxSide} * kAmxSide;
/// One AMX tile of a product counts as this many iterations towards the next prefetch.
constexpr int kIterationsPerAmxTile = 8;

/// The elements of a product's two operands. bfloat16 is summed in floats, and bytes in int32.
enum class AmxTypes : uint8_t { bfloat16, signed_bytes, signed_by_unsigned_bytes };

/// How many AMX tiles it takes to cover this many bfloat16 along the axis that a product sums over.
template <class V>
constexpr int amx_tiles(int elements) {
  return (elements + 2 * kAmxSide - 1) / (2 * kAmxSide);
}

/// The left operand of a product: AMX tiles one after another along the axis that it sums over. The next kAmxSide rows
/// start `group_stride` further on.
struct AmxOperand {
  const float* words;
  int64_t row_stride, tile_stride, group_stride = 0;
};

/// The right operand of a product: vectors of columns side by side, whose rows go along the axis that it sums over.
struct AmxColumns {
  const float* words;
  int64_t row_stride, vector_stride;
};

/// kGroups of kAmxSide rows by kVectors of a product's result, in the first tile registers.
template <class V, int kVectors, AmxTypes kTypes = AmxTypes::bfloat16, int kGroups = 1>
class AmxProduct {
 public:
  FOVEAL_INLINE static void multiply(AmxOperand a, const float* panel_tile, int tiles, PanelTile<V> result) {
    multiply(a, AmxColumns{panel_tile, kPanelRows<V>, kAmxSide}, tiles, result);
  }

  /// Multiplies `tiles` AMX tiles of a by as many times kAmxSide rows of b.
  FOVEAL_INLINE static void multiply(AmxOperand a, AmxColumns b, int tiles, PanelTile<V> result) {
    for_each_sum([]<int kSum>() { V::template tile_zero<kSum>(); });
    finish(a, b, tiles, result.data, kPanelRows<V>);
  }

  /// The same, added to rows that are `stride` apart.
  FOVEAL_INLINE static void accumulate(AmxOperand a, AmxColumns b, int tiles, float* rows, int64_t stride) {
    for_each_sum([=]<int kSum>() { V::template tile_load<kSum>(rows + offset_of(kSum, stride), stride); });
    finish(a, b, tiles, rows, stride);
  }

 private:
  /// The registers of the operands. They are not renamed, so an operand of a single tile alternates between two, lest
  /// each load wait for the products before it.
  static constexpr int kFirstA = kGroups * kVectors, kFirstB = kFirstA + max<V>(kGroups, 2);
  static_assert(kFirstB + max<V>(kVectors, 2) <= 8);

  static constexpr int64_t offset_of(int sum, int64_t stride) {
    return (sum / kVectors * stride + sum % kVectors) * kAmxSide;
  }

  template <int kSum = 0, class Function>
  FOVEAL_INLINE static void for_each_sum(const Function& function) {
    function.template operator()<kSum>();
    if constexpr (kSum + 1 < kGroups * kVectors) for_each_sum<kSum + 1>(function);
  }

  FOVEAL_INLINE static void finish(AmxOperand a, AmxColumns b, int tiles, float* rows, int64_t stride) {
    for (; tiles >= 2; tiles -= 2) {
      add_next<0>(a, b);
      add_next<1>(a, b);
    }
    if (tiles == 1) add_next<0>(a, b);
    for_each_sum([=]<int kSum>() { V::template tile_store<kSum>(rows + offset_of(kSum, stride), stride); });
  }

  template <int kTurn>
  FOVEAL_INLINE static void add_next(AmxOperand& a, AmxColumns& b) {
    for_each_sum([=]<int kSum>() __attribute__((always_inline)) {
      constexpr int kGroup = kSum / kVectors, kVector = kSum % kVectors;
      constexpr int kA = kFirstA + (kGroups == 1 ? kTurn : kGroup), kB = kFirstB + (kVectors == 1 ? kTurn : kVector);
      if constexpr (kVector == 0) V::template tile_load<kA>(a.words + kGroup * a.group_stride, a.row_stride);
      if constexpr (kGroup == 0) V::template tile_load<kB>(b.words + kVector * b.vector_stride, b.row_stride);
      V::template tile_multiply<kTypes, kSum, kA, kB>();
    });
    a.words += a.tile_stride;
    b.words += kAmxSide * b.row_stride;
  }
};

/// For V: each kAmxSide columns become one AmxOperand, transposed, with pairs along the source's rows. Those come after
/// an even `lead` of zero rows, and zeros fill the last tile.
template <class V>
void pack_amx_columns(const Rows& source, int lead, float* target) {
  const int tiles = amx_tiles<V>(lead + source.count);
  const int64_t operand_words = tiles * kAmxTileWords, operands = padded<V>(source.columns) / kAmxSide;
  const int64_t before = int64_t{lead / 2} * kAmxSide, used = int64_t{words<V>(lead + source.count)} * kAmxSide;
  for (float* operand = target; operand != target + operands * operand_words; operand += operand_words) {
    clear<V>(operand, before);
    clear<V>(operand + used, operand_words - used);
  }
  pack_column_tiles_of_height<V>(source, operand_words / kAmxSide, target + before);
  for (float* tile = target; tile != target + operands * operand_words; tile += kAmxTileWords) {
    transpose<V>(tile, kAmxSide, kAmxSide, kAmxSide, tile, kAmxSide);
  }
}

}  // namespace foveal::cpu
