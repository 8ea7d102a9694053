// Reading a call's arguments by name, with errors that name them.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "arrays.h"

namespace foveal::python {

class Arguments : public Arrays {
 public:
  /// `call` has the arguments by name, and must outlive this object. One that it leaves out gets its default.
  Arguments(std::string_view operation, nb::handle adapter, const nb::dict& call);

  /// None for an argument that is left out.
  nb::handle operator[](std::string_view name) const { return find(name).value_or(nb::handle(Py_None)); }

  TensorView tensor(std::string_view name) { return view(name, (*this)[name]); }
  std::optional<TensorView> optional_tensor(std::string_view name);
  /// A list of them.
  std::vector<TensorView> tensors(std::string_view name);
  /// An option that is a number or an array gives nothing unless it is an array that a kernel on `device` should read.
  /// As in torch, a host array with no axes counts as a number on any other device.
  std::optional<TensorView> array_form(std::string_view name, Device device);

  bool flag(std::string_view name, bool otherwise = false) const;
  double number(std::string_view name, double otherwise) const;
  double to_number(std::string_view name, nb::handle value) const;
  /// These two give nothing for None. Integers saturate.
  std::optional<double> real(std::string_view name) const { return to_real(name, (*this)[name]); }
  std::optional<int64_t> integer(std::string_view name) const { return to_integer(name, (*this)[name]); }
  /// No plan reads a hint, and turning a device tensor into a number would wait for the GPU, so an array gives nothing
  /// too.
  std::optional<int64_t> hint(std::string_view name) const;
  /// Which of the allowed strings it is. The first is the default.
  size_t choice(std::string_view name, std::initializer_list<const char*> words) const;
  Window window() const;
  Seed seed(Device device);

  /// The view of a result that takes the caller's array if the call has `out`, and is newly allocated otherwise.
  TensorView output(std::string_view name, nb::handle result);
  /// A newly allocated result, or nothing for None.
  std::optional<TensorView> optional_result(std::string_view name, nb::handle result);

 private:
  struct Entry {
    std::string_view name;
    PyObject* value;
  };

  std::optional<nb::handle> find(std::string_view name) const;
  std::optional<double> to_real(std::string_view name, nb::handle value) const;
  std::optional<int64_t> to_integer(std::string_view name, nb::handle value) const;

  // A search of these few names is quicker than making a Python string to look up.
  static constexpr size_t kMostArguments = 48;
  std::array<Entry, kMostArguments> entries_;
  size_t count_ = 0;
};

}  // namespace foveal::python
