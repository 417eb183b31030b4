#include <troupe/messages/failure.hpp>
#include <troupe/runtime/links/link.hpp>

namespace troupe {

link::link(const link_context& context, std::unique_ptr<stream> connection, link_role role)
    : context_{context},
      role_{role},
      connection_{std::move(connection)},
      handshake_{context.home, role, context.secret} {}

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

void link::start() {
  if (role_ == link_role::acceptor) {
    opening_timer_ = context_.home.after(
        opening_limit, [this] { close({errc::timed_out, "the connection was not set up in time"}); },
        event_loop::timer_kind::backstop);
  }
  connection_->on_ready([this] { authenticate(); });
  authenticate();
}

void link::authenticate() {
  guarded([&] {
    if (handshake_.advance(*connection_).value()) {
      local_host_ = connection_->local_host();
      channel_ = context_.channels.open(std::move(connection_), role_ == link_role::dialler, *this);
    }
  });
}

bool link::may_share_memory() const {
  return context_.lanes != lane_choice::caf && context_.home.descriptors() != nullptr;
}

void link::on_connected() {
  guarded([&] {
    proto::LinkPacket packet;
    proto::LinkPacket::Hello& hello = *packet.mutable_hello();
    *hello.mutable_member() = context_.self;
    hello.set_needs_shared_memory(context_.lanes == lane_choice::shm);
    if (may_share_memory()) {
      offer_.emplace(context_.home, hello);
    }
    channel_->send(packet, {});
  });
}

void link::welcome(const proto::LinkPacket::Hello& hello) {
  std::unique_ptr<lane> shared = may_share_memory() ? take_shm_offer(hello, shared_context()) : nullptr;
  proto::LinkPacket answer;
  if (!shared && (hello.needs_shared_memory() || context_.lanes == lane_choice::shm)) {
    *answer.mutable_refusal() = to_proto(
        make_error(errc::invalid_argument, "the shm lane was asked for, but {} and {} cannot share memory",
                   to_string(hello.member()), to_string(context_.self)));
    channel_->send(answer, {});
    return;  // The dialler closes the link when it has read why.
  }
  *answer.mutable_welcome()->mutable_member() = context_.self;
  answer.mutable_welcome()->set_shared_memory(shared != nullptr);
  channel_->send(answer, {});
  open(hello.member(), std::move(shared));
}

void link::open(const proto::Member& peer, std::unique_ptr<lane> shared) {
  peer_ = peer;
  lane_ =
      shared ? std::move(shared) : std::make_unique<caf_lane>(*channel_, static_cast<lane_events&>(*this));
  offer_.reset();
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
      const bool shared = packet.welcome().shared_memory() && offer_;
      open(packet.welcome().member(), shared ? offer_->complete(shared_context()) : nullptr);
    } else {
      throw packet.has_refusal() ? from_proto(packet.refusal())
                                 : error{errc::invalid_state, "a packet came out of turn"};
    }
  });
}

void link::drain_and_close(const error& reason) {
  if (lane_) {
    lane_->drain();
  }
  close(reason);
}

void link::on_bytes(std::span<const std::byte> bytes) {
  guarded([&] {
    reader_.feed(*lane_, bytes, [this](frame& received) {
      if (received.header.kind() == proto::Frame::GOODBYE) {
        peer_left_ = true;
        close({errc::lost_peer, "it has left the job"});
      } else if (!closed_) {
        context_.events.on_frame(*this, received);
      }
    });
  });
}

void link::on_room() {
  writer_.pump(*lane_);
}

void link::send(proto::Frame header, const google::protobuf::MessageLite* body,
                std::span<const array> arrays) {
  if (!closed_) {
    writer_.add(*lane_, std::move(header), body, arrays);
    writer_.pump(*lane_);
  }
}

void link::close(const error& reason) {
  if (std::exchange(closed_, true)) {
    return;
  }
  connection_.reset();
  if (channel_) {
    channel_->close();
  }
  context_.events.on_close(*this, reason);
}

}  // namespace troupe
