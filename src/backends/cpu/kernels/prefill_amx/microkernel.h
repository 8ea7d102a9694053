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

/// AMX tiles in memory, one after another along the axis that a product sums over.
struct AmxOperand {
  const float* words;
  int64_t row_stride, tile_stride;
};

/// The right operand of a product: vectors of columns side by side, whose rows go along the axis that it sums over.
struct AmxColumns {
  const float* words;
  int64_t row_stride, vector_stride;
};

/// kAmxSide indices by kVectors of a product's result, in tile registers 0 to kVectors - 1.
template <class V, int kVectors, AmxTypes kTypes = AmxTypes::bfloat16>
class AmxProduct {
 public:
  FOVEAL_INLINE static void multiply(AmxOperand a, const float* panel_tile, int tiles, PanelTile<V> result) {
    multiply(a, AmxColumns{panel_tile, kPanelRows<V>, kAmxSide}, tiles, result);
  }

  /// Multiplies `tiles` AMX tiles of a by as many times kAmxSide rows of b.
  FOVEAL_INLINE static void multiply(AmxOperand a, AmxColumns b, int tiles, PanelTile<V> result) {
    for_each_vector([]<int kVector>() { V::template tile_zero<kVector>(); });
    // Tile registers are not renamed, so a alternates between two, lest each load wait for the products before it.
    for (; tiles >= 2; tiles -= 2) {
      add_next<kFirstA>(a, b);
      add_next<kFirstA + 1>(a, b);
    }
    if (tiles == 1) add_next<kFirstA>(a, b);
    for_each_vector([=]<int kVector>() { V::template tile_store<kVector>(result.at(0, kVector), kPanelRows<V>); });
  }

 private:
  /// The registers of the operands.
  static constexpr int kFirstB = kPanelVectors, kFirstA = 2 * kPanelVectors;

  template <int kVector = 0, class Function>
  FOVEAL_INLINE static void for_each_vector(const Function& function) {
    function.template operator()<kVector>();
    if constexpr (kVector + 1 < kVectors) for_each_vector<kVector + 1>(function);
  }

  template <int kA>
  FOVEAL_INLINE static void add_next(AmxOperand& a, AmxColumns& b) {
    V::template tile_load<kA>(a.words, a.row_stride);
    for_each_vector([=]<int kVector>() {
      V::template tile_load<kFirstB + kVector>(b.words + kVector * b.vector_stride, b.row_stride);
      V::template tile_multiply<kTypes, kVector, kA, kFirstB + kVector>();
    });
    a.words += a.tile_stride;
    b.words += kAmxSide * b.row_stride;
  }
};

/// For Q and K: rows with pairs along the columns, filled with zeros to whole AMX tiles.
template <class V>
void pack_amx_rows(const Rows& source, float scale, float* target) {
  const int64_t stride = amx_tiles<V>(source.columns) * kAmxSide;
  const bool half_empty = padded<V>(source.columns) < 2 * stride;
  for (int row = 1; half_empty && row <= source.count; ++row) store<V>(target + row * stride - kAmxSide, Float<V>{});
  for_each_vector<V>(
      source, [=](int row, int column, Float<V> x) { V::store_pairs(target + row * stride + column / 2, x * scale); });
}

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
