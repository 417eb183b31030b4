// This does for CAF's BASP instance what its broker would, but with no mailbox in between: behind one, a
// goodbye or the receipt of a loan could overtake a message.

#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/runtime/messaging/envelope.hpp>
#include <troupe/runtime/messaging/local_actor.hpp>
#include <troupe/runtime/messaging/network.hpp>
#include <troupe/runtime/messaging/relay.hpp>
#include <troupe/runtime/messaging/router.hpp>

#include <caf/actor_system.hpp>
#include <caf/binary_deserializer.hpp>
#include <caf/io/basp/instance.hpp>
#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>

#include <set>

namespace troupe {
namespace {

namespace basp = caf::io::basp;

/// A buffer that has held a larger message is freed.
constexpr std::size_t kept_buffer_size = std::size_t{1} << 20U;

caf::io::connection_handle handle_of_node(std::uint64_t node) {
  return caf::io::connection_handle::from_int(static_cast<std::int64_t>(node));
}

void recycle(std::vector<char>& buffer) {
  buffer.clear();
  if (buffer.capacity() > kept_buffer_size) {
    buffer.shrink_to_fit();
  }
}

/// The instance wants a broker, of which it asks nothing but the system.
caf::io::abstract_broker* idle_broker(caf::actor_system& system) {
  return caf::actor_cast<caf::io::basp_broker*>(
      system.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP")));
}

}  // namespace

class network::remote_actor final : public endpoint {
public:
  remote_actor(basp_host& basp, router& owner, actor_address address, int rank)
      : endpoint{owner, address, {}, rank}, basp_{basp} {}

