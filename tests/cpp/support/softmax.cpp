#include "softmax.h"

#include <algorithm>
#include <numeric>

#include "problem/dropout.h"

namespace foveal::test {
namespace {

double load_broadcast(const TensorView& view, std::initializer_list<int64_t> full_index) {
  return load(view, broadcast_index(view, full_index));
}

int64_t load_index(const TensorView& view, int64_t i) { return static_cast<int64_t>(load_broadcast(view, {i})); }

int64_t position(const DenseCall& call, const Row& row) {
  if (const auto* offset = std::get_if<int64_t>(&call.options.q_offset)) return row.query + *offset;
  if (const auto* offsets = std::get_if<TensorView>(&call.options.q_offset)) {
    return row.query + load_index(*offsets, row.batch);
  }
  return row.query + (call.options.align == Align::top_left ? 0 : call.inputs.k.shape[1] - call.inputs.q.shape[1]);
}

bool in_reach(const AttentionOptions& options, const Row& row, int64_t key, int64_t distance) {
  const auto right = options.causal ? 0 : options.window.right;
  if ((options.window.left && -distance > *options.window.left) || (right && distance > *right)) return false;
  if (options.key_start && key < load_index(*options.key_start, row.batch)) return false;
  return !options.key_end || key < load_index(*options.key_end, row.batch);
}

/// Whether the row has chosen each key.
std::vector<bool> chosen_keys(const AttentionOptions& options, const Row& row, int64_t kv_head, int64_t keys) {
  std::vector<bool> chosen(keys, !options.indices);
  if (!options.indices) return chosen;
  const TensorView& lists = *options.indices;
  for (int64_t i = 0; i < lists.shape[lists.rank - 1]; ++i) {
    const auto entry = static_cast<int64_t>(lists.rank == 4 ? load_broadcast(lists, {row.batch, row.query, kv_head, i})
                                                            : load_broadcast(lists, {row.batch, row.query, i}));
    for (int64_t key = entry * options.index_block;
         entry >= 0 && key < std::min(keys, (entry + 1) * options.index_block); ++key)
      chosen[key] = true;
  }
  return chosen;
}

/// Gives -inf for a key that the mask hides.
double with_bias(double score, const AttentionOptions& options, const Row& row, int64_t key, int64_t distance) {
  if (options.alibi_slopes) {
    score -= load_broadcast(*options.alibi_slopes, {row.batch, row.head}) * static_cast<double>(std::abs(distance));
  }
  if (!options.mask) return score;
  const double entry = load_broadcast(*options.mask, {row.batch, row.head, row.query, key});
  if (options.mask->dtype == DType::boolean) return entry != 0 ? score : -HUGE_VAL;
  return entry == -HUGE_VAL ? entry : score + entry;
}

double dropout_factor(const DenseCall& call, const Row& row, int64_t key) {
  const double p = call.options.dropout_p;
  if (p == 0 || p == 1) return 1 - p;
  const auto* tensor = std::get_if<TensorView>(&call.options.seed);
  const uint64_t seed = tensor ? load_index(*tensor, 0) : std::get<uint64_t>(call.options.seed);
  const dropout::Stream stream = dropout::stream_of(seed, call.sequence + row.batch, row.head);
  return dropout::draw(stream, row.query, key) >= std::round(p * 0x1p32) ? 1 / (1 - p) : 0;
}

variant::Variant lower_functions(const DenseCall& call, std::span<const CapturedGradient> captured) {
  const auto given = [](const std::optional<Expression>& function) { return function ? &*function : nullptr; };
  std::vector<variant::WantedGradient> wanted;
  for (const CapturedGradient& each : captured) wanted.push_back({each.tensor, each.gradient});
  const auto& q = call.inputs.q.shape;
  return variant::lower("the reference", given(call.options.score_mod), given(call.options.mask_mod),
                        {call.sequence + q[0], q[2], q[1], call.inputs.k.shape[1]}, wanted);
}

}  // namespace

Vector load_row(const TensorView& view, const Row& row) {
  Vector values(view.shape[3]);
  for (int64_t c = 0; c < view.shape[3]; ++c) values[c] = load(view, {row.batch, row.query, row.head, c});
  return values;
}

Index broadcast_index(const TensorView& view, std::initializer_list<int64_t> full_index) {
  Index index{};
  std::copy(full_index.end() - view.rank, full_index.end(), index.begin());
  for (int axis = 0; axis < view.rank; ++axis) index[axis] = view.shape[axis] == 1 ? 0 : index[axis];
  return index;
}

Softmax::Softmax(std::vector<Term> all_terms) : terms(std::move(all_terms)) {
  std::erase_if(terms, [](const Term& term) { return term.score == -HUGE_VAL; });
  double sum = 0;
  for (const Term& term : terms) top = std::max(top, term.score);
  for (Term& term : terms) sum += term.weight = std::exp(term.score - top);
  for (Term& term : terms) term.weight /= sum;
  lse = top + std::log(sum);
}

double Softmax::noise() const {
  // Scores are float32, so the larger they are the fewer digits their differences have. Ties lose none.
  constexpr double kLargestUntied = 1000;
  return 3e-6 + 4 * epsilon(DType::float32) * (std::abs(top) < kLargestUntied ? std::abs(top) : 0);
}

std::vector<PackedPart> unpack(const Inputs& inputs, const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                               const VarlenOptions& options) {
  std::vector<PackedPart> parts;
  const int64_t sequences = cu_seqlens_q.shape[0] - 1;
  for (int64_t b = -1; b <= sequences; ++b) {
    PackedPart part{{.options = {static_cast<const CommonOptions&>(options)}, .sequence = b}};
    part.options.dropout_p = options.dropout_p;
    part.options.seed = options.seed;
    part.first_q = b < 0 ? 0 : load_index(cu_seqlens_q, b);
    part.end_q = b == sequences ? inputs.q.shape[0] : load_index(cu_seqlens_q, b + 1);
    if (b >= 0 && b < sequences) {
      part.first_k = load_index(cu_seqlens_k, b);
      part.end_k = load_index(cu_seqlens_k, b + 1);
      if (auto& slopes = part.options.alibi_slopes; slopes && slopes->rank == 2) slopes = slice(*slopes, 0, b, b + 1);
    }
    part.inputs = {part.queries(inputs.q), part.keys(inputs.k), part.keys(inputs.v)};
    if (auto& lists = part.options.indices) lists = part.queries(*lists);
    parts.push_back(part);
  }
  return parts;
}

Head::Head(const DenseCall& call, int64_t batch, int64_t head, std::span<const CapturedGradient> captured)
    : call(call),
      kv_head(head / (call.inputs.q.shape[2] / call.inputs.k.shape[2])),
      functions(lower_functions(call, captured)) {
  for (int64_t j = 0; j < call.inputs.k.shape[1]; ++j) {
    keys.push_back(load_row(call.inputs.k, {batch, j, kv_head}));
    values.push_back(load_row(call.inputs.v, {batch, j, kv_head}));
  }
}

Softmax Head::softmax(const Row& row) const {
  const AttentionOptions& options = call.options;
  const Vector query = load_row(call.inputs.q, row);
  const int64_t own_key = position(call, row);
  const double scale = options.scale.value_or(1 / std::sqrt(query.size()));
  const std::vector<bool> chosen = chosen_keys(options, row, kv_head, std::ssize(keys));
  std::vector<Term> terms;
  terms.reserve(keys.size() + 1);
  for (int64_t j = 0; j < std::ssize(keys); ++j) {
    if (!chosen[j] || !in_reach(options, row, j, j - own_key)) continue;
    double score = scale * std::inner_product(query.begin(), query.end(), keys[j].begin(), 0.0), slope = scale;
    if (options.softcap) {
      const double squashed = std::tanh(score / *options.softcap);
      score = *options.softcap * squashed;
      slope *= 1 - squashed * squashed;
    }
    score = with_bias(score, options, row, j, j - own_key);
    const variant::Position at{static_cast<float>(score), call.sequence + row.batch, row.head, row.query, j};
    if (functions.mask && interpret(functions, functions.mask, at)[0].integer == 0) continue;
    if (functions.score && score != -HUGE_VAL) score = interpret(functions, functions.score, at)[0].real;
    terms.push_back({score, &values[j], j, slope, dropout_factor(call, row, j), at});
  }
  if (options.sinks) terms.push_back({load(*options.sinks, {row.head}), nullptr});
  return Softmax(std::move(terms));
}

Parts::Parts(std::span<const TensorView> outs, std::span<const TensorView> lses, const Row& row) : values(outs.size()) {
  std::vector<Term> terms;
  for (int64_t part = 0; part < std::ssize(outs); ++part) {
    values[part] = load_row(outs[part], row);
    terms.push_back({load(lses[part], {row.batch, row.head, row.query}), &values[part], part});
  }
  softmax = Softmax(std::move(terms));
}

}  // namespace foveal::test
