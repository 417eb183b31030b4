#pragma once

#include <troupe/kernels/gpu/nccl.hpp>
#include <troupe/kernels/testing/fake_driver.hpp>

namespace troupe::gpu {

/// NCCL between the fake cards of one process, as unhelpful as its rules allow:
///
/// - A card runs one group at a time, in the order of their launch, over all its communicators. So orders
/// that
///   differ between cards hang, as does a send and a receive that had to be in one group.
/// - Each call takes effect only at the second poll.
/// - Nothing tells a rank that its peer is lost. Only its own abort ends its kernel.
///
/// A breach breaks the card's context: a call before the last has taken effect, or after an abort; sizes that
/// differ between a send and its receive; memory that is not the card's, or no longer; and a communicator
/// that is left behind.
[[nodiscard]] std::unique_ptr<nccl> make_fake_nccl(fake_driver& card, bool flips_a_bit,
                                                   std::function<void()> pause);

}  // namespace troupe::gpu
