#include <troupe/actors/recovery/controller.hpp>
#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <algorithm>

namespace troupe {
namespace {

constexpr std::int64_t generations_per_term = 1'000'000'000;

using parts_by_node = std::vector<std::pair<std::uint64_t, future<void>>>;

/// The wanted holders if all have a copy. Otherwise those that have one, with the wanted owner first.
std::vector<std::uint64_t> next_holders(std::vector<std::uint64_t> present,
                                        const std::vector<std::uint64_t>& wanted) {
  if (std::ranges::all_of(wanted,
                          [&](std::uint64_t node) { return std::ranges::count(present, node) > 0; })) {
    return wanted;
  }
  std::ranges::stable_partition(present, [&](std::uint64_t node) { return node == wanted.front(); });
  return present;
}

}  // namespace

// Each head's generations come after all of the one before.
controller::controller(actor_context& self, events listeners)
    : self_{self},
      events_{std::move(listeners)},
      generation_{job_view::of(self).term() * generations_per_term} {}

shard_actor controller::shard_on(std::uint64_t node) const {
  return handle_at<shard_actor>(self_, members_.at(node).shard);
}

bool controller::remove(std::uint64_t node) {
  members_.erase(node);
  return placed_.erase(node) > 0;
}

candidate controller::as_candidate(std::uint64_t node, bool stands_in) const {
  return {node, place_of(members_.at(node).who), stands_in};
}

void controller::aim_at(std::vector<candidate> candidates) {
  if (candidates != candidates_) {
    candidates_ = std::move(candidates);
    if (!candidates_.empty() && !wanted_.empty()) {
      wanted_ = place(std::move(wanted_), service_.dense_pieces(), candidates_, service_.copies());
    }
  }
}

bool controller::needs_commits(const placement& holders, const terms& given) const {
  if (service_.catalog().returns_sums() || service_.catalog().shards_weights()) {
    return true;
  }
  std::set<std::uint64_t> indispensable;
  for (const std::vector<std::uint64_t>& nodes : holders) {
    if (nodes.size() > 1) {
      return given.in_step.has_value();
    }
    indispensable.insert(nodes.front());
  }
  return given.in_step && !std::ranges::all_of(*given.in_step, [&](std::uint64_t node) {
           return indispensable.contains(node);
         });
}

bool controller::can_improve(const terms& given) const {
  return !is_copying_ && !candidates_.empty() &&
         (holders_ != wanted_ || service_.commits_steps() != needs_commits(holders_, given));
}

void controller::then_all(parts_by_node parts, std::function<void()> go_on) {
  parts.emplace_back(0, ready_future());  // There may be no other.
  const auto count_down = [missing = std::make_shared<std::size_t>(parts.size()),
                           go_on = std::make_shared<std::function<void()>>(std::move(go_on))] {
    if (--*missing == 0) {
      (*go_on)();
    }
  };
  for (auto& [node, part] : parts) {
    then(std::move(part), count_down, node);
  }
}

void controller::after_grace(std::function<void()> work) {
  self_.heartbeat(
      3 * std::min(job_view::of(self_).failure_timeout(), duration::max() / 4),
      [this, work = std::move(work)] { await_records(self_).then(self_, work, [](const error&) {}); });
}

void controller::expect_loss(const error& cause) {
  after_grace([this, cause, generation = generation_] {
    if (generation == generation_) {
      events_.on_failure(0, cause);
    }
  });
}

void controller::adopt(proto::Service service) {
  service_ = std::move(service);
  wanted_ = holders_ = read_placement(service_);
  std::ranges::for_each(members_, [this](const auto& entry) { placed_.insert(entry.first); });
}

void controller::inherit() {
  is_inheriting_ = true;
  std::ranges::for_each(members_, [this](const auto& entry) { placed_.insert(entry.first); });
}

void controller::adopt_newest_service() {
  const proto::Generation known = service_.generation();
  for (auto& [node, report] : reports_) {
    const proto::Generation its = report.service().generation();
    if (its.service() != known.service()) {
      if (its.number() > known.number()) {
        unload();
      }
      report.Clear();
    } else if (its.number() > service_.generation().number() && is_loaded()) {
      service_ = report.service();
      wanted_ = holders_ = read_placement(service_);
      candidates_.clear();
    }
  }
  has_had_stand_ins_ = std::ranges::any_of(service_.places(), &proto::Service::Place::stands_in);
}

void controller::halt(std::function<void()> go_on) {
  ++generation_;
  message<proto::Halt> order;
  order.body.set_service(service_.generation().service());
  order.body.set_next(generation_);
  parts_by_node halted;
  for (const std::uint64_t node : placed_) {
    halted.emplace_back(node, call_async(self_, shard_on(node), order, no_time_limit));
  }
  then_all(std::move(halted), [this, go_on = std::move(go_on)] { ask_for_holdings(go_on); });
}

void controller::ask_for_holdings(std::function<void()> go_on) {
  const auto answers = std::make_shared<std::map<std::uint64_t, message<proto::Holdings>>>();
  message<proto::AskHoldings> request;
  request.body.set_with_service(is_inheriting_);
  parts_by_node asked;
  for (const std::uint64_t node : placed_) {
    asked.emplace_back(node, call_async(self_, shard_on(node), request, no_time_limit)
                                 .then([answers, node](message<proto::Holdings> held) {
                                   (*answers)[node] = std::move(held);
                                 }));
  }
  then_all(std::move(asked), [this, answers, go_on = std::move(go_on)] {
    reports_.clear();
    for (auto& [node, held] : *answers) {
      state_ = held.arrays.empty() ? state_ : held.arrays;
      reports_.emplace(node, std::move(held.body));
    }
    if (is_inheriting_) {
      adopt_newest_service();
    }
    found_ =
        is_loaded() && holds_values() ? settle(holders_, reports_, service_.commits_steps()) : settlement{};
    found_.behind.empty() ? go_on() : catch_up(go_on);
  });
}

void controller::catch_up(std::function<void()> go_on) {
  parts_by_node levelled;
  for (const auto& [node, pieces] : found_.behind) {
    message<proto::CatchUp> order;
    for (const int piece : pieces) {
      proto::CatchUp::Source& source = *order.body.add_sources();
      source.set_piece(piece);
      *source.mutable_shard() = members_.at(found_.holders[piece].front()).shard;
    }
    levelled.emplace_back(node, call_async(self_, shard_on(node), std::move(order), no_time_limit));
  }
  then_all(std::move(levelled), [this, go_on = std::move(go_on)] { ask_for_holdings(go_on); });
}

void controller::settle_at(std::int64_t steps) {
  std::vector<candidate> among = candidates_;
  for (const auto& [node, one] : candidates_.empty() ? members_ : decltype(members_){}) {
    among.push_back(as_candidate(node, false));
  }
  if (among.empty()) {
    return;
  }
  wanted_ = place(std::move(wanted_), service_.dense_pieces(), among, service_.copies());
  if (!holds_values()) {
    found_ = {.holders = wanted_, .least = {steps}, .most = {steps}};
  } else if (!found_.holders.empty()) {
    std::copy_n(wanted_.begin(), service_.dense_pieces(), found_.holders.begin());
    found_.kept.reset();  // The trainers' sums may not be whole.
  }
}

void controller::resume(proto::Resume order, const terms& given, std::function<void()> go_on) {
  // Pieces that are updated in one pass may be a step apart, and a step can be committed only from level
  // ones.
  const bool may_change = !given.in_step || found_.level();
  const placement& wanted = may_change && !candidates_.empty() ? wanted_ : found_.holders;
  std::ranges::transform(found_.holders, wanted, holders_.begin(), next_holders);
  if (may_change && (given.is_between_steps || !service_.commits_steps())) {
    service_.set_commits_steps(given.in_step && (holders_ != wanted || needs_commits(holders_, given)));
  }
  order.mutable_records()->Add(found_.records.begin(), found_.records.end());
  order.set_steps(found_.least.front());
  if (found_.kept) {
    *order.mutable_kept() = *found_.kept;
  }
  start(std::move(order), holders_, wanted, std::move(go_on));
}

void controller::load(proto::Resume order, const terms& given, std::function<void()> go_on) {
  unload();
  service_.mutable_generation()->set_service(self_.random()());
  service_.set_has_controller(true);
  wanted_ = first_placement(service_, candidates_);
  service_.set_commits_steps(needs_commits(wanted_, given));
  placement holders = wanted_;
  // A stand-in need not see the folder, so it learns from the owner.
  for (const candidate& one :
       order.has_stored() || order.has_warm_start() ? candidates_ : std::vector<candidate>{}) {
    if (one.stands_in) {
      std::for_each(holders.begin() + (service_.catalog().returns_sums() ? service_.dense_pieces() : 0),
                    holders.end(), [&](auto& nodes) { std::erase(nodes, one.node); });
    }
  }
  order.set_steps(service_.first_step());
  start(std::move(order), holders, wanted_, [this, holders, go_on = std::move(go_on)] {
    holders_ = holders;
    go_on();
  });
}

void controller::start(proto::Resume order, const placement& holders, const placement& wanted,
                       std::function<void()> go_on) {
  is_inheriting_ = false;
  std::set<std::uint64_t> told = std::exchange(placed_, {});
  for (const placement* lists : {&holders, &wanted}) {
    std::ranges::for_each(*lists, [this](const auto& nodes) { placed_.insert(nodes.begin(), nodes.end()); });
  }
  // The shards of a plain service all keep track of its clients.
  for (const candidate& one : service_.slices() == 0 ? candidates_ : std::vector<candidate>{}) {
    placed_.insert(one.node);
  }
  std::vector<std::uint64_t> nodes{placed_.begin(), placed_.end()};
  // The first shard gives the outcome of an update, so it owns a piece.
  std::ranges::sort(nodes, {}, [&](std::uint64_t node) {
    return std::tuple{node != holders.front().front(), members_.at(node).who.rank(), node};
  });
  has_had_stand_ins_ = has_had_stand_ins_ || std::ranges::any_of(candidates_, &candidate::stands_in);
  service_.clear_places();
  for (const std::uint64_t node : nodes) {
    proto::Service::Place& place = *service_.add_places();
    *place.mutable_shard() = members_.at(node).shard;
    place.set_rank(members_.at(node).who.rank());
    place.set_address(members_.at(node).who.address());
    place.set_stands_in(has_had_stand_ins_ && service_.own_devices().contains(node));
  }
  write_placement(service_, holders, wanted);
  service_.mutable_generation()->set_number(generation_);
  is_copying_ =
      std::ranges::any_of(service_.placement(), [](const auto& entry) { return !entry.learners().empty(); });
  if (!shards_) {
    shards_ = std::make_shared<shard_set>(self_, std::vector<shard_set::member>{}, -1, service_.trainers());
  }
  shards_->move_to({service_}, -1);

  *order.mutable_service() = service_;
  told.insert(placed_.begin(), placed_.end());
  parts_by_node resumed;
  parts_by_node copied;
  for (const std::uint64_t node : told) {
    order.set_shard(has_place(node) ? static_cast<int>(std::ranges::find(nodes, node) - nodes.begin()) : -1);
    resumed.emplace_back(
        node, call_async(self_, shard_on(node), message<proto::Resume>{order, state_}, no_time_limit));
    if (is_copying_ && has_place(node)) {
      message<proto::AwaitCopies> request;
      *request.body.mutable_generation() = service_.generation();
      copied.emplace_back(node, call_async(self_, shard_on(node), request, no_time_limit));
    }
  }
  then_all(std::move(resumed), std::move(go_on));
  if (is_copying_) {
    then_all(std::move(copied), [this] {
      is_copying_ = false;
      events_.on_copied();
    });
  }
}

}  // namespace troupe
