#include "torch_tensors.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "problem/problem.h"

namespace foveal::python {
namespace {

nb::object call_method(nb::handle object, nb::handle name) {
  const nb::object result = nb::steal(PyObject_CallMethodObjArgs(object.ptr(), name.ptr(), nullptr));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

using View = nb::dlpack::dltensor;

/// Nothing for a tensor that DLPack cannot describe, such as a sparse one.
std::optional<View> describe(nb::handle tensor) {
  const ExchangeApi* api = exchange_api_of(tensor.type());
  View view;
  if (api != nullptr && api->describe(tensor.ptr(), &view) == 0) return view;
  PyErr_Clear();
  return std::nullopt;
}

bool is_contiguous(const View& view) {
  int64_t step = 1;
  for (int axis = view.ndim - 1; axis >= 0; step *= view.shape[axis--]) {
    if (view.shape[axis] != 1 && view.strides[axis] != step) return false;
  }
  return true;
}

/// Whether it would be contiguous with the middle two of its four axes swapped.
bool is_transposed(const View& view) {
  if (view.ndim != 4) return false;
  const int64_t dim = view.shape[3], row = view.shape[1] * dim;
  return std::equal(view.strides, view.strides + 4, std::array<int64_t, 4>{view.shape[2] * row, dim, row, 1}.begin());
}

bool is_mask_for(const View& mask, const std::array<int64_t, 4>& scores) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(mask.dtype.code);
  const bool floating = code == Code::Bfloat || (code == Code::Float && mask.dtype.bits <= 32);
  return (floating || code == Code::Bool) && mask.ndim <= 4 &&
         std::equal(mask.shape, mask.shape + mask.ndim, scores.end() - mask.ndim,
                    [](int64_t size, int64_t full) { return size == 1 || size == full; });
}

/// In its storage.
int64_t bytes_before(nb::handle tensor, const View& view) {
  static const nb::handle name = interned("storage_offset");
  return nb::cast<int64_t>(call_method(tensor, name)) * (view.dtype.bits / 8);
}

/// The address of a view whose storage has no memory is just its offset.
bool lies_beyond(const View& view, int64_t offset) {
  return reinterpret_cast<intptr_t>(view.data) + static_cast<intptr_t>(view.byte_offset) > offset;
}

class Classifier {
 public:
  Classifier(nb::handle tensor_type, const nb::list& plain_types)
      : tensor_type_(tensor_type), plain_types_(plain_types) {}

  void take(nb::handle value) {
    if (value.is_none()) return;
    const nb::handle type = value.type();
    if (type.is(tensor_type_) || (is_tensor(type) && is_plain(type))) {
      static const nb::handle name = interned("requires_grad");
      requires_gradient_ = requires_gradient_ || nb::getattr(value, name).ptr() == Py_True;
    } else if (is_tensor(type)) {
      plain_ = false;
    }
  }

  nb::tuple result() const { return nb::make_tuple(plain_, requires_gradient_); }

 private:
  bool is_tensor(nb::handle type) const {
    return PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type.ptr()),
                            reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
  }

  bool is_plain(nb::handle type) const {
    for (const nb::handle plain : plain_types_) {
      if (type.is(plain)) return true;
    }
    return false;
  }

  nb::handle tensor_type_;
  const nb::list& plain_types_;
  bool plain_ = true, requires_gradient_ = false;
};

}  // namespace

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

bool is_lazily_negated(nb::handle tensor) {
  static const nb::handle name = interned("is_neg");
  return call_method(tensor, name).ptr() == Py_True;
}

const ExchangeApi* exchange_api_of(nb::handle type) {
  static const nb::handle name = interned(ExchangeApi::kAttribute);
  // The last type that had one, which is kept alive so that its address stays its own. The GIL guards them.
  static nb::handle last_type;
  static const ExchangeApi* last_api = nullptr;
  if (type.is(last_type)) return last_api;
  const nb::object capsule = nb::getattr(type, name, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), ExchangeApi::kCapsule) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), ExchangeApi::kCapsule));
  while (api != nullptr && api->major != ExchangeApi::kMajor) api = api->older;
  if (api == nullptr || api->describe == nullptr) return nullptr;
  last_api = api;
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return api;
}

