// harness._cuda_compiler: plans and compiles the CUDA kernels without a GPU. A wheel does not have it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/key_lists.h"
#include "backends/cuda/common/rotation.h"
#include "backends/cuda/common/score_tables.h"
#include "backends/cuda/driver/nvrtc.h"
#include "backends/cuda/families.h"
#include "backends/cuda/gather.h"
#include "backends/cuda/sharing.h"
#include "problem/layout.h"

namespace foveal {
namespace {

namespace nb = nanobind;

DType dtype_named(const std::string& name) {
  for (const DType dtype :
       {DType::float32, DType::float16, DType::bfloat16, DType::boolean, DType::float8_e4m3, DType::float8_e5m2}) {
    if (name == name_of(dtype)) return dtype;
  }
  throw std::invalid_argument("there is no dtype " + name);
}

/// The arrays of a problem that is only planned are never read.
AttentionProblem make_problem(const nb::dict& fields) {
  const auto number = [&](const char* name) { return nb::cast<int64_t>(fields[name]); };
  const auto dtype = [&](const char* name) { return dtype_named(nb::cast<std::string>(fields[name])); };
  alignas(16) static char memory[32];
  char* start = memory + number("misalignment");
  AttentionProblem p{.dtype = dtype("dtype"),
                     .batch = number("batch"),
                     .seq_q = number("seq_q"),
                     .seq_k = number("seq_k"),
                     .heads = number("heads"),
                     .kv_heads = number(fields.contains("kv_heads") ? "kv_heads" : "heads"),
                     .dim = number("dim"),
                     .dim_v = number("dim_v")};
  p.q = p.k = contiguous(start, p.dtype, p.batch, p.seq_k, p.heads, p.dim);
  p.v = contiguous(start + 16, p.dtype, p.batch, p.seq_k, p.heads, p.dim_v);
  if (fields.contains("values_in_keys")) p.v = p.k;
  p.out = contiguous(memory, dtype("out_dtype"), p.batch, p.seq_q, p.heads, p.dim_v);
  if (!fields["mask"].is_none()) p.mask = contiguous(memory, dtype("mask"), 1, p.seq_q, 1, p.seq_k);
  if (number("window") != 0) p.window_left = number("window");
  if (number("causal") != 0) p.window_right = 0;
  if (number("dropout") != 0) p.dropout.threshold = 1;
  if (fields.contains("score_tables")) p.score_tables = {memory};
  if (fields.contains("index_block"))
    p.chosen = {{.data = memory, .dtype = DType::int32, .column_stride = 1}, 512, number("index_block")};
  CommonOptions options;
  if (number("alibi") != 0) options.alibi_slopes = TensorView(memory, DType::float32, {p.heads});
  if (number("softcap") != 0) options.softcap = number("softcap");
  p.presets = variant::make_presets("test", options, p.scale, p.mask && p.mask.dtype != DType::boolean);
  return p;
}

/// `cache` is (dtype or integer format, page, whether the layout is the split one).
void add_paging(AttentionProblem& p, const nb::tuple& cache) {
  const auto name = nb::cast<std::string>(cache[0]);
  const DType stored = name.starts_with("int") ? DType::uint8 : dtype_named(name);
  const auto page = nb::cast<int64_t>(cache[1]);
  p.k.dtype = p.v.dtype = stored;
  Paging& paging = p.paging.emplace(Paging{.blocks = 1, .page = page, .k = {.group = p.dim}, .v = {.group = p.dim_v}});
  if (p.seq_q <= cuda::kFewQueries) p.most_queries = cuda::kFewQueries;
  if (stored == DType::uint8) {
    const Format format = name == "int8" ? Format::int8 : Format::int4;
    paging.k.integers = paging.v.integers = format;
    p.k.head_stride = row_bytes(format, p.dim);
    p.v.head_stride = row_bytes(format, p.dim_v);
  }
  if (!nb::cast<bool>(cache[2])) return;
  const int64_t x = 16 / size_of(stored);
  p.k.row_stride = x;
  paging.k = {.group = x, .group_stride = page * x};
  p.v.row_stride = 1;
  p.v.column_stride = page;
}

/// The field "functions", if it is there, has any of the words below.
std::optional<variant::Variant> make_functions(const nb::dict& fields, const AttentionProblem& p, bool backward) {
  if (!fields.contains("functions")) return std::nullopt;
  const auto has = [&](const char* word) {
    return nb::cast<std::string>(fields["functions"]).find(word) != std::string::npos;
  };
  using namespace expression;
  static int64_t memory[2];
  const TensorView ids(memory, DType::int64, {p.seq_k}), table(memory + 1, DType::float32, {100, p.heads});
  std::optional<Expression> score_mod, mask_mod;
  if (has("documents")) mask_mod = query() >= key() && read(ids, {query()}) == read(ids, {key()});
  if (has("neighbourhood")) {
    mask_mod = apply("abs", {floor_divide(query(), 90) - floor_divide(key(), 90)}) <= 5 &&
               apply("abs", {query() % 90 - key() % 90}) <= 5;
  }
  if (has("distance")) score_mod = score() + (key() - query()) * 0.1;
  if (has("cap")) score_mod = apply("tanh", {score() / 20}) * 20;
  if (has("table")) score_mod = score() * read(table, {0, head()}) + read(table, {query() - key(), head()});
  if (has("buckets")) score_mod = score() + read(table, {apply("long", {apply("log", {query() - key()})}), head()});
  std::vector<variant::WantedGradient> wanted;
  if (has("table") || has("buckets")) wanted.push_back({table, table});
  return variant::lower("attention", score_mod ? &*score_mod : nullptr, mask_mod ? &*mask_mod : nullptr,
                        {p.batch, p.heads, p.seq_q, p.seq_k},
                        backward ? std::optional(std::span<const variant::WantedGradient>(wanted)) : std::nullopt);
}

BackwardProblem make_backward_problem(const nb::dict& fields) {
  BackwardProblem p{make_problem(fields)};
  p.grad_q = p.grad_k = p.q;
  p.grad_out = p.grad_v = p.v;
  if (p.mask && is_floating(p.mask.dtype)) p.grad_mask = p.mask;
  p.deterministic = nb::cast<bool>(fields["deterministic"]);
  return p;
}

/// `device` is (architecture, SMs, the shared memory that a CTA may have).
runtime::Limits make_limits(const nb::tuple& device) {
  constexpr size_t kReserved = 1024;
  const auto memory = nb::cast<size_t>(device[2]);
  return {.group_memory = memory,
          .architecture = nb::cast<int>(device[0]),
          .processors = nb::cast<int>(device[1]),
          .processor_memory = memory + kReserved};
}

/// Gives the compiler's report and the binary.
nb::tuple compile(const runtime::Source& source, const runtime::Defines& defines, int architecture) {
  constexpr int kAnyDriver = 13000;
  const cuda::Nvrtc nvrtc(cuda::nvrtc_candidates(kAnyDriver));
  const cuda::Nvrtc::Result result = nvrtc.compile(source, defines, {architecture});
  return nb::make_tuple(result.report, nb::bytes(result.binary.data(), result.binary.size()));
}

void bind(nb::module_& module) {
  cuda::set_package_folders(nb::cast<std::vector<std::filesystem::path>>(nb::module_::import_("sys").attr("path")));
  module.def("attention", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    AttentionProblem problem = make_problem(fields);
    if (fields.contains("cache")) add_paging(problem, nb::cast<nb::tuple>(fields["cache"]));
    const auto functions = make_functions(fields, problem, /*backward=*/false);
    if (functions) problem.variant = &*functions;
    cuda::Plan plan = cuda::plan_attention(problem, limits, {family, forced_tiles()});
    if (fields.contains("rotates")) cuda::rotate_in_kernel(problem, plan);
    return nb::make_tuple(cuda::describe(problem, plan), compile(*plan.source, plan.defines, limits.architecture));
  });
  module.def("combine", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    return compile(cuda::embedded_source("backends/cuda/hopper/kernels/combine.cu"),
                   cuda::plan_attention(make_problem(fields), limits, {family}).defines, limits.architecture);
  });
  module.def("sharing", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    AttentionProblem problem = make_problem(fields);
    add_paging(problem, nb::cast<nb::tuple>(fields["cache"]));
    problem.paging->share_prefixes = true;
    const auto functions = make_functions(fields, problem, /*backward=*/false);
    if (functions) problem.variant = &*functions;
    const auto plan = cuda::plan_sharing(problem, cuda::plan_attention(problem, limits, {family}), limits, {family});
    if (!plan) throw std::invalid_argument("the problem shares nothing");
    return nb::make_tuple(compile(*plan->own.source, plan->own.defines, limits.architecture),
                          compile(*plan->shared.source, plan->shared.defines, limits.architecture));
  });
  module.def("gather", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    AttentionProblem problem = make_problem(fields);
    add_paging(problem, nb::cast<nb::tuple>(fields["cache"]));
    const auto functions = make_functions(fields, problem, /*backward=*/false);
    if (functions) problem.variant = &*functions;
    const auto plan = cuda::plan_gather(problem, cuda::plan_attention(problem, limits, {family}), limits, {family});
    if (!plan) throw std::invalid_argument("the problem gathers nothing");
    return nb::make_tuple(
        compile(cuda::embedded_source("backends/cuda/common/kernels/gather.cu"), plan->defines, limits.architecture),
        compile(*plan->attention.source, plan->attention.defines, limits.architecture));
  });
  module.def("eight_bit", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    AttentionProblem problem = make_problem(fields);
    if (fields.contains("cache")) {
      add_paging(problem, nb::cast<nb::tuple>(fields["cache"]));
      problem.paging->blocks = problem.batch * problem.seq_k;
      problem.cu_seqlens_q.data = problem.q.data;
    }
    const auto functions = make_functions(fields, problem, /*backward=*/false);
    if (functions) problem.variant = &*functions;
    const auto plan = cuda::plan_8bit(problem, {}, limits, {family});
    if (!plan) throw std::invalid_argument("the problem stays in 16 bits");
    const auto shared = [&](const std::string& file, const runtime::Defines& defines) {
      return compile(cuda::embedded_source("backends/cuda/common/kernels/eight_bit/" + file), defines,
                     limits.architecture);
    };
    nb::list kernels;
    kernels.append(compile(*plan->source, plan->defines, limits.architecture));
    kernels.append(shared("quantize.cu", plan->quantizing_defines));
    if (plan->device_decides) kernels.append(shared("place.cu", plan->defines));
    return kernels;
  });
  module.def("backward", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    BackwardProblem problem = make_backward_problem(fields);
    const auto functions = make_functions(fields, problem, /*backward=*/true);
    if (functions) problem.variant = &*functions;
    const cuda::BackwardPlan plan = cuda::plan_backward(problem, limits, family);
    nb::list passes;
    for (const auto& pass : {std::optional(plan.keys), plan.queries, plan.mask}) {
      if (pass) passes.append(compile(*pass->source, pass->defines, limits.architecture));
    }
    return nb::make_tuple(cuda::describe(problem, plan), passes);
  });
  module.def("block_masks", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    BackwardProblem problem = make_backward_problem(fields);
    const auto functions = make_functions(fields, problem, /*backward=*/true);
    if (functions) problem.variant = &*functions;
    const auto builder = [&](const cuda::Plan& plan, cuda::Reader reader) {
      return compile(cuda::embedded_source("backends/cuda/common/kernels/block_mask.cu"),
                     cuda::block_mask_defines(problem, plan, reader, plan.tile_rows), limits.architecture);
    };
    const cuda::Plan forward = cuda::plan_attention(problem, limits, {family});
    const cuda::Plan keys = cuda::plan_backward(problem, limits, family).keys;
    nb::list kernels;
    kernels.append(builder(forward, cuda::Reader::forward));
    kernels.append(builder(keys, cuda::Reader::pass_over_keys));
    if (problem.score_tables) {
      kernels.append(compile(cuda::embedded_source("backends/cuda/common/kernels/score_tables.cu"),
                             cuda::score_table_defines(*functions), limits.architecture));
    }
    if (forward.family->name != std::string_view("hopper")) return kernels;
    for (const auto& [file, plan] : {std::pair{"schedule.cu", &forward}, std::pair{"backward_masks.cu", &keys}}) {
      kernels.append(compile(cuda::embedded_source(std::string("backends/cuda/hopper/kernels/") + file), plan->defines,
                             limits.architecture));
    }
    return kernels;
  });
  module.def("key_lists", [](const nb::dict& fields, const nb::tuple& device, const std::string& family) {
    const runtime::Limits limits = make_limits(device);
    AttentionProblem problem = make_problem(fields);
    if (fields.contains("cache")) add_paging(problem, nb::cast<nb::tuple>(fields["cache"]));
    runtime::Defines defines = cuda::key_list_defines(problem, cuda::plan_attention(problem, limits, {family}));
    defines.add("ELEMENT", static_cast<int>(problem.dtype));
    const auto file = [&](const std::string& name) {
      return compile(cuda::embedded_source("backends/cuda/" + name), defines, limits.architecture);
    };
    return nb::make_tuple(file("common/kernels/chosen/lists.cu"), file("chosen/kernels/key_sums.cu"));
  });
  module.def("shared", [](const std::string& name, const nb::dict& macros, int architecture) {
    runtime::Defines defines;
    for (const auto& [macro, value] : macros) defines.add(nb::cast<std::string>(macro), nb::cast<int>(value));
    return compile(cuda::embedded_source(name + ".h"), defines, architecture);
  });
  module.def("helpers", [](int architecture) {
    runtime::Defines wide, narrow;
    wide.add("ELEMENT", static_cast<int>(DType::bfloat16))
        .add("OUTPUT", static_cast<int>(DType::float32))
        .add("WIDTH", 8);
    narrow.add("ELEMENT", static_cast<int>(DType::float16))
        .add("OUTPUT", static_cast<int>(DType::float16))
        .add("WIDTH", 1);
    const auto file = [&](const std::string& name, const runtime::Defines& defines) {
      return compile(cuda::embedded_source("backends/cuda/" + name), defines, architecture);
    };
    return nb::make_tuple(file("common/kernels/packed_tiles.cu", {}), file("common/kernels/round_to_half.cu", {}),
                          file("common/kernels/rotation.cu", narrow), file("common/kernels/merge.cu", wide),
                          file("common/kernels/merge.cu", narrow), file("common/kernels/backward/rows.cu", wide),
                          file("common/kernels/backward/sum_parts.cu", narrow),
                          file("common/kernels/backward/merge.cu", wide));
  });
}

}  // namespace
}  // namespace foveal

NB_MODULE(_cuda_compiler, module) { foveal::bind(module); }
