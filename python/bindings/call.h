// What the bindings of all operations share. Each takes (adapter, call, results): the adapter for the caller's kind of
// array, the arguments by name, and the results that foveal/_operations has allocated.
#pragma once

#include "arguments.h"
#include "functions.h"

namespace foveal::python {

inline void read_common(Arguments& arguments, CommonOptions& options) {
  options.causal = arguments.flag("causal", options.causal);
  options.align = static_cast<Align>(arguments.choice("align", {"bottom_right", "top_left"}));
  options.scale = arguments.real("scale");
  options.window = arguments.window();
  options.softcap = arguments.real("softcap");
  options.alibi_slopes = arguments.optional_tensor("alibi_slopes");
  options.sinks = arguments.optional_tensor("sinks");
  options.precision = static_cast<Precision>(arguments.choice("precision", {"full", "half", "8bit"}));
  options.deterministic = arguments.flag("deterministic");
  options.indices = arguments.optional_tensor("indices");
  if (options.indices) options.index_block = arguments.integer("index_block").value_or(1);
  read_functions(arguments, options);
}

/// Runs an operation without the GIL.
template <class Operation>
void run(const Operation& operation) {
  const nb::gil_scoped_release unlocked;
  operation();
}

void bind_attention(nb::module_& module);
void bind_block_states(nb::module_& module);
void bind_intercept(nb::module_& module);
void bind_serving(nb::module_& module);
void bind_small_sdpa(nb::module_& module);

}  // namespace foveal::python
