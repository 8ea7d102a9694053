#include "small_sdpa.h"

#include <cmath>

#include "base/numbers.h"
#include "call.h"
#include "ops/plain_attention.h"
#include "torch_tensors.h"

namespace foveal::python {
namespace {

using Described = nb::dlpack::dltensor;

/// Far below every limit of the operation, so that it refuses nothing that gets here.
constexpr int64_t kMostRows = int64_t{1} << 22;

/// What foveal/_dropins/small_sdpa.py hands over.
struct Torch {
  nb::object adapter, tensor_type;
  nb::tuple unobserved;
  nb::object is_grad_enabled, is_any_autocast_enabled, is_cast, empty_saved, record;
};

// It is never freed, since another thread may be using it. The GIL guards it.
const Torch* torch = nullptr;

void set_up(const nb::kwargs& parts) {
  torch = new Torch{parts["adapter"],
                    parts["adapter"].attr("Array"),
                    nb::cast<nb::tuple>(parts["unobserved"]),
                    parts["is_grad_enabled"],
                    parts["is_any_autocast_enabled"],
                    parts["is_cast"],
                    parts["empty_saved"],
                    parts["record"]};
}

/// A mask's or a value's.
std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  if (type == nb::dtype<float>()) return DType::float32;
  if (type == nb::dtype<bool>()) return DType::boolean;
  if (type.bits != 16) return std::nullopt;
  const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
  if (code == nb::dlpack::dtype_code::Bfloat) return DType::bfloat16;
  return code == nb::dlpack::dtype_code::Float ? std::optional(DType::float16) : std::nullopt;
}

TensorView view_of(const Described& tensor) {
  const auto rank = static_cast<size_t>(tensor.ndim);
  const bool on_cpu = tensor.device.device_type == nb::device::cpu::value;
  return {static_cast<char*>(tensor.data) + tensor.byte_offset,
          dtype_of(tensor.dtype).value_or(DType::uint8),
          {tensor.shape, rank},
          {tensor.strides, rank},
          on_cpu ? Device{} : Device{DeviceType::cuda, tensor.device.device_id}};
}

TensorView with_tokens_first(const Described& tensor) {
  TensorView view = view_of(tensor);
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

bool is_small(const TensorView& view) {
  const auto fits = [](int64_t size) { return size > 0 && size < kMostRows; };
  return fits(view.shape[0]) && fits(view.shape[1]) && fits(view.shape[2]) && fits(view.shape[0] * view.shape[1]) &&
         fits(view.shape[0] * view.shape[1] * view.shape[2]);
}

bool is_true(nb::handle value) { return value.ptr() == Py_True; }

bool has_usual_options(const SdpaArguments& given) {
  PyObject *const chance = given.dropout_p.ptr(), *const scale = given.scale.ptr();
  return (PyFloat_CheckExact(chance) != 0 || PyLong_CheckExact(chance) != 0) && PyObject_Not(chance) == 1 &&
         (scale == Py_None || (PyFloat_CheckExact(scale) != 0 && std::isfinite(nb::cast<float>(given.scale)))) &&
         nb::isinstance<nb::bool_>(given.is_causal) && nb::isinstance<nb::bool_>(given.enable_gqa);
}

/// The caller has checked the name.
Precision precision_named(nb::handle name) {
  const auto is = [&](const char* text) { return PyUnicode_CompareWithASCIIString(name.ptr(), text) == 0; };
  static const nb::handle full = interned("full");
  if (name.is(full)) return Precision::full;
  return is("half") ? Precision::half : is("8bit") ? Precision::eight_bit : Precision::full;
}

bool requires_gradient(nb::handle tensor) {
  static const nb::handle name = interned("requires_grad");
  return !tensor.is_none() && is_true(nb::getattr(tensor, name));
}

/// Whether the core takes the tensors' dtypes, devices and sizes.
bool suits_core(const PlainCall& call, bool autocast) {
  const auto is_like_q = [&](const TensorView& view) {
    return view.dtype == call.q.dtype && view.device == call.q.device;
  };
  if (!is_floating(call.q.dtype) || !is_like_q(call.k) || !is_like_q(call.v)) return false;
  if (const auto& mask = call.mask; mask && !is_like_q(*mask)) {
    const bool stays = mask->dtype == DType::boolean || (mask->dtype == DType::float32 && !autocast);
    if (!stays || mask->device != call.q.device) return false;
  }
  return is_small(call.q) && is_small(call.k);
}

nb::object allocate(nb::handle adapter, const SdpaArguments& given, bool like_query, bool contiguous) {
  static const nb::handle like = interned("empty_like"), plain = interned("empty_output"),
                          transposed = interned("empty_transposed_output");
  if (like_query) return nb::getattr(adapter, like)(given.query);
  return nb::getattr(adapter, contiguous ? plain : transposed)(given.query, given.value);
}

Described describe_new(nb::handle tensor) {
  const auto described = describe_on_cpu_or_cuda(tensor);
  if (!described) throw std::runtime_error("attention: torch allocated a result that DLPack cannot describe");
  return *described;
}

}  // namespace

bool all_hold(const nb::tuple& conditions) {
  for (const nb::handle condition : conditions) {
    const auto pair = nb::borrow<nb::tuple>(condition);
    const nb::object value = pair[0]();
    if (!value.is(pair[1]) && !value.equal(pair[1])) return false;
  }
  return true;
}

nb::object small_sdpa(const SdpaArguments& given, nb::handle precision, bool measures_storage) {
  if (torch == nullptr || !has_usual_options(given) || !all_hold(torch->unobserved)) return nb::none();
  const auto read = [&](nb::handle tensor) -> std::optional<Described> {
    const auto described = tensor.type().is(torch->tensor_type) ? describe_on_cpu_or_cuda(tensor) : std::nullopt;
    if (!described || is_lazily_negated(tensor)) return std::nullopt;
    const bool has_memory = measures_storage ? !missing_memory(tensor, *described) : has_storage(tensor, *described);
    return has_memory ? described : std::nullopt;
  };
  const auto q = read(given.query), k = read(given.key), v = read(given.value), mask = read(given.mask);
  if (!q || !k || !v || !(mask || given.mask.is_none())) return nb::none();
  const std::optional<bool> contiguous = usual_layout(*q, *k, *v, mask, is_true(given.enable_gqa));
  if (!contiguous) return nb::none();

  PlainCall call = {.q = with_tokens_first(*q),
                    .k = with_tokens_first(*k),
                    .v = with_tokens_first(*v),
                    .causal = is_true(given.is_causal),
                    .precision = precision_named(precision)};
  if (mask) call.mask = view_of(*mask);
  if (!given.scale.is_none()) call.scale = PyFloat_AsDouble(given.scale.ptr());
  const bool autocast = is_true(torch->is_any_autocast_enabled());
  if (!suits_core(call, autocast) || (autocast && is_true(torch->is_cast(given.query)))) return nb::none();
  bool records = false;
  if (is_true(torch->is_grad_enabled())) {
    records = requires_gradient(given.query) || requires_gradient(given.key) || requires_gradient(given.value);
    if (requires_gradient(given.mask) || (records && call.precision == Precision::eight_bit)) return nb::none();
  }

  nb::object out = allocate(torch->adapter, given, is_output_like(*q, *v, !*contiguous), *contiguous);
  call.out = with_tokens_first(describe_new(out));
  const nb::object saved = records ? torch->empty_saved(given.query) : nb::object();
  if (records) call.saved = view_of(describe_new(saved));
  Workspace workspace(torch->adapter);
  const Context context = workspace.context(given.query, call.q.device, /*is_torch=*/true);
  run([&] { plain_attention(call, context); });
  if (!records) return out;
  const auto rest = nb::make_tuple(given.mask, out, saved, given.is_causal, given.scale, precision);
  return torch->record(given.query, given.key, given.value, rest);
}

void bind_small_sdpa(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto call = [](nb::handle query, nb::handle key, nb::handle value, nb::handle mask, nb::handle dropout_p,
                       nb::handle is_causal, nb::handle scale, nb::handle enable_gqa) {
    static const nb::handle full = interned("full");
    return small_sdpa({query, key, value, mask, dropout_p, is_causal, scale, enable_gqa}, full,
                      /*measures_storage=*/true);
  };
  module.def("small_sdpa", call, any, any, any, any, any, any, any, any);
  module.def("set_up_small_sdpa", set_up);
}

}  // namespace foveal::python
