// The bindings of the cache and rotary operations.
#include <nanobind/stl/string_view.h>

#include <array>

#include "call.h"
#include "ops/paged_cache.h"

namespace foveal::python {
namespace {

/// Reads kv_cache_dtype, which is a word or a pair of words.
CacheOptions read_dtypes(const Arguments& arguments) {
  const nb::handle value = arguments["kv_cache_dtype"];
  if (!nb::isinstance<nb::tuple>(value) && !nb::isinstance<nb::list>(value)) {
    constexpr std::array kDTypes = {CacheDType::automatic, CacheDType::fp8_e4m3, CacheDType::fp8_e4m3,
                                    CacheDType::fp8_e5m2,  CacheDType::int8,     CacheDType::int4};
    return {kDTypes.at(arguments.choice("kv_cache_dtype", {"auto", "fp8", "fp8_e4m3", "fp8_e5m2", "int8", "int4"}))};
  }
  const auto member = [&](size_t index) {
    const nb::object word = nb::len(value) == 2 ? nb::object(value[index]) : nb::none();
    const std::string_view text = nb::isinstance<nb::str>(word) ? nb::cast<std::string_view>(word) : "";
    if (text != "int8" && text != "int4") {
      arguments.refuse("a pair for kv_cache_dtype must have 'int8' or 'int4' for the keys and for the values, but is ",
                       nb::repr(value).c_str());
    }
    return text == "int8" ? CacheDType::int8 : CacheDType::int4;
  };
  return {.kv_cache_dtype = member(0), .v_cache_dtype = member(1)};
}

CacheOptions read_format(Arguments& arguments, Device device) {
  const auto scale = [&](std::string_view name) -> CacheScale {
    if (const auto array = arguments.array_form(name, device)) return *array;
    return arguments.real(name).value_or(1);
  };
  CacheOptions options = read_dtypes(arguments);
  options.k_scale = scale("k_scale");
  options.v_scale = scale("v_scale");
  return options;
}

/// A number, or a pair of them for a pair of formats.
nb::object call_cache_row_bytes(nb::handle dim, nb::handle kv_cache_dtype) {
  nb::dict call;
  call["dim"] = dim;
  call["kv_cache_dtype"] = kv_cache_dtype;
  const Arguments arguments("cache_row_bytes", nb::none(), call);
  const std::optional<int64_t> columns = arguments.integer("dim");
  if (!columns) arguments.refuse("dim must be an integer, but is None");
  const CacheOptions options = read_dtypes(arguments);
  const int64_t keys = cache_row_bytes(*columns, options.kv_cache_dtype);
  if (!options.v_cache_dtype) return nb::int_(keys);
  return nb::make_tuple(keys, cache_row_bytes(*columns, *options.v_cache_dtype));
}

int64_t call_flash_dim_v(const nb::dict& call, int64_t elements, int64_t dim) {
  return flash_dim_v(read_dtypes(Arguments("paged_attention", nb::none(), call)), elements, dim);
}

CacheSlots read_slots(Arguments& arguments, Device device) {
  return {arguments.tensor("key_cache"), arguments.tensor("value_cache"), arguments.tensor("slot_mapping"),
          read_format(arguments, device)};
}

struct Rotation {
  explicit Rotation(Arguments& arguments) : tables{arguments.tensor("cos"), arguments.tensor("sin")} {
    options.positions = arguments.optional_tensor("positions");
    options.pairing = static_cast<Pairing>(arguments.choice("pairing", {"half", "interleaved", "half_head"}));
    weights = {arguments.optional_tensor("q_weight"), arguments.optional_tensor("k_weight")};
    options.eps = arguments.number("eps", options.eps);
    options.weight_offset = arguments.number("weight_offset", options.weight_offset);
  }

