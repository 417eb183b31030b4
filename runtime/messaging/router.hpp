#pragma once

#include <troupe/runtime/caf/caf_host.hpp>
#include <troupe/runtime/links/link.hpp>
#include <troupe/runtime/messaging/codec_table.hpp>
#include <troupe/runtime/messaging/endpoint.hpp>

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace troupe {

class local_actor;

/// Carries a node's calls to their actors and the answers back, and sees to it that every call gets one: it
/// fails the calls to an actor that ends, and those to a node that is lost.
class router {
public:
  /// Above either of these, a handle's senders are slowed down. At 64 times either, their calls fail.
  static constexpr std::size_t max_backlog_calls = 1024;
  static constexpr std::size_t max_backlog_bytes = std::size_t{64} << 20;

  /// Numbers that are known without asking.
  static constexpr std::uint64_t agent_number = 1;
  static constexpr std::uint64_t membership_number = 2;
  static constexpr std::uint64_t registrar_number = 3;
  static constexpr std::uint64_t observer_number = 4;
  static constexpr std::uint64_t first_free_number = 5;

  /// Marks an actor as the one that is running.
  class turn {
  public:
    turn(router& owner, local_actor& actor) : owner_{owner}, outer_{std::exchange(owner.running_, &actor)} {}
    ~turn() { owner_.running_ = outer_; }

  private:
    router& owner_;
    local_actor* outer_;
  };

  router(std::shared_ptr<environment> home, caf_host& caf, node& public_node, const proto::Member& self,
         const node_options& options);

  [[nodiscard]] const std::shared_ptr<environment>& home() const noexcept { return home_; }
  [[nodiscard]] caf_host& caf() const noexcept { return caf_; }
  [[nodiscard]] node& public_node() const noexcept { return public_node_; }
  [[nodiscard]] const proto::Member& self() const noexcept { return self_; }
  [[nodiscard]] codec_table& codecs() noexcept { return codecs_; }

  /// `number` is one of the known ones, or 0 for the next free one.
  detail::any_actor spawn(const detail::actor_recipe& recipe, std::uint64_t number = 0);

  /// A handle to the actor at `address`, wherever it is and whether or not it lives.
  [[nodiscard]] detail::any_actor resolve(actor_address address, const std::string& name);

  /// Wraps an endpoint that is not an actor of this node.
  [[nodiscard]] detail::any_actor make_handle(std::shared_ptr<endpoint> target);

  /// Throws if the handle is null or another node's.
  [[nodiscard]] const std::shared_ptr<endpoint>& endpoint_of(const detail::any_actor& handle) const;

  /// `may_block` says that the caller is a thread outside every node.
  [[nodiscard]] future<caf::message> call(const detail::any_actor& receiver, caf::message content,
                                          detail::patience limit, bool may_block);

  /// Hands a call to `target`, and fails it if that cannot be done.
  void route(endpoint& target, std::uint64_t call, caf::message content);

  /// Does nothing if the call has had its answer. Recalls its loans, unless the callee has replied.
  void answer(std::uint64_t call, result<caf::message> outcome, int from_rank);

  /// Records that an actor has ended, fails the calls to it, and tells its watchers.
  void end(endpoint& ended, const result<void>& outcome);

  void add_peer(link& opened);
  void remove_peer(const link& closed, const error& reason);
  void on_frame(link& source, frame& received);

  /// Refuses new actors, and asks those with numbers from `first` on to end.
  void stop_actors(std::uint64_t first);
  [[nodiscard]] bool has_actors(std::uint64_t first) const {
    return actors_.lower_bound(first) != actors_.end();
  }
  [[nodiscard]] bool closing() const noexcept { return closing_; }

  void fail_all_calls(const error& reason);

  /// One line for each call that is unanswered.
  [[nodiscard]] std::vector<std::string> describe_calls() const;

  /// For each other node at which a call with a time limit is unanswered, by rank: the oldest one.
  [[nodiscard]] std::map<int, std::string> awaited_ranks() const;

  /// Empty outside any actor.
  [[nodiscard]] std::string_view running_name() const;

  /// The sender that this node's calls carry, for CAF to reply to.
  [[nodiscard]] const detail::any_actor& reply_relay() const noexcept { return reply_relay_; }

  void observe(std::string_view receiver, int sender_rank, const result<caf::message>& content) const;

private:
  class remote_actor;

  struct pending_call {
    std::shared_ptr<detail::future_state<caf::message>> state;
    std::shared_ptr<endpoint> called;
    const detail::message_codec* codec;
    std::size_t bytes;
    detail::patience limit;
    actor_address routed_to;          // Zero while it waits behind a name.
    std::vector<segment_loan> loans;  // Until the callee replies.
  };

  struct peer {
    link* connection;
    std::shared_ptr<const void> lifetime;
    detail::any_actor reply_relay;
    std::map<std::uint64_t, detail::any_actor> proxies;
    std::map<std::uint64_t, std::uint64_t> watches;  // Of our actors, by number.
  };

  struct actor_entry {
    std::shared_ptr<local_actor> actor;
    detail::any_actor handle;
  };

  result<void> make_room(endpoint& called, bool may_block);
  void send_reply(link& connection, std::uint64_t call, const result<caf::message>& outcome);
  void watch_for(peer& watcher, std::uint64_t number);
  [[nodiscard]] result<void> outcome_of_ended(std::uint64_t number) const;

  std::shared_ptr<environment> home_;
  caf_host& caf_;
  node& public_node_;
  const proto::Member& self_;
  duration timeout_;
  std::uint64_t seed_;
  codec_table codecs_;
  std::shared_ptr<const void> lifetime_ = std::make_shared<int>();
  detail::any_actor reply_relay_;

  std::map<std::uint64_t, actor_entry> actors_;
  std::uint64_t last_actor_ = first_free_number - 1;
  std::map<std::uint64_t, error> recent_failures_;  // So that a late watcher still learns the cause.
  local_actor* running_ = nullptr;
  bool closing_ = false;

  std::map<std::uint64_t, pending_call> calls_;
  std::uint64_t last_call_ = 0;

  std::map<std::uint64_t, peer> peers_;
  std::map<std::uint64_t, error> lost_peers_;
};

}  // namespace troupe
