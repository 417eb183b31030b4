#pragma once

// Whether a card can be trusted with a job.

#include <troupe/kernels/gpu/driver.hpp>
#include <troupe/messages/error.hpp>

namespace troupe::gpu {

/// Fails if there are no kernels for the card. It makes no context.
result<void> check_age(const driver& card);

/// Also runs each family of kernels on a few awkward values, and fails with the name of the first whose bits
/// differ from the CPU's. Throws if a call of the driver fails, which says nothing about the card's
/// arithmetic.
result<void> check_card(const std::shared_ptr<driver>& card);

}  // namespace troupe::gpu
