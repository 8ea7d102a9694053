// Collects all that score and mask functions can reach. foveal/_api/functions/repeats.py says what that is for.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void bind_reach(nanobind::module_& module);

}  // namespace foveal::python
