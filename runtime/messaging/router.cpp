#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>

#include <caf/actor_registry.hpp>
#include <caf/actor_system.hpp>
#include <caf/system_messages.hpp>

namespace troupe {
namespace {

std::string describe_call(const endpoint& called, const detail::message_codec& codec) {
  return fmt::format("calling {}{} with {}", called.label(),
                     called.receiver() ? "" : ", a name that nobody has,", codec.name);
}

}  // namespace

router::router(std::shared_ptr<environment> loop, caf_host& caf, node& public_node, const proto::Member& self,
               const node_options& options)
    : loop_{std::move(loop)},
      caf_{caf},
      public_node_{public_node},
      self_{self},
      timeout_{options.timeout},
      actors_{*this, options.seed.value_or(loop_->random_number())},
      flow_{*this, options},
      network_{*this},
      answer_relay_{make_relay(*this, actor_address{0, actor_address::answers}.caf_id(),
                               std::bind_front(&router::on_answer, this))},
      sender_rank_{self.rank()} {
  codecs_.learn(detail::codec_list{&detail::codec_of<proto::Stop>(), &detail::codec_of<proto::Ping>()});
  caf_.system().registry().put(answer_relay_->id(), answer_relay_);
}

router::~router() {
  lifetime_.reset();
  caf_.system().registry().erase(answer_relay_->id());
}

future<caf::message> router::call(const std::shared_ptr<endpoint>& called, caf::message content,
                                  const detail::message_codec& codec, time_limit limit) {
  const detail::open_message opened = codec.open(content);
  std::size_t bytes = opened.body->ByteSizeLong();
  for (const array& memory : opened.arrays) {
    if (array_view{memory}.on_gpu() &&
        (!array_sharing::is_lent(memory) || called->address().node != self_.node())) {
      refuse("a message cannot carry GPU memory");
    }
    array_sharing::freeze(memory);
    bytes += array_sharing::is_lent(memory) ? 0 : memory.bytes().size();
  }
  if (const result<void> room = flow_.check_overflow(*called); !room) {
    return ready_future<caf::message>(room.failure());
  }

  const auto state = std::make_shared<detail::future_state<caf::message>>(loop_);
  const std::uint64_t id = ++last_call_;
  local_actor* const caller = local_actor::running_on(*this);
  const std::uint64_t shown_caller = caller != nullptr && !codec.is_built_in ? caller->address().actor : 0;
  calls_.emplace_hint(calls_.end(), id,
                      pending_call{state, called, &codec, bytes, limit, {}, {}, shown_caller});
  called->unanswered().add(bytes);

  caf::mailbox_element_ptr letter =
      caf::make_mailbox_element(answer_relay_, caf::make_message_id(id), {}, std::move(content));
  // Troupe's own actors are called either by name or directly, and a lookup is itself a call.
  const bool keeps_order = !codec.is_built_in || *codec.type == typeid(message<proto::Stop>);
  if (keeps_order) {
    called->check_receiver();
  }
  if (keeps_order && (!called->knows_receiver() || !in_order_.empty())) {
    in_order_.emplace_back(called, std::move(letter));
  } else {
    route(*called, std::move(letter));
  }
  state->await(limit == no_time_limit ? std::nullopt : std::optional{timeout_},
               [called, &codec] { return describe_call(*called, codec); });
  if (caller != nullptr) {
    if (called->receiver() == caller->address()) {
      state->note_actor(*caller);
    }
    if (flow_.is_full(*called)) {
      caller->pause_for(called);
    }
  }
  return future{state};
}

void router::on_receiver_known() {
  if (std::exchange(is_releasing_, true)) {
    return;
  }
  while (!in_order_.empty() && in_order_.front().first->knows_receiver()) {
    auto [called, letter] = std::move(in_order_.front());
    in_order_.pop_front();
    route(*called, std::move(letter));
  }
  is_releasing_ = false;
}

void router::route(endpoint& target, caf::mailbox_element_ptr letter) {
  const caf::message_id id = letter->mid;
  if (const auto call =
          letter->sender == answer_relay_ ? calls_.find(id.request_id().integer_value()) : calls_.end();
      call != calls_.end()) {
    call->second.routed_to = target.address();
  }
  if (const result<void>* outcome = target.outcome()) {
    bounce(letter->sender, id, as_failure(*outcome, target.label()));
    return;
  }
  if (target.address().is_plain() && letter->content().match_elements<message<proto::Stop>>()) {
    letter = caf::make_mailbox_element(nullptr, caf::make_message_id(), {},
                                       caf::exit_msg{nullptr, caf::exit_reason::user_shutdown});
  }
  const result<void> sent = detail::attempt([&] { target.deliver(letter); });
  if (sent) {
    return;
  }
  if (id.is_request()) {
    bounce(letter->sender, id, sent.failure());
  } else if (sent.failure().code() == errc::lost_peer) {
    return;
  } else if (id.is_response()) {
    letter = caf::make_mailbox_element(nullptr, id, {}, reject(sent.failure().during("replying")));
    std::ignore = detail::attempt([&] { target.deliver(letter); });
  } else {
    loop_->warn(sent.failure().during("a message to " + target.label() + " is dropped").what());
  }
}

void router::on_answer(caf::mailbox_element& reply) {
  const auto call =
      reply.mid.is_response() ? calls_.find(reply.mid.request_id().integer_value()) : calls_.end();
  if (call == calls_.end()) {
    return;
  }
  caf::message content = reply.move_content_to_message();
  const caf::error* failure = content.match_elements<caf::error>() ? &content.get_as<caf::error>(0) : nullptr;
  if (failure != nullptr && *failure == caf::sec::request_receiver_down &&
      !call->second.routed_to.is_plain()) {
    return;  // The news of the actor's end follows, and has the cause.
  }
  call->second.loans.clear();
  if (failure != nullptr) {
    end_call(call->first, from_caf(*failure));
    return;
  }
  std::ranges::for_each(codecs_.open(content).arrays, array_sharing::freeze);
  end_call(call->first, std::move(content));
}

void router::end_call(std::uint64_t call, result<caf::message> outcome) {
  const auto entry = calls_.extract(call);
  if (!entry) {
    return;
  }
  const pending_call& pending = entry.mapped();
  for (const segment_loan& lent : pending.loans) {
    if (const result<void> recalled = detail::attempt([&] { lent.recall(); }); !recalled) {
      outcome = recalled.failure();
    }
  }
  if (loop_->observer) {
    outcome ? observe(nullptr, outcome.value(), nullptr)
            : observe(nullptr, caf::message{}, &outcome.failure());
  }
  pending.called->unanswered().remove(pending.bytes);
  flow_.on_answer(*pending.called);
  pending.state->complete(std::move(outcome));
}

void router::end(endpoint& ended, const result<void>& outcome) {
  const auto keep = ended.shared_from_this();
  const actor_address address = ended.address();
  if (ended.outcome_) {
    return;
  }
  ended.outcome_ = outcome;
  if (address.node == self_.node()) {
    actors_.remove(address.actor, outcome);
  }
  ended.tell_watchers(outcome);  // First, so that a caller who tries again by name waits for the successor.

  std::vector<std::uint64_t> orphans;
  for (const auto& [id, pending] : calls_) {
    if (pending.routed_to == address) {
      orphans.push_back(id);
    }
  }
  for (const std::uint64_t id : orphans) {
    end_call(id, as_failure(outcome, ended.label()));
  }
}

void router::on_frame(link& source, frame& received) {
  sender_rank_ = source.peer().rank();
  network_.receive(source, received);
  sender_rank_ = self_.rank();
}

void router::fail_all_calls(const error& reason) {
  in_order_.clear();
  while (!calls_.empty()) {
    end_call(calls_.begin()->first, reason);
  }
}

std::vector<std::string> router::list_waits() const {
  std::vector<std::string> lines;
  flow_.list_waits(lines);
  for (const auto& [id, pending] : calls_) {
    if (!pending.state->ready()) {
      const local_actor* caller = actors_.find(pending.caller);
      lines.push_back(fmt::format("{} to answer {}{}", pending.called->label(), pending.codec->name,
                                  caller != nullptr ? ", called by " + caller->name() : ""));
    }
  }
  return lines;
}

std::map<int, std::string> router::awaited_ranks() const {
  std::map<int, std::string> oldest;
  for (const auto& [id, pending] : calls_) {
    const link* way = network_.link_to(pending.routed_to.node);
    if (way != nullptr && !way->is_guest() && pending.limit != no_time_limit && !pending.state->ready() &&
        !oldest.contains(way->peer().rank())) {
      oldest.emplace(way->peer().rank(),
                     fmt::format("a call of {} with {}", pending.called->label(), pending.codec->name));
    }
  }
  return oldest;
}

void router::observe(const endpoint* receiver, const caf::type_erased_tuple& content, const error* failure) {
  const detail::open_message opened = codecs_.open(content);
  if (receiver == nullptr || opened.body != nullptr) {
    loop_->observer({receiver != nullptr ? receiver->label() : "", std::exchange(sender_rank_, self_.rank()),
                     opened.body, opened.arrays, failure});
  }
}

}  // namespace troupe
