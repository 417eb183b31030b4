#include <troupe/runtime/lanes/striped_stream.hpp>
#include <troupe/runtime/links/link_table.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// Few enough that the failure detector gives up before a stream does.
constexpr int retries_per_timeout = 10;

/// About how many connections a node has for the sake of threads. Each costs a handshake and buffers, and all
/// may be strangers at once.
constexpr int max_further_stripes = link_table::max_strangers;

}  // namespace

link_table::link_table(environment& loop, const proto::Member& self, job_settings& job, handlers events)
    : data_plane{loop.loop()},
      self_{self},
      job_{job},
      security_{job},
      lane_threads_{1, striped_stream::patience},
      context_{loop, segments(), parcels(), *this},
      handlers_{std::move(events)},
      failure_timeout_{job.failure_timeout} {}

std::string link_table::listen(const std::string& address) {
  listener_ = context_.loop.listen(address, [this](std::unique_ptr<stream> connection) {
    const auto is_stranger = [](const pending& other) { return other.setup->is_stranger(); };
    if (std::cmp_greater_equal(std::ranges::count_if(pending_, is_stranger), max_strangers + job_.size)) {
      std::ranges::find_if(pending_, is_stranger)->setup->fail({errc::out_of_memory, "too many strangers"});
    }
    pending_.push_back({std::make_shared<link_setup>(setup_context(), std::move(connection))});
    pending_.back().setup->start(link_setup::usual_limit);
  });
  return listener_->address();
}

void link_table::dial(const link_setup::dial_options& options, std::optional<duration> limit,
                      dial_callback done) {
  const auto under_way = std::ranges::find_if(pending_, [&](const pending& other) {
    return options.guest && other.setup->terms().guest && other.setup->terms().address == options.address;
  });
  if (under_way != pending_.end()) {
    under_way->callbacks.push_back(std::move(done));
    return;
  }
  pending_.push_back({std::make_shared<link_setup>(setup_context(), options), {std::move(done)}});
  pending_.back().setup->start(limit);
}

int link_table::stripes_among(int links) const {
  return std::min(lane_threads_.threads(), 1 + (max_further_stripes / std::max(links, 1)));
}

link* link_table::link_at(const std::string& address) const {
  const auto found = std::ranges::find_if(links_, [&](const auto& entry) {
    return entry.second->terms().address == address || entry.second->peer().address() == address;
  });
  return found != links_.end() ? found->second.get() : nullptr;
}

bool link_table::is_connecting() const {
  return std::ranges::any_of(pending_, [](const pending& other) { return !other.setup->is_stranger(); });
}

void link_table::introduce(proto::Greeting::Hello& hello) {
  *hello.mutable_member() = self_;
  hello.set_job(job_.id);
  hello.set_command(job_.command);
  if (hello.guest()) {
    for (const auto& [node, open] : links_) {
      hello.add_linked(node);
    }
  }
}

void link_table::check_fits_job(const proto::Greeting::Hello& hello) const {
  const std::string self = to_string(self_);
  const int rank = hello.member().rank();
  if (job_.head && job_.rank != launcher_rank) {
    refuse("{} is a job of one", self);
  }
  if (!job_.head && rank == launcher_rank) {
    refuse("that is {}; its job is at {}", self, job_.address);
  }
  if (!hello.command().empty() && !job_.command.empty() && hello.command() != job_.command) {
    refuse("that job was started by `troupe {}`", job_.command);
  }
  if (!job_.id.empty() && hello.job() != job_.id && (rank != launcher_rank || !hello.job().empty())) {
    // For a member that has dialled another, this means that the other is gone, and its port is in new hands.
    fail(errc::lost_peer, "{} belongs to the job '{}', and this process to '{}'", self, job_.id, hello.job());
  }
  if (job_.head && job_.holds_head && !job_.in_kubernetes && !job_.heritage &&
      ranks_that_left_.contains(rank)) {
    // The next program of a script. It dials again, until rank 0 has come to that program too.
    fail(errc::invalid_state, "rank {} has left the job there, which has not ended yet", rank);
  }
}

// A guest calls only if it has no link here. So one that it has made before is dead, unbeknown to this node.
result<void> link_table::check_may_link(const proto::Member& peer, bool is_guest_calling) const {
  const link* earlier = link_to(peer.node());
  if (banned_.contains(peer.node()) || (earlier != nullptr && !earlier->is_guest())) {
    return make_error(errc::lost_peer, "{} has had a link to this node before", to_string(peer));
  }
  if (earlier != nullptr && (!is_guest_calling || earlier->terms().role != link_role::acceptor)) {
    return make_error(errc::invalid_state, "{} and {} have dialled each other", to_string(peer),
                      to_string(self_));
  }
  return {};
}

proto::Greeting::Welcome link_table::admit(const proto::Greeting::Hello& hello) {
  if (!hello.guest()) {
    check_fits_job(hello);
    job_.id = job_.id.empty() ? hello.job() : job_.id;
  }
  if (std::ranges::count(hello.linked(), self_.node()) == 0) {
    check_may_link(hello.member(), hello.guest()).value();
  }
  proto::Greeting::Welcome welcome;
  *welcome.mutable_member() = self_;
  welcome.set_failure_timeout_nanoseconds(failure_timeout_.count());
  welcome.set_job(job_.id);
  welcome.set_traced(!job_.trace.empty());
  return welcome;
}

