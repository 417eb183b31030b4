// The router's dealings with other nodes: handles to their actors, and the frames that they send.

#include <troupe/messages/array_sharing.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>

namespace troupe {
namespace {

proto::Frame make_frame(proto::Frame::Kind kind, std::uint64_t actor, std::uint64_t call = 0) {
  proto::Frame header;
  header.set_kind(kind);
  header.set_actor(actor);
  header.set_call(call);
  return header;
}

std::vector<segment_loan> send_message(link& connection, const codec_table& codecs, proto::Frame header,
                                       const caf::message& content) {
  const detail::message_codec* codec = codecs.find(content);
  if (codec == nullptr) {
    refuse("only a troupe::message can travel between nodes");
  }
  header.set_type(codec->name);
  const detail::open_message opened = codec->open(content);
  std::ranges::for_each(opened.arrays, array_sharing::freeze);
  return connection.send(std::move(header), opened.body, opened.arrays);
}

}  // namespace

class router::remote_actor final : public endpoint {
public:
  using endpoint::endpoint;

  void deliver(std::uint64_t call, caf::message content) override {
    const auto home = owner().peers_.find(address().node);
    if (home == owner().peers_.end()) {  // Its node is being removed, and its own end is next.
      throw error{owner().lost_peers_.at(address().node)};
    }
    std::vector<segment_loan> loans =
        send_message(*home->second.connection, owner().codecs_,
                     make_frame(proto::Frame::CALL, address().actor, call), content);
    if (!loans.empty()) {
      owner().calls_.at(call).loans = std::move(loans);
    }
  }
};

detail::any_actor router::resolve(actor_address address, const std::string& name) {
  const auto gone = [&](const result<void>& outcome) {
    const auto ended = std::make_shared<remote_actor>(*this, address, name);
    ended->outcome_ = outcome;
    return make_handle(ended);
  };
  if (address.node == self_.node()) {
    const auto found = actors_.find(address.actor);
    return found != actors_.end() && found->second.handle ? found->second.handle
                                                          : gone(outcome_of_ended(address.actor));
  }
  const auto found = peers_.find(address.node);
  if (found == peers_.end()) {
    const auto lost = lost_peers_.find(address.node);
    return gone(lost != lost_peers_.end()
                    ? lost->second
                    : make_error(errc::lost_peer, "the node of {} is not in the job", name));
  }
  link& connection = *found->second.connection;
  detail::any_actor& proxy = found->second.proxies[address.actor];
  if (!proxy) {
    const int rank = connection.peer().rank();
    proxy = make_handle(std::make_shared<remote_actor>(
        *this, address, rank < 0 || connection.is_guest() ? name : fmt::format("{} on rank {}", name, rank)));
    connection.send(make_frame(proto::Frame::WATCH, address.actor));
  }
  return proxy;
}

void router::add_peer(link& opened) {
  peer added{.connection = &opened, .lifetime = std::make_shared<int>()};
  added.reply_relay = make_relay(caf_.system(), home_, added.lifetime,
                                 [this, &opened](std::uint64_t call, caf::message content) {
                                   send_reply(opened, call, read_reply(std::move(content)));
                                 });
  peers_.emplace(opened.peer().node(), std::move(added));
}

void router::remove_peer(const link& closed, const error& reason) {
  const auto entry = peers_.extract(closed.peer().node());
  lost_peers_.emplace(entry.key(), reason);
  entry.mapped().lifetime.reset();
  for (const auto& [number, ticket] : entry.mapped().watches) {
    actors_.at(number).actor->unwatch(ticket);
  }
  for (const auto& [number, proxy] : entry.mapped().proxies) {
    end(*endpoint_of(proxy), reason);
  }
}

void router::send_reply(link& connection, std::uint64_t call, const result<caf::message>& outcome) {
  proto::Frame header = make_frame(proto::Frame::REPLY, 0, call);
  if (!outcome) {
    *header.mutable_failure() = to_proto(outcome.failure());
    connection.send(std::move(header));
  } else if (outcome.value().empty()) {
    connection.send(std::move(header));
  } else if (const result<void> sent = detail::attempt(
                 [&] { send_message(connection, codecs_, std::move(header), outcome.value()); });
             !sent) {
    send_reply(connection, call, sent.failure().during("replying"));
  }
}

void router::watch_for(peer& watcher, std::uint64_t number) {
  const auto report = [&watcher, number](const result<void>& outcome) {
    proto::Frame header = make_frame(proto::Frame::ENDED, number);
    if (!outcome) {
      *header.mutable_failure() = to_proto(outcome.failure());
    }
    watcher.watches.erase(number);
    watcher.connection->send(std::move(header));
  };
  if (const auto found = actors_.find(number); found == actors_.end()) {
    report(outcome_of_ended(number));
  } else if (!watcher.watches.contains(number)) {
    watcher.watches.emplace(number, found->second.actor->watch(report));
  }
}

void router::on_frame(link& source, frame& received) {
  const proto::Frame& header = received.header;
  peer& sender = peers_.at(source.peer().node());
  const auto content = [&]() -> result<caf::message> {
    if (header.has_failure()) {
      return from_proto(header.failure());
    }
    return header.type().empty() ? caf::message{}
                                 : codecs_.decode(header.type(), received.body, std::move(received.arrays));
  };

  if (header.kind() == proto::Frame::REPLY) {
    if (const auto answered = calls_.find(header.call()); answered != calls_.end()) {
      answered->second.loans.clear();
    }
    answer(header.call(), content(), source.peer().rank());
  } else if (header.kind() == proto::Frame::WATCH) {
    watch_for(sender, header.actor());
  } else if (header.kind() == proto::Frame::ENDED) {
    if (const auto proxy = sender.proxies.extract(header.actor())) {
      end(*endpoint_of(proxy.mapped()), header.has_failure() ? from_proto(header.failure()) : result<void>{});
    }
  } else if (const auto found = actors_.find(header.actor());
             found != actors_.end()) {  // Else ENDED is on its way.
    local_actor& receiver = *found->second.actor;
    result<caf::message> request = content();
    observe(receiver.label(), source.peer().rank(), request);
    if (request) {
      receiver.enqueue(sender.reply_relay, header.call(), std::move(request).value());
    } else {
      send_reply(source, header.call(), request);
    }
  }
}

}  // namespace troupe
