#pragma once

#include <cstdint>

namespace troupe {

/// Folds `value` into `state` with the finaliser of SplitMix64. The order of samples and the first values of
/// rows come from it, so stored checkpoints depend on it.
[[nodiscard]] constexpr std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  std::uint64_t bits = state + ((value + 1) * 0x9E37'79B9'7F4A'7C15U);
  bits = (bits ^ (bits >> 30U)) * 0xBF58'476D'1CE4'E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D0'49BB'1331'11EBU;
  return bits ^ (bits >> 31U);
}

}  // namespace troupe
