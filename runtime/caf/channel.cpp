// The two ends of a channel are CAF actors that find each other through the BASP handshake.

#include <troupe/runtime/caf/caf_host.hpp>
#include <troupe/runtime/caf/logger_guard.hpp>
#include <troupe/runtime/caf/stream_scribe.hpp>

#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/send.hpp>

namespace troupe {

/// A LinkPacket and the bytes beside it. Both are opaque to CAF, whose serializer corrupts some floats and
/// copies vectors element by element.
struct wire_packet {
  std::string header;
  std::vector<std::byte> bytes;
};

caf::error inspect(caf::serializer& sink, wire_packet& packet) {
  auto size = static_cast<std::uint32_t>(packet.bytes.size());
  return caf::error::eval([&] { return sink(packet.header, size); },
                          [&] { return size > 0 ? sink.apply_raw(size, packet.bytes.data()) : caf::none; });
}

caf::error inspect(caf::deserializer& source, wire_packet& packet) {
  constexpr std::uint32_t max_size = 1U << 20U;
  std::uint32_t size = 0;
  if (caf::error failure = source(packet.header, size); failure || size > max_size) {
    return caf::sec::invalid_argument;
  }
  packet.bytes.resize(size);
  return size > 0 ? source.apply_raw(size, packet.bytes.data()) : caf::none;
}

std::string to_string(const wire_packet& packet) {
  return "packet of " + std::to_string(packet.bytes.size()) + " bytes";
}

}  // namespace troupe

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::error)

namespace troupe {
namespace {

/// BASP files published actors under a port. The handshake that reads the entry follows at once, so one will
/// do.
constexpr std::uint16_t basp_port = 1;

/// What a channel and its actor share.
struct channel_state {
  channel_events* events;  // Null once the channel is closed.
  caf::actor peer;
};

caf::behavior channel_end(caf::event_based_actor* self, const std::shared_ptr<channel_state>& state) {
  self->set_default_handler(caf::drop);
  self->set_error_handler([](caf::error&) {});
  return {[self, state](const wire_packet& received) {
            if (state->events == nullptr) {
              return;
            }
            if (!state->peer) {
              state->peer = caf::actor_cast<caf::actor>(self->current_sender());
            }
            if (proto::LinkPacket packet; packet.ParseFromString(received.header)) {
              state->events->on_packet(packet, received.bytes);
            } else {
              state->events->on_disconnected({errc::lost_peer, "a packet is malformed"});
            }
          },
          [state](const error& reason) {
            if (state->events != nullptr) {
              state->events->on_disconnected(reason);
            }
          },
          [self, state](caf::connect_atom, const caf::actor& broker, const caf::io::scribe_ptr& scribe) {
            const auto connected = [state](const caf::node_id&, const caf::strong_actor_ptr& peer,
                                           const std::set<std::string>&) {
              state->peer = caf::actor_cast<caf::actor>(peer);
              if (state->events != nullptr) {
                state->events->on_connected();
              }
            };
            // A failure closes the stream, which is reported above.
            self->request(broker, caf::infinite, caf::connect_atom_v, scribe, basp_port)
                .then(connected, [](const caf::error&) {});
          }};
}

class basp_channel final : public channel {
public:
  basp_channel(caf_host& host, std::int64_t id, std::unique_ptr<stream> connection, bool dialled,
               channel_events& events)
      : state_{std::make_shared<channel_state>(&events)},
        actor_{host.system().spawn<caf::hidden>(channel_end, state_)},
        scribe_{caf::make_counted<stream_scribe>(
            id, std::move(connection), host.executor(),
            [actor = actor_](const error& reason) { caf::anon_send(actor, reason); })} {
    const auto broker = host.system().middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"));
    if (dialled) {
      caf::anon_send(actor_, caf::connect_atom_v, broker, caf::io::scribe_ptr{scribe_});
    } else {
      caf::anon_send(broker, caf::publish_atom_v, caf::io::scribe_ptr{scribe_}, basp_port,
                     caf::actor_cast<caf::strong_actor_ptr>(actor_), std::set<std::string>{});
    }
  }

  ~basp_channel() override { basp_channel::close(); }

  void send(const proto::LinkPacket& packet, std::vector<std::byte> bytes) override {
    if (state_->peer) {
      caf::send_as(actor_, state_->peer, wire_packet{packet.SerializeAsString(), std::move(bytes)});
    }
  }

  void close() override {
    if (std::exchange(state_->events, nullptr) != nullptr) {
      state_->peer = nullptr;
      scribe_->abort();
      caf::anon_send_exit(actor_, caf::exit_reason::kill);
    }
  }

private:
  std::shared_ptr<channel_state> state_;
  caf::actor actor_;
  caf::intrusive_ptr<stream_scribe> scribe_;
};

}  // namespace

std::unique_ptr<channel> caf_host::open(std::unique_ptr<stream> connection, bool dialled,
                                        channel_events& events) {
  const logger_guard spawns;
  return std::make_unique<basp_channel>(*this, ++channels_opened_, std::move(connection), dialled, events);
}

void register_channel_types(caf::actor_system_config& config) {
  config.add_message_type<wire_packet>("troupe::wire_packet");
}

}  // namespace troupe
