#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/lanes/segment_exchange.hpp>
#include <troupe/runtime/testing/simulator/virtual_network.hpp>

#include <fcntl.h>

#include <algorithm>
#include <deque>
#include <optional>

namespace troupe::testing {
namespace {

using namespace std::chrono_literals;

constexpr duration least_latency = 10us;
constexpr duration usual_jitter = 100us;
constexpr duration rare_jitter = 2ms;
constexpr std::size_t rarity = 32;

/// One end's segments. They are real ones, so a store through a stale mapping lands where it would on a host.
class virtual_segments final : public segment_exchange {
public:
  std::weak_ptr<virtual_segments> peer;

private:
  bool send_file(std::uint64_t id, const descriptor& file) override {
    if (const auto other = peer.lock()) {
      other->accept_file(id,
                         descriptor{checked(fcntl(file.get(), F_DUPFD_CLOEXEC, 0), "copying a descriptor")});
    }
    return true;
  }

  void receive_files() override {}
};

}  // namespace

struct virtual_network::stream_end : std::enable_shared_from_this<stream_end> {
  stream_end(place here, int other_rank, std::size_t buffer)
      : where{here}, peer_rank{other_rank}, room{buffer} {}

  /// Lets the owner know, in a task of its own, that it can read or write.
  void notify() {
    if (open && !std::exchange(notified, true)) {
      where.process->home.loop().post([self = shared_from_this()] {
        self->notified = false;
        if (const auto callback = self->on_ready; callback && self->open) {
          callback();
        }
      });
    }
  }

  void finish(const char* reason) {
    ended = ended.value_or(error{errc::lost_peer, reason});
    notify();
  }

  place where;
  int peer_rank;
  std::size_t room;                  // How much more its peer may send before this end reads.
  std::shared_ptr<stream_end> peer;  // Null once this end is closed.
  std::deque<std::function<void(stream_end&)>> on_the_way;
  std::deque<std::byte> received;
  std::shared_ptr<virtual_segments> segments;
  std::optional<error> ended;
  std::function<void()> on_ready;
  bool open = true;
  bool notified = false;
};

class virtual_network::stream_handle final : public stream {
public:
  stream_handle(virtual_network& network, std::shared_ptr<stream_end> end)
      : network_{network}, end_{std::move(end)} {}

  ~stream_handle() override {
    network_.close(*end_);
    end_->on_ready = nullptr;
    end_->segments.reset();
  }

  result<std::size_t> read(std::span<std::byte> target) override {
    std::deque<std::byte>& received = end_->received;
    if (received.empty() && end_->ended) {
      return *end_->ended;
    }
    const std::size_t count = std::min(target.size(), received.size());
    const auto last = received.begin() + static_cast<std::ptrdiff_t>(count);
    std::copy(received.begin(), last, target.begin());
    received.erase(received.begin(), last);
    if (count > 0 && std::exchange(end_->room, end_->room + count) == 0 && end_->peer) {
      end_->peer->notify();
    }
    return count;
  }

  result<std::size_t> write(std::span<const std::byte> source) override {
    if (end_->ended) {
      return *end_->ended;
    }
    const std::size_t count = std::min(source.size(), end_->peer->room);
    if (count > 0) {
      end_->peer->room -= count;
      network_.send(end_->peer,
                    [bytes = std::vector(source.data(), source.data() + count)](stream_end& target) {
                      target.received.insert(target.received.end(), bytes.begin(), bytes.end());
                      target.notify();
                    });
    }
    return count;
  }

  void on_ready(std::function<void()> callback) override { end_->on_ready = std::move(callback); }
  [[nodiscard]] std::string local_host() const override { return network_.host_name(end_->where.rank); }
  [[nodiscard]] bool stays_on_host() const override { return true; }  // And TLS could not be replayed.
  [[nodiscard]] std::shared_ptr<segment_exchange> segments() override { return end_->segments; }

private:
  virtual_network& network_;
  std::shared_ptr<stream_end> end_;
};

class virtual_network::listener_handle final : public listener {
public:
  listener_handle(virtual_network& network, std::string address)
      : network_{network}, address_{std::move(address)} {}
  ~listener_handle() override { network_.listeners_.erase(address_); }

