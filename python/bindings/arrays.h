// Turning Python arrays into views.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "foveal/foveal.h"
#include "mps.h"
#include "workspace.h"

namespace foveal::python {

namespace nb = nanobind;

/// A Python value as an error shows it.
std::string quote(nb::handle value);

/// Reads the arrays of one call, and keeps alive what their views point at.
class Arrays {
 public:
  /// `adapter` is the module for the caller's kind of array; foveal/_arrays/adapter.py says what it offers.
  /// It is None for a call that takes no arrays.
  Arrays(std::string_view operation, nb::handle adapter);

  bool is_array(nb::handle value) const;
  /// One of the caller's arrays.
  TensorView view(std::string_view name, nb::handle value) { return read(name, value, /*is_new=*/false); }
  /// An array that the adapter has just allocated, which needs fewer checks.
  TensorView new_view(std::string_view name, nb::handle value) { return read(name, value, /*is_new=*/true); }

  /// For a value that Python is about to read as a number, which it would do without asking.
  void require_memory(std::string_view name, nb::handle value) const;

  /// The caller's stream and allocator for the device of `array`, whose view is `view`.
  Context context(nb::handle array, const TensorView& view) {
    return workspace_.context(array, view.device, is_torch_);
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... message) const {
    throw std::invalid_argument(concat(operation_, ": ", message...));
  }

 private:
  TensorView read(std::string_view name, nb::handle value, bool is_new);
  std::optional<nb::dlpack::dltensor> describe_ordinary(nb::handle value, bool is_new) const;
  nb::dlpack::dltensor describe_exported(std::string_view name, nb::handle exported);
  TensorView meta_view(std::string_view name, const nb::dict& facts);
  DType dtype(std::string_view name, nb::dlpack::dtype type) const;
  Device device(std::string_view name, nb::dlpack::device place) const;

  std::string_view operation_;
  nb::handle adapter_;
  nb::object array_type_;
  bool is_torch_;
  std::vector<nb::object> objects_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  Workspace workspace_;
  MpsTensors mps_;
};

}  // namespace foveal::python
