// Puts small_sdpa.h in front of torch's SDPA, a function written in C, which stays the same object, with the same hash.
//
// CPython calls such a function through the pointer for the vectorcall protocol that the object holds. One that takes a
// tuple and a dict, as torch's do, leaves that pointer null.
#include <algorithm>
#include <array>
#include <exception>

#include "call.h"
#include "small_sdpa.h"
#include "torch_tensors.h"

namespace foveal::python {
namespace {

using Vectorcall = PyObject* (*)(PyObject*, PyObject* const*, size_t, PyObject*);

/// CPython's PyCFunctionObject, which the stable ABI does not declare.
struct BuiltinFunction {
  PyObject head;
  const PyMethodDef* definition;
  PyObject *self, *module, *weak_references;
  Vectorcall vectorcall;
};

/// What foveal/_patch/shortcut.py hands over.
struct Shortcut {
  nb::tuple conditions;
  nb::object patch_state, why_not;
};

// It is never freed, since another thread may be inside it. The GIL guards it.
const Shortcut* shortcut = nullptr;

/// Nothing if they do not fit the signature, which torch will say in its own words.
std::optional<SdpaArguments> parse(PyObject* const* values, Py_ssize_t count, PyObject* names) {
  using Field = nb::handle SdpaArguments::*;
  constexpr Py_ssize_t kMostPositional = 6;
  constexpr std::array<Field, 8> kFields = {&SdpaArguments::query, &SdpaArguments::key,       &SdpaArguments::value,
                                            &SdpaArguments::mask,  &SdpaArguments::dropout_p, &SdpaArguments::is_causal,
                                            &SdpaArguments::scale, &SdpaArguments::enable_gqa};
  static const std::array keywords = {interned("query"),     interned("key"),       interned("value"),
                                      interned("attn_mask"), interned("dropout_p"), interned("is_causal"),
                                      interned("scale"),     interned("enable_gqa")};
  static const nb::handle zero = PyLong_FromLong(0);
  if (count > kMostPositional) return std::nullopt;
  SdpaArguments given = {Py_None, Py_None, Py_None, Py_None, zero, Py_False, Py_None, Py_False};
  for (Py_ssize_t i = 0; i < count; ++i) given.*kFields[i] = values[i];
  const Py_ssize_t named = names != nullptr ? PyTuple_Size(names) : 0;
  for (Py_ssize_t i = 0; i < named; ++i) {
    const nb::handle name = PyTuple_GetItem(names, i);
    const auto found = std::find_if(keywords.begin() + count, keywords.end(), [&](nb::handle x) { return x.is(name); });
    if (found == keywords.end()) return std::nullopt;
    given.*kFields[found - keywords.begin()] = values[count + i];
  }
  return given;
}

/// As `patch_state.active()`.
nb::tuple active_patches() {
  static const nb::handle thread = interned("thread"), own = interned("patches"), shared = interned("in_process");
  nb::object patches = nb::getattr(nb::getattr(shortcut->patch_state, thread), own);
  if (patches.is_none()) patches = nb::getattr(shortcut->patch_state, shared);
  return nb::borrow<nb::tuple>(patches);
}

/// None leaves the call to the dispatcher, and so to foveal/_patch/kernels.py.
nb::object serve(const SdpaArguments& given) {
  static const nb::handle precision = interned("precision"), served = interned("served");
  const nb::tuple patches = active_patches();
  const size_t count = patches.size();
  if (count == 0 || !all_hold(shortcut->conditions)) return nb::none();
  nb::object out;
  try {
    out = small_sdpa(given, nb::getattr(patches[count - 1], precision), /*measures_storage=*/false);
  } catch (const std::runtime_error&) {
    // The GPU may be too old, which is slower to ask first.
    if (shortcut->why_not(given.query, given.key, given.value).is_none()) throw;
    return nb::none();
  }
  if (out.is_none()) return out;
  for (const nb::handle patch : patches) nb::setattr(patch, served, nb::getattr(patch, served) + nb::int_(1));
  return out;
}

/// Makes the C++ exception that is being handled Python's error, as nanobind does for the functions that it calls.
void set_python_error() {
  const nb::object rethrow = nb::cpp_function([error = std::current_exception()] { std::rethrow_exception(error); });
  PyObject_CallNoArgs(rethrow.ptr());
}

PyObject* call_original(PyObject* function, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  const nb::object positional = nb::steal(PyTuple_New(count));
  const nb::object named = names != nullptr ? nb::steal(PyDict_New()) : nb::object();
  if (PyErr_Occurred() != nullptr) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SetItem(positional.ptr(), i, Py_NewRef(values[i]));
  for (Py_ssize_t i = 0; names != nullptr && i < PyTuple_Size(names); ++i) {
    if (PyDict_SetItem(named.ptr(), PyTuple_GetItem(names, i), values[count + i]) != 0) return nullptr;
  }
  const auto original =
      reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void (*)()>(PyCFunction_GetFunction(function)));
  return original(PyCFunction_GetSelf(function), positional.ptr(), named.ptr());
}

PyObject* call_shortcut_first(PyObject* function, PyObject* const* values, size_t count_and_flag, PyObject* names) {
  const Py_ssize_t count = PyVectorcall_NARGS(count_and_flag);
  try {
    const std::optional<SdpaArguments> given = parse(values, count, names);
    if (nb::object out = given ? serve(*given) : nb::none(); !out.is_none()) return out.release().ptr();
  } catch (const std::exception&) {
    set_python_error();
    return nullptr;
  }
  return call_original(function, values, count, names);
}

/// Null unless it is such a function, laid out as declared above.
BuiltinFunction* as_builtin(nb::handle function) {
  if (!function.type().is(nb::handle(reinterpret_cast<PyObject*>(&PyCFunction_Type))) ||
      nb::cast<size_t>(function.type().attr("__basicsize__")) != sizeof(BuiltinFunction) ||
      PyCFunction_GetFlags(function.ptr()) != (METH_VARARGS | METH_KEYWORDS)) {
    return nullptr;
  }
  auto* builtin = reinterpret_cast<BuiltinFunction*>(function.ptr());
  const bool is_free = builtin->vectorcall == nullptr || builtin->vectorcall == call_shortcut_first;
  return is_free && builtin->self == PyCFunction_GetSelf(function.ptr()) ? builtin : nullptr;
}

/// Gives false, having changed nothing, if the function cannot be intercepted.
bool intercept_sdpa(nb::handle function, const nb::tuple& conditions, const nb::object& patch_state,
                    const nb::object& why_not) {
  BuiltinFunction* builtin = as_builtin(function);
  if (builtin == nullptr) return false;
  if (shortcut == nullptr) shortcut = new Shortcut{conditions, patch_state, why_not};
  builtin->vectorcall = call_shortcut_first;
  return true;
}

void restore_sdpa(nb::handle function) {
  if (BuiltinFunction* builtin = as_builtin(function)) builtin->vectorcall = nullptr;
}

}  // namespace

void bind_intercept(nb::module_& module) {
  module.def("intercept_sdpa", intercept_sdpa);
  module.def("restore_sdpa", restore_sdpa);
}

}  // namespace foveal::python
