// Turning Python arguments into C++ ones, with errors that name them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "dlpack.h"
#include "foveal/foveal.h"
#include "mps.h"

namespace foveal::python {

namespace nb = nanobind;

/// Reads the arguments of one call, and keeps alive what their views point at.
class Arguments {
 public:
  /// `adapter` is the module for the caller's kind of array.
  Arguments(std::string_view operation, nb::handle adapter)
      : operation_(operation), adapter_(adapter), export_(adapter.attr("export")) {
    constexpr size_t kUsualObjects = 16;
    objects_.reserve(kUsualObjects);
  }

  TensorView tensor(std::string_view name, nb::handle value);
  std::optional<TensorView> optional_tensor(std::string_view name, nb::handle value);
  std::vector<TensorView> tensors(std::string_view name, nb::handle sequence);
  /// `results` is (out, lse, saved), and `upstream` is (grad_out, grad_lse).
  AttentionOutputs outputs(const nb::tuple& results);
  OutputGradients output_gradients(const nb::tuple& upstream);
  /// `gradients` has those of (q, k, v, mask, sinks).
  InputGradients input_gradients(const nb::tuple& gradients);
  bool is_array(nb::handle value) const;

  bool flag(std::string_view name, nb::handle value) const;
  /// These give nothing for None. Integers saturate.
  std::optional<int64_t> integer(std::string_view name, nb::handle value) const;
  std::optional<double> real(std::string_view name, nb::handle value) const;
  /// No plan reads a hint, and turning a device tensor into a number would wait for the GPU, so an array gives nothing
  /// too.
  std::optional<int64_t> hint(std::string_view name, nb::handle value) const;
  double number(std::string_view name, nb::handle value) const;
  /// Which of the allowed strings the value is.
  size_t choice(std::string_view name, nb::handle value, std::initializer_list<const char*> words) const;
  Window window(nb::handle value) const;
  Seed seed(nb::handle value);

  /// The caller's stream and allocator for the device of `array`, whose view is `view`.
  Context context(nb::handle array, const TensorView& view);

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... message) const {
    throw std::invalid_argument(concat(operation_, ": ", message...));
  }

  nb::dlpack::dltensor describe(std::string_view name, nb::handle exported);
  DType dtype(std::string_view name, nb::dlpack::dtype type) const;
  Device device(std::string_view name, nb::dlpack::device place) const;

  std::string_view operation_;
  nb::handle adapter_;
  // Looked up by name once a call, and not for each tensor.
  nb::object export_;
  nb::handle last_type_;
  const ExchangeApi* last_api_ = nullptr;
  std::vector<nb::object> objects_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  MpsTensors mps_;
};

}  // namespace foveal::python
