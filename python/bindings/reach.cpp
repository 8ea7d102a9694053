#include "reach.h"

#include <bit>
#include <vector>

#include "torch_tensors.h"

namespace foveal::python {
namespace {

constexpr size_t kMostValues = 256;

/// The places of the fields of `_Rules` in repeats.py.
enum Rule : uint8_t { kTensorTypes, kPlainTypes, kFunctionType, kGlobalsRead, kBuiltins, kIsOperation };

bool has(const nb::tuple& types, nb::handle type) {
  for (const nb::handle each : types) {
    if (each.is(type)) return true;
  }
  return false;
}

class Collector {
 public:
  explicit Collector(const nb::tuple& rules) : rules_(rules) {
    constexpr size_t kUsualValues = 32;
    values_.reserve(kUsualValues);
    words_.reserve(3 * kUsualValues);
  }

  nb::object collect(const nb::tuple& values) {
    if (!add_all(values)) return nb::none();
    for (size_t next = 0; next < values_.size(); ++next) {  // NOLINT(modernize-loop-convert): the list grows
      if (values_.size() > kMostValues || !take(values_[next])) return nb::none();
    }
    objects_.append(nb::bytes(words_.data(), words_.size() * sizeof(int64_t)));
    return nb::make_tuple(nb::tuple(objects_), tensors_);
  }

 private:
  /// False for a value whose effect on a trace the key cannot stand for.
  bool take(nb::handle value) {
    const nb::handle type = value.type();
    note(type);
    if (value.is_none()) return true;
    if (PyLong_CheckExact(value.ptr())) {
      int overflow = 0;
      words_.push_back(PyLong_AsLongLongAndOverflow(value.ptr(), &overflow));
      return overflow == 0;
    }
    if (PyFloat_CheckExact(value.ptr())) {
      words_.push_back(std::bit_cast<int64_t>(PyFloat_AsDouble(value.ptr())));  // By value, 0.0 would equal -0.0.
      return true;
    }
    if (PyTuple_CheckExact(value.ptr())) return add_all(nb::borrow<nb::tuple>(value));
    if (type.is(rule(kFunctionType))) return take_function(value);
    if (has(tensor_types_, type)) {
      take_tensor(value);
      return true;
    }
    objects_.append(value);
    return has(plain_types_, type) || rule(kIsOperation)(value).ptr() == Py_True;
  }

  /// Its elements and sizes are arguments of the kernel. What matters is its kind, and which tensors are the same one.
  void take_tensor(nb::handle tensor) {
    static const nb::handle dtype = interned("dtype"), ndim = interned("ndim");
    int64_t place = 0;
    for (const nb::handle known : tensors_) {
      if (known.is(tensor)) break;
      ++place;
    }
    tensors_.append(tensor);
    words_.push_back(place);
    words_.push_back(nb::cast<int64_t>(nb::getattr(tensor, ndim)));
    note(nb::getattr(tensor, dtype));
  }

  bool take_function(nb::handle function) {
    static const nb::handle code_name = interned("__code__"), attributes = interned("__dict__"),
                            defaults = interned("__defaults__"), keyword_defaults = interned("__kwdefaults__");
    const nb::object code = nb::getattr(function, code_name), names = rule(kGlobalsRead)(code);
    if (names.is_none() || nb::len(nb::getattr(function, attributes)) != 0) return false;
    objects_.append(code);
    values_.push_back(nb::getattr(function, defaults));
    const nb::object keywords = nb::getattr(function, keyword_defaults);
    values_.push_back(keywords.is_none() ? keywords : nb::tuple(nb::borrow<nb::dict>(keywords).items()));
    return add_globals(function, nb::borrow<nb::tuple>(names)) && add_cells(function);
  }

  bool add_globals(nb::handle function, const nb::tuple& names) {
    static const nb::handle globals_name = interned("__globals__");
    const nb::object globals = nb::getattr(function, globals_name);
    if (!PyDict_CheckExact(globals.ptr())) return false;
    for (const nb::handle name : names) {
      const nb::handle value = PyDict_GetItem(globals.ptr(), name.ptr());
      if (!value.is_valid() && PySequence_Contains(rule(kBuiltins).ptr(), name.ptr()) != 1) return false;
      values_.push_back(nb::borrow(value.is_valid() ? value : name));
    }
    return true;
  }

  bool add_cells(nb::handle function) {
    static const nb::handle closure = interned("__closure__"), contents = interned("cell_contents");
    const nb::object cells = nb::getattr(function, closure);
    if (cells.is_none()) return true;
    for (const nb::handle cell : nb::borrow<nb::tuple>(cells)) {
      values_.push_back(nb::getattr(cell, contents, cell));  // An empty cell stands for itself, and is refused.
    }
    return true;
  }

  bool add_all(const nb::tuple& values) {
    if (values.size() > kMostValues) return false;
    words_.push_back(static_cast<int64_t>(values.size()));
    for (const nb::handle value : values) values_.push_back(nb::borrow(value));
    return true;
  }

  nb::handle rule(Rule place) const { return rules_[static_cast<size_t>(place)]; }

  /// For a type or a dtype, which lasts as long as the process.
  void note(nb::handle lasting) { words_.push_back(reinterpret_cast<intptr_t>(lasting.ptr())); }

  const nb::tuple& rules_;
  nb::tuple tensor_types_ = nb::borrow<nb::tuple>(rule(kTensorTypes));
  nb::tuple plain_types_ = nb::borrow<nb::tuple>(rule(kPlainTypes));
  std::vector<nb::object> values_;
  // The key has two parts, since Python is slow to hash and compare many small objects.
  std::vector<int64_t> words_;
  nb::list objects_;
  nb::list tensors_;
};

}  // namespace

void bind_reach(nb::module_& module) {
  module.def("collect_reach",
             [](const nb::tuple& values, const nb::tuple& rules) { return Collector(rules).collect(values); });
}

}  // namespace foveal::python
