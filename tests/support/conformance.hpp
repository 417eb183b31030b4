#pragma once

// One suite for every lane and topology, real or simulated.

#include <troupe/actors/collectives/algorithms/participants.hpp>
#include <troupe/actors/collectives/group.hpp>

#include <cstdint>
#include <span>

namespace troupe::test {

/// Thresholds at which a few hundred elements take many chunks.
inline constexpr collective_tuning tiny_chunks{
    .ride_bytes = 32, .local_chunk_bytes = 64, .remote_chunk_bytes = 128};

/// For the groups that the node joins from now on.
void set_tuning(node& home, const collective_tuning& tuning);

/// Every rank calls these alike. They compare with results that they work out element by element, and throw
/// at the first difference: Boost.Test is not thread-safe.
///
/// This one makes each call with each length, in ordinary, allocated and strided memory, or else in a GPU's.
void check_every_call(node& home, group& members, std::span<const std::int64_t> lengths, bool on_gpu = false);

/// This one tries each reduction on each type.
void check_every_reduction(node& home, group& members, std::int64_t length,
                           std::optional<int> gpu = std::nullopt);

}  // namespace troupe::test
