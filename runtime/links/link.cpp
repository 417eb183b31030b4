#include <troupe/messages/failure.hpp>
#include <troupe/runtime/lanes/tcp_lane.hpp>
#include <troupe/runtime/links/link.hpp>

namespace troupe {

link::link(link_context& context, std::unique_ptr<stream> connection, link_role role, std::uint64_t ticket)
    : context_{context},
      role_{role},
      connection_{std::move(connection)},
      handshake_{context.home, role, context.security, ticket} {}

link::~link() {
  if (opening_timer_) {
    context_.home.loop().cancel(*opening_timer_);
  }
}

template <class Work>
void link::guarded(const Work& work) {
  if (closed_) {
    return;
  }
  try {
    work();
  } catch (const std::exception&) {
    close(error::from());
  }
}

void link::start(std::optional<duration> limit) {
  if (limit) {
    opening_timer_ = context_.home.after(
        *limit, [this] { close({errc::lost_peer, "the connection was not set up in time"}); },
        event_loop::timer_kind::backstop);
  }
  connection_->on_ready([this] { authenticate(); });
  authenticate();
}

void link::authenticate() {
  guarded([&] {
    if (!handshake_.advance(connection_).value()) {
      return;
    }
    if (handshake_.ticket() != 0 && handshake_.ticket() % 2 == 0 && role_ == link_role::acceptor) {
      pulse_ = std::move(connection_);  // Until a greeting claims it, or the time for opening ends.
      pulse_->on_ready([] {});
    } else if (handshake_.ticket() != 0) {
      context_.events.on_lane_stream(role_, handshake_.ticket(), std::move(connection_));
      close({errc::cancelled, "the connection has become a lane"});
    } else {
      local_host_ = connection_->local_host();
      channel_ = context_.channels.open(std::move(connection_), role_ == link_role::dialler, *this);
    }
  });
}

bool link::may_share_memory() const {
  return (context_.job.lane == lane_choice::automatic || context_.job.lane == lane_choice::shm) &&
         context_.home.descriptors() != nullptr;
}

void link::on_connected() {
  guarded([&] {
    if (wants_pulse_) {
      ticket_ = (context_.home.random_number() | 2U) & ~std::uint64_t{1};
      context_.events.dial_lane(*this, ticket_);
    } else {
      say_hello(0);
    }
  });
}

void link::say_hello(std::uint64_t pulse_ticket) {
  proto::LinkPacket packet;
  proto::LinkPacket::Hello& hello = *packet.mutable_hello();
  *hello.mutable_member() = context_.self;
  hello.set_guest(guest_);
  hello.set_job(context_.job.id);
  hello.set_command(context_.job.command);
  hello.set_pulse(pulse_ticket);
  hello.set_lane(static_cast<std::uint32_t>(context_.job.lane));
  if (may_share_memory()) {
    offer_.emplace(context_.home, hello);
  }
  channel_->send(packet, {});
}

/// The dialler closes the link when it has read why.
void link::turn_away(const error& reason) {
  proto::LinkPacket answer;
  *answer.mutable_refusal() = to_proto(reason);
  channel_->send(answer, {});
}

result<void> link::check_fits_job(const proto::LinkPacket::Hello& hello) const {
  const job_settings& job = context_.job;
  const std::string self = to_string(context_.self);
  const int rank = hello.member().rank();
  if (job.head && job.rank != launcher_rank) {
    return make_error(errc::invalid_argument, "{} is a job of one", self);
  }
  if (!job.head && rank == launcher_rank) {
    return make_error(errc::invalid_argument, "that is {}; its job is at {}", self, job.address);
  }
  if (!hello.command().empty() && !job.command.empty() && hello.command() != job.command) {
    return make_error(errc::invalid_argument, "that job was started by `troupe {}`", job.command);
  }
  if (!job.id.empty() && hello.job() != job.id && (rank != launcher_rank || !hello.job().empty())) {
    // For a member that has dialled another, this means that the other is gone, and its port is in new hands.
    return make_error(errc::lost_peer, "{} belongs to the job '{}', and this process to '{}'", self, job.id,
                      hello.job());
  }
  if (job.head && job.holds_head && !job.in_kubernetes && context_.ranks_that_left.contains(rank)) {
    // The next program of a script. It dials again, until rank 0 has come to that program too.
    return make_error(errc::invalid_state, "rank {} has left the job there, which has not ended yet", rank);
  }
  return {};
}

void link::welcome(const proto::LinkPacket::Hello& hello) {
  job_settings& job = context_.job;
  if (!hello.guest()) {
    if (const result<void> fits = check_fits_job(hello); !fits) {
      turn_away(fits.failure());
      return;
    }
    job.id = job.id.empty() ? hello.job() : job.id;
  }
  pulse_ = hello.pulse() != 0 ? context_.events.claim_pulse(hello.pulse()) : nullptr;
  std::unique_ptr<lane> shared = may_share_memory() ? take_shm_offer(hello, shared_context()) : nullptr;
  proto::LinkPacket answer;
  const auto asked_for = [&](lane_choice choice) {
    return context_.job.lane == choice || static_cast<lane_choice>(hello.lane()) == choice;
  };
  if (!shared && asked_for(lane_choice::shm) && !(hello.guest() && asked_for(lane_choice::caf))) {
    turn_away(make_error(errc::invalid_argument,
                         "the shm lane was asked for, but {} and {} cannot share memory",
                         to_string(hello.member()), to_string(context_.self)));
    return;
  }
  *answer.mutable_welcome()->mutable_member() = context_.self;
  answer.mutable_welcome()->set_shared_memory(shared != nullptr);
  ticket_ = shared || asked_for(lane_choice::caf) ? 0 : context_.home.random_number() | 1U;
  answer.mutable_welcome()->set_ticket(ticket_);
  answer.mutable_welcome()->set_failure_timeout_nanoseconds(failure_timeout_.count());
  answer.mutable_welcome()->set_job(job.id);
  answer.mutable_welcome()->set_traced(!job.trace.empty());
  channel_->send(answer, {});
  peer_ = hello.member();
  guest_ = hello.guest();
  if (ticket_ == 0) {
    open(std::move(shared));
  }
}

void link::on_welcome(const proto::LinkPacket::Welcome& answer) {
  peer_ = answer.member();
  failure_timeout_ = duration{answer.failure_timeout_nanoseconds()};
  peer_traces_ = answer.traced();
  if (!guest_ && context_.job.rank == launcher_rank && context_.job.id.empty()) {
    context_.job.id = answer.job();
  }
  ticket_ = answer.ticket();
  if (ticket_ != 0) {
    context_.events.dial_lane(*this, ticket_);
  } else {
    open(answer.shared_memory() && offer_ ? offer_->complete(shared_context()) : nullptr);
  }
}

void link::take_lane_stream(std::unique_ptr<stream> connection) {
  guarded([&] {
    if (const std::uint64_t ticket = std::exchange(ticket_, 0); ticket % 2 == 0) {
      pulse_ = std::move(connection);
      pulse_->on_ready([] {});
      say_hello(ticket);
      return;
    }
    if (role_ == link_role::dialler) {  // The acceptor has its end by now, since it proved the secret last.
      channel_->close();
    }
    open(std::make_unique<tcp_lane>(std::move(connection), static_cast<lane_events&>(*this)));
    lane_->drain();
  });
}

/// Null stands for the caf lane.
void link::open(std::unique_ptr<lane> chosen) {
  lane_ =
      chosen ? std::move(chosen) : std::make_unique<caf_lane>(*channel_, static_cast<lane_events&>(*this));
  offer_.reset();
  traffic_ = &context_.traffic[lane_->name()];
  if (opening_timer_) {
    context_.home.loop().cancel(*opening_timer_);
  }
  context_.events.admit(peer_);
  opened_ = true;
  context_.events.on_open(*this);
}

void link::on_packet(const proto::LinkPacket& packet, std::span<const std::byte> bytes) {
  guarded([&] {
    if (auto* carried = dynamic_cast<caf_lane*>(lane_.get())) {
      carried->receive(packet, bytes);
    } else if (!lane_ && packet.has_hello()) {
      welcome(packet.hello());
    } else if (!lane_ && packet.has_welcome()) {
      on_welcome(packet.welcome());
    } else {
      throw packet.has_refusal() ? from_proto(packet.refusal())
                                 : error{errc::invalid_state, "a packet came out of turn"};
    }
  });
}

void link::on_disconnected(const error& reason) {
  if (dynamic_cast<tcp_lane*>(lane_.get()) != nullptr) {
    channel_->close();
  } else {
    drain_and_close(reason);
  }
}

void link::drain_and_close(const error& reason) {
  if (lane_) {
    lane_->drain();
  }
  close(reason);
}

void link::on_bytes(std::span<const std::byte> bytes) {
  guarded([&] {
    traffic_->received_bytes += bytes.size();
    reader_.feed(*lane_, bytes, context_.parcels, [this](frame& received) {
      if (received.header.kind() == proto::Frame::GOODBYE) {
        dismissed_ = received.header.has_failure();
        peer_left_ = !dismissed_;
        close(dismissed_ ? from_proto(received.header.failure())
                         : error{errc::lost_peer, "it has left the job"});
      } else if (!closed_ && received.header.kind() != proto::Frame::NOTICE) {
        context_.events.on_frame(*this, received);
      }
    });
  });
}

void link::on_room() {
  const bool was_congested = is_congested();
  writer_.pump(*lane_);
  if (was_congested && !is_congested()) {
    context_.parcels.for_each_box([](parcel_box& box) { box.on_room(); });
  }
}

std::vector<segment_loan> link::send(proto::Frame header, const google::protobuf::MessageLite* body,
                                     std::span<const array> arrays) {
  std::vector<segment_loan> loans;
  if (!closed_) {
    const bool was_congested = is_congested();
    traffic_->sent_bytes += writer_.add(*lane_, context_.segments, std::move(header), body, arrays, loans);
    ++traffic_->sent_messages;
    if (!was_congested) {  // Else the lane calls when it has room.
      writer_.pump(*lane_);
    }
  }
  return loans;
}

void link::send_parcel(parcel_office::box_id box, std::span<const std::byte> head,
                       std::span<const std::byte> payload) {
  if (!closed_) {
    traffic_->sent_bytes += writer_.write_parcel(*lane_, box, head, payload);
    ++traffic_->sent_messages;
  }
}

void link::dismiss(const error& reason) {
  proto::Frame goodbye;
  goodbye.set_kind(proto::Frame::GOODBYE);
  *goodbye.mutable_failure() = to_proto(reason);
  send(std::move(goodbye));
}

bool link::share(const std::shared_ptr<segment>& memory) {
  std::vector<std::uint64_t> freed;
  const bool shared = shares_memory() && lane_->segments()->share(memory, freed);
  if (!freed.empty()) {
    proto::Frame notice;
    notice.set_kind(proto::Frame::NOTICE);
    notice.mutable_freed_segments()->Add(freed.begin(), freed.end());
    send(std::move(notice));
  }
  return shared;
}

void link::close(const error& reason) {
  if (std::exchange(closed_, true)) {
    return;
  }
  connection_.reset();
  pulse_.reset();
  if (lane_) {
    lane_->close();
  }
  if (channel_) {
    channel_->close();
  }
  context_.events.on_close(*this, reason);
}

}  // namespace troupe
