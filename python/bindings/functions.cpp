#include "functions.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <bitset>
#include <charconv>
#include <list>

#include "variant/outline.h"

namespace foveal::python {
namespace {

/// Removes the text up to the separator, and the separator, and returns that text.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

[[noreturn]] void refuse_term(const Arguments& arguments, size_t place) {
  arguments.refuse("the text of its functions is malformed at term ", place);
}

/// One term of the text.
struct Step {
  enum class Kind : uint8_t { function, integer, real, read, shifted_input, score_mod, mask_mod };

  Kind kind = Kind::function;
  std::string name;
  size_t entry = 0;  ///< Its place in the call's `integers`, `reals` or `captured`
  std::vector<size_t> operands;
};

Step::Kind kind_of(std::string_view name, bool has_words) {
  using Kind = Step::Kind;
  if (name == "integer") return Kind::integer;
  if (name == "real") return Kind::real;
  if (name == "read") return Kind::read;
  if (name == "score_mod") return Kind::score_mod;
  if (name == "mask_mod") return Kind::mask_mod;
  return (name == "batch" || name == "head") && has_words ? Kind::shifted_input : Kind::function;
}

std::vector<Step> parse(const Arguments& arguments, std::string_view text) {
  std::vector<Step> steps;
  while (!text.empty()) {
    if (steps.size() > variant::kMaxTerms) refuse_term(arguments, steps.size());
    std::string_view words = take(text, ';');
    const auto next_below = [&](size_t end) {
      const std::string_view word = take(words, ' ');
      size_t value = end;
      std::from_chars(word.data(), word.data() + word.size(), value);
      if (value >= end) refuse_term(arguments, steps.size());
      return value;
    };
    Step step = {.name = std::string(take(words, ' '))};
    step.kind = kind_of(step.name, !words.empty());
    if (step.kind == Step::Kind::score_mod || step.kind == Step::Kind::mask_mod) {
      step.operands.push_back(next_below(steps.size()));
    } else if (step.kind != Step::Kind::function) {
      step.entry = next_below(SIZE_MAX);
    }
    while (!words.empty()) step.operands.push_back(next_below(steps.size()));
    steps.push_back(std::move(step));
  }
  return steps;
}

/// A text, and the expressions that it stood for in its last call. Their views may be stale, and are only compared.
struct Program {
  std::string text;
  std::vector<Step> steps;
  std::vector<Expression> terms;
};

/// Brings a program's terms up to date with a call's numbers and tensors. Those that depend on no change are kept.
class Binder {
 public:
  Binder(Arguments& arguments, Program& program) : arguments_(arguments), program_(program) {
    if (!arguments["captured"].is_none()) captured_ = arguments.tensors("captured");
  }

  void bind(CommonOptions& options) {
    std::vector<Expression>& terms = program_.terms;
    for (const Step& step : program_.steps) {
      if (std::optional<Expression> term = new_term(step)) {
        changed_.set(place_);
        if (is_first_call()) {
          terms.push_back(std::move(*term));
        } else {
          terms[place_] = std::move(*term);
        }
      }
      if (step.kind == Step::Kind::score_mod) options.score_mod = terms[place_];
      if (step.kind == Step::Kind::mask_mod) options.mask_mod = terms[place_];
      ++place_;
    }
  }

 private:
  bool is_first_call() const { return place_ == program_.terms.size(); }

  /// The value that the present term had, if it can be kept for its operands' sake.
  template <class Value>
  const Value* earlier(const Step& step) const {
    if (is_first_call() || std::ranges::any_of(step.operands, [&](size_t id) { return changed_[id]; })) return nullptr;
    return std::get_if<Value>(&program_.terms[place_].term().value);
  }

  nb::object entry(nb::handle values, const Step& step) const {
    if (values.is_none() || step.entry >= nb::len(values)) refuse_term(arguments_, place_);
    return values[step.entry];
  }

  int64_t integer(const Step& step) const {
    int64_t value = 0;
    const nb::object given = entry(integers_, step);
    if (!nb::try_cast(given, value))
      arguments_.refuse("an integer in a function must have 64 bits, but is ", quote(given));
    return value;
  }

  std::vector<Expression> operands(const Step& step) const {
    std::vector<Expression> found;
    found.reserve(step.operands.size());
    for (const size_t id : step.operands) found.push_back(program_.terms[id]);
    return found;
  }

  template <class Number>
  std::optional<Expression> new_number(const Step& step, Number number) const {
    const auto* before = earlier<Number>(step);
    if (before != nullptr && std::bit_cast<int64_t>(*before) == std::bit_cast<int64_t>(number)) return std::nullopt;
    return number;
  }

  std::optional<Expression> new_read(const Step& step) const {
    if (step.entry >= captured_.size()) refuse_term(arguments_, place_);
    const auto* before = earlier<TensorView>(step);
    if (before != nullptr && variant::is_same_view(*before, captured_[step.entry])) return std::nullopt;
    return expression::read(captured_[step.entry], operands(step), static_cast<int>(step.entry));
  }

  /// Nothing if the term of the last call still holds.
  std::optional<Expression> new_term(const Step& step) const {
    using Kind = Step::Kind;
    switch (step.kind) {
      case Kind::integer: return new_number(step, integer(step));
      case Kind::real: return new_number(step, arguments_.to_number("a number in a function", entry(reals_, step)));
      case Kind::read: return new_read(step);
      case Kind::shifted_input: return expression::apply(step.name) + integer(step);
      case Kind::score_mod:
      case Kind::mask_mod: return program_.terms[step.operands[0]];
      case Kind::function: break;
    }
    if (earlier<std::monostate>(step) != nullptr) return std::nullopt;
    return expression::apply(step.name, operands(step));
  }

  Arguments& arguments_;
  Program& program_;
  nb::handle integers_ = arguments_["integers"], reals_ = arguments_["reals"];
  std::vector<TensorView> captured_;
  size_t place_ = 0;  ///< Of the present term
  std::bitset<variant::kMaxTerms + 1> changed_;
};

}  // namespace

void read_functions(Arguments& arguments, CommonOptions& options) {
  const nb::handle given = arguments["functions"];
  if (given.is_none()) return;
  const auto text = nb::cast<std::string_view>(given);
  // The most recently used come first. One that is in use is taken out, so that an error drops it half updated.
  constexpr size_t kMostPrograms = 16;
  thread_local std::list<Program> programs;
  std::list<Program> taken;
  if (const auto found = std::ranges::find(programs, text, &Program::text); found != programs.end()) {
    taken.splice(taken.begin(), programs, found);
  } else {
    taken.push_back({.text = std::string(text), .steps = parse(arguments, text)});
  }
  Binder(arguments, taken.front()).bind(options);
  programs.splice(programs.begin(), taken);
  if (programs.size() > kMostPrograms) programs.pop_back();
}

std::vector<CapturedGradient> read_captured_gradients(Arguments& arguments, std::span<const nb::handle> results) {
  std::vector<CapturedGradient> gradients;
  for (const nb::handle result : results) {
    const auto place = nb::cast<int>(arguments["to_captured"][gradients.size()]);
    gradients.push_back({arguments.view("captured", nb::object(arguments["captured"][place])),
                         arguments.new_view("gradients.captured", result), place});
  }
  return gradients;
}

}  // namespace foveal::python
