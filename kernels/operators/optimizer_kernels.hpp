#pragma once

#include <troupe/kernels/operation.hpp>
#include <troupe/kernels/update_rule.hpp>

namespace troupe {

void update_on_cpu(update_rule rule, operands<array_view>& views, device_backend& device);
void update_on_gpu(update_rule rule, operands<array_view>& views, device_backend& device);

}  // namespace troupe
