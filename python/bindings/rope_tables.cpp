#include "rope_tables.h"

#include <nanobind/stl/string_view.h>

#include "arguments.h"

namespace foveal::python {
namespace {

/// `fields` has those of the scaling's struct that are given.
RopeScaling read_scaling(const Arguments& fields, std::string_view kind) {
  const auto given = [&](const char* name) { return fields.real(name); };
  const auto needed = [&](const char* name) { return fields.to_number(name, fields[name]); };
  const auto list = [&](const char* name) {
    std::vector<double> numbers;
    if (fields[name].is_none()) return numbers;
    for (const nb::handle each : fields[name]) numbers.push_back(fields.to_number(name, each));
    return numbers;
  };
  constexpr const char* kContext = "original_max_position_embeddings";
  if (kind == "linear") return LinearScaling{needed("factor")};
  if (kind == "dynamic") return DynamicScaling{needed("factor"), needed("max_position_embeddings")};
  if (kind == "proportional")
    return ProportionalScaling{given("partial_rotary_factor").value_or(1), given("factor").value_or(1)};
  if (kind == "llama3")
    return Llama3Scaling{needed("factor"), needed("low_freq_factor"), needed("high_freq_factor"), needed(kContext)};
  if (kind == "longrope") {
    const std::optional<double> attention_factor = given("attention_factor");
    return LongRopeScaling{list("short_factor"), list("long_factor"), needed(kContext),
                           attention_factor ? 1 : needed("factor"), attention_factor};
  }
  if (kind != "yarn") return {};
  const YarnScaling usual;
  return YarnScaling{needed("factor"),
                     needed(kContext),
                     given("beta_fast").value_or(usual.beta_fast),
                     given("beta_slow").value_or(usual.beta_slow),
                     given("attention_factor"),
                     given("mscale"),
                     given("mscale_all_dim"),
                     fields.flag("truncate", true)};
}

void call_rope_tables(nb::handle adapter, const nb::tuple& outputs, int64_t rotary_dim, std::string_view kind,
                      const nb::dict& fields) {
  Arguments arguments("rope_tables", adapter, fields);
  const RopeTables tables = {arguments.new_view("cos", outputs[0]), arguments.new_view("sin", outputs[1])};
  const double base = arguments.to_number("base", arguments["rope_theta"]);
  const RopeScaling scaling = read_scaling(arguments, kind);
  const nb::gil_scoped_release unlocked;
  rope_tables(tables, base, scaling, rotary_dim);
}

}  // namespace

void bind_rope_tables(nb::module_& module) { module.def("rope_tables", call_rope_tables); }

}  // namespace foveal::python
