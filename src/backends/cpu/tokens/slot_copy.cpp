// The split layout keeps a page's keys in pieces of 16 bytes, and its values transposed.
#include "backends/cpu/tokens/slot_copy.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/square_tiles.h"
#include "base/numbers.h"

namespace foveal::cpu {
namespace {

/// T is any type of the elements' size.
template <class T>
class SlotCopy {
 public:
  SlotCopy(const Rows& tokens, const TensorView& cache)
      : tokens_(tokens),
        groups_(cache.shape[3]),
        columns_(cache.shape[4]),
        slot_stride_(cache.strides[1]),
        group_stride_(cache.strides[3]),
        column_stride_(cache.strides[4]) {}

  void run(T* to) const {
    const SlotCopy copy = *this;  // which the stores cannot change
    if (tokens_.column_stride == 1 && column_stride_ == 1) {
      // A known size spares each piece a call.
      return columns_ == kPiece ? copy.copy_groups(to, kPiece) : copy.copy_groups(to, columns_);
    }
    const bool transposed = tokens_.column_stride == 1 && slot_stride_ == 1 && groups_ == 1;
    transposed&& tokens_.count >= kSide&& columns_ >= kSide ? copy.copy_transposed(to) : copy.copy_elements(to);
  }

 private:
  static constexpr int kPiece = kPieceBytes / sizeof(T), kSide = std::min(kPiece, 8);

  const T* token(int64_t index) const { return static_cast<const T*>(tokens_.base) + tokens_.offsets[index]; }

  FOVEAL_INLINE void copy_groups(T* to, int64_t columns) const {
    for (int64_t index = 0; index < tokens_.count; ++index, to += slot_stride_) {
      const T* const from = token(index);
      for (int64_t group = 0; group < groups_; ++group)
        std::memcpy(to + group * group_stride_, from + group * columns, columns * sizeof(T));
    }
  }

  /// The last tokens and the last columns may be copied twice.
  FOVEAL_INLINE void copy_transposed(T* to) const {
    for (int64_t next_token = 0; next_token < tokens_.count; next_token += kSide) {
      const int64_t first = std::min<int64_t>(next_token, tokens_.count - kSide);
      for (int64_t next_column = 0; next_column < columns_; next_column += kSide) {
        const int64_t column = std::min(next_column, columns_ - kSide);
        SquareTiles<SlotCopy, T, kSide, 1> tile;
        FOVEAL_UNROLL
        for (int i = 0; i < kSide; ++i) std::memcpy(&tile.rows[i], token(first + i) + column, sizeof tile.rows[i]);
        tile.transpose();
        FOVEAL_UNROLL
        for (int i = 0; i < kSide; ++i)
          std::memcpy(to + (column + i) * column_stride_ + first, &tile.rows[i], sizeof tile.rows[i]);
      }
    }
  }

  FOVEAL_INLINE void copy_elements(T* to) const {
    for (int64_t index = 0; index < tokens_.count; ++index, to += slot_stride_) {
      const T* from = token(index);
      for (int64_t group = 0; group < groups_; ++group) {
        for (int64_t column = 0; column < columns_; ++column, from += tokens_.column_stride)
          std::memcpy(to + group * group_stride_ + column * column_stride_, from, sizeof(T));
      }
    }
  }

  Rows tokens_;
  int64_t groups_, columns_, slot_stride_, group_stride_, column_stride_;
};

}  // namespace

void copy_to_slots(const Rows& tokens, const TensorView& cache, int64_t offset) {
  const auto copy = [&]<class T>(T* data) { SlotCopy<T>(tokens, cache).run(data + offset); };
  switch (size_of(cache.dtype)) {
    case 1: return copy(static_cast<uint8_t*>(cache.data));
    case 2: return copy(static_cast<uint16_t*>(cache.data));
    default: return copy(static_cast<uint32_t*>(cache.data));
  }
}

}  // namespace foveal::cpu
