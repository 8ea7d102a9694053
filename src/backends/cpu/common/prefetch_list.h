// Listing the rows that the kernels are to prefetch while they compute.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/cpu/kernels/interface.h"
#include "base/numbers.h"

namespace foveal::cpu {

/// What is pushed last is prefetched first. Row offsets must stay valid until they are dropped.
class PrefetchList {
 public:
  PrefetchList() = default;
  PrefetchList(const PrefetchList&) = delete;
  PrefetchList& operator=(const PrefetchList&) = delete;

  void push(const Rows& rows) {
    if (rows.count == 0 || rows.column_stride != 1 || stack_.top == entries_.data() + entries_.size()) return;
    *stack_.top++ = {.base = static_cast<const char*>(rows.base),
                     .next = rows.offsets,
                     .end = rows.offsets + rows.count,
                     .element_bytes = size_of(rows.dtype),
                     .row_bytes = int64_t{rows.columns} * size_of(rows.dtype)};
  }

  /// drop_to(level()) forgets what was pushed between the two calls and was not prefetched in time.
  PrefetchRows* level() const { return stack_.top; }
  void drop_to(PrefetchRows* level) { stack_.top = std::min(stack_.top, level); }
  void clear() { stack_.top = stack_.bottom; }

  /// Spreads the rows, and `more_rows` that are yet to be pushed, over about this many iterations of the products.
  void spread_over(int64_t iterations, int64_t more_rows, int64_t min_interval = 8) {
    int64_t rows = more_rows + 1;
    for (const PrefetchRows* entry = stack_.bottom; entry != stack_.top; ++entry) rows += entry->end - entry->next;
    // The last should arrive with time to spare.
    stack_.interval = std::max(iterations * 3 / 4 / rows, min_interval);
  }

  PrefetchStack* stack() { return &stack_; }

 private:
  std::array<PrefetchRows, 60> entries_{};
  PrefetchStack stack_{.bottom = entries_.data(), .top = entries_.data(), .interval = 1};
};

}  // namespace foveal::cpu
