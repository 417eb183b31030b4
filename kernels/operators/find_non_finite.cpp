#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/operators/built_in.hpp>

namespace troupe {

void add_find_non_finite(operator_registry& registry) {
  registry.add(
      {.schema = schema_builder{"find_non_finite", "Looks for an infinity or a NaN."}
                     .input("X", "Any array.")
                     .output("Out", "int64 [1]: the position of the first, or else the number of elements."),
       .infer = [](operands<array_spec>& specs) { specs.output("Out") = {element_type::int64, {1}}; },
       .kernels = {{"CPU",
                    [](operands<array_view>& views, device_backend&) {
                      const array_view& values = views.input("X");
                      views.output("Out").values<std::int64_t>()[0] =
                          cpu::find_non_finite(values.type(), values.data(), values.size());
                    }},
                   {"GPU", [](operands<array_view>& views, device_backend& device) {
                      gpu::find_non_finite(gpu::backend::of(device), views.input("X"), views.output("Out"));
                    }}}});
}

}  // namespace troupe
