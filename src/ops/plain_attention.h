// Dense attention for a caller that makes the same small call again and again, as the layers of a model do. Such a
// call's time is the host's, so each thread remembers its last few, checked and planned.
#pragma once

#include <optional>

#include "foveal/attention.h"

namespace foveal {

/// What torch's SDPA can say, without dropout. Its causal rule is aligned at the top left.
struct PlainCall {
  TensorView q, k, v;
  std::optional<TensorView> mask;
  /// Newly allocated: nothing checks that they lie apart from the inputs.
  TensorView out;
  std::optional<TensorView> saved;
  bool causal = false;
  std::optional<double> scale;
  Precision precision = Precision::full;
};

/// As `attention`. No tensor may be empty, or have null data.
void plain_attention(const PlainCall& call, const Context& context);

}  // namespace foveal
