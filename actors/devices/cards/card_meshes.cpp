// How a mesh forms and ends, and the actor through which the nodes talk. card_transfers.cpp has the rest.

#include <troupe/actors/devices/cards/card_links.hpp>
#include <troupe/messages/hashing/mix.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/watch/node_status.hpp>

namespace troupe {
namespace {

constexpr const char* service_name = "card links";
constexpr duration forming_poll = std::chrono::milliseconds{2};

const node_local<std::weak_ptr<card_links>> started;

/// Of an odd length, and too long for NCCL's protocols for short messages.
array known_answer(std::uint64_t node) {
  std::vector<std::uint8_t> bytes((std::size_t{256} << 10U) + 3);
  std::ranges::generate(
      bytes, [state = node]() mutable { return static_cast<std::uint8_t>(state = mix(state, 1)); });
  return bytes;
}

}  // namespace

class card_links::service {
public:
  using interface = card_links_actor;
  static constexpr const char* name = service_name;

  service(actor_context& self, std::shared_ptr<card_links> links)
      : self_{self},
        links_{std::move(links)},
        source_{add_status_source(self, [this](proto::NodeStatus& status) { links_->describe(status); })} {}

  ~service() { links_->close(); }

  service(const service&) = delete;
  service& operator=(const service&) = delete;

  interface::behavior_type make_behavior() {
    return {[this](message<proto::MeshOpened>& notice) {
              links_->note_opened(notice.body.mesh(), notice.body.node());
              notice.body.set_is_open(links_->meshes_.at(notice.body.mesh()).now == mesh_state::phase::open);
              return std::move(notice);
            },
            [this](const message<proto::FormMesh>& order) {
              return serve([&] { return links_->form(order.body); });
            },
            [this](const message<proto::CheckMesh>& order) {
              return serve([&] { return links_->check(order.body.mesh()); });
            },
            [this](const message<proto::SettleMesh>& notice) { links_->settle(notice.body); },
            [this](const message<proto::CardTransfer>& asked) {
              return serve([&] { return links_->accept(asked.body); });
            },
            [this](const message<proto::EndTransfer>& asked) {
              return serve([&] { return links_->confirm(asked.body.transfer()); });
            },
            [this](const message<proto::StageTransfer>& asked) {
              return serve([&] { return links_->stage(asked); });
            }};
  }

private:
  template <class Work>
  auto serve(const Work& work) -> decltype(reply_with(std::declval<actor_context&>(), future_from(work))) {
    return reply_with(self_, future_from(work));
  }

