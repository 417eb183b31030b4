#pragma once

#include <troupe/kernels/reduce_op.hpp>
#include <troupe/messages/element_type.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <cstdint>
#include <span>
#include <string>

namespace troupe {

enum class collective : std::uint8_t {
  barrier,
  allreduce,
  reduce,
  reduce_scatter,
  broadcast,
  scatter,
  gather,
  allgather,
  allgatherv,
  all_to_all,
  all_to_allv,
  transfer,  ///< A send and its receive: a broadcast between two.
};

/// What all ranks must pass alike to one call. It travels as these 16 bytes.
struct signature {
  collective kind = collective::barrier;
  element_type type = element_type::uint8;
  reduce_op op = reduce_op::sum;
  bool refused = false;  ///< The caller's arguments were bad. It takes part only so that all ranks fail.
  std::int32_t root = 0;
  std::int64_t count = 0;  ///< Elements; of one rank's part, where there are equal parts.

  bool operator==(const signature&) const = default;

  [[nodiscard]] bool reduces() const {
    return kind == collective::allreduce || kind == collective::reduce || kind == collective::reduce_scatter;
  }

  [[nodiscard]] bool only_root_gives() const {
    return kind == collective::broadcast || kind == collective::scatter || kind == collective::transfer;
  }

  /// How many lengths each rank declares, because they may differ.
  [[nodiscard]] int declared_lengths(int ranks) const {
    if (kind == collective::all_to_allv) {
      return ranks;
    }
    return kind == collective::allgatherv ? 1 : 0;
  }
};

/// Such as "allreduce (sum) of 5 int32".
[[nodiscard]] std::string to_string(const signature& call);

/// Says who passed what. `job_ranks` names the caller of each.
[[nodiscard]] std::string describe_disagreement(std::span<const signature> calls,
                                                std::span<const int> job_ranks);

}  // namespace troupe
