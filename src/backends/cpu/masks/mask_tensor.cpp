// From a boolean mask to bits and cells.
#include "backends/cpu/masks/mask_tensor.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/common/addressing.h"
#include "backends/cpu/masks/bit_rows.h"

namespace foveal::cpu {

bool MaskTensor::hides(int64_t query, int64_t key) const {
  if (!mask) return false;
  const int64_t offset = mask.offset(batch, query, head, key);
  float bias[kMaxLanes];
  kernels.read_rows(rows_of(mask, 0, &offset, 1, 1), bias);
  return bias[0] == -INFINITY;
}

void MaskTensor::read(Range queries, Range keys, uint64_t* words, int64_t stride) const {
  int64_t offsets[kCellSide];
  for (int64_t row = 0; row < queries.size(); ++row) offsets[row] = row * mask.row_stride;
  const int64_t origin = mask.offset(batch, queries.begin, head, keys.begin);
  kernels.masks.pack_flags(rows_of(mask, origin, offsets, queries.size(), keys.size()), words, stride);
}

void MaskTensor::apply(Range queries, Range keys, std::span<Cells> blocks) const {
  constexpr int64_t kWords = 64, kWordCells = kWordKeys / kCellSide;
  for (int64_t query = queries.begin; query < queries.end; query += kCellSide) {
    const int64_t rows = mask.row_stride != 0 ? std::min(kCellSide, queries.end - query) : 1;
    const int64_t first_bit = (query - queries.begin) / kCellSide * kBlockCells;
    for (int64_t key = keys.begin; key < keys.end; key += kWords * kWordKeys) {
      const Range part{key, std::min(keys.end, key + kWords * kWordKeys)};
      uint64_t words[kCellSide][kWords];
      read({query, query + rows}, part, words[0], kWords);
      for (int64_t word = 0; word < ceil_div(part.size(), kWordKeys); ++word) {
        uint64_t any = 0, all = ~uint64_t{0};
        for (int64_t row = 0; row < rows; ++row) any |= words[row][word], all &= words[row][word];
        const int64_t first_cell = (key - keys.begin) / kCellSide + word * kWordCells;
        Cells& cells = blocks[first_cell / kBlockCells];
        for (int64_t i = 0; i < kWordCells; ++i, any >>= kCellSide, all >>= kCellSide) {
          const int64_t bit = first_bit + first_cell % kBlockCells + i;
          cells.visible &= ~(uint64_t{static_cast<uint16_t>(any) == 0} << bit);
          cells.masked |= uint64_t{static_cast<uint16_t>(~all) != 0} << bit;
        }
      }
    }
  }
}

}  // namespace foveal::cpu
