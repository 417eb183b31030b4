#pragma once

#include <troupe/runtime/caf/caf_host.hpp>
#include <troupe/runtime/messaging/actor_table.hpp>
#include <troupe/runtime/messaging/codec_table.hpp>
#include <troupe/runtime/messaging/flow_control.hpp>
#include <troupe/runtime/messaging/network.hpp>

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace troupe {

/// Carries a node's calls to their actors and the answers back, and sees to it that every call gets one: it
/// fails the calls to an actor that ends, and those to a node that is lost. To CAF a call is a request from
/// the node's `answer_relay`, with the call's number as its id.
class router {
public:
  router(std::shared_ptr<environment> loop, caf_host& caf, node& public_node, const proto::Member& self,
         const node_options& options);
  ~router();

  [[nodiscard]] const std::shared_ptr<environment>& loop() const noexcept { return loop_; }
  [[nodiscard]] caf_host& caf() const noexcept { return caf_; }
  [[nodiscard]] node& public_node() const noexcept { return public_node_; }
  [[nodiscard]] const proto::Member& self() const noexcept { return self_; }
  [[nodiscard]] codec_table& codecs() noexcept { return codecs_; }
  [[nodiscard]] actor_table& actors() noexcept { return actors_; }
  [[nodiscard]] flow_control& flow() noexcept { return flow_; }
  [[nodiscard]] troupe::network& network() noexcept { return network_; }
  [[nodiscard]] const detail::any_actor& answer_relay() const noexcept { return answer_relay_; }

  /// Expires with the router.
  [[nodiscard]] std::weak_ptr<const void> lifetime() const noexcept { return lifetime_; }

  /// If an actor makes the call and fills the backlog, that actor is paused.
  [[nodiscard]] future<caf::message> call(const std::shared_ptr<endpoint>& called, caf::message content,
                                          const detail::message_codec& codec, time_limit limit);

  /// Hands any message to `target`. If that cannot be done, whoever would wait for it gets an error.
  void route(endpoint& target, caf::mailbox_element_ptr letter);

  /// An endpoint that did not know its receiver now does.
  void on_receiver_known();

  /// The callee uses these in place. They are recalled if the call ends without its answer.
  void note_loans(std::uint64_t call, std::vector<segment_loan> loans) {
    calls_.at(call).loans = std::move(loans);
  }

  /// Records that an actor has ended, fails the calls to it, and tells its watchers.
  void end(endpoint& ended, const result<void>& outcome);

  void on_frame(link& source, frame& received);
  void fail_all_calls(const error& reason);

  /// One line for each call that is unanswered, and for each sender that is held back.
  [[nodiscard]] std::vector<std::string> list_waits() const;

  /// For each other node at which a call with a time limit is unanswered, by rank: the oldest one.
  [[nodiscard]] std::map<int, std::string> awaited_ranks() const;

  /// Shows the environment's observer a message for `receiver`, or with a null one an answer.
  void observe(const endpoint* receiver, const caf::type_erased_tuple& content, const error* failure);

private:
  struct pending_call {
    std::shared_ptr<detail::future_state<caf::message>> state;
    std::shared_ptr<endpoint> called;
    const detail::message_codec* codec;
    std::size_t bytes;
    time_limit limit;
    actor_address routed_to;  // Zero while it waits behind a name.
    std::vector<segment_loan> loans;
    std::uint64_t caller = 0;  // The number of the user's actor that has made it, if one has.
  };

  void on_answer(caf::mailbox_element& reply);

  /// Does nothing if the call has ended. Recalls its loans.
  void end_call(std::uint64_t call, result<caf::message> outcome);

  std::shared_ptr<environment> loop_;
  caf_host& caf_;
  node& public_node_;
  const proto::Member& self_;
  duration timeout_;
  std::shared_ptr<const void> lifetime_ = std::make_shared<int>();
  codec_table codecs_;
  actor_table actors_;
  flow_control flow_;
  troupe::network network_;
  detail::any_actor answer_relay_;

  std::map<std::uint64_t, pending_call> calls_;
  std::uint64_t last_call_ = 0;

  // A name may stand for an actor that is also called directly. So while a call waits to learn who has its
  // name, the calls that follow wait here too, and keep their order.
  std::deque<std::pair<std::shared_ptr<endpoint>, caf::mailbox_element_ptr>> in_order_;
  bool is_releasing_ = false;

  int sender_rank_;  // Of the next message that is observed.
};

}  // namespace troupe
