// Finding rows in the caller's tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backends/cpu/kernels/interface.h"
#include "base/numbers.h"
#include "problem/problem.h"
#include "problem/sequence.h"

namespace foveal::cpu {

/// The stride of padded rows: the rows of floats in scratch that the kernels read and write.
constexpr int64_t padded_columns(int64_t columns) { return round_up(columns, kMaxLanes); }

/// The rows at `offsets` from element `origin` of a tensor.
inline Rows rows_of(const Strided& tensor, int64_t origin, const int64_t* offsets, int64_t count, int64_t columns) {
  return {.base = static_cast<std::byte*>(tensor.data) + origin * size_of(tensor.dtype),
          .offsets = offsets,
          .column_stride = columns > 1 ? tensor.column_stride : 1,
          .count = static_cast<int>(count),
          .columns = static_cast<int>(columns),
          .dtype = tensor.dtype};
}

/// An element of a float32 tensor, which need not be aligned.
inline float float_at(const Strided& tensor, int64_t offset) {
  float x = 0;
  std::memcpy(&x, static_cast<const std::byte*>(tensor.data) + offset * 4, sizeof x);
  return x;
}

inline void set_float(const Strided& tensor, int64_t offset, float x) {
  std::memcpy(static_cast<std::byte*>(tensor.data) + offset * 4, &x, sizeof x);
}

/// A row in a list that takes the place of the usual order.
struct ListedRow {
  int32_t query, member;  ///< `member` counts the heads that share a KV head.
  int32_t sequence;       ///< Among those whose rows the list has
};

/// One query of one head.
struct QueryRow {
  const Sequence& sequence;
  int64_t query, head;

  /// In a tensor that is indexed as q is.
  int64_t offset(const Strided& tensor) const { return tensor.offset(sequence.batch, sequence.first_q + query, head); }
};

/// Consecutive query rows of one KV head. common/tiling.h says how rows are numbered.
class QueryRows {
 public:
  /// Without a list, all rows are of the first sequence.
  QueryRows(const AttentionProblem& problem, const Sequence* sequences, const ListedRow* listed, int64_t kv_head,
            int64_t first_row, int count)
      : sequences_(sequences),
        listed_(listed),
        group_(problem.heads / problem.kv_heads),
        kv_head_(kv_head),
        first_row_(first_row),
        count_(count) {}

  int count() const { return count_; }
  int64_t kv_head() const { return kv_head_; }
  int64_t first_row() const { return first_row_; }

  /// Calls function(index, row).
  template <class Function>
  void for_each(const Function& function) const {
    const int64_t first_head = kv_head_ * group_;
    if (listed_ != nullptr) {
      for (int index = 0; index < count_; ++index) {
        const ListedRow row = listed_[first_row_ + index];
        function(index, QueryRow{sequences_[row.sequence], row.query, first_head + row.member});
      }
      return;
    }
    // Copies, which the function's stores cannot change, so that what depends on them alone is worked out once.
    const Sequence sequence = *sequences_;
    if (group_ == 1) {
      for (int64_t index = 0, first = first_row_, count = count_; index < count; ++index)
        function(static_cast<int>(index), QueryRow{sequence, first + index, first_head});
      return;
    }
    const int64_t end_head = first_head + group_;
    int64_t query = first_row_ / group_, head = first_head + first_row_ % group_;
    for (int index = 0, count = count_; index < count; ++index) {
      function(index, QueryRow{sequence, query, head});
      if (++head < end_head) continue;
      head = first_head;
      ++query;
    }
  }

  /// These rows of a tensor that is indexed as q is. Their offsets are written to `offsets`.
  Rows in(const Strided& tensor, int64_t columns, int64_t* offsets) const {
    for_each([=](int index, const QueryRow& row) { offsets[index] = row.offset(tensor); });
    return rows_of(tensor, 0, offsets, count_, columns);
  }

  /// Reads one float for each row from a tensor without columns, such as the sinks. For at most a panel.
  void read(const Kernels& kernels, const Strided& tensor, float* numbers) const {
    int64_t offsets[kMaxPanelRows];
    float padded[kMaxPanelRows * kMaxLanes];
    kernels.read_rows(in(tensor, 1, offsets), padded);
    for (int64_t index = 0; index < count_; ++index) numbers[index] = padded[index * kMaxLanes];
  }

 private:
  const Sequence* sequences_;
  const ListedRow* listed_;
  int64_t group_, kv_head_, first_row_;
  int count_;
};

}  // namespace foveal::cpu
