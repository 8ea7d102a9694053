#include "variant/outline.h"

#include <algorithm>

#include "base/numbers.h"

namespace foveal::variant {
namespace {

class Outliner {
 public:
  Outliner(Outline& outline, Variant& variant) : outline_(outline), variant_(variant) {
    // Every call with a function passes here, so the lists start with room for a usual one.
    constexpr size_t kUsualTerms = 32;
    outline.terms.reserve(kUsualTerms);
    outline.operands.reserve(2 * kUsualTerms);
    outline.form.reserve(16 * kUsualTerms);
    variant.numbers.reserve(kUsualTerms);
    given_.reserve(kUsualTerms);
    path_.reserve(kUsualTerms);
    done_.reserve(kUsualTerms);
  }

  std::optional<Outline::Root> add_function(std::string_view name, const Expression* function) {
    std::optional<Outline::Root> root;
    if (function != nullptr) {
      blame_.function = name;
      const int32_t result = walk(function->term());
      root = {result, static_cast<int32_t>(outline_.terms.size())};
    }
    note(kFunctionEnd, root ? root->result : -1);
    return root;
  }

  void add_gradient(const WantedGradient& wanted) {
    const int tensor = find_tensor(wanted.tensor, wanted.tag);
    if (tensor == std::ssize(variant_.tensors)) return;  // The result does not depend on it.
    std::optional<TensorView>& gradient = variant_.tensors[tensor].gradient;
    blame_.require(!gradient, "has two gradients for one tensor of shape ", wanted.tensor);
    gradient = wanted.gradient;
    note(kGradient, tensor);
    outline_.gradients.push_back({tensor, strides_of(wanted.gradient)});
  }

 private:
  /// What each part of the form starts with.
  enum Mark : int8_t { kTerm, kTensor, kGradient, kFunctionEnd };

  template <class... Values>
  void note(Values... values) {
    const std::array words = {static_cast<int32_t>(values)...};
    outline_.form.append(reinterpret_cast<const char*>(words.data()), sizeof words);
  }

  /// The walk has a stack of its own, since a function may be a long chain.
  int32_t walk(const Expression::Term& root) {
    visit(root);
    while (!path_.empty()) {
      const auto [term, first_done] = path_.back();
      if (const size_t next = done_.size() - first_done; next < term->operands.size()) {
        visit(term->operands[next].term());
        continue;
      }
      add_term(*term, std::span(done_).subspan(first_done));
      path_.pop_back();
      done_.resize(first_done);
      done_.push_back(static_cast<int32_t>(given_.size()) - 1);
    }
    return done_.back();
  }

  void visit(const Expression::Term& term) {
    if (const auto found = std::ranges::find(given_, &term); found != given_.end())
      return done_.push_back(static_cast<int32_t>(found - given_.begin()));
    blame_.require(given_.size() + path_.size() < kMaxTerms, "is too large: a call's functions may have ", kMaxTerms,
                   " operations and numbers");
    path_.push_back({&term, done_.size()});
  }

  void add_term(const Expression::Term& given, std::span<const int32_t> operands) {
    Outline::Term term = {given.function, static_cast<int32_t>(outline_.operands.size()),
                          static_cast<int32_t>(operands.size())};
    if (term.function.empty()) take_number(given, term);
    if (term.function == "read") term.argument = capture(given);
    note(kTerm, term.function.size(), term.operand_count, term.argument, term.type);
    outline_.form.append(term.function);
    for (const int32_t operand : operands) {
      note(operand);
      outline_.operands.push_back(operand);
    }
    outline_.terms.push_back(term);
    given_.push_back(&given);
  }

  /// Each gets a place of its own, so that equal values do not change the form.
  int32_t add_number(Number number) {
    variant_.numbers.push_back(number);
    return static_cast<int32_t>(variant_.numbers.size()) - 1;
  }

