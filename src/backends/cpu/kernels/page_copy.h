// Copying the rows of a paged cache that the kernels cannot read in place: the keys of a split cache, which lie in
// pieces of 16 bytes, and its values, which are transposed.
#pragma once

#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/square_tiles.h"

namespace foveal::cpu {

/// T is any type of the elements' size.
template <class V, class T>
class PageCopy {
 public:
  PageCopy(const Rows& rows, ColumnGroups groups) : rows_(rows), groups_(groups) {}

  void run(T* target) const {
    const PageCopy copy = *this;  // which the stores cannot change
    for (int key = 0; key < copy.rows_.count;) key += copy.copy_from(key, target + int64_t{key} * copy.rows_.columns);
  }

 private:
  static constexpr int kPiece = kPieceBytes / sizeof(T), kPieces = sizeof(Float<V>) / kPieceBytes;
  static constexpr int kSmallPage = min<V>(kPiece, 8);

  /// Returns how many rows it copied.
  FOVEAL_INLINE int copy_from(int key, T* to) const {
    const T* from = static_cast<const T*>(rows_.base) + rows_.offsets[key];
    if (groups_.size == rows_.columns) {
      const int run = run_from(key);
      if (run == kPiece && rows_.columns >= kPiece * kPieces) return copy_transposed<kPiece, kPieces>(from, to);
      if (run >= kSmallPage && rows_.columns >= kSmallPage) return copy_transposed<kSmallPage, 1>(from, to);
    }
    copy_row(from, to);
    return 1;
  }

  /// How many rows from `key` on are stored column by column, up to a piece.
  FOVEAL_INLINE int run_from(int key) const {
    int run = 1;
    while (run < kPiece && key + run < rows_.count && rows_.offsets[key + run] == rows_.offsets[key] + run) ++run;
    return run;
  }

  /// A vector of kCount pieces that lie `stride` apart.
  template <class Vector, int kCount>
  FOVEAL_INLINE static Vector load_pieces(const T* from, int64_t stride) {
    Vector x;
    if constexpr (kCount > 1) {
      x = __builtin_bit_cast(Vector, V::load_pieces(from, stride));
    } else {
      __builtin_memcpy(&x, from, sizeof x);
    }
    return x;
  }

  /// Copies kSide such rows, and returns that number. The last columns may be copied twice.
  template <int kSide, int kTiles>
  FOVEAL_INLINE int copy_transposed(const T* from, T* to) const {
    using Tiles = SquareTiles<V, T, kSide, kTiles>;
    const int64_t columns = rows_.columns, stride = rows_.column_stride;
    for (int next = 0; next < columns; next += kSide * kTiles) {
      const int64_t column = min<V>(next, rows_.columns - kSide * kTiles);
      Tiles tiles;
      FOVEAL_UNROLL
      for (int i = 0; i < kSide; ++i)
        tiles.rows[i] = load_pieces<typename Tiles::Row, kTiles>(from + (column + i) * stride, kSide * stride);
      tiles.transpose();
      FOVEAL_UNROLL
      for (int i = 0; i < kSide; ++i) __builtin_memcpy(to + i * columns + column, &tiles.rows[i], sizeof tiles.rows[i]);
    }
    return kSide;
  }

  FOVEAL_INLINE void copy_row(const T* from, T* to) const {
    const T* const end = to + rows_.columns;
    if (rows_.column_stride == 1 && groups_.size == kPiece) {
      for (; end - to >= kPiece * kPieces; to += kPiece * kPieces, from += kPieces * groups_.stride) {
        const auto pieces = load_pieces<Float<V>, kPieces>(from, groups_.stride);
        __builtin_memcpy(to, &pieces, sizeof pieces);
      }
      for (; to < end; to += kPiece, from += groups_.stride) __builtin_memcpy(to, from, kPieceBytes);
    }
    for (; to < end; to += groups_.size, from += groups_.stride) {
      if (rows_.column_stride == 1) {
        __builtin_memcpy(to, from, groups_.size * sizeof(T));
      } else {
        for (int64_t column = 0; column < groups_.size; ++column) to[column] = from[column * rows_.column_stride];
      }
    }
  }

  Rows rows_;
  ColumnGroups groups_;
};

template <class V>
void copy_rows(const Rows& rows, ColumnGroups groups, void* target) {
  const int bytes = element_bytes<V>(rows);
  if (bytes == 1) return PageCopy<V, uint8_t>(rows, groups).run(static_cast<uint8_t*>(target));
  if (bytes == 2) return PageCopy<V, uint16_t>(rows, groups).run(static_cast<uint16_t*>(target));
  PageCopy<V, uint32_t>(rows, groups).run(static_cast<uint32_t*>(target));
}

}  // namespace foveal::cpu
