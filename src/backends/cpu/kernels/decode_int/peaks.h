// The peaks of an int4 cache. Each belongs to one column of the unrotated head, so the products take them through
// tables with an entry for each such column. V has:
//
//   transpose_within_quarters(x)   of four vectors, as squares of four by four side by side
//   fma_entry(a, b, c)             with a number b, and Entries a and c
#pragma once

#include "backends/cpu/kernels/decode_int/sections.h"

namespace foveal::cpu {

/// A number for each row of a tile.
using Entry = VectorOf<float, kTileRows>::Type;

/// From kLanes entries, a vector for each row.
template <class V>
FOVEAL_INLINE void load_by_row(const float* entries, Float<V> (&rows)[kTileRows]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kTileRows; ++i) rows[i] = V::load_pieces(entries + kTileRows * i, 4 * kTileRows);
  V::transpose_within_quarters(rows);
}

/// P of a tile, as an Entry for each key.
template <class V>
class TileWeights {
 public:
  /// From each row's vector of the keys from `first` on, which it overwrites.
  FOVEAL_INLINE void set(int first, Float<V> (&rows)[kTileRows]) {
    V::transpose_within_quarters(rows);
    __builtin_memcpy(entries_ + first, rows, sizeof rows);
  }

  FOVEAL_INLINE Entry of(int key) const {
    return entries_[(key & -V::kLanes) + key % 4 * (V::kLanes / 4) + key % V::kLanes / 4];
  }

 private:
  Entry entries_[kTileKeys];
};

/// Those of one section of a tile's keys, laid out for loading one at a time. Its table has kSection entries.
template <class V>
class Peaks {
 public:
  /// From the scale words of a vector of keys.
  FOVEAL_INLINE void set(int group, int first, Bits<V> words) {
    using Section = CacheSection<V, gpu::kInt4Rows>;
    store<V>(peaks_[group] + first, Section::peaks(words));
    store<V>(places_[group] + first, Section::peak_columns(words) * uint32_t{sizeof(Entry)});
  }

  /// Adds a peak times its entry to `sum`.
  FOVEAL_INLINE void gather(int64_t group, int key, const float* table, Entry& sum) const {
    Entry entry;
    __builtin_memcpy(&entry, place(group, key, table), sizeof entry);
    sum = V::fma_entry(entry, peaks_[group][key], sum);
  }

  /// Adds a peak times `weights` to its entry.
  FOVEAL_INLINE void scatter(int64_t group, int key, Entry weights, float* table) const {
    float* const target = place(group, key, table);
    Entry sum;
    __builtin_memcpy(&sum, target, sizeof sum);
    sum = V::fma_entry(weights, peaks_[group][key], sum);
    __builtin_memcpy(target, &sum, sizeof sum);
  }

 private:
  template <class T>
  FOVEAL_INLINE T* place(int64_t group, int key, T* table) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(table + group * kGroup * kTileRows) + places_[group][key]);
  }

  float peaks_[gpu::kSectionGroups][kTileKeys];
  uint32_t places_[gpu::kSectionGroups][kTileKeys];  ///< In the group's part of the table, in bytes
};

/// The weighted sums of a block's peaks in P V: a table for each head and tile of rows. They follow `pv`.
template <class V>
class PeakTables {
 public:
  /// Clears them and `pv`.
  PeakTables(const StreamedRows<V>& values, int rows, float* pv)
      : heads_(values.heads),
        rows_(rows),
        tile_rows_((rows + kTileRows - 1) & -kTileRows),
        dim_(values.columns),
        tables_(pv + heads_ * rows_ * dim_) {
    clear<V>(pv, heads_ * (rows_ + tile_rows_) * dim_);
  }

  /// For the tile that starts at `row`.
  FOVEAL_INLINE float* of(const CacheSection<V, gpu::kInt4Rows>& section, int row) const {
    return tables_ + (section.head * tile_rows_ + row) * dim_ + section.index * kSection * kTileRows;
  }

  /// Rotates the sums as the rest is, and adds them.
  void add_to(float* pv) const {
    constexpr int kVectors = kGroup / V::kLanes;
    const float* table = tables_;
    for (int head = 0; head < heads_; ++head, pv += rows_ * dim_) {
      for (int first = 0; first < rows_; first += kTileRows) {
        for (int column = 0; column < dim_; column += kGroup) {
          Float<V> by_row[kVectors][kTileRows];
          FOVEAL_UNROLL
          for (int v = 0; v < kVectors; ++v, table += V::kLanes * kTileRows) load_by_row<V>(table, by_row[v]);
          for (int r = 0; r < kTileRows && first + r < rows_; ++r) {
            Group<V> x;
            FOVEAL_UNROLL
            for (int v = 0; v < kVectors; ++v) x[v] = by_row[v][r];
            hadamard<V>(x);
            float* sums = pv + (first + r) * dim_ + column;
            FOVEAL_UNROLL
            for (int v = 0; v < kVectors; ++v, sums += V::kLanes) store<V>(sums, load<V>(sums) + x[v]);
          }
        }
      }
    }
  }

 private:
  int64_t heads_, rows_, tile_rows_, dim_;
  float* tables_;
};

}  // namespace foveal::cpu