std::optional<nb::dlpack::dltensor> describe_on_cpu_or_cuda(nb::handle tensor) {
  const auto view = describe(tensor);
  const int32_t device = view ? view->device.device_type : 0;
  return device == nb::device::cpu::value || device == nb::device::cuda::value ? view : std::nullopt;
}

bool is_readable(nb::handle tensor) {
  const auto view = describe_on_cpu_or_cuda(tensor);
  return view && !missing_memory(tensor, *view);
}

bool is_output_like(const View& q, const View& v, bool transposed) {
  return q.ndim > 0 && v.ndim > 0 && q.shape[q.ndim - 1] == v.shape[v.ndim - 1] &&
         (transposed ? is_transposed(q) : is_contiguous(q));
}

bool is_output_like(nb::handle q, nb::handle v, bool transposed) {
  if (!v.type().is(q.type())) return false;
  const auto rows = describe(q), values = describe(v);
  return rows && values && is_output_like(*rows, *values, transposed);
}

std::optional<bool> usual_layout(const View& q, const View& k, const View& v, const std::optional<View>& mask,
                                 bool enable_gqa) {
  if (q.ndim != 4 || k.ndim != 4 || v.ndim != 4) return std::nullopt;
  const int64_t batch = q.shape[0], heads = q.shape[1], kv_heads = k.shape[1];
  const auto is_dim = [](int64_t size) { return size >= 1 && size <= kMaxHeadDim; };
  const bool fits = k.shape[0] == batch && std::equal(k.shape, k.shape + 3, v.shape) && k.shape[3] == q.shape[3] &&
                    is_dim(k.shape[3]) && is_dim(v.shape[3]) &&
                    (heads == kv_heads || (enable_gqa && kv_heads != 0 && heads % kv_heads == 0));
  if (!fits || (mask && !is_mask_for(*mask, {batch, heads, q.shape[2], k.shape[2]}))) return std::nullopt;
  return is_contiguous(q);
}

std::optional<bool> usual_layout(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, bool enable_gqa) {
  const auto read = [&](nb::handle tensor) { return tensor.type().is(q.type()) ? describe(tensor) : std::nullopt; };
  const auto queries = read(q), keys = read(k), values = read(v), entries = read(mask);
  if (!queries || !keys || !values || !(entries || mask.is_none())) return std::nullopt;
  return usual_layout(*queries, *keys, *values, entries, enable_gqa);
}

bool has_storage(nb::handle tensor, const nb::dlpack::dltensor& view) {
  return lies_beyond(view, bytes_before(tensor, view));
}

std::optional<std::string> missing_memory(nb::handle tensor) {
  const auto view = describe(tensor);
  return view ? missing_memory(tensor, *view) : std::nullopt;  // Whoever reads any other will find what is wrong.
}

std::optional<std::string> missing_memory(nb::handle tensor, const nb::dlpack::dltensor& view) {
  static const nb::handle storage = interned("untyped_storage"), size = interned("nbytes");
  __extension__ __int128 elements = 1;  // torch has no negative strides.
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (view.shape[axis] == 0) return std::nullopt;
    elements += static_cast<decltype(elements)>(view.shape[axis] - 1) * view.strides[axis];
  }
  const int64_t element_size = view.dtype.bits / 8;
  const int64_t offset = bytes_before(tensor, view);
  const int64_t held =
      lies_beyond(view, offset) ? nb::cast<int64_t>(call_method(call_method(tensor, storage), size)) : 0;
  const auto needed = offset + elements * element_size;
  if (needed <= held) return std::nullopt;
  return concat("backed by memory, but reaches to byte ", static_cast<uint64_t>(needed), " of a storage that holds ",
                held);
}

nb::tuple classify_tensors(const nb::dict& call, nb::handle tensor_type, const nb::list& plain_types) {
  Classifier classifier(tensor_type, plain_types);
  for (const auto& [name, value] : call) {
    if (!nb::isinstance<nb::tuple>(value) && !nb::isinstance<nb::list>(value)) {
      classifier.take(value);
      continue;
    }
    for (const nb::handle item : value) classifier.take(item);
  }
  return classifier.result();
}

}  // namespace foveal::python
