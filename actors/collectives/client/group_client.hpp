#pragma once

#include <troupe/actors/collectives/algorithms/participants.hpp>
#include <troupe/actors/collectives/client/request.hpp>
#include <troupe/actors/collectives/group.hpp>

#include <memory>

namespace troupe {

class coordinator_link;
class group_engine;

/// For tests: the tuning of the groups that this node forms from now on. Needs the loop lock.
[[nodiscard]] collective_tuning& tuning_of(node& home);

/// What a `group` is a handle to: it joins, keeps in touch with the coordinator, and leaves. Its functions
/// take the loop lock themselves.
class group_client {
public:
  [[nodiscard]] static future<group> form(node& home, const group_options& options);
  [[nodiscard]] future<group> shrink();
  [[nodiscard]] static group_client& of(const group& handle) { return handle.client(); }

  group_client(node& home, std::optional<duration> timeout);
  ~group_client();

  group_client(const group_client&) = delete;
  group_client& operator=(const group_client&) = delete;

  [[nodiscard]] node& home() const noexcept { return *home_; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] const std::vector<int>& members() const noexcept { return members_; }
  [[nodiscard]] std::int64_t generation() const noexcept { return generation_; }
  [[nodiscard]] request_maker make() const { return {rank_, static_cast<int>(members_.size())}; }

  /// Returns when the call has succeeded, and throws if it has failed.
  void carry_out(request& call);

  void submit(request& call);

private:
  /// Once the calls under way have ended.
  void leave(const error& reason);

  /// `ask` takes the request to an organiser.
  template <class Ask>
  static future<group> join(node& home, const Ask& ask, const group_options& options, int position);

  std::shared_ptr<node> home_;
  std::optional<duration> timeout_;
  std::shared_ptr<group_engine> engine_;
  std::shared_ptr<coordinator_link> coordinator_;
  int rank_ = 0;
  std::vector<int> members_;
  std::int64_t generation_ = 0;
  bool leaving_ = false;
};

}  // namespace troupe
