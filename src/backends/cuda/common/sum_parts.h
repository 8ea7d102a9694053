// Results that several CTAs each compute a part of.
#pragma once

#include "backends/cuda/driver/call.h"
#include "problem/problem.h"

namespace foveal::cuda {

/// float32 scratch with a copy of an array for each part. Its rows are padded to 16 bytes.
class Parts {
 public:
  Parts(Call& call, const ClearProblem& result, int64_t count);

  const Strided& first() const { return first_; }
  int64_t stride() const { return stride_; }

  /// For CTAs that add to one part atomically.
  void clear_first(Call& call) const;
  /// Adds them up into the result, always in the same order.
  void sum(const Call& call) const;

 private:
  ClearProblem result_;
  int64_t count_, stride_ = 0;
  Strided first_;
};

/// Fills the array with zeros, unless it is empty.
void clear(Call& call, const ClearProblem& array);

}  // namespace foveal::cuda