  [[nodiscard]] std::string address() const override { return address_; }

private:
  virtual_network& network_;
  std::string address_;
};

std::string virtual_network::host_name(int rank) const {
  return rank < 0 ? "head" : fmt::format("node{}", rank / ranks_per_host);
}

std::unique_ptr<listener> virtual_network::listen(place where, listener::accept_function accept) {
  std::string address = fmt::format("{}:{}", host_name(where.rank), ++last_port_);
  listeners_.emplace(address, listening{where, std::move(accept)});
  return std::make_unique<listener_handle>(*this, std::move(address));
}

std::unique_ptr<stream> virtual_network::connect(place from, const std::string& address) {
  const auto found = listeners_.find(address);
  const bool refused = found == listeners_.end() || from.process->halted;
  const place to = refused ? from : found->second.where;
  const std::size_t buffer = std::size_t{4096}
                             << world_.random_below(9);  // Small ones make writes fall short.
  const auto near = std::make_shared<stream_end>(from, to.rank, buffer);
  if (refused) {
    near->finish("connection refused");
    return std::make_unique<stream_handle>(*this, near);
  }
  const auto far = std::make_shared<stream_end>(to, from.rank, buffer);
  near->peer = far;
  far->peer = near;
  if (shares_memory && (ranks_per_host == 1 || host_name(from.rank) == host_name(to.rank))) {
    near->segments = std::make_shared<virtual_segments>();
    far->segments = std::make_shared<virtual_segments>();
    near->segments->peer = far->segments;
    far->segments->peer = near->segments;
  }
  ends_.insert(ends_.end(), {near, far});
  send(far, [this, address](stream_end& arrived) {
    arrived.where.process->home.loop().post([this, address, end = arrived.shared_from_this()] {
      auto accepted = std::make_unique<stream_handle>(*this, end);
      if (const auto still = listeners_.find(address); still != listeners_.end()) {
        still->second.accept(std::move(accepted));
      }
    });
  });
  return std::make_unique<stream_handle>(*this, near);
}

void virtual_network::send(const std::shared_ptr<stream_end>& target,
                           std::function<void(stream_end&)> arrival) {
  const route& way = route_between(target->where.rank, target->peer_rank);
  const duration jitter = world_.random_up_to(world_.random_below(rarity) == 0 ? rare_jitter : usual_jitter);
  const duration extra = world_.now() < way.delayed_until ? way.extra : duration{};
  target->on_the_way.push_back(std::move(arrival));
  world_.at(world_.now() + least_latency + jitter + extra, [this, target] { deliver_next(target); });
}

void virtual_network::deliver_next(const std::shared_ptr<stream_end>& target) {
  const time_point stalled_until = route_between(target->where.rank, target->peer_rank).stalled_until;
  if (world_.now() < stalled_until) {
    if (stalled_until != time_point::max()) {
      world_.at(stalled_until + world_.random_up_to(usual_jitter), [this, target] { deliver_next(target); });
    }
  } else if (!target->on_the_way.empty()) {
    const auto arrival = std::move(target->on_the_way.front());
    target->on_the_way.pop_front();
    if (target->open) {
      arrival(*target);
    }
  }
}

void virtual_network::close(stream_end& closed) {
  closed.open = false;
  closed.finish("the connection was closed");
  if (const auto peer = std::exchange(closed.peer, nullptr)) {
    send(peer, [](stream_end& target) { target.finish("the connection was closed"); });
  }
}

void virtual_network::close_all(const process_state& process) {
  std::erase_if(listeners_, [&](const auto& entry) { return entry.second.where.process == &process; });
  for (const std::weak_ptr<stream_end>& known : ends_) {
    if (const auto end = known.lock(); end && end->where.process == &process) {
      close(*end);
    }
  }
}

void virtual_network::reset(int first, int second) {
  for (const std::weak_ptr<stream_end>& known : ends_) {
    const auto end = known.lock();
    if (end && std::minmax(end->where.rank, end->peer_rank) == std::minmax(first, second)) {
      end->on_the_way.clear();
      end->finish("the connection was reset");
    }
  }
}

void virtual_network::stall(int first, int second, time_point until) {
  time_point& stalled_until = route_between(first, second).stalled_until;
  stalled_until = std::max(stalled_until, until);
}

void virtual_network::delay(int first, int second, duration extra, time_point until) {
  route& way = route_between(first, second);
  way.extra = extra;
  way.delayed_until = until;
}

}  // namespace troupe::testing
