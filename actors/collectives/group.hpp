#pragma once

// Collectives. docs/collectives.md is the guide.

#include <troupe/kernels/reduce_op.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/runtime/node.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace troupe {

class group_client;

struct group_options {
  /// The members' ranks in the job, in the order that gives their ranks in the group. The default is all. A
  /// rank is listed twice if two of its actors or threads are members.
  std::vector<int> ranks;

  /// Tells apart groups of the same ranks that form at the same time.
  std::string name;

  /// How long forming, or a call, may go without progress. The default is the node's timeout.
  std::optional<duration> timeout;

  /// Which entry of `ranks` this member is. It is needed only if this node's rank is listed more than once.
  std::optional<int> position;
};

/// The options for a group of the actors that `spawn_group` has started together, in their order.
[[nodiscard]] group_options siblings(const actor_context& self);

/// One part from each rank, in a row.
struct unequal_parts {
  array values;
  std::vector<std::int64_t> offsets;  ///< Rank r's part is `[offsets[r], offsets[r + 1])`.

  [[nodiscard]] array part(int rank) const {
    return values.part(offsets.at(rank), offsets.at(rank + 1) - offsets[rank]);
  }
};

/// One member's handle to a set of nodes, or of actors, that exchange arrays.
///
///     troupe::group world{node};
///     std::vector<float> x(1000, 1.0F);
///     world.allreduce(x, troupe::reduce_op::sum);
///
/// All ranks make the same collective calls in the same order. If they disagree, or one passes bad arguments,
/// all get an error, nothing is written, and the group can go on. After any other error the output is
/// unspecified, other ranks may have finished the call, and `shrink` is the way on.
///
/// A contiguous view may be on a GPU. Its output is there when the call ends.
///
/// Only the number of a view's elements matters, and not its shape. Where a buffer holds a part for each
/// rank, the parts are equal and in order of rank.
class group {
public:
  /// Returns when all its members have asked for it.
  explicit group(node& home, const group_options& options = {});
  [[nodiscard]] static future<group> form_async(node& home, const group_options& options = {});

  group(group&&) noexcept = default;
  group& operator=(group&&) noexcept = default;

  /// Leaves the group once the calls under way have ended.
  ~group() = default;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  /// The job's rank for each rank of the group.
  [[nodiscard]] const std::vector<int>& members() const;

  /// 0, and one more after each `shrink`.
  [[nodiscard]] std::int64_t generation() const;

  /// A new group of the members that call this, in the same order. It waits for each of the others until that
  /// one has left or been lost, or for the timeout. This rank leaves the old group.
  [[nodiscard]] group shrink();
  [[nodiscard]] future<group> shrink_async();

  /// Zeros that ranks on this host read in place, which saves a copy. Each such array takes a file
  /// descriptor.
  [[nodiscard]] array allocate(array_spec spec);

  void barrier();

  /// Reductions combine the ranks in the fixed tree, so every lane, topology and length gives the same bits.
  void allreduce(const array_view& values, reduce_op op = reduce_op::sum);

  /// Only the root's values change.
  void reduce(const array_view& values, int root, reduce_op op = reduce_op::sum);

  /// Rank r gets the reduction of everyone's part r.
  void reduce_scatter(const array_view& input, const array_view& output, reduce_op op = reduce_op::sum);

  void broadcast(const array_view& values, int root);

  /// Only the root's `input` is looked at.
  void scatter(const array_view& input, const array_view& output, int root);

  /// Only the root's `output` is looked at.
  void gather(const array_view& input, const array_view& output, int root);

  void allgather(const array_view& input, const array_view& output);

  /// In place: each rank has filled its own part.
  void allgather(const array_view& values);

  [[nodiscard]] unequal_parts allgatherv(const array_view& input);

  /// Part r of the input goes to rank r, and part r of the output comes from it.
  void all_to_all(const array_view& input, const array_view& output);

  /// The next `lengths[r]` elements go to rank r.
  [[nodiscard]] unequal_parts all_to_allv(const array_view& input, std::span<const std::int64_t> lengths);

  /// A send waits for its receive, which has the same type and length. Those from one rank to another with
  /// the same tag match in order, and are independent of all other calls.
  void send(const array_view& values, int receiver, int tag = 0);
  void receive(const array_view& values, int sender, int tag = 0);
  /// Takes a send with that tag which no other receive waits for, and returns its sender. A star lacks it.
  int receive_any(const array_view& values, int tag = 0);

  // These keep their arrays until the call has ended, even if its future is dropped, cancelled or timed out.
  // Until then, do not change an input or use an output.
  [[nodiscard]] future<void> barrier_async();
  [[nodiscard]] future<void> allreduce_async(const array& values, reduce_op op = reduce_op::sum);
  [[nodiscard]] future<void> reduce_async(const array& values, int root, reduce_op op = reduce_op::sum);
  [[nodiscard]] future<void> reduce_scatter_async(const array& input, const array& output,
                                                  reduce_op op = reduce_op::sum);
  [[nodiscard]] future<void> broadcast_async(const array& values, int root);
  [[nodiscard]] future<void> scatter_async(const array& input, const array& output, int root);
  [[nodiscard]] future<void> gather_async(const array& input, const array& output, int root);
  [[nodiscard]] future<void> allgather_async(const array& input, const array& output);
  [[nodiscard]] future<void> allgather_async(const array& values);
  [[nodiscard]] future<unequal_parts> allgatherv_async(const array& input);
  [[nodiscard]] future<void> all_to_all_async(const array& input, const array& output);
  [[nodiscard]] future<unequal_parts> all_to_allv_async(const array& input,
                                                        std::span<const std::int64_t> lengths);
  [[nodiscard]] future<void> send_async(const array& values, int receiver, int tag = 0);
  [[nodiscard]] future<void> receive_async(const array& values, int sender, int tag = 0);
  [[nodiscard]] future<int> receive_any_async(const array& values, int tag = 0);

private:
  friend class group_client;
  explicit group(std::shared_ptr<group_client> joined) : client_{std::move(joined)} {}

  [[nodiscard]] group_client& client() const;

  std::shared_ptr<group_client> client_;
};

}  // namespace troupe
