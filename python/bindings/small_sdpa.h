// The whole of a small, ordinary call of torch's SDPA. Such a call's time is the host's, and in a model it runs on cold
// caches, so it costs in proportion to the code that it passes through.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

namespace nb = nanobind;

/// In the order of torch's signature.
struct SdpaArguments {
  nb::handle query, key, value, mask, dropout_p, is_causal, scale, enable_gqa;
};

/// Whether each pair of a function and a value has the function give that value.
bool all_hold(const nb::tuple& conditions);

/// Gives None for any other call, or a wrong one, having done nothing. `measures_storage` makes sure that no storage
/// has shrunk under its view. That is slow, and torch's SDPA does not do it.
nb::object small_sdpa(const SdpaArguments& given, nb::handle precision, bool measures_storage);

}  // namespace foveal::python
