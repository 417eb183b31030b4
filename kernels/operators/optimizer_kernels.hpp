#pragma once

#include <troupe/kernels/arithmetic/update_rule.hpp>
#include <troupe/kernels/operation.hpp>

namespace troupe {

/// The kernel for arrays of `type`, with the step's constants worked out.
[[nodiscard]] series_kernel update_on_cpu(update_rule rule, const operation& op, element_type type);
[[nodiscard]] series_kernel update_on_gpu(update_rule rule, const operation& op, element_type type);

}  // namespace troupe
