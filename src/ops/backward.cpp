#include "foveal/backward.h"

#include "base/numbers.h"
#include "ops/attention_call.h"
#include "ops/route.h"
#include "problem/overlap.h"
#include "problem/sequence.h"

namespace foveal {
namespace {

class BackwardCall {
 public:
  BackwardCall(std::string_view operation, const TensorView& q, const InputGradients& gradients)
      : operation_(operation), call_(operation, q, problem_), gradients_(gradients) {}

  void take_tensors(const TensorView& q, const TensorView& k, const TensorView& v, bool packed) {
    call_.take_tensors(q, k, v, packed);
    problem_.grad_q = as_rows(gradient("q", gradients_.q, q.dtype, &q));
    problem_.grad_k = as_rows(gradient("k", gradients_.k, q.dtype, &k));
    problem_.grad_v = as_rows(gradient("v", gradients_.v, q.dtype, &v));
  }

  void take_small_gradients(const std::optional<TensorView>& mask, const std::optional<TensorView>& sinks) {
    for (const auto& [tensor, target, tag] : gradients_.captured) {
      gradient("captured", target, DType::float32, &tensor);
      check_.require(tensor.rank <= variant::kMaxTensorRank, "a captured tensor has too many axes: ", tensor);
      check_.floating("a captured tensor that has a gradient", tensor);
    }
    if (const auto& target = gradients_.mask) {
      check_.require(!mask || is_floating(mask->dtype), "gradients.mask needs a floating mask, but mask is ",
                     mask.value_or(*target).dtype);
      gradient("mask", *target, DType::float32, mask ? &*mask : nullptr);
      if (!is_empty(*target)) problem_.grad_mask = as_mask(*target);
    }
    if (const auto& target = gradients_.sinks) {
      problem_.grad_sinks = as_heads(gradient("sinks", *target, DType::float32, sinks ? &*sinks : nullptr));
    }
  }

  void take_results(const TensorView& q, const TensorView& k, const TensorView& v, const AttentionOutputs& forward,
                    const OutputGradients& upstream) {
    check_.read("q", q);
    check_.read("k", k);
    check_.read("v", v);
    check_.require(forward.saved.has_value(), "forward.saved is empty; the forward call must be given one to fill");
    call_.take_outputs(q, {.out = forward.out, .saved = forward.saved});
    check_.read("out", forward.out);
    check_.read("saved", forward.saved.value_or(forward.out));

    check_.rows("upstream.out", upstream.out, q, problem_.dim_v);
    check_.read("upstream.out", upstream.out);
    problem_.grad_out = as_rows(upstream.out);
    if (const auto& lse = upstream.lse) {
      check_.lse("upstream.lse", *lse, q);
      check_.read("upstream.lse", *lse);
      problem_.grad_lse = as_lse(*lse);
    }
  }

  template <class... Options>
  void take_options(const CommonOptions& common, const Options&... options) {
    check_.require(common.precision != Precision::eight_bit,
                   "precision must be full or half, since 8 bits are for inference, but is eight_bit");
    call_.take_options(options...);
    problem_.deterministic = common.deterministic;
    std::vector<variant::WantedGradient> wanted;
    wanted.reserve(gradients_.captured.size());
    for (const auto& [tensor, target, tag] : gradients_.captured) wanted.push_back({tensor, target, tag});
    call_.take_functions(common, wanted);
  }

  void run(const Context& context) {
    const Route route(operation_, problem_.device, context);
    if (route.on_cpu()) check_indices(operation_, problem_);
    if (problem_.has_indices()) problem_.fault_tag = route.fault_tag();
    for (const CapturedGradient& captured : gradients_.captured) route.clear(captured.gradient);
    if (is_empty(gradients_.q)) {
      route.clear(gradients_.k);
      route.clear(gradients_.v);
      if (gradients_.mask) route.clear(*gradients_.mask);
      if (gradients_.sinks) route.clear(*gradients_.sinks);
      return route.finish();
    }
    if (problem_.seq_k == 0) {
      // A mask that broadcasts along the keys has elements even so.
      if (gradients_.mask) route.clear(*gradients_.mask);
      problem_.grad_k = problem_.grad_v = problem_.grad_mask = {};
    }
    route.run(problem_, cpu::attention_backward, cuda::attention_backward, metal::attention_backward);
    route.finish();
  }

 private:
  TensorView gradient(std::string_view input, const TensorView& view, DType dtype, const TensorView* model) {
    const std::string name = std::string("gradients.").append(input);
    check_.require(model != nullptr, name, " is given, but the options have no ", input);
    check_.tensor(input, *model);
    check_.like(name, view, dtype, input, *model);
    check_.written(name, view);
    return view;
  }

  std::string_view operation_;
  BackwardProblem problem_;
  AttentionCall call_;
  Checker& check_ = call_.check();
  const InputGradients& gradients_;
};

}  // namespace

void attention_backward(const TensorView& q, const TensorView& k, const TensorView& v, const AttentionOutputs& forward,
                        const OutputGradients& upstream, const InputGradients& gradients,
                        const AttentionOptions& options, const Context& context) {
  BackwardCall call("attention_backward", q, gradients);
  call.take_tensors(q, k, v, /*packed=*/false);
  call.take_small_gradients(options.mask, options.sinks);
  call.take_results(q, k, v, forward, upstream);
  call.take_options(options, options);
  call.run(context);
}

void attention_varlen_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                               const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                               const AttentionOutputs& forward, const OutputGradients& upstream,
                               const InputGradients& gradients, const VarlenOptions& options, const Context& context) {
  BackwardCall call("attention_varlen_backward", q, gradients);
  call.take_tensors(q, k, v, /*packed=*/true);
  call.take_small_gradients(std::nullopt, options.sinks);
  call.take_results(q, k, v, forward, upstream);
  call.take_options(options, cu_seqlens_q, cu_seqlens_k, options);
  call.run(context);
}

}  // namespace foveal
