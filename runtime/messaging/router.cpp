// The router's own side: its actors, and the calls that its node makes. router_peers.cpp has the other nodes.

#include <troupe/messages/array_sharing.hpp>
#include <troupe/messages/membership.pb.h>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>

#include <random>

namespace troupe {
namespace {

constexpr std::size_t remembered_failures = 1024;

bool is_full(const endpoint::backlog& load, std::size_t factor = 1) {
  return load.calls >= factor * router::max_backlog_calls || load.bytes >= factor * router::max_backlog_bytes;
}

std::uint64_t actor_seed(std::uint64_t seed, int rank, std::uint64_t number) {
  std::seed_seq parts{seed, seed >> 32U, static_cast<std::uint64_t>(rank), number, number >> 32U};
  std::array<std::uint32_t, 2> halves{};
  parts.generate(halves.begin(), halves.end());
  return (std::uint64_t{halves[0]} << 32U) | halves[1];
}

}  // namespace

router::router(std::shared_ptr<environment> home, caf_host& caf, node& public_node, const proto::Member& self,
               const node_options& options)
    : home_{std::move(home)},
      caf_{caf},
      public_node_{public_node},
      self_{self},
      timeout_{options.timeout},
      seed_{options.seed.value_or(home_->random_number())},
      reply_relay_{
          make_relay(caf_.system(), home_, lifetime_, [this](std::uint64_t call, caf::message content) {
            std::ranges::for_each(codecs_.open(content).arrays, array_sharing::freeze);
            answer(call, read_reply(std::move(content)), self_.rank());
          })} {
  codecs_.learn({&detail::codec_of<proto::Stop>()});
}

detail::any_actor router::spawn(const detail::actor_recipe& recipe, std::uint64_t number) {
  if (closing_) {
    fail(errc::lost_peer, "{} is leaving the job", to_string(self_));
  }
  codecs_.learn(recipe.codecs);
  number = number != 0 ? number : ++last_actor_;
  const auto actor = std::make_shared<local_actor>(*this, actor_address{self_.node(), number}, recipe.name,
                                                   actor_seed(seed_, self_.rank(), number));
  actor_entry& entry = actors_[number] = {.actor = actor};
  return entry.handle = actor->start(recipe);
}

detail::any_actor router::make_handle(std::shared_ptr<endpoint> target) {
  // The function serves CAF's own ways of sending, which expect no reply. Calls go straight to the endpoint.
  relay_function forward = [this, to = target.get()](std::uint64_t, caf::message content) {
    route(*to, 0, std::move(content));
  };
  return make_relay(caf_.system(), home_, lifetime_, std::move(forward), std::move(target));
}

const std::shared_ptr<endpoint>& router::endpoint_of(const detail::any_actor& handle) const {
  const auto* holder = handle ? dynamic_cast<const endpoint_holder*>(handle->get()) : nullptr;
  if (holder == nullptr) {
    refuse("the actor handle is empty");
  }
  if (&holder->target->owner() != this) {
    refuse("the handle of {} belongs to another node; give the actor a name and find it",
           holder->target->label());
  }
  return holder->target;
}

result<void> router::make_room(endpoint& called, bool may_block) {
  if (may_block && is_full(called.load)) {
    if (!home_->wait_at_most(
            timeout_, [&] { return !is_full(called.load); }, event_loop::timer_kind::backstop)) {
      return make_error(errc::timed_out, "{} has left {} calls unanswered for too long", called.label(),
                        called.load.calls);
    }
  } else if (is_full(called.load, 64)) {
    return make_error(errc::out_of_memory,
                      "{} calls of {} bytes to {} are unanswered; send fewer from one handler",
                      called.load.calls, called.load.bytes, called.label());
  }
  return {};
}

future<caf::message> router::call(const detail::any_actor& receiver, caf::message content,
                                  detail::patience limit, bool may_block) {
  const std::shared_ptr<endpoint>& called = endpoint_of(receiver);
  const detail::message_codec* codec = codecs_.find(content);
  const detail::open_message opened = codec->open(content);
  std::size_t bytes = opened.body->ByteSizeLong();
  for (const array& memory : opened.arrays) {
    if (array_view{memory}.on_gpu() &&
        (!array_sharing::is_lent(memory) || called->address().node != self_.node())) {
      refuse("a message cannot carry GPU memory");
    }
    array_sharing::freeze(memory);
    bytes += array_sharing::is_lent(memory) ? 0 : memory.bytes().size();
  }

  const auto state = std::make_shared<detail::future_state<caf::message>>(home_);
  if (const result<void> room = make_room(*called, may_block); !room) {
    state->fail(room.failure());
    return future{state};
  }
  state->await(limit == detail::patience::unlimited ? std::nullopt : std::optional{timeout_},
               [called, codec] { return fmt::format("calling {} with {}", called->label(), codec->name); });
  const std::uint64_t id = ++last_call_;
  calls_.emplace_hint(calls_.end(), id, pending_call{state, called, codec, bytes, limit, {}});
  ++called->load.calls;
  called->load.bytes += bytes;
  route(*called, id, std::move(content));
  if (running_ != nullptr && is_full(called->load)) {
    running_->pause_for(*called);
  }
  return future{state};
}

void router::route(endpoint& target, std::uint64_t call, caf::message content) {
  if (const auto pending = calls_.find(call); pending != calls_.end()) {
    pending->second.routed_to = target.address();
  }
  const result<void> sent = target.outcome() != nullptr
                                ? as_failure(*target.outcome(), target.label())
                                : detail::attempt([&] { target.deliver(call, std::move(content)); });
  if (!sent) {
    answer(call, sent.failure(), self_.rank());
  }
}

void router::answer(std::uint64_t call, result<caf::message> outcome, int from_rank) {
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
  observe({}, from_rank, outcome);
  endpoint::backlog& load = pending.called->load;
  --load.calls;
  load.bytes -= pending.bytes;
  if (!is_full(load)) {
    std::ranges::for_each(std::exchange(load.on_room, {}), [](const auto& resume) { resume(); });
  }
  pending.state->complete(std::move(outcome));
}

void router::end(endpoint& ended, const result<void>& outcome) {
  const auto keep = ended.shared_from_this();
  const actor_address address = ended.address();
  ended.outcome_ = outcome;
  if (address.node == self_.node() && actors_.erase(address.actor) > 0 && !outcome) {
    recent_failures_.emplace(address.actor, outcome.failure());
    if (recent_failures_.size() > remembered_failures) {
      recent_failures_.erase(recent_failures_.begin());
    }
  }
  ended.tell_watchers(outcome);  // First, so that a caller who tries again by name waits for the successor.

  std::vector<std::uint64_t> orphans;
  for (const auto& [id, pending] : calls_) {
    if (pending.routed_to == address) {
      orphans.push_back(id);
    }
  }
  for (const std::uint64_t id : orphans) {
    answer(id, as_failure(outcome, ended.label()), self_.rank());
  }
}

result<void> router::outcome_of_ended(std::uint64_t number) const {
  const auto failed = recent_failures_.find(number);
  return failed == recent_failures_.end() ? result<void>{} : failed->second;
}

void router::stop_actors(std::uint64_t first) {
  closing_ = true;
  for (auto entry = actors_.lower_bound(first); entry != actors_.end(); ++entry) {
    entry->second.actor->finish(error{errc::lost_peer, "its node has left the job"});
  }
}

void router::fail_all_calls(const error& reason) {
  while (!calls_.empty()) {
    answer(calls_.begin()->first, reason, self_.rank());
  }
}

std::vector<std::string> router::describe_calls() const {
  std::vector<std::string> lines;
  for (const auto& [id, pending] : calls_) {
    if (!pending.state->ready()) {
      lines.push_back(fmt::format("{} to answer {}", pending.called->label(), pending.codec->name));
    }
  }
  return lines;
}

std::map<int, std::string> router::awaited_ranks() const {
  std::map<int, std::string> oldest;
  for (const auto& [id, pending] : calls_) {
    const auto home = peers_.find(pending.routed_to.node);
    if (home != peers_.end() && !home->second.connection->is_guest() &&
        pending.limit != detail::patience::unlimited && !pending.state->ready() &&
        !oldest.contains(home->second.connection->peer().rank())) {
      oldest.emplace(home->second.connection->peer().rank(),
                     fmt::format("a call of {} with {}", pending.called->label(), pending.codec->name));
    }
  }
  return oldest;
}

std::string_view router::running_name() const {
  return running_ != nullptr ? std::string_view{running_->name()} : std::string_view{};
}

void router::observe(std::string_view receiver, int sender_rank, const result<caf::message>& content) const {
  if (home_->observer) {
    const detail::open_message opened = content ? codecs_.open(content.value()) : detail::open_message{};
    home_->observer(
        {receiver, sender_rank, opened.body, opened.arrays, content ? nullptr : &content.failure()});
  }
}

}  // namespace troupe
