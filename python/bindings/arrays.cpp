#include "arrays.h"

#include <nanobind/stl/vector.h>

#include "torch_tensors.h"

namespace foveal::python {
namespace {

constexpr uint8_t kFloat8E4m3Code = 10, kFloat8E5m2Code = 12;

nb::object array_type(nb::handle adapter) {
  static const nb::handle name = interned("Array");
  return adapter.is_none() ? nb::none() : nb::getattr(adapter, name);
}

bool is_torch(nb::handle adapter) {
  static const nb::handle name = interned("IS_TORCH");
  return !adapter.is_none() && nb::getattr(adapter, name).ptr() == Py_True;
}

}  // namespace

std::string quote(nb::handle value) { return nb::repr(value).c_str(); }

Arrays::Arrays(std::string_view operation, nb::handle adapter)
    : operation_(operation),
      adapter_(adapter),
      array_type_(array_type(adapter)),
      is_torch_(is_torch(adapter)),
      workspace_(adapter) {}

bool Arrays::is_array(nb::handle value) const { return !value.is_none() && nb::isinstance(value, array_type_); }

void Arrays::require_memory(std::string_view name, nb::handle value) const {
  if (!is_torch_ || !is_array(value)) return;
  if (const auto fault = missing_memory(value)) refuse(name, " must be ", *fault);
}

/// The quick way, for a plain torch tensor on the CPU or CUDA that can be read as it is. Anything else, a fault
/// included, is left to the adapter.
std::optional<nb::dlpack::dltensor> Arrays::describe_ordinary(nb::handle value, bool is_new) const {
  if (!is_torch_ || !value.type().is(array_type_)) return std::nullopt;
  const auto tensor = describe_on_cpu_or_cuda(value);
  return tensor && (is_new || !(is_lazily_negated(value) || missing_memory(value, *tensor))) ? tensor : std::nullopt;
}

nb::dlpack::dltensor Arrays::describe_exported(std::string_view name, nb::handle exported) {
  if (nb::isinstance<nb::dict>(exported)) return mps_.add(nb::borrow<nb::dict>(exported));
  nb::dlpack::dltensor tensor;
  if (const ExchangeApi* api = is_torch_ ? exchange_api_of(exported.type()) : nullptr; api != nullptr) {
    if (api->describe(exported.ptr(), &tensor) != 0) {
      const nb::python_error error;
      const std::string reason = nb::str(error.value()).c_str();
      refuse(name, " must be a dense tensor in memory, but: ", reason.substr(0, reason.find('\n')));
    }
  } else {
    // A tuple holds elements as unsigned integers, and then their own code, for a library that cannot lend them
    // otherwise.
    const bool disguised = nb::isinstance<nb::tuple>(exported);
    nb::ndarray<nb::ro>& array = arrays_.emplace_back();
    if (!nb::try_cast(disguised ? nb::object(exported[0]) : nb::borrow(exported), array, /*convert=*/false)) {
      refuse(name, " has a dtype that foveal does not take: ", quote(nb::getattr(exported, "dtype", nb::none())));
    }
    tensor.data = const_cast<void*>(array.data());
    tensor.device = {array.device_type(), array.device_id()};
    tensor.ndim = static_cast<int32_t>(array.ndim());
    tensor.dtype = array.dtype();
    if (disguised) tensor.dtype.code = nb::cast<uint8_t>(exported[1]);
    tensor.shape = const_cast<int64_t*>(array.shape_ptr());
    tensor.strides = const_cast<int64_t*>(array.stride_ptr());
  }
  return tensor;
}

/// `facts` has a shape and a DLPack dtype. The view gets a made-up address, far from that of every other.
TensorView Arrays::meta_view(std::string_view name, const nb::dict& facts) {
  constexpr int kAddressBits = 48;
  const auto shape = nb::cast<std::vector<int64_t>>(facts["shape"]);
  if (shape.size() > TensorView::kMaxRank) refuse(name, " has too many axes: ", shape.size());
  const DType type = dtype(name, {nb::cast<uint8_t>(facts["code"]), nb::cast<uint8_t>(facts["bits"]), 1});
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(objects_.size() << kAddressBits), type, shape, {}, {DeviceType::meta}};
}

DType Arrays::dtype(std::string_view name, nb::dlpack::dtype type) const {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) { return type.code == static_cast<uint8_t>(code) && type.bits == bits; };
  if (is(Code::Float, 32)) return DType::float32;
  if (is(Code::Float, 16)) return DType::float16;
  if (is(Code::Bfloat, 16)) return DType::bfloat16;
  if (is(Code::Bool, 8)) return DType::boolean;
  if (is(Code::Int, 32)) return DType::int32;
  if (is(Code::Int, 64)) return DType::int64;
  if (is(Code::UInt, 8)) return DType::uint8;
  if (is(Code{kFloat8E4m3Code}, 8)) return DType::float8_e4m3;
  if (is(Code{kFloat8E5m2Code}, 8)) return DType::float8_e5m2;
  const char* kind = is(Code::Int, type.bits)       ? "int"
                     : is(Code::UInt, type.bits)    ? "uint"
                     : is(Code::Complex, type.bits) ? "complex"
                                                    : "float";
  refuse(name, " is ", kind, static_cast<int>(type.bits),
         ", but values must be float32, float16 or bfloat16, masks those or bool, caches those or float8_e4m3fn, "
         "float8_e5m2 or uint8, and indices int32 or int64");
}

Device Arrays::device(std::string_view name, nb::dlpack::device place) const {
  if (place.device_type == nb::device::cpu::value || place.device_type == nb::device::cuda_host::value) return {};
  if (place.device_type == nb::device::cuda::value) return {DeviceType::cuda, place.device_id};
  if (place.device_type == nb::device::metal::value) return {DeviceType::metal};
  refuse(name, " must be on the CPU, a CUDA device or MPS, but its DLPack device type is ", place.device_type);
}

TensorView Arrays::read(std::string_view name, nb::handle value, bool is_new) {
  nb::dlpack::dltensor tensor;
  if (const auto ordinary = describe_ordinary(value, is_new)) {
    tensor = *ordinary;
  } else {
    static const nb::handle method = interned("export");
    const nb::object& exported = objects_.emplace_back(nb::getattr(adapter_, method)(value));
    if (nb::isinstance<nb::str>(exported)) refuse(name, " must be ", nb::str(exported).c_str());
    if (nb::isinstance<nb::dict>(exported) && !is_torch_) return meta_view(name, nb::borrow<nb::dict>(exported));
    tensor = describe_exported(name, exported);
  }
  if (tensor.ndim > TensorView::kMaxRank) refuse(name, " has too many axes: ", tensor.ndim);
  const auto rank = static_cast<size_t>(tensor.ndim);
  return {static_cast<char*>(tensor.data) + tensor.byte_offset,
          dtype(name, tensor.dtype),
          {tensor.shape, rank},
          {tensor.strides, tensor.strides != nullptr ? rank : 0},
          device(name, tensor.device)};
}

}  // namespace foveal::python
