// The stream, the threads and the scratch memory that a call gets from the caller's array library.
#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <vector>

#include "foveal/runtime.h"
#include "foveal/tensor.h"

namespace foveal::python {

namespace nb = nanobind;

/// It keeps one call's scratch memory alive.
class Workspace {
 public:
  explicit Workspace(nb::handle adapter) : adapter_(adapter) {}

  /// The caller's stream and allocator for the device of `array`.
  Context context(nb::handle array, Device device, bool is_torch);

 private:
  void* allocate(nb::handle like, size_t bytes);

  nb::handle adapter_;
  std::vector<nb::object> buffers_;
  std::span<char> spare_;  ///< What is left of the buffer that small requests share
};

}  // namespace foveal::python
