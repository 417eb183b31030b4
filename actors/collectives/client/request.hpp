#pragma once

#include <troupe/actors/collectives/algorithms/signature.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/messages/error.hpp>

#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace troupe {

class gpu_staging;

/// One rank's call, from its checked arguments to its outcome. It refers to the caller's views, and stays
/// where it is until it has an outcome.
struct request {
  static constexpr int anyone = -2;

  signature call;
  const array_view* input = nullptr;   ///< Null if this rank gives nothing.
  const array_view* output = nullptr;  ///< Null if it gets nothing, or gets `received`.
  std::vector<std::int64_t> lengths;   ///< Those that it declares.
  std::optional<error> refusal;        ///< Why `call.refused` is set.
  int partner = -1;  ///< The other rank of a transfer. The engine fills in the sender for `anyone`.
  bool sending = false;
  int tag = 0;
  gpu_staging* staging = nullptr;  ///< If the views are mirrors of a GPU's memory.

  /// Where the ranks declare lengths: what came, and where each rank's part of it starts.
  /// A list that the caller has put in `received` is used if it is just as long as what comes.
  std::optional<array> received;
  std::vector<std::int64_t> offsets;

  std::optional<result<void>> outcome;
  std::function<void()> on_outcome;  ///< If set, it is called last, and may destroy the request.
};

/// Makes the requests of one rank. Bad arguments give a request that is refused.
class request_maker {
public:
  request_maker(int rank, int ranks) : rank_{rank}, ranks_{ranks} {}

  [[nodiscard]] request allreduce(const array_view& values, reduce_op op) const;
  [[nodiscard]] request reduce(const array_view& values, int root, reduce_op op) const;
  [[nodiscard]] request reduce_scatter(const array_view& input, const array_view& output, reduce_op op) const;
  [[nodiscard]] request broadcast(const array_view& values, int root) const;
  [[nodiscard]] request scatter(const array_view& input, const array_view& output, int root) const;
  [[nodiscard]] request gather(const array_view& input, const array_view& output, int root) const;
  [[nodiscard]] request allgather(const array_view& input, const array_view& output) const;
  [[nodiscard]] request allgather(const array_view& values) const;
  [[nodiscard]] request allgatherv(const array_view& input) const;
  [[nodiscard]] request all_to_all(const array_view& input, const array_view& output) const;
  [[nodiscard]] request all_to_allv(const array_view& input, std::span<const std::int64_t> lengths) const;

  /// These two throw if `partner` is not another rank, since nobody could be told.
  [[nodiscard]] request send(const array_view& values, int partner, int tag) const;
  /// With no partner, from any.
  [[nodiscard]] request receive(const array_view& values, std::optional<int> partner, int tag) const;

private:
  [[nodiscard]] request transfer(const array_view& values, std::optional<int> partner, bool sending,
                                 int tag) const;
  void check_root(int root) const;
  void check_part(const array_view& part, const array_view& whole) const;
  [[nodiscard]] std::int64_t part_of(const array_view& whole) const;

  int rank_;
  int ranks_;
};

/// Whether the request is an allgather in place, whose input is this rank's part of its output.
[[nodiscard]] inline bool gathers_in_place(const request& made) {
  return made.call.kind == collective::allgather && made.input == made.output;
}

}  // namespace troupe
