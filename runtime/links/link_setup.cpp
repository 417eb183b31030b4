#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/link_setup.hpp>

#include <algorithm>
#include <cstring>

namespace troupe {
namespace {

using greeting_size = std::uint32_t;
constexpr greeting_size max_greeting_size = 1U << 20U;

}  // namespace

link_setup::link_setup(const context& node, std::unique_ptr<stream> accepted)
    : node_{node},
      parts_{.terms = {.role = link_role::acceptor}, .connection = std::move(accepted)},
      state_{authenticating{{node.loop, link_role::acceptor, node.security}}} {}

link_setup::link_setup(const context& node, const dial_options& options)
    : node_{node},
      wanted_{options},
      parts_{.terms = {.role = link_role::dialler, .address = options.address, .guest = options.guest},
             .connection = node.loop.connect(options.address)},
      state_{authenticating{{node.loop, link_role::dialler, node.security, options.probed_ticket}}} {}

link_setup::~link_setup() {
  end();
}

void link_setup::start(std::optional<duration> limit) {
  if (limit) {
    constexpr int beats = 4;
    count_down(*limit / beats, beats);
  }
  parts_.connection->on_ready([this] { advance(); });
  advance();
}

/// A pause of this process costs one beat, so that it does not blame its peer when it wakes.
void link_setup::count_down(duration beat, int beats) {
  if (beats == 0) {
    fail({errc::lost_peer, "the connection was not set up in time"});
    return;
  }
  deadline_ =
      node_.loop.after(beat, [=, this] { count_down(beat, beats - 1); }, event_loop::timer_kind::backstop);
}

void link_setup::advance() {
  try {
    while (std::visit([this](auto& state) { return this->step(state); }, state_)) {
    }
  } catch (const std::exception&) {
    fail(error::from());
  }
}

bool link_setup::step(authenticating& state) {
  if (!state.proof.advance(parts_.connection).value()) {
    return false;
  }
  parts_.terms.local_host = parts_.connection->local_host();
  if (const std::uint64_t ticket = state.proof.ticket(); ticket != 0) {
    state_.emplace<parked>(parked{ticket});
    if (node_.owner.take_probe(ticket)) {
      fail({errc::cancelled, "the connection was a probe"});
    }
  } else if (terms().role == link_role::acceptor) {
    state_.emplace<awaiting_hello>();
  } else {
    dial_further();
  }
  return true;
}

// All at once, since each round trip may wait for a slow handler of the peer's.
void link_setup::dial_further() {
  dialling_further& state = state_.emplace<dialling_further>();
  const auto dial = [&](std::unique_ptr<stream>& connection) {
    connection = node_.loop.connect(terms().address);
    connection->on_ready([this] { advance(); });
    const std::uint64_t ticket = std::max(node_.loop.random_number(), 1UL);
    state.connections.emplace_back(handshake{node_.loop, link_role::dialler, node_.security, ticket},
                                   &connection);
    return ticket;
  };
  parts_.terms.heartbeat_ticket = wanted_.heartbeats ? dial(parts_.heartbeats) : 0;
  parts_.stripes.resize(wanted_.stripes - 1);
  std::ranges::transform(parts_.stripes, std::back_inserter(stripe_tickets_), dial);
}

// The acceptor proves the secret last, so it has parked its end by the time that this one is done.
bool link_setup::step(dialling_further& state) {
  bool is_done = true;
  for (auto& [proof, connection] : state.connections) {
    is_done = proof.advance(*connection).value() && is_done;
  }
  if (is_done) {
    say_hello();
  }
  return is_done;
}

bool link_setup::may_share_memory() const {
  return node_.job.lane != lane_choice::tcp && node_.loop.descriptors() != nullptr;
}

void link_setup::say_hello() {
  proto::Greeting greeting;
  proto::Greeting::Hello& hello = *greeting.mutable_hello();
  hello.set_guest(terms().guest);
  hello.set_heartbeat_ticket(terms().heartbeat_ticket);
  hello.mutable_stripe_tickets()->Add(stripe_tickets_.begin(), stripe_tickets_.end());
  hello.set_lane(static_cast<std::uint32_t>(node_.job.lane));
  node_.owner.introduce(hello);
  state_.emplace<awaiting_welcome>(
      awaiting_welcome{may_share_memory() ? std::optional{shm_offer{node_.loop, hello}} : std::nullopt});
  queue(greeting);
}

bool link_setup::step(awaiting_welcome& state) {
  flush();
  const std::optional<proto::Greeting> answer = receive();
  if (!answer) {
    return false;
  }
  if (!answer->has_welcome()) {
    fail(answer->has_refusal() ? from_proto(answer->refusal())
                               : error{errc::invalid_state, "it has not answered with a welcome"},
         answer->linked_already());
    return true;
  }
  const proto::Greeting::Welcome& welcome = answer->welcome();
  parts_.terms.peer = welcome.member();
  parts_.terms.failure_timeout = duration{welcome.failure_timeout_nanoseconds()};
  parts_.terms.peer_traces = welcome.traced();
  if (welcome.shared_memory()) {
    parts_.shared = state.offer.value().complete();
  }
  node_.owner.on_welcome(terms(), welcome);
  succeed();
  return true;
}

bool link_setup::step(awaiting_hello& /*state*/) {
  const std::optional<proto::Greeting> greeting = receive();
  if (!greeting) {
    return false;
  }
  if (!greeting->has_hello()) {
    refuse("it has not begun with a hello");
  }
  proto::Greeting reply;
  try {
    reply = answer(greeting->hello());
  } catch (const error& reason) {
    *reply.mutable_refusal() = to_proto(reason);
  }
  queue(reply);
  reply.has_welcome() ? void(state_.emplace<welcoming>()) : void(state_.emplace<refusing>());
  return true;
}

proto::Greeting link_setup::answer(const proto::Greeting::Hello& hello) {
  proto::Greeting reply;
  proto::Greeting::Welcome& welcome = *reply.mutable_welcome() = node_.owner.admit(hello);
  if (const std::uint64_t own = welcome.member().node(); std::ranges::count(hello.linked(), own) > 0) {
    reply.set_linked_already(own);
    return reply;
  }
  if (hello.heartbeat_ticket() != 0) {
    parts_.heartbeats = node_.owner.claim_parked(hello.heartbeat_ticket());
    parts_.terms.heartbeat_ticket = hello.heartbeat_ticket();
  }
  for (const std::uint64_t ticket : hello.stripe_tickets()) {
    parts_.stripes.push_back(node_.owner.claim_parked(ticket));
  }
  parts_.shared = may_share_memory() ? take_shm_offer(hello) : std::nullopt;
  // A guest that asks for tcp gets it, so that `troupe status` can reach any job from any host.
  const auto asked = static_cast<lane_choice>(hello.lane());
  const bool must_share = asked == lane_choice::shm || (node_.job.lane == lane_choice::shm &&
                                                        (!hello.guest() || asked != lane_choice::tcp));
  if (must_share && !parts_.shared) {
    refuse("the shm lane was asked for, but {} and {} cannot share memory", to_string(hello.member()),
           to_string(welcome.member()));
  }
  welcome.set_shared_memory(parts_.shared.has_value());
  parts_.terms.peer = hello.member();
  parts_.terms.guest = hello.guest();
  parts_.terms.failure_timeout = duration{welcome.failure_timeout_nanoseconds()};
  return reply;
}

bool link_setup::step(welcoming& /*state*/) {
  const bool is_done = flush();
  if (is_done) {
    succeed();
  }
  return is_done;
}

bool link_setup::step(refusing& /*state*/) {
  flush();
  std::ignore = receive();
  return false;
}

std::unique_ptr<stream> link_setup::take_if_parked(std::uint64_t ticket) {
  const auto* state = std::get_if<parked>(&state_);
  if (state == nullptr || state->ticket != ticket) {
    return nullptr;
  }
  std::unique_ptr<stream> taken = std::move(parts_.connection);
  taken->on_ready([] {});
  fail({errc::cancelled, "the connection is a part of another link"});
  return taken;
}

void link_setup::end() {
  state_.emplace<ended>();
  if (deadline_) {
    node_.loop.loop().cancel(*std::exchange(deadline_, std::nullopt));
  }
}

void link_setup::succeed() {
  end();
  node_.owner.on_set_up(*this, std::move(parts_));
}

void link_setup::fail(const error& reason, std::uint64_t linked_already) {
  if (std::holds_alternative<ended>(state_)) {
    return;
  }
  const auto* early = std::get_if<authenticating>(&state_);
  const setup_failure failure{reason, early == nullptr || early->proof.greeted(), early == nullptr,
                              linked_already};
  end();
  parts_ = {.terms = terms()};
  node_.owner.on_failed(*this, failure);
}

void link_setup::queue(const proto::Greeting& greeting) {
  const auto size = static_cast<greeting_size>(greeting.ByteSizeLong());
  unsent_.append(reinterpret_cast<const char*>(&size), sizeof size);
  greeting.AppendToString(&unsent_);
}

bool link_setup::flush() {
  for (std::size_t count = 1; count > 0 && !unsent_.empty(); unsent_.erase(0, count)) {
    count = parts_.connection->write(std::as_bytes(std::span{unsent_})).value();
  }
  return unsent_.empty();
}

std::optional<proto::Greeting> link_setup::receive() {
  while (true) {
    greeting_size size = 0;
    const std::size_t filled = received_.size();
    if (filled >= sizeof size) {
      std::memcpy(&size, received_.data(), sizeof size);
    }
    if (size > max_greeting_size) {
      refuse("a greeting claims {} bytes", size);
    }
    if (filled == sizeof size + size) {
      proto::Greeting whole;
      if (!whole.ParseFromString(std::exchange(received_, {}).substr(sizeof size))) {
        refuse("a greeting is malformed");
      }
      return whole;
    }
    received_.resize(sizeof size + size);
    const std::size_t count =
        parts_.connection->read(std::as_writable_bytes(std::span{received_}.subspan(filled))).value();
    received_.resize(filled + count);
    if (count == 0) {
      return std::nullopt;
    }
  }
}

}  // namespace troupe