  RopeTables tables;
  QkWeights weights;
  NormOptions options;
};

QkViews read_pair(Arguments& arguments, nb::handle pair, std::string_view first, std::string_view second) {
  return {arguments.view(first, nb::object(pair[0])), arguments.view(second, nb::object(pair[1]))};
}

void write_cache(std::string_view operation, decltype(reshape_and_cache) write, nb::handle adapter,
                 const nb::dict& call) {
  Arguments arguments(operation, adapter, call);
  const TensorView key = arguments.tensor("key"), value = arguments.tensor("value");
  const CacheSlots cache = read_slots(arguments, key.device);
  const Context context = arguments.context(arguments["key"], key);
  run([&] { write(key, value, cache.key_cache, cache.value_cache, cache.slot_mapping, cache.options, context); });
}

void call_reshape_and_cache(nb::handle adapter, const nb::dict& call, const nb::tuple& /*results*/) {
  write_cache("reshape_and_cache", reshape_and_cache, adapter, call);
}

void call_reshape_and_cache_flash(nb::handle adapter, const nb::dict& call, const nb::tuple& /*results*/) {
  write_cache("reshape_and_cache_flash", reshape_and_cache_flash, adapter, call);
}

void call_copy_blocks(nb::handle adapter, const nb::dict& call, const nb::tuple& /*results*/) {
  Arguments arguments("copy_blocks", adapter, call);
  const std::vector<TensorView> keys = arguments.tensors("key_caches"), values = arguments.tensors("value_caches");
  const TensorView pairs = arguments.tensor("block_mapping");
  const Context context = keys.empty() ? Context{} : arguments.context(nb::object(arguments["key_caches"][0]), keys[0]);
  run([&] { copy_blocks(keys, values, pairs, context); });
}

void call_swap_blocks(nb::handle adapter, const nb::dict& call, const nb::tuple& /*results*/) {
  Arguments arguments("swap_blocks", adapter, call);
  const TensorView src = arguments.tensor("src"), dst = arguments.tensor("dst");
  const TensorView pairs = arguments.tensor("block_mapping");
  const Context context = src.device.type == DeviceType::cpu ? arguments.context(arguments["dst"], dst)
                                                             : arguments.context(arguments["src"], src);
  run([&] { swap_blocks(src, dst, pairs, context); });
}

/// `results` is (out, lse).
void call_paged_attention(nb::handle adapter, const nb::dict& call, const nb::tuple& results) {
  Arguments arguments("paged_attention", adapter, call);
  const TensorView q = arguments.tensor("q");
  const TensorView keys = arguments.tensor("key_cache"), values = arguments.tensor("value_cache");
  const TensorView table = arguments.tensor("block_table"), lengths = arguments.tensor("seq_lens");
  PagedOptions options;
  options.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q");
  options.max_seqlen_q = arguments.hint("max_seqlen_q");
  options.share_prefixes = arguments.flag("share_prefixes");
  static_cast<CacheOptions&>(options) = read_format(arguments, q.device);
  read_common(arguments, options);
  const AttentionOutputs outputs = {arguments.output("out", results[0]), arguments.optional_result("lse", results[1])};
  const Context context = arguments.context(arguments["q"], q);
  run([&] { paged_attention(q, keys, values, table, lengths, outputs, options, context); });
}

/// `results` has one array for each input.
void call_rope(nb::handle adapter, const nb::dict& call, const nb::tuple& results) {
  const auto operation = nb::cast<std::string_view>(call["operation"]);
  Arguments arguments(operation, adapter, call);
  const nb::object first = arguments["inputs"][0];
  if (operation == "rope") {
    const TensorView x = arguments.view("x", first), out = arguments.output("out", results[0]);
    const Rotation r(arguments);
    const Context context = arguments.context(first, x);
    return run([&] { rope(x, r.tables, out, r.options, context); });
  }
  const QkViews from = read_pair(arguments, arguments["inputs"], "q", "k");
  const QkViews to = {arguments.output("out[0]", results[0]), arguments.output("out[1]", results[1])};
  const Rotation r(arguments);
  const Context context = arguments.context(first, from.q);
  if (operation == "rope_qk") return run([&] { rope_qk(from, r.tables, to, r.options, context); });
  run([&] { qk_norm_rope(from, r.weights, r.tables, to, r.options, context); });
}

/// `results` has the gradients of the inputs, and then those of the weights that want one. Without a weight the inputs
/// are not read.
void call_rope_backward(nb::handle adapter, const nb::dict& call, const nb::tuple& results) {
  Arguments arguments("rope_backward", adapter, call);
  const Rotation r(arguments);
  const nb::handle upstream = arguments["upstream"];
  const nb::object first = upstream[0];
  if (nb::len(upstream) == 1) {
    const TensorView from = arguments.view("upstream", first), to = arguments.new_view("gradient", results[0]);
    const Context context = arguments.context(first, from);
    return run([&] { rope_backward(from, r.tables, to, r.options, context); });
  }
  const QkViews from = read_pair(arguments, upstream, "upstream.q", "upstream.k");
  NormGradients to = {{arguments.new_view("gradients.q", results[0]), arguments.new_view("gradients.k", results[1])}};
  if (arguments.flag("to_q_weight")) to.weights.q = arguments.new_view("gradients.q_weight", results[2]);
  if (arguments.flag("to_k_weight"))
    to.weights.k = arguments.new_view("gradients.k_weight", results[results.size() - 1]);
  const Context context = arguments.context(first, from.q);
  if (!r.weights.q && !r.weights.k)
    return run([&] { rope_qk_backward(from, r.tables, to.inputs, r.options, context); });
  const QkViews given = read_pair(arguments, arguments["inputs"], "q", "k");
  run([&] { qk_norm_rope_backward(given, r.weights, r.tables, from, to, r.options, context); });
}

/// `results` has the new q.
void call_rope_and_cache(nb::handle adapter, const nb::dict& call, const nb::tuple& results) {
  Arguments arguments("qk_norm_rope_and_cache", adapter, call);
  const QkViews from = {arguments.tensor("q"), arguments.tensor("k")};
  const TensorView v = arguments.tensor("v"), out = arguments.output("out", results[0]);
  const Rotation r(arguments);
  const CacheSlots cache = read_slots(arguments, from.q.device);
  const Context context = arguments.context(arguments["q"], from.q);
  run([&] { qk_norm_rope_and_cache(from, v, r.weights, r.tables, cache, out, r.options, context); });
}

}  // namespace

void bind_serving(nb::module_& module) {
  module.def("reshape_and_cache", call_reshape_and_cache);
  module.def("reshape_and_cache_flash", call_reshape_and_cache_flash);
  module.def("cache_row_bytes", call_cache_row_bytes, nb::arg().none(), nb::arg().none());
  module.def("flash_dim_v", call_flash_dim_v);
  module.def("copy_blocks", call_copy_blocks);
  module.def("swap_blocks", call_swap_blocks);
  module.def("paged_attention", call_paged_attention);
  module.def("rope", call_rope);
  module.def("rope_backward", call_rope_backward);
  module.def("qk_norm_rope_and_cache", call_rope_and_cache);
}

}  // namespace foveal::python