void link_table::on_welcome(const link_terms& terms, const proto::Greeting::Welcome& welcome) {
  if (!terms.guest && job_.rank == launcher_rank && job_.id.empty()) {
    job_.id = welcome.job();
  }
}

std::unique_ptr<stream> link_table::claim_parked(std::uint64_t ticket) {
  for (const pending& other : pending_) {
    if (std::unique_ptr<stream> claimed = other.setup->take_if_parked(ticket)) {
      return claimed;
    }
  }
  fail(errc::lost_peer, "one of its connections has gone");
}

void link_table::probe(std::uint64_t node) {
  if (const link* silent = link_to(node)) {
    std::ignore = detail::attempt([&] {
      dial({.address = silent->terms().address, .probed_ticket = silent->terms().heartbeat_ticket},
           link_setup::usual_limit, [](const dial_outcome&) {});
    });
  }
}

void link_table::on_silent(std::uint64_t node, const error& cause) {
  if (!handlers_.spares_silent(node, cause)) {
    ban(node, cause);
  }
}

bool link_table::take_probe(std::uint64_t ticket) {
  const auto found = std::ranges::find(
      links_, ticket, [](const auto& entry) { return entry.second->terms().heartbeat_ticket; });
  if (found != links_.end() && detector_) {
    detector_->note_reachable(found->first);
  }
  return found != links_.end();
}

std::vector<link_table::dial_callback> link_table::remove(const link_setup& done) {
  const auto position =
      std::ranges::find(pending_, &done, [](const pending& other) { return other.setup.get(); });
  pending removed = std::move(*position);
  pending_.erase(position);
  context_.loop.loop().post([keep = removed.setup] {});  // Its own code is still running.
  return std::move(removed.callbacks);
}

void link_table::on_set_up(link_setup& done, link_parts parts) {
  const std::uint64_t node = parts.terms.peer.node();
  const std::vector<dial_callback> callbacks = remove(done);
  const auto tell = [&](const dial_outcome& outcome) {
    std::ranges::for_each(callbacks, [&](const dial_callback& callback) { callback(outcome); });
  };
  std::shared_ptr<link> opened;
  bool probes = false;
  try {
    if (!parts.stripes.empty() && !parts.shared) {
      parts.stripes.insert(parts.stripes.begin(), std::move(parts.connection));
      parts.connection = std::make_unique<striped_stream>(std::move(parts.stripes), lane_threads_);
    }
    if (parts.heartbeats) {
      probes = parts.terms.role == link_role::dialler && !parts.heartbeats->stays_on_host();
      parts.heartbeats->retry_every(parts.terms.failure_timeout / retries_per_timeout);
      parts.connection->retry_every(parts.terms.failure_timeout / retries_per_timeout);
    }
    check_may_link(parts.terms.peer, parts.terms.guest && parts.terms.role == link_role::acceptor).value();
    opened = std::make_shared<link>(context_, std::move(parts.terms), std::move(parts.connection),
                                    std::move(parts.shared));
  } catch (const error& reason) {
    tell(setup_failure{reason, true, true});
    return;
  }
  if (link* dead = link_to(node)) {
    dead->drain_and_close({errc::lost_peer, "it has connected again"});
  }
  links_.emplace(node, opened);
  links_like(*opened).emplace(node, opened.get());
  if (parts.heartbeats) {
    if (!detector_) {  // A member's first link is to the head.
      failure_timeout_ = opened->terms().failure_timeout;
      detector_.emplace(context_.loop, failure_timeout_,
                        failure_detector::handlers{std::bind_front(&link_table::on_silent, this),
                                                   std::bind_front(&link_table::probe, this)});
    }
    detector_->watch(
        node, std::move(parts.heartbeats),
        {.between_members = opened->peer().rank() != launcher_rank && !job_.head, .probes = probes});
  }
  handlers_.on_open(*opened);
  tell(opened.get());
  opened->start();
}

void link_table::on_failed(link_setup& done, const setup_failure& failure) {
  link* existing = link_to(failure.linked_already);
  for (const dial_callback& callback : remove(done)) {
    callback(existing != nullptr ? dial_outcome{existing} : failure);
  }
  if (done.terms().role == link_role::acceptor && !failure.was_authenticated && listener_) {
    ++refused_;
    handlers_.on_refusal(failure.reason);
  }
}

void link_table::on_close(link& closed, const link_end& end) {
  const std::uint64_t node = closed.peer().node();
  context_.loop.loop().post([keep = links_.extract(node).mapped()] {});  // Its own code is still running.
  links_like(closed).erase(node);
  if (!closed.is_guest()) {
    banned_.insert(node);
    if (end.how == link_end::kind::peer_left) {
      ranks_that_left_.insert(closed.peer().rank());
    }
  }
  if (detector_) {
    detector_->forget(node);
  }
  handlers_.on_close(closed, end);
}

void link_table::ban(std::uint64_t node, const error& reason) {
  banned_.insert(node);
  if (const auto found = member_links().find(node); found != member_links().end()) {
    found->second->drain_and_close(reason);
  }
}

void link_table::stop_connecting(const error& reason) {
  listener_.reset();
  for (const pending& other : std::list{pending_}) {
    other.setup->fail(reason);
  }
}

void link_table::close(const error& reason) {
  stop_connecting(reason);
  while (!links_.empty()) {
    links_.begin()->second->close({reason});
  }
}

}  // namespace troupe