  void take_number(const Expression::Term& given, Outline::Term& term) {
    const auto take = [&](Type type, Number number) {
      term.type = type;
      term.argument = add_number(number);
    };
    if (const auto* real = std::get_if<double>(&given.value))
      return take(Type::real, {.real = static_cast<float>(*real)});
    if (const auto* integer = std::get_if<int64_t>(&given.value)) return take(Type::int64, {.integer = *integer});
    const auto* truth = std::get_if<bool>(&given.value);
    blame_.require(truth != nullptr, "has a term that is neither a function nor a number");
    take(Type::boolean, {.integer = *truth ? 1 : 0});
  }

  /// The count of tensors if it is not among them.
  int find_tensor(const TensorView& view, int tag) const {
    const auto is_it = [&](const Captured& other) { return other.tag == tag && is_same_view(other.view, view); };
    return static_cast<int>(std::ranges::find_if(variant_.tensors, is_it) - variant_.tensors.begin());
  }

  Outline::Layout strides_of(const TensorView& view) {
    Outline::Layout layout;
    for (int axis = 0; axis < view.rank; ++axis) {
      const bool is_unit = axis == view.rank - 1 && view.strides[axis] == 1;
      layout.strides.at(axis) = is_unit ? Outline::kUnitStride : add_number({.integer = view.strides[axis]});
      note(is_unit, view.shape[axis] == 0);
    }
    return layout;
  }

  int capture(const Expression::Term& read) {
    const auto* view = std::get_if<TensorView>(&read.value);
    blame_.require(view != nullptr, "has a read with no tensor");
    blame_.require(view->rank >= 0 && view->rank <= kMaxTensorRank, "reads a tensor of ", view->rank,
                   " axes, but the most is ", kMaxTensorRank);
    blame_.require(std::ssize(read.operands) == view->rank, "reads a tensor of shape ", *view, " with ",
                   read.operands.size(), " indices");
    const int tensor = find_tensor(*view, read.tag);
    if (tensor < std::ssize(variant_.tensors)) return tensor;
    blame_.require(tensor < kMaxTensors, "reads too many tensors: a call's functions may read ", kMaxTensors);
    blame_.require(!is_float8(view->dtype), "reads a tensor of ", view->dtype, ", which only a cache may have");
    variant_.tensors.push_back({.view = *view, .tag = read.tag});
    note(kTensor, view->dtype, view->rank);
    outline_.layouts.push_back(strides_of(*view));
    outline_.layouts.back().first_size = static_cast<int32_t>(variant_.numbers.size());
    for (int axis = 0; axis < view->rank; ++axis) add_number({.integer = view->shape[axis]});
    return tensor;
  }

  struct Step {
    const Expression::Term* term;
    size_t first_done;
  };

  Outline& outline_;
  Variant& variant_;
  Blame blame_ = {outline_.operation};
  std::vector<const Expression::Term*> given_;  // By term
  std::vector<Step> path_;
  std::vector<int32_t> done_;  // The operands that the terms on the path have so far
};

}  // namespace

bool is_same_view(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.dtype == b.dtype && a.device == b.device && a.rank == b.rank &&
         std::equal(a.shape.begin(), a.shape.begin() + a.rank, b.shape.begin()) &&
         std::equal(a.strides.begin(), a.strides.begin() + a.rank, b.strides.begin());
}

Outline outline_of(std::string_view operation, const Expression* score_mod, const Expression* mask_mod,
                   std::optional<std::span<const WantedGradient>> wanted, Variant& variant) {
  Outline outline = {.operation = operation, .is_backward = wanted && score_mod != nullptr};
  Outliner outliner(outline, variant);
  outline.form.push_back(outline.is_backward ? 'b' : 'f');
  outline.mask = outliner.add_function("mask_mod", mask_mod);
  outline.score = outliner.add_function("score_mod", score_mod);
  if (outline.is_backward) {
    for (const WantedGradient& gradient : *wanted) outliner.add_gradient(gradient);
  }
  return outline;
}

}  // namespace foveal::variant
