// Puts a Python function in front of one that is written in C, which stays the same object, with the same hash.
//
// CPython calls such a function through the pointer for the vectorcall protocol that the object holds. One that takes a
// tuple and a dict, as torch's do, leaves that pointer null.
#include "call.h"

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

// It is never freed, since another thread may be inside it. The GIL guards it.
PyObject* the_hook = nullptr;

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

PyObject* call_hook_first(PyObject* function, PyObject* const* values, size_t count_and_flag, PyObject* names) {
  PyObject* result = PyObject_Vectorcall(the_hook, values, count_and_flag, names);
  if (result == Py_None) {
    Py_DECREF(result);
  } else if (result == nullptr && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
    PyErr_Clear();  // The arguments do not fit the signature, which the function will say in its own words.
  } else {
    return result;
  }
  return call_original(function, values, PyVectorcall_NARGS(count_and_flag), names);
}

/// Null unless it is such a function, laid out as declared above.
BuiltinFunction* as_builtin(nb::handle function) {
  if (!function.type().is(nb::handle(reinterpret_cast<PyObject*>(&PyCFunction_Type))) ||
      nb::cast<size_t>(function.type().attr("__basicsize__")) != sizeof(BuiltinFunction) ||
      PyCFunction_GetFlags(function.ptr()) != (METH_VARARGS | METH_KEYWORDS)) {
    return nullptr;
  }
  auto* builtin = reinterpret_cast<BuiltinFunction*>(function.ptr());
  const bool is_free = builtin->vectorcall == nullptr || builtin->vectorcall == call_hook_first;
  return is_free && builtin->self == PyCFunction_GetSelf(function.ptr()) ? builtin : nullptr;
}

/// The hook gets each call first, and gives None to pass it on. A hook of None undoes this. There is one hook for the
/// process. Gives false, having changed nothing, if the function cannot have one.
bool intercept(nb::handle function, nb::handle hook) {
  BuiltinFunction* builtin = as_builtin(function);
  if (builtin == nullptr) return false;
  if (!hook.is_none() && hook.ptr() != the_hook) the_hook = hook.inc_ref().ptr();
  builtin->vectorcall = hook.is_none() ? nullptr : call_hook_first;
  return true;
}

}  // namespace

void bind_intercept(nb::module_& module) { module.def("intercept", intercept, nb::arg(), nb::arg().none()); }

}  // namespace foveal::python
