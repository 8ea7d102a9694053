#include "foveal/attention.h"

#include <tuple>

#include "ops/attention_call.h"
#include "ops/route.h"
#include "problem/overlap.h"
#include "problem/sequence.h"

namespace foveal {
namespace {

/// `options` are the arguments of AttentionCall::take_options.
template <class... Options>
void attend(std::string_view operation, const TensorView& q, const TensorView& k, const TensorView& v,
            const AttentionOutputs& outputs, const Context& context, const Options&... options) {
  AttentionProblem problem;
  AttentionCall call(operation, q, problem);
  call.take_tensors(q, k, v, /*packed=*/sizeof...(options) > 1);
  call.take_outputs(q, outputs);
  Checker& check = call.check();
  check.written("out", outputs.out);
  if (outputs.lse) check.written("lse", *outputs.lse);
  if (outputs.saved) check.written("saved", *outputs.saved);
  check.read("q", q);
  check.read("k", k);
  check.read("v", v);
  call.take_options(options...);
  call.take_functions(std::get<sizeof...(options) - 1>(std::tie(options...)));

  const Route route(operation, problem.device, context);
  if (route.on_cpu()) check_indices(operation, problem);
  if (problem.has_indices()) problem.fault_tag = route.fault_tag();
  if (!is_empty(outputs.out)) route.attend(problem);
  route.finish();
}

}  // namespace

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const AttentionOutputs& outputs,
               const AttentionOptions& options, const Context& context) {
  attend("attention", q, k, v, outputs, context, options);
}

void attention_varlen(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& cu_seqlens_q,
                      const TensorView& cu_seqlens_k, const AttentionOutputs& outputs, const VarlenOptions& options,
                      const Context& context) {
  attend("attention_varlen", q, k, v, outputs, context, cu_seqlens_q, cu_seqlens_k, options);
}

}  // namespace foveal
