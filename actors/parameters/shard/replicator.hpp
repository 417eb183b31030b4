#pragma once

#include <troupe/actors/parameters/shard/piece_holder.hpp>
#include <troupe/messages/schemas/recovery.pb.h>

#include <deque>
#include <map>

namespace troupe {

/// What an owner sends to the other holders of its pieces in one generation. A piece's *followers* get the
/// sums of each of its updates. Its replicas are followers from the start, and a learner from its copy on.
class replicator {
public:
  /// It calls `on_change` whenever a call has ended, and must live until `is_quiet`.
  replicator(actor_context& self, piece_holder& holder, const proto::Service& service, int place,
             std::function<void()> on_change);
  ~replicator() { cancel_rest_(); }

  replicator(const replicator&) = delete;
  replicator& operator=(const replicator&) = delete;

  /// Places. Empty for a piece that this shard does not own.
  [[nodiscard]] const std::vector<int>& followers(int piece) const { return followers_.at(piece); }
  [[nodiscard]] bool is_quiet() const noexcept { return calls_ == 0; }

  /// The buckets among `pieces`, in groups that one update can serve.
  [[nodiscard]] std::vector<std::vector<int>> group_buckets(std::span<const int> pieces) const;

  /// Sends updates whose gradients are sums, and lends their memory. It calls `done` when every follower has
  /// acknowledged them, and never if one is lost, since the generation is then over.
  void forward(std::span<const piece_update> updates, const proto::Record* record,
               std::function<void()> done);

  /// Starts to copy a few pieces to their learners, unless the last ones have not arrived long enough ago.
  /// The holder must be idle. Returns whether it has started.
  bool copy_some(const std::function<bool(int piece)>& may_copy);
  [[nodiscard]] bool has_copied_all() const noexcept { return uncopied_.empty() && copies_under_way_ == 0; }

  /// Returns the bytes that it has added.
  static std::size_t pack(const piece_values& values, message<proto::Copy>& copy);
  /// For the followers.
  [[nodiscard]] static std::vector<piece_update> unpack(const message<proto::Sums>& sums,
                                                        const piece_map& pieces);
  [[nodiscard]] static std::vector<piece_values> unpack(const message<proto::Copy>& copy,
                                                        const shard_layout& layout);

private:
  void rest(duration length);
  template <class Request>
  void call(int place, message<Request> request, std::function<void()> done);

  actor_context& self_;
  piece_holder& holder_;
  const proto::Service& service_;
  std::function<void()> on_change_;
  std::vector<std::vector<int>> followers_;
  std::deque<int> uncopied_;  // Pieces.
  int copies_under_way_ = 0;
  bool is_resting_ = false;
  std::function<void()> cancel_rest_ = [] {};
  int calls_ = 0;
};

}  // namespace troupe
