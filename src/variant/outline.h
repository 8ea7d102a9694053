// A call's expressions as a list of terms, apart from the numbers and tensors in them.
#pragma once

#include <stdexcept>

#include "base/text.h"
#include "variant/variant.h"

namespace foveal::variant {

/// Whom an error names.
struct Blame {
  std::string_view operation, function;

  template <class... Parts>
  void require(bool holds, const Parts&... message) const {
    if (!holds) throw std::invalid_argument(concat(operation, ": ", function, ' ', message...));
  }
};

/// It refers to the expressions' text.
struct Outline {
  struct Term {
    std::string_view function;  ///< Empty for a number
    int32_t first_operand = 0, operand_count = 0;
    int32_t argument = 0;  ///< A number's place in Variant::numbers, or a read's in Variant::tensors
    Type type = {};        ///< Of a number
  };
  /// A function's result, and the end of the terms that it needs.
  struct Root {
    int32_t result, end;
  };
  /// The usual last stride is a constant, which saves a multiplication.
  static constexpr int32_t kUnitStride = -1;
  /// Where a tensor's strides and sizes are in Variant::numbers.
  struct Layout {
    std::array<int32_t, kMaxTensorRank> strides = {};
    int32_t first_size = 0;
  };
  struct Gradient {
    int tensor;
    Layout layout;  ///< It has no sizes.
  };

  std::string_view operation;
  std::vector<Term> terms;  ///< The mask function's come first, and operands before their term.
  std::vector<int32_t> operands;
  std::optional<Root> mask, score;
  std::vector<Layout> layouts;  ///< By tensor
  bool is_backward = false;
  std::vector<Gradient> gradients;
  /// Stands for all of the above but `operation`, and for the tensors' dtypes, ranks and empty axes.
  std::string form;

  std::span<const int32_t> operands_of(const Term& term) const {
    return std::span(operands).subspan(term.first_operand, term.operand_count);
  }
};

bool is_same_view(const TensorView& a, const TensorView& b);

/// Takes the arguments of `lower`, and gives `variant` its numbers and tensors.
Outline outline_of(std::string_view operation, const Expression* score_mod, const Expression* mask_mod,
                   std::optional<std::span<const WantedGradient>> wanted, Variant& variant);

}  // namespace foveal::variant
