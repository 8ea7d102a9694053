#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "reference.h"
#include "softmax.h"

namespace foveal::test {
namespace {

/// Errors add as independent ones do. Adding their sizes would let a wrong term among hundreds pass in 16 bits.
struct Sum {
  double value = 0, squared_error = 0;

  void add(const Sum& term, double factor = 1) {
    value += term.value * factor;
    squared_error += term.squared_error * factor * factor;
  }
};
using Sums = std::vector<Sum>;

void add_multiple(Sums& sums, const Sum& factor, const Vector& row) {
  sums.resize(row.size());
  for (size_t c = 0; c < row.size(); ++c) sums[c].add(factor, row[c]);
}

double square(double x) { return x * x; }

/// `error` is that of each product, and is relative.
Sum dot(const Vector& a, const Vector& b, double error) {
  Sum sum;
  for (size_t c = 0; c < a.size(); ++c) sum.add({1, square(error)}, a[c] * b[c]);
  return sum;
}

/// The gradient of each term's score. `error` is the relative one of a weight, a value and a product.
Sums score_gradients(const Softmax& softmax, const OutputGradients& upstream, const Row& row, double error) {
  const Vector grad_out = load_row(upstream.out, row);
  Sums gradients;
  gradients.reserve(softmax.terms.size());
  Sum delta;
  if (upstream.lse) delta.add({1, square(error)}, -load(*upstream.lse, {row.batch, row.head, row.query}));
  for (const Term& term : softmax.terms) {
    Sum& product = gradients.emplace_back();
    if (term.value != nullptr) product.add(dot(grad_out, *term.value, error), term.dropout_factor);
    delta.add(product, term.weight);
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    Sum difference = gradients[i];
    difference.add(delta, -1);
    gradients[i] = {};
    gradients[i].add(difference, softmax.terms[i].weight);
  }
  return gradients;
}

/// The right gradients, by the address of each element. Thus the slices of a packed call and a mask that broadcasts
/// need no case of their own.
class Expected {
 public:
  void add(const TensorView& view, const Index& index, const Sum& sum) { sums_[address(view, index)].add(sum); }

  void add(const TensorView& view, const Row& row, const Sums& sums) {
    for (int64_t c = 0; c < std::ssize(sums); ++c) add(view, {row.batch, row.query, row.head, c}, sums[c]);
  }

  void add(const DenseCall& call, const OutputGradients& upstream, const InputGradients& gradients) {
    for (int64_t batch = 0; batch < call.inputs.q.shape[0]; ++batch) {
      for (int64_t head = 0; head < call.inputs.q.shape[2]; ++head) add_head(call, upstream, gradients, batch, head);
    }
  }

  std::string fault(std::string_view name, const TensorView& view) {
    std::string fault;
    for_each_index(view, [&](const Index& index) {
      const Sum sum = sums_[address(view, index)];
      const double actual = load(view, index), rounding = epsilon(view.dtype) * std::abs(sum.value);
      // Kernels may flush a weight that is far below the row's highest.
      const double least = sum.value != 0 || sum.squared_error > 0 ? smallest_step(view.dtype) + 1e-30 : 0;
      if (!fault.empty() || agree(actual, sum.value, std::sqrt(sum.squared_error) + rounding + least)) return;
      fault = concat("the gradient of ", name, " at (", index[0], ", ", index[1], ", ", index[2], ", ", index[3],
                     ") is ", actual, ", not ", sum.value, " (off by ", actual - sum.value, "); ");
    });
    return fault;
  }

  std::string fault(const InputGradients& gradients) {
    std::string faults = fault("q", gradients.q) + fault("k", gradients.k) + fault("v", gradients.v);
    if (gradients.mask) faults += fault("mask", *gradients.mask);
    if (gradients.sinks) faults += fault("sinks", *gradients.sinks);
    for (const CapturedGradient& each : gradients.captured) faults += fault("a captured tensor", each.gradient);
    return faults;
  }

 private:
  /// Adds to the gradients of the captured tensors, and gives that of the score before the function.
  Sum through_score_function(const variant::Variant& functions, const Term& term, const Sum& grad_score) {
    if (!functions.score) return grad_score;
    const std::vector<variant::Number> results = interpret(functions, functions.score_gradients, term.position);
    for (size_t read = 0; read < functions.differentiated.size(); ++read) {
      const auto* first =
          static_cast<const std::byte*>(functions.tensors[functions.differentiated[read]].gradient->data);
      sums_[first + results[2 + 2 * read].integer * 4].add(grad_score, results[3 + 2 * read].real);
    }
    // The slope has an error of its own, which matters where it is small.
    const double slope = results[1].real;
    return {grad_score.value * slope, grad_score.squared_error * std::max(1.0, square(slope))};
  }