  actor_context& self_;
  std::shared_ptr<card_links> links_;
  std::shared_ptr<void> source_;
};

card_links::card_links(node& home) : home_{home.share()}, copier_{home} {}

std::shared_ptr<card_links> card_links::if_started(node& home) {
  return started.on(home).lock();
}

std::shared_ptr<card_links> card_links::of(node& home) {
  std::shared_ptr<card_links> links = if_started(home);
  if (!links) {
    started.on(home) = links = std::make_shared<card_links>(home);
    start_service<service>(home, links);
  }
  return links;
}

card_links_actor card_links::links_on(std::uint64_t node) const {
  return service_on<card_links_actor>(*home_, node, service_name);
}

bool card_links::may_link(std::span<const std::uint64_t> nodes) const {
  const job_view& job = job_view::of(*home_);
  const auto is_beside = [&, members = job.members()](std::uint64_t node) {
    return std::ranges::any_of(members, [&](const auto& one) {
      return one.second.node() == node && one.second.host() == job.self().host();
    });
  };
  const bool within_host =
      environment_of(*home_).process().simulated || std::ranges::all_of(nodes, is_beside);
  return nodes.size() > 1 && std::ranges::adjacent_find(nodes) == nodes.end() &&
         job.settings().allows_nccl(within_host);
}

card_links::mesh_id card_links::open(std::vector<std::uint64_t> nodes, int card) {
  std::ranges::sort(nodes);
  mesh_id id = 0;
  std::ranges::for_each(nodes, [&](std::uint64_t node) { id = mix(id, node); });
  mesh_state& mesh = meshes_[id];
  if (mesh.now != mesh_state::phase::unopened) {
    return id;
  }
  mesh.now = may_link(nodes) ? mesh_state::phase::open : mesh_state::phase::aborted;
  mesh.members = std::move(nodes);
  mesh.card = card;
  if (mesh.now == mesh_state::phase::aborted) {
    return id;
  }
  message<proto::MeshOpened> notice;
  notice.body.set_mesh(id);
  notice.body.set_node(home_->id());
  const bool leads = mesh.members.front() == home_->id();
  for (const std::uint64_t other : std::span{mesh.members}.first(leads ? mesh.members.size() : 1)) {
    // It fails if that node has opened none yet.
    call_async(*home_, links_on(other), notice, no_time_limit)
        .on_ready([self = shared_from_this(), id, other](const result<message<proto::MeshOpened>>& answer) {
          if (answer && answer.value().body.is_open()) {
            self->note_opened(id, other);
          }
        });
  }
  return id;
}

void card_links::note_opened(mesh_id id, std::uint64_t node) {
  mesh_state& mesh = meshes_[id];
  if (mesh.opened.insert(node).second && mesh.now == mesh_state::phase::open &&
      mesh.members.front() == home_->id() && mesh.opened.size() == mesh.members.size()) {
    lead(id);
  }
}

void card_links::lead(mesh_id id) {
  const auto self = shared_from_this();
  const auto ask_all = [self, id]<class Request>(message<Request> request) {
    request.body.set_mesh(id);
    std::vector<future<void>> answers;
    for (const std::uint64_t member : self->meshes_.at(id).members) {
      answers.push_back(call_async(*self->home_, self->links_on(member), request, no_time_limit));
    }
    return when_all(std::move(answers));
  };
  const auto order = std::make_shared<message<proto::FormMesh>>();
  call_nccl([order, card = copier_.driver_of(meshes_.at(id).card)] {
    order->body.set_id(card->load_nccl()->unique_id());
  })
      .then([ask_all, order] { return ask_all(*order); })
      .then([ask_all] { return ask_all(message<proto::CheckMesh>{}); })
      .then([ask_all] { return ask_all(message<proto::SettleMesh>{}); })
      .on_ready([self, id](const result<void>& outcome) {
        if (!outcome) {
          self->abort(id, outcome.failure(), true);
        }
      });
}

future<void> card_links::form(const proto::FormMesh& order) {
  const mesh_id id = order.mesh();
  mesh_state& mesh = meshes_[id];
  if (mesh.now != mesh_state::phase::open) {
    fail(errc::invalid_state, "rank {} has given the mesh up", home_->rank());
  }
  mesh.now = mesh_state::phase::forming;
  for (const std::uint64_t member : mesh.members) {
    await_end_async(*home_, links_on(member)).on_ready([weak = weak_from_this(), id](const result<void>&) {
      if (const auto self = weak.lock()) {
        self->abort(id, {errc::lost_peer, "a member has gone"}, false);
      }
    });
  }
  lend(id, {copier_.copy_of(known_answer(home_->id()), mesh.card)});
  const auto rank = static_cast<int>(std::ranges::find(mesh.members, home_->id()) - mesh.members.begin());
  return call_nccl(
             [end = mesh.end, card = copier_.driver_of(mesh.card), name = order.id(), rank,
              ranks = static_cast<int>(mesh.members.size())] { end->link.emplace(card, name, rank, ranks); })
      .then([self = shared_from_this(), end = mesh.end] {
        return self->await_formed(end,
                                  self->home_->now() + job_view::of(*self->home_).settings().connect_timeout);
      });
}

// Other meshes get their turns between the polls, since their members may have come in another order.
future<void> card_links::await_formed(const std::shared_ptr<endpoint>& end, time_point deadline) {
  const auto is_formed = std::make_shared<bool>();
  return call_nccl([end, is_formed] { *is_formed = end->link && end->link->is_formed(); })
      .then([self = shared_from_this(), end, deadline, is_formed] {
        if (end->is_aborted || (!*is_formed && self->home_->now() > deadline)) {
          fail(errc::timed_out, "not all members have joined the communicator");
        }
        if (*is_formed) {
          return ready_future();
        }
        const promise<> rested{*self->home_};
        environment_of(*self->home_).after(forming_poll, [rested] { rested.complete(); });
        return rested.get_future().then([self, end, deadline] { return self->await_formed(end, deadline); });
      });
}

future<void> card_links::check(mesh_id id) {
  const mesh_state& mesh = meshes_[id];
  std::vector<future<void>> checks;
  for (const std::uint64_t other : mesh.members) {
    if (other != home_->id()) {
      const array expected = known_answer(other);
      const std::array parts{part{0, 0, copier_.allocate(mesh.card, expected.spec())}};
      checks.push_back(through_nccl(other, describe(id, id, parts, false), parts)
                           .then([copier = copier_, expected, arrived = parts[0].own] {
                             if (!std::ranges::equal(copier.copy_of(arrived).bytes(), expected.bytes())) {
                               fail(errc::system, "it has given rank {} a wrong answer",
                                    copier.home().rank());
                             }
                           }));
    }
  }
  return when_all(std::move(checks));
}

void card_links::settle(const proto::SettleMesh& notice) {
  if (notice.has_failure()) {
    abort(notice.mesh(), from_proto(notice.failure()), false);
  } else if (mesh_state& mesh = meshes_[notice.mesh()]; mesh.now == mesh_state::phase::forming) {
    mesh.now = mesh_state::phase::ready;
    std::ignore = end_loan(notice.mesh());
  }
}

void card_links::abort(mesh_id id, const error& cause, bool tells_others) {
  mesh_state& mesh = meshes_[id];
  if (std::exchange(mesh.now, mesh_state::phase::aborted) == mesh_state::phase::aborted) {
    return;
  }
  mesh.end->is_aborted = true;
  if (tells_others && !home_->has_left() && !environment_of(*home_).halted()) {
    const bool is_usual = cause.code() == errc::lost_peer || cause.code() == errc::not_found;
    home_->log(is_usual ? log_level::info : log_level::warning,
               cause.during("arrays between cards go through the host, and not through NCCL").what(),
               "devices");
    message<proto::SettleMesh> notice;
    notice.body.set_mesh(id);
    *notice.body.mutable_failure() = to_proto(cause);
    std::ranges::for_each(mesh.members,
                          [&](std::uint64_t member) { send(*home_, links_on(member), notice); });
  }
  std::vector<transfer_id> unstarted;
  for (const auto& [number, one] : transfers_) {
    if (one.mesh == id && order_.drop(number)) {
      unstarted.push_back(number);
    }
  }
  std::ranges::for_each(unstarted, [&](transfer_id number) { finish(number, cause); });
  loans_.erase(id);
  rooms_.clear();
  std::ignore = call_nccl([end = mesh.end] { end->link.reset(); });
}

bool card_links::carries(mesh_id mesh, array_copier::place memory) const {
  const auto found = meshes_.find(mesh);
  return found != meshes_.end() && found->second.now == mesh_state::phase::ready &&
         memory == found->second.card;
}

std::optional<card_links::mesh_id> card_links::mesh_to(std::uint64_t node, array_copier::place memory) const {
  const auto found = std::ranges::find_if(meshes_, [&](const auto& one) {
    return carries(one.first, memory) && std::ranges::binary_search(one.second.members, node);
  });
  return found != meshes_.end() ? std::optional{found->first} : std::nullopt;
}

void card_links::describe(proto::NodeStatus& status) const {
  std::set<std::uint64_t> peers;
  for (const auto& [id, mesh] : meshes_) {
    if (mesh.now == mesh_state::phase::ready) {
      peers.insert(mesh.members.begin(), mesh.members.end());
    }
  }
  peers.erase(home_->id());
  proto::NodeStatus::Lane& lane = *status.add_lanes();
  lane.set_name("nccl");
  lane.set_links(static_cast<int>(peers.size()));
  lane.set_sent_bytes(sent_bytes_);
  lane.set_received_bytes(received_bytes_);
}

void card_links::close() {
  for (auto& [id, mesh] : meshes_) {
    mesh.now = mesh_state::phase::aborted;
    // The thread that calls NCCL gives up, and the last to hold the communicator aborts it.
    std::exchange(mesh.end, std::make_shared<endpoint>())->is_aborted = true;
  }
  calls_.clear();
  std::vector<transfer_id> unstarted;
  for (const auto& [number, one] : transfers_) {
    if (order_.drop(number)) {
      unstarted.push_back(number);
    }
  }
  std::ranges::for_each(unstarted,
                        [&](transfer_id id) { finish(id, error{errc::cancelled, "the node has ended"}); });
}

}  // namespace troupe
