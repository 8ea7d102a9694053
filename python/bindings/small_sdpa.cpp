// The whole of a small, ordinary call of torch's SDPA that needs no gradient. Such a call's time is the host's, and in
// a model it runs on cold caches, so it costs in proportion to the code that it passes through.
#include <nanobind/stl/string_view.h>

#include <cmath>

#include "call.h"
#include "torch_tensors.h"

namespace foveal::python {
namespace {

/// Far below every limit of the operation, so that it refuses nothing that gets here.
constexpr int64_t kMostRows = int64_t{1} << 22;

/// A mask's or a value's.
std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  if (type == nb::dtype<float>()) return DType::float32;
  if (type == nb::dtype<bool>()) return DType::boolean;
  if (type.bits != 16) return std::nullopt;
  const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
  if (code == nb::dlpack::dtype_code::Bfloat) return DType::bfloat16;
  return code == nb::dlpack::dtype_code::Float ? std::optional(DType::float16) : std::nullopt;
}

std::optional<TensorView> view_of(const nb::dlpack::dltensor& tensor) {
  const auto dtype = dtype_of(tensor.dtype);
  if (!dtype) return std::nullopt;
  const auto rank = static_cast<size_t>(tensor.ndim);
  const bool on_cpu = tensor.device.device_type == nb::device::cpu::value;
  return TensorView(static_cast<char*>(tensor.data) + tensor.byte_offset, *dtype, {tensor.shape, rank},
                    {tensor.strides, rank}, on_cpu ? Device{} : Device{DeviceType::cuda, tensor.device.device_id});
}

TensorView with_tokens_first(TensorView view) {
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

bool is_small(const TensorView& view) {
  const auto fits = [](int64_t size) { return size > 0 && size < kMostRows; };
  return fits(view.shape[0]) && fits(view.shape[1]) && fits(view.shape[2]) && fits(view.shape[0] * view.shape[1]) &&
         fits(view.shape[0] * view.shape[1] * view.shape[2]);
}

bool is_zero(nb::handle number) {
  return (PyFloat_CheckExact(number.ptr()) != 0 || PyLong_CheckExact(number.ptr()) != 0) &&
         PyObject_Not(number.ptr()) == 1;
}

/// What the caller knows, besides SDPA's own arguments.
struct Setting {
  Precision precision;
  bool gradients_on;
  /// Whether to make sure that no storage has shrunk under its view. That is slow, and torch's SDPA does not.
  bool measures_storage;
};

/// foveal.patch() has checked the name.
Precision precision_named(std::string_view name) {
  return name == "half" ? Precision::half : name == "8bit" ? Precision::eight_bit : Precision::full;
}

std::optional<TensorView> read(nb::handle tensor, const Setting& setting) {
  static const nb::handle requires_grad = interned("requires_grad");
  if (setting.gradients_on && nb::getattr(tensor, requires_grad).ptr() == Py_True) return std::nullopt;
  const auto described = describe_on_cpu_or_cuda(tensor);
  if (!described || is_lazily_negated(tensor)) return std::nullopt;
  const bool has_memory =
      setting.measures_storage ? !missing_memory(tensor, *described) : has_storage(tensor, *described);
  return has_memory ? view_of(*described) : std::nullopt;
}

nb::object allocate(nb::handle adapter, nb::handle query, nb::handle value, bool contiguous) {
  static const nb::handle like = interned("empty_like"), plain = interned("empty_output"),
                          transposed = interned("empty_transposed_output");
  if (is_output_like(query, value, !contiguous)) return nb::getattr(adapter, like)(query);
  return nb::getattr(adapter, contiguous ? plain : transposed)(query, value);
}

/// Gives None for any other call, or a wrong one, having done nothing.
nb::object small_sdpa(nb::handle adapter, nb::handle query, nb::handle key, nb::handle value, nb::handle mask,
                      nb::handle dropout_p, nb::handle is_causal, nb::handle scale, nb::handle enable_gqa,
                      std::string_view precision, bool gradients_on, bool measures_storage) {
  const bool has_scale = PyFloat_CheckExact(scale.ptr()) != 0 && std::isfinite(nb::cast<float>(scale));
  if (!is_zero(dropout_p) || !(has_scale || scale.is_none()) || !nb::isinstance<nb::bool_>(is_causal) ||
      !nb::isinstance<nb::bool_>(enable_gqa)) {
    return nb::none();
  }
  const std::optional<bool> contiguous = usual_layout(query, key, value, mask, enable_gqa.ptr() == Py_True);
  if (!contiguous) return nb::none();
  const Setting setting = {precision_named(precision), gradients_on, measures_storage};
  const auto q = read(query, setting), k = read(key, setting), v = read(value, setting);
  if (!q || !k || !v || q->dtype == DType::boolean || !is_small(*q) || !is_small(*k)) return nb::none();
  if (k->dtype != q->dtype || v->dtype != q->dtype || k->device != q->device || v->device != q->device)
    return nb::none();

  AttentionOptions options;
  if (!mask.is_none()) {
    options.mask = read(mask, setting);
    if (!options.mask || options.mask->device != q->device) return nb::none();
    const DType dtype = options.mask->dtype;
    if (dtype != DType::boolean && dtype != DType::float32 && dtype != q->dtype) return nb::none();
  }
  options.causal = is_causal.ptr() == Py_True;
  options.align = Align::top_left;
  options.precision = setting.precision;
  if (has_scale) options.scale = nb::cast<double>(scale);

  Arrays arrays("attention", adapter);
  const nb::object out = allocate(adapter, query, value, *contiguous);
  const AttentionOutputs outputs = {.out = with_tokens_first(arrays.new_view("out", out))};
  const Context context = arrays.context(query, *q);
  run([&] {
    attention(with_tokens_first(*q), with_tokens_first(*k), with_tokens_first(*v), outputs, options, context);
  });
  return out;
}

}  // namespace

void bind_small_sdpa(nb::module_& module) {
  const nb::arg some;
  const auto any = nb::arg().none();
  module.def("small_sdpa", small_sdpa, some, some, any, any, any, any, any, any, any, some, some, some);
}

}  // namespace foveal::python
