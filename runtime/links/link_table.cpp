#include <troupe/runtime/links/link_table.hpp>

#include <algorithm>

namespace troupe {

link_table::link_table(environment& home, channel_factory& channels, const proto::Member& self,
                       job_settings& job, handlers events)
    : context_{home, channels, segments_,          parcels_,           *this,
               self, job,      link_security{job}, job.failure_timeout},
      handlers_{std::move(events)} {}

std::string link_table::listen(const std::string& address) {
  listener_ = context_.home.listen(address, [this](std::unique_ptr<stream> connection) {
    const auto stranger = [](const entry& other) {
      return other.connection->role() == link_role::acceptor && other.connection->is_authenticating();
    };
    if (std::cmp_greater_equal(std::ranges::count_if(links_, stranger), max_strangers + context_.job.size)) {
      std::ranges::find_if(links_, stranger)->connection->close({errc::out_of_memory, "too many strangers"});
    }
    links_.emplace_back(std::make_shared<link>(context_, std::move(connection), link_role::acceptor))
        .connection->start(link::opening_limit);
  });
  return listener_->address();
}

void link_table::dial(const std::string& address, bool pulse, std::optional<duration> limit,
                      dial_callback done) {
  auto dialled = std::make_shared<link>(context_, context_.home.connect(address), link_role::dialler);
  if (pulse) {
    dialled->ask_for_pulse();
  }
  links_.emplace_back(std::move(dialled), std::move(done), address).connection->start(limit);
}

void link_table::visit(const std::string& address, dial_callback done) {
  const auto under_way = std::ranges::find_if(links_, [&](const entry& other) {
    return other.connection->is_guest() && other.address == address && other.on_dialled;
  });
  if (under_way != links_.end()) {
    under_way->on_dialled = [first = std::move(under_way->on_dialled), done = std::move(done)](
                                link& dialled, const result<void>& outcome) {
      first(dialled, outcome);
      done(dialled, outcome);
    };
    return;
  }
  auto dialled = std::make_shared<link>(context_, context_.home.connect(address), link_role::dialler);
  dialled->make_guest();
  links_.emplace_back(std::move(dialled), std::move(done), address).connection->start();
}

link* link_table::link_to(std::uint64_t node) const {
  for (const auto* open : {&open_, &guests_}) {
    if (const auto found = open->find(node); found != open->end()) {
      return found->second;
    }
  }
  return nullptr;
}

link* link_table::link_to(const std::string& address) const {
  const auto found = std::ranges::find_if(links_, [&](const entry& other) {
    return other.connection->is_open() &&
           (other.address == address || other.connection->peer().address() == address);
  });
  return found != links_.end() ? found->connection.get() : nullptr;
}

link* link_table::awaiting(link_role role, std::uint64_t ticket) const {
  const auto found = std::ranges::find_if(links_, [&](const entry& other) {
    return other.connection->role() == role && other.connection->awaited_ticket() == ticket;
  });
  return found != links_.end() ? found->connection.get() : nullptr;
}

void link_table::dial_lane(link& dialled, std::uint64_t ticket) {
  const auto ended = [this, ticket](link&, const result<void>& outcome) {
    if (link* owner = awaiting(link_role::dialler, ticket)) {
      owner->close(outcome.failure());
    }
  };
  const std::string address = find(dialled)->address;
  auto extra = std::make_shared<link>(context_, context_.home.connect(address), link_role::dialler, ticket);
  links_.emplace_back(std::move(extra), ended, address).connection->start();
}

std::unique_ptr<stream> link_table::claim_pulse(std::uint64_t ticket) {
  const auto found =
      std::ranges::find_if(links_, [&](const entry& other) { return other.connection->is_pulse(ticket); });
  if (found == links_.end()) {
    fail(errc::lost_peer, "the connection for its heartbeats has gone");
  }
  std::unique_ptr<stream> claimed = found->connection->take_pulse();
  found->connection->close({errc::cancelled, "the connection has become a pulse"});
  return claimed;
}

void link_table::on_lane_stream(link_role role, std::uint64_t ticket, std::unique_ptr<stream> connection) {
  if (link* owner = awaiting(role, ticket)) {
    owner->take_lane_stream(std::move(connection));
  }
}

std::list<link_table::entry>::iterator link_table::find(const link& wanted) {
  return std::ranges::find(links_, &wanted, [](const entry& other) { return other.connection.get(); });
}

void link_table::admit(const proto::Member& peer) {
  if (is_known(peer.node())) {
    fail(errc::lost_peer, "{} has had a link to this node before", to_string(peer));
  }
}

void link_table::on_open(link& opened) {
  (opened.is_guest() ? guests_ : open_).emplace(opened.peer().node(), &opened);
  if (std::unique_ptr<stream> pulse = opened.take_pulse()) {
    const bool is_first = !pulses_;  // A member's first link is to the head.
    if (is_first) {
      context_.failure_timeout = opened.failure_timeout();
      pulses_.emplace(context_.home, context_.failure_timeout, std::bind_front(&link_table::ban, this));
    }
    pulses_->watch(opened.peer().node(), std::move(pulse), !is_first && !context_.job.head);
  }
  handlers_.on_open(opened);
  if (const dial_callback done = std::exchange(find(opened)->on_dialled, nullptr)) {
    done(opened, {});
  }
}

void link_table::on_close(link& closed, const error& reason) {
  const auto position = find(closed);
  const entry removed = std::move(*position);
  links_.erase(position);
  context_.home.loop().post([keep = removed.connection] {});  // Its own code is still running.
  if (closed.was_opened()) {
    (closed.is_guest() ? guests_ : open_).erase(closed.peer().node());
    banned_.insert(closed.peer().node());
    if (closed.peer_left() && !closed.is_guest()) {
      context_.ranks_that_left.insert(closed.peer().rank());
    }
    if (pulses_) {
      pulses_->forget(closed.peer().node());
    }
    handlers_.on_close(closed, reason);
  } else if (removed.on_dialled) {
    removed.on_dialled(closed, reason);
  } else if (closed.role() == link_role::acceptor && !closed.was_authenticated() && listener_) {
    ++refused_;
    handlers_.on_refusal(reason);
  }
}

void link_table::ban(std::uint64_t node, const error& reason) {
  banned_.insert(node);
  if (const auto found = open_.find(node); found != open_.end()) {
    found->second->drain_and_close(reason);
  }
}

void link_table::close(const error& reason, const std::function<bool(const link&)>& keep) {
  listener_.reset();
  std::vector<std::shared_ptr<link>> all;
  std::ranges::transform(links_, std::back_inserter(all), &entry::connection);
  for (const auto& connection : all) {
    if (!keep || !keep(*connection)) {
      connection->close(reason);
    }
  }
}

}  // namespace troupe
