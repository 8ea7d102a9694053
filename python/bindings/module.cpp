// foveal._core: the C++ API with Python arguments. Its callers allocate the results.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backends/cpu/backend.h"
#include "backends/cuda/driver/nvrtc.h"
#include "base/log.h"
#include "call.h"
#include "compute.h"
#include "inspect.h"
#include "mps.h"
#include "problem/token_problem.h"
#include "reach.h"
#include "rope_tables.h"
#include "torch_tensors.h"

namespace foveal::python {
namespace {

std::vector<std::filesystem::path> module_folders() {
  std::vector<std::filesystem::path> folders;
  for (const nb::handle entry : nb::module_::import_("sys").attr("path")) {
    // The empty entry is the working folder, which is no place to load a library from.
    if (std::filesystem::path folder; nb::try_cast(entry, folder) && folder.is_absolute()) folders.push_back(folder);
  }
  return folders;
}

}  // namespace
}  // namespace foveal::python

NB_MODULE(_core, module) {
  namespace nb = nanobind;
  using namespace foveal;
  cuda::set_package_folders(python::module_folders());
  python::bind_attention(module);
  python::bind_small_sdpa(module);
  python::bind_intercept(module);
  module.def("classify_tensors", python::classify_tensors);
  module.def("missing_memory", [](nb::handle tensor) { return python::missing_memory(tensor); });
  module.def("is_readable", python::is_readable);
  const nb::arg some;
  const auto any = nb::arg().none();
  module.def("is_output_like", nb::overload_cast<nb::handle, nb::handle, bool>(python::is_output_like), some, any,
             some);
  module.def("usual_layout",
             nb::overload_cast<nb::handle, nb::handle, nb::handle, nb::handle, bool>(python::usual_layout), some, any,
             any, any, some);
  module.attr("MAX_AXIS") = kMaxCount;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("SAVED_PER_ROW") = kSavedPerRow;
  module.def("synchronize", synchronize, nb::call_guard<nb::gil_scoped_release>());
  module.def("set_num_threads", set_num_threads);
  module.def("get_num_threads", get_num_threads);
  python::bind_block_states(module);
  python::bind_reach(module);
  python::bind_serving(module);
  python::bind_rope_tables(module);
  python::bind_compute(module);
  python::bind_mps(module);
  python::bind_inspection(module);
  module.def("last_kernel", last_kernel);
  module.def("cpu_isas", cpu::supported_isas);
}