  void add_head(const DenseCall& call, const OutputGradients& upstream, const InputGradients& gradients, int64_t batch,
                int64_t index) {
    const Head head(call, batch, index, gradients.captured);
    const TensorView& q = call.inputs.q;
    const double scale = call.options.scale.value_or(1 / std::sqrt(q.shape[3]));
    std::vector<Sums> grad_keys(head.keys.size()), grad_values(head.keys.size());
    for (Row row{batch, 0, index}; row.query < q.shape[1]; ++row.query) {
      const Softmax softmax = head.softmax(row);
      const double error = 2 * softmax.noise() + 2 * epsilon(q.dtype);
      const Sums grad_scores = score_gradients(softmax, upstream, row, error);
      const Vector query = load_row(q, row), grad_out = load_row(upstream.out, row);
      Sums grad_query;
      for (size_t i = 0; i < grad_scores.size(); ++i) {
        const Term& term = softmax.terms[i];
        if (term.value == nullptr) {
          if (gradients.sinks) add(*gradients.sinks, {index}, grad_scores[i]);
          continue;
        }
        const Sum grad_score = through_score_function(head.functions, term, grad_scores[i]);
        if (const auto& mask = gradients.mask) {
          add(*mask, broadcast_index(*mask, {batch, index, row.query, term.index}), grad_score);
        }
        // Where a cap is saturated, its slope is mostly error.
        const Sum grad_product{grad_score.value * term.slope, grad_score.squared_error * square(scale)};
        add_multiple(grad_query, grad_product, head.keys[term.index]);
        add_multiple(grad_keys[term.index], grad_product, query);
        const double weight = term.weight * term.dropout_factor;
        add_multiple(grad_values[term.index], {weight, square(weight * error)}, grad_out);
      }
      add(gradients.q, row, grad_query);
    }
    for (int64_t j = 0; j < std::ssize(head.keys); ++j) {
      add(gradients.k, {batch, j, head.kv_head}, grad_keys[j]);
      add(gradients.v, {batch, j, head.kv_head}, grad_values[j]);
    }
  }

  std::unordered_map<const std::byte*, Sum> sums_;
};

}  // namespace

std::string attention_backward_fault(const Inputs& inputs, const Backward& backward, const AttentionOptions& options) {
  Expected expected;
  expected.add({inputs, options}, backward.upstream, backward.gradients);
  return expected.fault(backward.gradients);
}

std::string varlen_backward_fault(const Inputs& inputs, const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                                  const Backward& backward, const VarlenOptions& options) {
  Expected expected;
  const InputGradients& all = backward.gradients;
  for (const PackedPart& part : unpack(inputs, cu_seqlens_q, cu_seqlens_k, options)) {
    OutputGradients upstream{part.queries(backward.upstream.out)};
    if (backward.upstream.lse) upstream.lse = part.queries(*backward.upstream.lse, 1);
    expected.add(part, upstream,
                 {part.queries(all.q), part.keys(all.k), part.keys(all.v), {}, all.sinks, all.captured});
  }
  return expected.fault(all);
}

std::string merge_backward_fault(std::span<const TensorView> outs, std::span<const TensorView> lses,
                                 const OutputGradients& upstream, std::span<const TensorView> grad_outs,
                                 std::span<const TensorView> grad_lses) {
  Expected expected;
  for_each_index(slice(upstream.out, 3, 0, 1), [&](const Index& index) {
    const Row row{index[0], index[1], index[2]};
    const Parts parts(outs, lses, row);
    const double error = parts.softmax.noise();
    const Sums grad_scores = score_gradients(parts.softmax, upstream, row, error);
    for (size_t i = 0; i < grad_scores.size(); ++i) {
      const Term& term = parts.softmax.terms[i];
      Sums grad_out;
      add_multiple(grad_out, {term.weight, square(term.weight * error)}, load_row(upstream.out, row));
      expected.add(grad_outs[term.index], row, grad_out);
      expected.add(grad_lses[term.index], {row.batch, row.head, row.query}, grad_scores[i]);
    }
  });
  std::string faults;
  for (size_t part = 0; part < outs.size(); ++part) {
    faults += expected.fault(concat("outs[", part, "]"), grad_outs[part]);
    faults += expected.fault(concat("lses[", part, "]"), grad_lses[part]);
  }
  return faults;
}

}  // namespace foveal::test