  void deliver(caf::mailbox_element_ptr& letter) override;

private:
  basp_host& basp_;
};

class network::basp_host final : public std::enable_shared_from_this<basp_host>,
                                 private caf::execution_unit,
                                 private caf::proxy_registry::backend,
                                 private basp::instance::callee {
public:
  explicit basp_host(router& owner)
      : execution_unit{&owner.caf().system()},
        callee{owner.caf().system(), *this},
        owner_{owner},
        instance_{idle_broker(system()), *this},
        on_down_{make_relay(owner, system().next_actor_id(), [this](caf::mailbox_element& notice) {
          const caf::type_erased_tuple& down = notice.content();
          proxies().erase(down.get_as<caf::node_id>(1), down.get_as<caf::actor_id>(2),
                          down.get_as<caf::error>(3));
        })} {
    proxy_registry_ptr(&proxies());
    register_envelope(owner.caf().config(), owner.codecs(), arrival_);
  }

  void connect(link& opened) {
    const std::uint64_t node = opened.peer().node();
    const caf::node_id id = to_caf_node(node);
    proxies().erase(id);  // Those that had ended for want of this link.
    lost_peers_.erase(node);
    peers_.emplace(node, peer{&opened, id});
    instance_.tbl().add_direct(handle_of_node(node), id);
  }

  void disconnect(std::uint64_t node, const error& reason) {
    const peer gone = std::move(peers_.extract(node).mapped());
    lost_peers_.insert_or_assign(node, reason);
    instance_.tbl().erase_direct(handle_of_node(node));
    for (const detail::any_actor& proxy : proxies().get_all(gone.id)) {
      if (proxy) {
        proxies().erase(gone.id, proxy->id(), reject(reason));
      }
    }
    proxies().erase(gone.id);
    for (auto& [actor, watchers] : monitors_) {
      watchers.erase(node);
    }
    std::vector<plain_request> unanswered;
    std::erase_if(plain_requests_, [&](const auto& entry) {
      return entry.second.node == node && (unanswered.push_back(entry.second), true);
    });
    for (const plain_request& request : unanswered) {
      bounce(request.sender, request.id, reason);
    }
  }

  [[nodiscard]] link* link_to(std::uint64_t node) const {
    const auto found = peers_.find(node);
    return found != peers_.end() ? found->second.connection : nullptr;
  }

  [[nodiscard]] detail::any_actor proxy_for(actor_address address) {
    const auto found = peers_.find(address.node);
    return found != peers_.end() ? proxies().get_or_put(found->second.id, address.caf_id())
                                 : make_proxy(to_caf_node(address.node), address.caf_id());
  }

  [[nodiscard]] bool is_monitored_by(caf::actor_id actor, std::uint64_t node) const {
    const auto found = monitors_.find(actor);
    return found != monitors_.end() && found->second.contains(node);
  }

  void send(caf::mailbox_element& letter, actor_address receiver) {
    const auto way = peers_.find(receiver.node);
    if (way == peers_.end()) {  // The link has just ended, and the proxy's end is next.
      throw why_unlinked(receiver.node);
    }
    const detail::any_actor& sender = letter.sender;
    const bool is_call = sender == owner_.answer_relay();
    const caf::message content = letter.move_content_to_message();
    const detail::message_codec* codec = owner_.codecs().find(content);
    const detail::open_message opened = codec != nullptr ? codec->open(content) : detail::open_message{};
    for (const array& memory : opened.arrays) {
      if (array_view{memory}.on_gpu()) {
        refuse("a message cannot carry GPU memory");
      }
      array_sharing::freeze(memory);
    }
    if (codec == nullptr && !content.empty()) {
      check_plain(*this, content);
    }
    const caf::message wire = codec != nullptr ? make_envelope(*codec, *opened.body) : content;
    const bool is_own = !is_call && sender && sender->node() == system().node();
    if (is_own && actor_address::from_caf(0, sender->id()).is_plain()) {
      system().registry().put(sender->id(), sender);
    }

    departure_ = {.arrays = opened.arrays, .is_plain = codec == nullptr && !content.empty()};
    instance_.dispatch(this, sender, letter.stages, way->second.id, receiver.caf_id(), 0, letter.mid, wire);
    if (is_call && !loans_.empty()) {
      owner_.note_loans(letter.mid.request_id().integer_value(), std::move(loans_));
    } else if (is_own && letter.mid.is_request()) {
      plain_requests_.emplace(std::pair{sender->id(), letter.mid.request_id()},
                              plain_request{sender, letter.mid, receiver.node});
    }
  }

  void receive(link& source, frame& received) {
    basp::header header;
    caf::binary_deserializer bytes{static_cast<execution_unit*>(this), received.body.data(),
                                   received.body.size()};
    if (bytes(header) || !basp::valid(header) || basp::is_handshake(header)) {
      refuse("a message has a malformed header");
    }
    payload_.assign(received.body.end() - static_cast<std::ptrdiff_t>(bytes.remaining()),
                    received.body.end());
    const caf::message_id id = caf::make_message_id(header.operation_data);
    if (id.is_response() && !plain_requests_.empty()) {
      plain_requests_.erase({header.dest_actor, id.request_id()});
    }
    arrival_ = {&received.arrays, id.is_response()};
    if ((!received.header.plain() || check_readable(source, header)) &&
        instance_.handle(this, handle_of_node(source.peer().node()), header, &payload_) !=
            basp::await_header) {
      refuse("a message is malformed");
    }
    recycle(payload_);
  }

private:
  struct peer {
    link* connection;
    caf::node_id id;
  };

  struct plain_request {
    detail::any_actor sender;
    caf::message_id id;
    std::uint64_t node;
  };

  /// What goes beside the message that CAF is writing.
  struct departure {
    std::span<const array> arrays;
    bool is_plain = false;
  };

  [[nodiscard]] error why_unlinked(std::uint64_t node) const {
    const auto lost = lost_peers_.find(node);
    return lost != lost_peers_.end() ? lost->second
                                     : error{errc::lost_peer, "there is no link to the actor's node"};
  }

  /// CAF drops in silence what it cannot read. This tells whoever would wait for it.
  bool check_readable(const link& source, const basp::header& header) {
    caf::binary_deserializer trial{static_cast<execution_unit*>(this), payload_};
    caf::node_id origin = peers_.at(source.peer().node()).id;
    caf::node_id destination;
    caf::mailbox_element::forwarding_stack stages;
    caf::message content;
    caf::error failure =
        header.operation == basp::message_type::routed_message ? trial(origin, destination) : caf::none;
    failure = caf::error::eval([&] { return failure; }, [&] { return trial(stages); },
                               [&] { return content.load(trial); });
    if (!failure) {
      return true;
    }
    const error reason = make_error(
        errc::invalid_argument, "{} cannot read a message from {}, and may lack an add_message_type: {}",
        to_string(owner_.self()), to_string(source.peer()), system().render(failure));
    const caf::message_id id = caf::make_message_id(header.operation_data);
    if (const detail::any_actor asker = system().registry().get(header.dest_actor);
        asker && id.is_response()) {
      asker->enqueue(nullptr, id, caf::make_message(reject(reason)), nullptr);
    } else if (id.is_request()) {
      bounce(proxies().get_or_put(origin, header.source_actor), id, reason);
    } else {
      owner_.loop()->warn(reason.what());
    }
    return false;
  }

  // The registry is locked meanwhile.
  caf::strong_actor_ptr make_proxy(caf::node_id node, caf::actor_id id) override {
    if (id == caf::invalid_actor_id) {
      return nullptr;
    }
    const auto address = actor_address::from_caf(from_caf_node(node), id);
    const link* way = link_to(address.node);
    const int rank = way != nullptr && !way->is_guest() ? way->peer().rank() : -1;
    detail::any_actor proxy =
        make_remote_proxy(std::make_shared<remote_actor>(*this, owner_, address, rank), node);
    if (way == nullptr) {
      static_cast<caf::actor_proxy*>(proxy->get())->kill_proxy(nullptr, reject(why_unlinked(address.node)));
    } else if (address.actor != actor_address::answers) {  // That one lives as long as the link.
      instance_.write_monitor_message(this, written_, node, id);
      flush(handle_of_node(address.node));
    }
    return proxy;
  }

  void proxy_announced(const caf::node_id& watcher, caf::actor_id id) override {
    const detail::any_actor watched = system().registry().get(id);
    if (!watched) {
      const auto address = actor_address::from_caf(0, id);
      report_end(from_caf_node(watcher), id, to_exit_reason(owner_.actors().outcome_of_ended(address.actor)));
      return;
    }
    const auto [entry, is_new] = monitors_.try_emplace(id);
    entry->second.insert(from_caf_node(watcher));
    if (is_new) {
      watched->get()->attach_functor(
          [self = weak_from_this(), loop = owner_.loop(), id](const caf::error& reason) {
            const detail::loop_guard guard{loop.get()};
            if (const auto alive = self.lock()) {
              alive->on_monitored_ended(id, reason);
            }
          });
    }
  }

  void on_monitored_ended(caf::actor_id id, const caf::error& reason) {
    for (const std::uint64_t watcher : monitors_.at(id)) {
      report_end(watcher, id, reason);
    }
    owner_.loop()->loop().post([self = weak_from_this(), id] {  // Once it has told its links.
      if (const auto alive = self.lock()) {
        alive->monitors_.erase(id);
      }
    });
  }

  void report_end(std::uint64_t watcher, caf::actor_id id, const caf::error& reason) {
    if (const auto way = peers_.find(watcher); way != peers_.end()) {
      const bool can_travel =
          static_cast<bool>(detail::attempt([&] { check_plain(*this, caf::make_message(reason)); }));
      instance_.write_down_message(this, written_, way->second.id, id,
                                   can_travel ? reason : reject(from_caf(reason)));
      flush(handle_of_node(watcher));
    }
  }

  buffer_type& get_buffer(caf::io::connection_handle /*connection*/) override { return written_; }

  void flush(caf::io::connection_handle connection) override {
    const std::unique_ptr<buffer_type, void (*)(buffer_type*)> sent{&written_,
                                                                    [](buffer_type* all) { recycle(*all); }};
    const departure beside = std::exchange(departure_, {});
    proto::Frame header;
    header.set_plain(beside.is_plain);
    link& way = *peers_.at(static_cast<std::uint64_t>(connection.id())).connection;
    const local_actor* sender = local_actor::running_on(owner_);
    loans_ = way.send(std::move(header), {written_.data(), written_.size()}, beside.arrays,
                      sender != nullptr && sender->has_more_to_handle() ? sending::in_bulk : sending::alone);
  }

  void exec_later(caf::resumable* job) override { owner_.caf().executor().exec_later(job); }
  caf::execution_unit* current_execution_unit() override { return this; }

  /// The instance sends it the news that an actor of another node has ended.
  caf::strong_actor_ptr this_actor() override { return on_down_; }

  void learned_new_node_indirectly(const caf::node_id& node) override {
    instance_.tbl().erase_indirect(node);
  }

  // Links have their own handshake and heartbeats.
  // NOLINTBEGIN(readability-named-parameter)
  void finalize_handshake(const caf::node_id&, caf::actor_id, std::set<std::string>&) override {}
  void learned_new_node_directly(const caf::node_id&, bool) override {}
  void purge_state(const caf::node_id&) override {}
  void handle_heartbeat() override {}
  void set_last_hop(caf::node_id*) override {}
  // NOLINTEND(readability-named-parameter)

  router& owner_;
  basp::instance instance_;
  detail::any_actor on_down_;
  std::map<std::uint64_t, peer> peers_;
  std::map<std::uint64_t, error> lost_peers_;
  std::map<caf::actor_id, std::set<std::uint64_t>>
      monitors_;  // The nodes that have a proxy of an actor here.
  std::map<std::pair<caf::actor_id, caf::message_id>, plain_request> plain_requests_;  // Unanswered ones.

  std::vector<char> written_;
  departure departure_;
  std::vector<segment_loan> loans_;  // Of the last message.
  std::vector<char> payload_;
  arrival arrival_;
};

void network::remote_actor::deliver(caf::mailbox_element_ptr& letter) {
  basp_.send(*letter, address());
}

network::network(router& owner) : basp_{std::make_shared<basp_host>(owner)} {}

network::~network() = default;

void network::connect(link& opened) {
  basp_->connect(opened);
}

void network::disconnect(const link& closed, const error& reason) {
  basp_->disconnect(closed.peer().node(), reason);
}

void network::receive(link& source, frame& received) {
  basp_->receive(source, received);
}

detail::any_actor network::proxy_for(actor_address address) {
  return basp_->proxy_for(address);
}

const link* network::link_to(std::uint64_t node) const {
  return basp_->link_to(node);
}

bool network::will_report_end(const caf::actor_addr& actor, std::uint64_t node) const {
  if (!actor || actor.node() != actor.home_system().node() || !basp_->is_monitored_by(actor.id(), node)) {
    return false;
  }
  const auto alive = caf::actor_cast<detail::any_actor>(actor);
  return !alive || alive->get()->getf(caf::abstract_actor::is_terminated_flag);
}

}  // namespace troupe
