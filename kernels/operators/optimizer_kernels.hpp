#pragma once

#include <troupe/kernels/arithmetic/update_rule.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/operation.hpp>

#include <optional>

namespace troupe {

/// The kernel for arrays of `type`, with the step's constants worked out.
[[nodiscard]] series_kernel update_on_cpu(update_rule rule, const operation& op, element_type type);
[[nodiscard]] series_kernel update_on_gpu(update_rule rule, const operation& op, element_type type);

/// The same for `cpu::update_rows`.
[[nodiscard]] cpu::row_update update_of_rows(update_rule rule, const operation& op);

/// The arithmetic of the optimizer of that type, if it is built in.
[[nodiscard]] std::optional<update_rule> built_in_rule(std::string_view type);

}  // namespace troupe
