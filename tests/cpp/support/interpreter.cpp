#include "support/interpreter.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "base/numbers.h"
#include "problem/overlap.h"
#include "support/array.h"

namespace foveal::variant {
namespace {

TensorView scalar_at(void* data, DType dtype) {
  TensorView view;
  view.data = data;
  view.dtype = dtype;
  return view;
}

Number element(const TensorView& view, int64_t offset) {
  const auto [lowest, bytes] = footprint(view);
  const char* address = static_cast<const char*>(view.data) + offset * size_of(view.dtype);
  if (reinterpret_cast<uintptr_t>(address) - lowest >= bytes) throw std::logic_error("a read left its tensor");
  if (view.dtype == DType::float32) return {.real = *reinterpret_cast<const float*>(address)};
  if (view.dtype == DType::int64) return {*reinterpret_cast<const int64_t*>(address)};
  const double value = test::load(scalar_at(const_cast<char*>(address), view.dtype), {});
  return is_floating(view.dtype) ? Number{.real = static_cast<float>(value)} : Number{static_cast<int64_t>(value)};
}

Number rounded_to(DType dtype, float x) {
  uint16_t bits = 0;
  const TensorView narrow = scalar_at(&bits, dtype);
  test::store(narrow, {}, x);
  return element(narrow, 0);
}

int64_t extreme(Op op, const TensorView& view, const Number* box) {
  int64_t found = element(view, box[0].integer).integer;
  for (int64_t i = 0; i < box[1].integer; ++i) {
    for (int64_t j = 0; j < box[3].integer; ++j) {
      const int64_t value = element(view, box[0].integer + i * box[2].integer + j * box[4].integer).integer;
      found = op == Op::least ? std::min(found, value) : std::max(found, value);
    }
  }
  return found;
}

int64_t of_integers(Op op, int64_t a, int64_t b) {
  if ((op == Op::floor_divide || op == Op::remainder) && b == 0) throw std::logic_error("a divisor is zero");
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  const auto quotient = [&] {
    return b == -1 ? 0 - x : static_cast<uint64_t>(a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0));
  };
  switch (op) {
    case Op::add: return static_cast<int64_t>(x + y);
    case Op::subtract: return static_cast<int64_t>(x - y);
    case Op::multiply: return static_cast<int64_t>(x * y);
    case Op::minimum: return std::min(a, b);
    case Op::maximum: return std::max(a, b);
    case Op::absolute: return static_cast<int64_t>(a < 0 ? 0 - x : x);
    case Op::less: return a < b ? 1 : 0;
    case Op::less_equal: return a <= b ? 1 : 0;
    case Op::equal: return a == b ? 1 : 0;
    case Op::bit_and: return a & b;
    case Op::bit_or: return a | b;
    case Op::bit_xor: return a ^ b;
    case Op::floor_divide: return static_cast<int64_t>(quotient());
    case Op::remainder: return static_cast<int64_t>(x - quotient() * y);
    case Op::power_of_two: return int64_t{1} << a;
    default: return a;
  }
}

Number of_reals(Op op, float a, float b) {
  switch (op) {
    case Op::convert: return {std::isnan(a) ? 0 : static_cast<int64_t>(std::clamp(a, -0x1p63F, 0x1.fffffep62F))};
    case Op::less: return {a < b ? 1 : 0};
    case Op::less_equal: return {a <= b ? 1 : 0};
    case Op::equal: return {a == b ? 1 : 0};
    case Op::add: return {.real = a + b};
    case Op::subtract: return {.real = a - b};
    case Op::multiply: return {.real = a * b};
    case Op::minimum: return {.real = a < b || std::isnan(a) ? a : b};
    case Op::maximum: return {.real = a > b || std::isnan(a) ? a : b};
    case Op::absolute: return {.real = std::abs(a)};
    case Op::divide: return {.real = a / b};
    case Op::power: return {.real = std::pow(a, b)};
    case Op::exp: return {.real = std::exp(a)};
    case Op::exp2: return {.real = std::exp2(a)};
    case Op::log: return {.real = std::log(a)};
    case Op::log2: return {.real = std::log2(a)};
    case Op::sqrt: return {.real = std::sqrt(a)};
    case Op::tanh: return {.real = std::tanh(a)};
    case Op::tanh_slope: return {.real = 1 - b * b};
    case Op::sigmoid: return {.real = 1 / (1 + std::exp(-a))};
    case Op::sin: return {.real = std::sin(a)};
    case Op::cos: return {.real = std::cos(a)};
    case Op::atan: return {.real = std::atan(a)};
    case Op::floor: return {.real = std::floor(a)};
    case Op::round: return {.real = std::nearbyint(a)};
    case Op::round_to_float16: return rounded_to(DType::float16, a);
    case Op::round_to_bfloat16: return rounded_to(DType::bfloat16, a);
    default: throw std::logic_error("the tests' interpreter lacks this instruction");
  }
}

Number evaluate(const Variant& variant, const Node& node, const Number* x, Type operand_type, const Position& at) {
  switch (node.op) {
    case Op::score: return {.real = at.score};
    case Op::batch: return {at.batch};
    case Op::head: return {at.head};
    case Op::query: return {at.query};
    case Op::key: return {at.key};
    case Op::last_query: return {at.last_query};
    case Op::last_key: return {at.last_key};
    case Op::constant: return {node.integer, node.real};
    case Op::number: return variant.numbers[node.integer];
    case Op::load: return element(variant.tensors[node.integer].view, x[0].integer);
    case Op::least:
    case Op::greatest: return {extreme(node.op, variant.tensors[node.integer].view, x)};
    case Op::where: return x[0].integer != 0 ? x[1] : x[2];
    default:
      if (operand_type == Type::real) return of_reals(node.op, x[0].real, x[1].real);
      const int64_t value = of_integers(node.op, x[0].integer, x[1].integer);
      return {value, static_cast<float>(value)};
  }
}

}  // namespace

std::vector<Number> interpret(const Variant& variant, const Function& function, const Position& at) {
  // This runs for every score, and allocating is slow under the sanitizers.
  thread_local std::vector<Number> values;
  values.clear();
  for (const Node& node : function.nodes) {
    Number operands[kMaxOperands];
    for (int i = 0; i < node.operand_count; ++i) operands[i] = values[node.operands[i]];
    Number value = evaluate(variant, node, operands, function.nodes[node.operands[0]].type, at);
    if (node.type == Type::int32) value.integer = static_cast<int32_t>(value.integer);
    values.push_back(value);
  }
  std::vector<Number> results;
  results.reserve(function.results.size());
  for (const int32_t id : function.results) results.push_back(values[id]);
  return results;
}

}  // namespace foveal::variant
