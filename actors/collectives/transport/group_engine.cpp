#include <troupe/actors/collectives/transport/gpu_staging.hpp>
#include <troupe/actors/collectives/transport/group_engine.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/settings/job_settings.hpp>
#include <troupe/runtime/watch/timeline.hpp>

#include <algorithm>
#include <numeric>

namespace troupe {
namespace {

constexpr unsigned tag_shift = 32;

queue_id transfer_queue(int sender, int receiver, int group_size, int tag) {
  return (static_cast<queue_id>(tag) << tag_shift) + 1 + (static_cast<queue_id>(sender) * group_size) +
         receiver;
}

void announce(request& done) {
  if (done.on_outcome) {
    std::exchange(done.on_outcome, nullptr)();
  }
}

/// How many calls a member that has left completed on a queue. Nothing if it has no part in it.
std::optional<std::uint64_t> completed_by(const proto::LeaveGroup& notice, const call_queue& calls,
                                          queue_id id) {
  if (std::ranges::count(calls.members().members(), notice.rank(), &participants::member::peer) == 0) {
    return std::nullopt;
  }
  const auto found = std::ranges::find(notice.queues(), id, &proto::QueuePosition::queue);
  return found != notice.queues().end() ? found->calls() : 0;
}

void end_queue(call_queue& calls, queue_id id, const proto::LeaveGroup& notice) {
  if (const auto completed = completed_by(notice, calls, id)) {
    calls.end_after(*completed, from_proto(notice.cause()));
  }
}

}  // namespace

std::vector<int> ranks_in_queue(queue_id id, int group_size) {
  if (id > 0) {
    const queue_id pair = static_cast<std::uint32_t>(id) - 1;
    return {static_cast<int>(pair / group_size), static_cast<int>(pair % group_size)};
  }
  std::vector<int> all(group_size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

group_engine::group_engine(node& home) : home_{home.share()}, environment_{&environment_of(home)} {}

std::shared_ptr<group_engine> group_engine::open(node& home) {
  auto opened = std::make_shared<group_engine>(home);
  opened->box_ = data_plane::of(home).parcels().open(opened);
  return opened;
}

template <class Work>
void group_engine::guarded(const Work& work) {
  try {
    work();
  } catch (const std::exception&) {
    give_up(error::from());
  }
}

void group_engine::start(const proto::GroupFormed& formed, int rank, std::optional<duration> timeout,
                         reports coordinator) {
  formed_ = formed;
  rank_ = rank;
  timeout_ = timeout;
  coordinator_ = std::move(coordinator);
  if (failure_) {
    return;
  }
  std::vector<chunk_transport::address> peers;
  for (const proto::Participant& participant : formed_.participants()) {
    peers.push_back({participant.member().node(), participant.box()});
  }
  peers.push_back({formed_.coordinator().node(), formed_.hub_box()});
  transport_.emplace(data_plane::of(*home_), home_->id(), std::move(peers),
                     queue_for(0).calls.members().chunk_limit());
  for (parcel& received : std::exchange(early_, {})) {
    on_parcel(std::move(received));
  }
}

participants group_engine::participants_of(queue_id id) const {
  std::vector<participants::member> members;
  for (const int rank : ranks_in_queue(id, formed_.participants_size())) {
    members.push_back({rank, formed_.participants(rank).member().rank(), formed_.participants(rank).host()});
  }
  const proto::Participant& first = formed_.participants(0);
  return {std::move(members),
          formed_.hub_box() != 0 ? formed_.participants_size() : -1,
          {first.ride_bytes(), first.local_chunk_bytes(), first.remote_chunk_bytes()}};
}

group_engine::timed_queue& group_engine::queue_for(queue_id id) {
  if (const auto found = queues_.find(id); found != queues_.end()) {
    return found->second;
  }
  participants members = participants_of(id);
  const auto seated = members.members();
  const auto position =
      static_cast<int>(std::ranges::find(seated, rank_, &participants::member::peer) - seated.begin());
  timed_queue& added = queues_.emplace(id, timed_queue{{id, std::move(members), position}}).first->second;
  for (const proto::LeaveGroup& notice : departures_) {
    end_queue(added.calls, id, notice);
  }
  return added;
}

void group_engine::submit(request& call) {
  if (failure_) {
    call.outcome = failure_->during(to_string(call.call));
    announce(call);
    return;
  }
  if (call.partner == request::anyone) {
    await_sender(call);
    return;
  }
  queue_id id = 0;
  if (call.partner >= 0) {
    id = call.sending ? transfer_queue(rank_, call.partner, formed_.participants_size(), call.tag)
                      : transfer_queue(call.partner, rank_, formed_.participants_size(), call.tag);
  }
  if (call.staging != nullptr) {
    const auto nodes_in = [this](queue_id queue) {
      std::vector<std::uint64_t> nodes;
      std::ranges::transform(ranks_in_queue(queue, formed_.participants_size()), std::back_inserter(nodes),
                             [this](int rank) { return formed_.participants(rank).member().node(); });
      return nodes;
    };
    if (formed_.hub_box() == 0) {
      const proto::Participant& first = formed_.participants(0);
      call.staging->open_mesh(nodes_in(0), nodes_in(id), mix(mix(first.member().node(), first.box()), id));
    }
    call.staging->watch_gpu([id, engine = weak_from_this()] {
      if (const auto alive = engine.lock()) {
        alive->queues_.at(id).calls.on_room();
        alive->drive(id, alive->queues_.at(id));
      }
    });
  }
  timed_queue& entry = queue_for(id);
  entry.calls.submit(call);
  drive(id, entry);
}

void group_engine::await_sender(request& call) {
  if (formed_.hub_box() != 0) {
    call.outcome = error{errc::invalid_argument, "in a star, a receive needs its sender's rank"};
    announce(call);
    return;
  }
  const auto give_up_waiting = [this, &call] {
    end_open_receive(call, make_error(errc::timed_out, "no rank has sent anything with tag {} within {:g} s",
                                      call.tag, std::chrono::duration<double>{timeout()}.count()));
  };
  open_receives_.push_back({&call, environment_->after(timeout(), give_up_waiting,
                                                       timeout_ ? event_loop::timer_kind::ordinary
                                                                : event_loop::timer_kind::backstop)});
  const int tag = call.tag;  // A match may end the call.
  for (int sender = 0; sender < formed_.participants_size(); ++sender) {
    match_open_receive(transfer_queue(sender, rank_, formed_.participants_size(), tag));
  }
  end_hopeless_receives();
}

void group_engine::end_open_receive(request& call, const error& cause) {
  const auto open = std::ranges::find(open_receives_, &call, &open_receive::call);
  environment_->loop().cancel(open->deadline);
  open_receives_.erase(open);
  call.outcome = cause;
  announce(call);
  check_idle();
}

void group_engine::end_hopeless_receives() {
  while (!open_receives_.empty() && std::ssize(departures_) + 1 >= formed_.participants_size()) {
    end_open_receive(*open_receives_.front().call,
                     from_proto(departures_.back().cause()).during("receiving from any rank"));
  }
}

void group_engine::match_open_receive(queue_id id) {
  const auto open = std::ranges::find(open_receives_, id >> tag_shift, [](const open_receive& one) {
    return static_cast<queue_id>(one.call->tag);
  });
  if (open == open_receives_.end() || id == 0 || !queues_.contains(id) ||
      !queues_.at(id).calls.is_awaited()) {
    return;
  }
  if (const std::vector<int> pair = ranks_in_queue(id, formed_.participants_size()); pair.back() == rank_) {
    request& call = *open->call;
    environment_->loop().cancel(open->deadline);
    open_receives_.erase(open);
    call.partner = pair.front();
    submit(call);
  }
}

void group_engine::on_parcel(parcel received) {
  if (!transport_) {
    early_.push_back(std::move(received));
    return;
  }
  if (environment_->observer) {
    observe(received);
  }
  const queue_id id = note_of(received).queue;
  timed_queue& entry = queue_for(id);
  guarded([&] { entry.calls.take(*transport_, std::move(received)); });
  drive(id, entry);
}

std::byte* group_engine::landing_for(const parcel& head, std::size_t size) {
  return transport_ ? queue_for(note_of(head).queue).calls.landing_for(note_of(head), size) : nullptr;
}

void group_engine::on_room() {
  for (auto& [id, entry] : queues_) {
    entry.calls.on_room();
    drive(id, entry);
  }
}

void group_engine::drive(queue_id id, timed_queue& entry) {
  if (std::exchange(entry.driving, true)) {  // The outcome of one call has led to the next.
    return;
  }
  while (transport_) {
    if (environment_->recorder != nullptr && !entry.started && entry.calls.current() != nullptr) {
      entry.started = environment_->now();
    }
    request* done = nullptr;
    guarded([&] { done = entry.calls.advance(*transport_); });
    const bool moved = std::exchange(entry.progress, entry.calls.progress()) != entry.calls.progress();
    if (done == nullptr) {
      entry.moved = moved ? environment_->now() : entry.moved;
      break;
    }
    entry.moved.reset();
    stop_deadline(entry);
    if (entry.started) {
      record(id, entry, *done);
    }
    announce(*done);
  }
  entry.driving = false;
  if (entry.calls.current() == nullptr) {
    match_open_receive(id);
    check_idle();
  } else if (!entry.deadline) {
    start_deadline(id, entry);
  }
}

duration group_engine::timeout() const {
  return timeout_.value_or(home_->options().timeout);
}

void group_engine::start_deadline(queue_id id, timed_queue& entry, duration elapsed) {
  entry.deadline = environment_->after(
      timeout() - elapsed, [this, id] { on_deadline(id); },
      timeout_ ? event_loop::timer_kind::ordinary : event_loop::timer_kind::backstop);
}

void group_engine::stop_deadline(timed_queue& entry) {
  if (entry.deadline) {
    environment_->loop().cancel(*std::exchange(entry.deadline, std::nullopt));
  }
}

void group_engine::on_deadline(queue_id id) {
  timed_queue& entry = queues_.at(id);
  if (const duration still = entry.moved ? environment_->now() - *entry.moved : timeout();
      still < timeout()) {
    start_deadline(id, entry, still);
    return;
  }
  proto::Stalled report;
  report.mutable_position()->set_queue(id);
  report.mutable_position()->set_calls(entry.calls.completed() + 1);
  report.set_call(entry.calls.describe(entry.calls.current()->call));
  report.set_seconds(std::chrono::duration<double>{timeout()}.count());
  coordinator_.stalled(std::move(report));
}

void group_engine::when_idle(std::function<void()> action) {
  when_idle_ = std::move(action);
  check_idle();
}

bool group_engine::is_idle() const {
  return open_receives_.empty() && std::ranges::all_of(queues_, [](const auto& entry) {
           return entry.second.calls.current() == nullptr;
         });
}

void group_engine::check_idle() {
  if (when_idle_ && is_idle()) {
    std::exchange(when_idle_, nullptr)();
  }
}

proto::QueuePosition group_engine::position_on(queue_id id) {
  proto::QueuePosition position;
  if (const auto found = queues_.find(id); found != queues_.end()) {
    const timed_queue& entry = found->second;
    position.set_calls(entry.calls.submitted());
    position.set_moving(!failure_ && entry.moved && environment_->now() - *entry.moved < timeout());
  }
  return position;
}

void group_engine::keep_waiting(const proto::QueuePosition& stalled) {
  timed_queue& entry = queues_.at(stalled.queue());
  if (entry.calls.current() != nullptr && entry.calls.completed() + 1 == stalled.calls()) {
    start_deadline(stalled.queue(), entry);
  }
}

void group_engine::on_link_lost(std::uint64_t node, const error& cause) {
  for (int rank = 0; rank < formed_.participants_size(); ++rank) {
    if (formed_.participants(rank).member().node() == node) {
      lost_links_.emplace(rank, cause);
    }
  }
  check_lost_parcels();
}

// The coordinator does not report the loss of a member that has left. But a call is complete once its last
// parcels are queued, and those may have been lost with it.
void group_engine::check_lost_parcels() {
  for (const proto::LeaveGroup& notice : departures_) {
    const auto lost = lost_links_.find(notice.rank());
    for (const auto& [id, entry] : queues_) {
      if (lost != lost_links_.end() && entry.calls.is_under_way() &&
          entry.calls.completed() < completed_by(notice, entry.calls, id).value_or(0)) {
        give_up(lost->second);
      }
    }
  }
}

void group_engine::on_left(const proto::LeaveGroup& notice) {
  departures_.push_back(notice);
  for (auto& [id, entry] : queues_) {
    end_queue(entry.calls, id, notice);
    drive(id, entry);
  }
  end_hopeless_receives();
  check_lost_parcels();
}

void group_engine::fail(const error& cause) {
  if (failure_) {
    return;
  }
  failure_ = cause;
  transport_.reset();
  early_.clear();
  data_plane::of(*home_).parcels().close(box_);
  std::vector<request*> abandoned;
  for (auto& [id, entry] : queues_) {
    stop_deadline(entry);
    std::ranges::copy(entry.calls.abandon(cause), std::back_inserter(abandoned));
  }
  for (const auto& [call, deadline] : std::exchange(open_receives_, {})) {
    environment_->loop().cancel(deadline);
    call->outcome = cause.during(to_string(call->call));
    abandoned.push_back(call);
  }
  for (request* call : abandoned) {
    announce(*call);
  }
  check_idle();
}

void group_engine::give_up(const error& cause) {
  if (!failure_ && coordinator_.gave_up) {
    coordinator_.gave_up(cause);
  }
  fail(cause);
}

void group_engine::leave() {
  leave(error{errc::invalid_state, "this node has left the job"});
}

void group_engine::leave(const error& reason) {
  if (!is_idle()) {
    give_up({errc::lost_peer, "its node has left the job in the middle of a call"});
  }
  if (const reports coordinator = std::exchange(coordinator_, {}); coordinator.left) {
    proto::LeaveGroup notice;
    notice.set_rank(rank_);
    for (const auto& [id, entry] : queues_) {
      proto::QueuePosition& position = *notice.add_queues();
      position.set_queue(id);
      position.set_calls(entry.calls.completed());
    }
    coordinator.left(std::move(notice));
  }
  fail(reason);
}

void group_engine::list_waits(std::vector<std::string>& lines) const {
  for (const open_receive& open : open_receives_) {
    lines.push_back(fmt::format("any rank to send with tag {}", open.call->tag));
  }
  for (const auto& [id, entry] : queues_) {
    if (const request* call = entry.calls.current()) {
      lines.push_back(fmt::format("the others in its call {}, {}", entry.calls.completed() + 1,
                                  entry.calls.describe(call->call)));
    }
  }
}

void group_engine::describe(proto::NodeStatus& status) const {
  for (const auto& [id, entry] : queues_) {
    const request* call = entry.calls.current();
    const auto number = static_cast<std::int64_t>(entry.calls.completed() + 1);
    const std::string activity =
        call != nullptr ? fmt::format("call {} of a group, {}", number, entry.calls.describe(call->call))
                        : "";
    if (id == 0 && rank_ < formed_.participants_size()) {
      proto::NodeStatus::Meeting& meeting = *status.add_meetings();
      meeting.set_key(fmt::format("group {}", formed_.coordinator().actor()));
      meeting.set_reached(static_cast<std::int64_t>(entry.calls.submitted()));
      meeting.set_needed(number);
      meeting.set_activity(activity);
    } else if (call != nullptr) {
      proto::NodeStatus::Call& transfer = *status.add_calls();
      transfer.set_rank(formed_.participants(call->partner).member().rank());
      transfer.set_activity(activity);
    }
  }
}

void group_engine::record(queue_id id, timed_queue& entry, const request& done) {
  const time_point start = std::exchange(entry.started, std::nullopt).value();
  if (environment_->recorder != nullptr) {
    const std::string way = id == 0 ? "" : fmt::format(", {} {}", done.sending ? "to" : "from", done.partner);
    environment_->recorder->add(fmt::format("group {}{}", formed_.coordinator().actor(), way),
                                to_string(done.call), start, environment_->now(), entry.calls.completed());
  }
}

void group_engine::observe(const parcel& received) {
  constexpr std::array<std::string_view, 6> kinds{"agreement", "disagreement", "chunk",
                                                  "loan",      "returned",     "receipt"};
  const note& head = note_of(received);
  proto::Note seen;
  seen.set_text(fmt::format("{} in call {}, {}", kinds.at(static_cast<std::size_t>(head.what)),
                            head.sequence + 1,
                            head.is_summary() ? to_string(head.call) : fmt::format("flow {}", head.flow)));
  const auto seated = queue_for(head.queue).calls.members().members();
  const array payload = array::copy_of(payload_of(received));
  environment_->observer(
      {rank_ < formed_.participants_size() ? fmt::format("group on rank {}", home_->rank()) : "hub",
       head.sender < std::ssize(seated) ? seated[head.sender].job_rank : launcher_rank,
       &seen,
       {&payload, 1},
       nullptr});
}

}  // namespace troupe
