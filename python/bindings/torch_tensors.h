// What the bindings ask of torch tensors, through Python. In C++ these questions take half as long.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string>

#include "dlpack.h"

namespace foveal::python {

namespace nb = nanobind;

/// A Python string that lives as long as the process, for the name of an attribute that each call looks up.
nb::handle interned(const char* name);

/// DLPack cannot say that a tensor's elements are yet to be negated.
bool is_lazily_negated(nb::handle tensor);

/// The table through which an array type lends descriptions of its arrays, or null.
const ExchangeApi* exchange_api_of(nb::handle type);

/// Nothing for any other device, or for a tensor that DLPack cannot describe.
std::optional<nb::dlpack::dltensor> describe_on_cpu_or_cuda(nb::handle tensor);

/// What the tensor should have been, if its storage does not hold all its elements. torch lets a storage shrink
/// under its views, as FSDP has it do, and a subclass that wraps other tensors has a storage with no memory.
std::optional<std::string> missing_memory(nb::handle tensor);
std::optional<std::string> missing_memory(nb::handle tensor, const nb::dlpack::dltensor& view);

/// The quick half of that check: whether its storage has any memory at all.
bool has_storage(nb::handle tensor, const nb::dlpack::dltensor& view);

/// Whether it is a dense tensor on the CPU or CUDA, with all its memory. False means only that one must look closer.
bool is_readable(nb::handle tensor);

/// Whether `empty_like` makes the output: q has the last axis of v, and is contiguous, or with `transposed` would be so
/// with its heads and tokens swapped.
bool is_output_like(nb::handle q, nb::handle v, bool transposed);
bool is_output_like(const nb::dlpack::dltensor& q, const nb::dlpack::dltensor& v, bool transposed);

/// For the arguments of torch's attention: whether q is contiguous, or nothing unless the core takes them as they are.
/// The mask may be None.
std::optional<bool> usual_layout(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, bool enable_gqa);
std::optional<bool> usual_layout(const nb::dlpack::dltensor& q, const nb::dlpack::dltensor& k,
                                 const nb::dlpack::dltensor& v, const std::optional<nb::dlpack::dltensor>& mask,
                                 bool enable_gqa);

/// Gives (whether every tensor in the call is of one of `plain_types`, whether any of those requires a gradient).
nb::tuple classify_tensors(const nb::dict& call, nb::handle tensor_type, const nb::list& plain_types);

}  // namespace foveal::python
