#pragma once

#include <troupe/actors/collectives/algorithms/flows.hpp>
#include <troupe/actors/collectives/transport/chunk_transport.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>

#include <memory>
#include <optional>
#include <vector>

namespace troupe {

class gpu_batches;

/// What one position does for a flow, chunk by chunk: it takes a chunk from each inlet, reduces them if the
/// flow is a reduction, and gives the result to each outlet. Where a GPU reduces, two stages share that:
/// the first has the inlets and feeds the GPU, and the next has the outlets and takes its results.
struct flow_stage {
  static constexpr int from_gpu = -1;

  struct inlet {
    int from;  ///< A position, or `from_gpu`. The stage's own stands for the caller's input.
    bool partial = false;
    int first_rank = 0;  ///< Of those whose inputs it brings to a reduction.
    std::vector<parcel> waiting;
  };

  struct outlet {
    struct open_loan {
      std::int64_t chunk;
      chunk_transport::place lent;
    };

    int to;
    std::int64_t used = 0;  ///< The chunks that it has sent receipts for.
    std::vector<open_loan> loans;
  };

  std::uint32_t number;  ///< Of the flow.
  flow whole;
  std::vector<inlet> inlets;
  std::vector<outlet> outlets;
  bool delivers = false;         ///< Whether the caller's output gets the result too.
  std::optional<sum_tree> tree;  ///< Set if it reduces.
  bool partial = false;          ///< Whether its result is still to be reduced further.

  /// Whether this only sends the caller's input to the owner, and the next stage only delivers what comes
  /// back.
  bool round_trip = false;

  std::shared_ptr<gpu_batches> gpu;  ///< If a GPU reduces.

  [[nodiscard]] bool feeds_gpu() const { return gpu && tree; }
  [[nodiscard]] bool drains_gpu() const { return gpu && !tree; }

  std::int64_t chunks = 0;
  std::int64_t passed = 0;
  bool queued = false;
};

/// Appends the stages, two at most, that `position` has in a flow. Within a flow, no two of their inlets
/// are from the same other position, and no two outlets go to the same.
void add_stages(const participants& members, int position, std::uint32_t number, const flow& whole,
                std::vector<flow_stage>& stages);

}  // namespace troupe
