// The shards' initialisation and checkpoints. shard_transfer.cpp has the pushes and pulls.

#include <troupe/actors/devices/cards/card_links.hpp>
#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/actors/parameters/placement/placement.hpp>
#include <troupe/actors/parameters/shard/shard_work.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/device_name.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/job_view.hpp>

namespace troupe {

shard_set::shard_set(node& home, std::vector<member> shards, int trainer, int trainers)
    : home_{home.share()},
      copier_{home},
      shards_{std::move(shards)},
      trainer_{trainer},
      trainers_{trainers},
      is_guest_{std::ranges::any_of(shards_, [&](const member& shard) {
        return data_plane::of(home).guest_links().contains(shard.node);
      })} {}

node& shard_set::home() const {
  return *home_;
}

link* shard_set::link_to(const member& shard) const {
  return data_plane::of(*home_).link_to(shard.node);
}

bool shard_set::can_lend(const member& shard, std::span<const array> arrays) const {
  const link* route = link_to(shard);
  if (route == nullptr) {
    return shard.node == home_->id();
  }
  return route->shares_memory() && std::ranges::all_of(arrays, [this](const array& memory) {
           return memory.size() == 0 || data_plane::of(*home_).segments().find(memory.bytes()) != nullptr;
         });
}

array_copier::place shard_set::local_gpu() {
  if (!local_gpu_) {
    const std::string& name = shard_device_on(home_->id(), service_.body);
    const bool local = std::ranges::count(shards_, home_->id(), &member::node) > 0 &&
                       device_name::parse(name).task.value_or(home().rank()) == home().rank();
    local_gpu_.emplace(local ? copier_.place_of_device(name, shard_work::operator_types(contents()))
                             : std::nullopt);
  }
  return *local_gpu_;
}

bool shard_set::is_within_reach(const member& shard, const array_view& memory) {
  if (!memory.on_gpu()) {
    return true;
  }
  const array_copier::place card = copier_.place_of(memory);
  if (shard.node == home_->id()) {
    return local_gpu() && card == local_gpu();
  }
  const std::shared_ptr<card_links> links = card_links::if_started(*home_);
  return links && links->mesh_to(shard.node, card);
}

buffer_pool shard_set::make_pool() const {
  const auto allocate = [this](std::int64_t bytes) {
    const bool useful = std::ranges::any_of(
        shards_, [this](const member& shard) { return link_to(shard) != nullptr && can_lend(shard, {}); });
    const array_spec spec{element_type::uint8, {bytes}};
    return useful ? home_->allocate(spec) : array::allocate(spec);
  };
  return buffer_pool{allocate, [this](const array& buffer) {
                       return data_plane::of(*home_).segments().is_retired(buffer.bytes());
                     }};
}

std::optional<array> shard_set::borrow(const array_view& memory) {
  const std::span bytes{memory.data(), static_cast<std::size_t>(memory.size_bytes())};
  data_plane::of(*home_).segments().renew_if_retired(bytes);
  auto owner = data_plane::of(*home_).segments().find(bytes);
  if (owner) {
    borrowed_.emplace_back(owner, bytes);
  } else if (std::ranges::any_of(shards_, [this](const member& shard) { return can_lend(shard, {}); })) {
    return std::nullopt;
  }
  return array::adopt(memory.as_read_only(), std::move(owner));
}

/// For this node's own shard, which would otherwise follow the caller to its copy.
array shard_set::beyond_recall(array part) const {
  const auto lent =
      std::ranges::find_if(borrowed_, [&](const segment_loan& one) { return one.home->holds(part.bytes()); });
  if (lent == borrowed_.end()) {
    return part;
  }
  const std::shared_ptr<const mapping> second = lent->home->second_mapping();
  std::byte* place = second->bytes().data() + (part.bytes().data() - lent->home->bytes().data());
  return array_sharing::lend(array::adopt({place, part.spec(), {.read_only = true}}, second));
}

void shard_set::end_borrowing(bool answered) {
  const std::vector<segment_loan> loans = std::exchange(borrowed_, {});
  if (answered) {
    return;
  }
  for (const member& shard : shards_) {
    if (link* route = home_->has_left() ? nullptr : link_to(shard)) {
      route->copy_backlog();
    }
  }
  std::ranges::for_each(loans, &segment_loan::recall);
}

void shard_set::adopt(message<proto::Service> described) {
  const proto::Service& body = described.body;
  if (trainer_ >= 0) {
    check_trainers(body, trainers_);
  }
  if (body.generation().number() > generation()) {
    move_to(std::move(described), trainer_);
  } else if (!is_described()) {
    if (body.places_size() != std::ssize(shards_)) {
      refuse("the service has {} shards, and this client lists {}", body.places_size(), shards_.size());
    }
    take_service(std::move(described));
  }
}

void shard_set::move_to(message<proto::Service> next, int trainer) {
  const std::vector<member> before = std::exchange(shards_, {});
  for (const proto::Service::Place& place : next.body.places()) {
    const auto known = std::ranges::find(before, place.shard().node(), &member::node);
    shards_.push_back(known != before.end()
                          ? *known
                          : member{handle_at<shard_actor>(home(), place.shard()), place.shard().node(),
                                   fmt::format("rank {}", place.rank())});
  }
  trainer_ = trainer;
  trainers_ = next.body.trainers();
  take_service(std::move(next));
}

void shard_set::take_service(message<proto::Service> next) {
  if (!pieces_ || next.body.generation().service() != service_.body.generation().service()) {
    pieces_ = std::make_shared<const piece_map>(next.body);
  }
  service_ = std::move(next);
  local_gpu_.reset();
  routes_ = routes::of(home_->id(), service_.body, *pieces_);
  owners_.clear();
  std::ranges::transform(service_.body.placement(), std::back_inserter(owners_),
                         [](const auto& piece) { return piece.holders(0); });
  std::ranges::sort(owners_);
  owners_.erase(std::ranges::unique(owners_).begin(), owners_.end());
}

std::vector<shard_set::member> shard_set::owners() const {
  std::vector<member> found;
  std::ranges::transform(owners_, std::back_inserter(found), [this](int shard) { return shards_[shard]; });
  return found;
}

bool shard_set::is_far() const {
  return !std::ranges::all_of(shards_, [this](const member& shard) { return can_lend(shard, {}); });
}

future<void> shard_set::follow() {
  message<proto::Describe> request;
  request.body.set_after(generation());
  const promise<> done{*home_};
  const auto silent = std::make_shared<std::size_t>(shards_.size());
  const auto cause = std::make_shared<std::optional<error>>();
  const auto is_over = std::make_shared<bool>();
  for (const member& shard : std::vector{shards_}) {
    (is_out_of_reach(shard) ? ready_future<message<proto::Service>>(
                                  make_error(errc::lost_peer, "the shard on {} is gone", shard.label))
                            : call_async(home(), shard.actor, request))
        .on_ready([=, self = shared_from_this()](result<message<proto::Service>> described) {
          if (!described) {
            // A shard that lives knows more than the link to one that is lost.
            const bool says_more =
                !*cause || self->link_to(shard) != nullptr || shard.node == self->home_->id();
            *cause = says_more ? described.failure() : *cause;
            if (--*silent == 0) {
              done.complete(**cause);
            }
          } else if (!std::exchange(*is_over, true)) {
            done.complete(detail::attempt([&] { self->adopt(std::move(described).value()); }));
          }
        });
  }
  // If the run still has the shard that this client cannot reach, no later generation will come.
  if (const auto away = std::ranges::find_if(shards_, std::bind_front(&shard_set::is_out_of_reach, this));
      away != shards_.end() && service_.body.slices() > 0) {
    return done.get_future()
        .waiting_for(fmt::format("the run to give up the shard on {}, which is out of reach", away->label))
        .within(3 * std::min(job_view::of(home()).failure_timeout(), duration::max() / 4));
  }
  return done.get_future();
}

future<void> shard_set::reach_newcomers() {
  std::vector<future<void>> reached;
  for (int place = 0; place < service_.body.places_size(); ++place) {
    const proto::Service::Place& entry = service_.body.places(place);
    if (entry.address().empty() || !is_out_of_reach(shards_[place])) {
      continue;
    }
    const auto take = [self = shared_from_this(), place, entry](const result<std::uint64_t>& node) {
      if (!node || node.value() != entry.shard().node()) {
        fail(errc::lost_peer, "the shard on rank {} cannot be reached at {}", entry.rank(), entry.address());
      }
      // A handle that was made with no link stays dead.
      self->shards_.at(place).actor = handle_at<shard_actor>(self->home(), entry.shard());
    };
    reached.push_back(
        reach(home(), entry.address()).within(job_view::of(home()).failure_timeout()).then_result(take));
  }
  return when_all(std::move(reached));
}

future<void> shard_set::install(proto::Service service, std::span<const proto::Member> hosts,
                                std::int64_t term, const source& from) {
  service.mutable_generation()->set_service(home_->random_number());
  service.set_trainers(trainers_);
  service.set_streams(consistency_of(service.catalog()).is_sync() ? 1 : trainers_);
  service.set_version(
      from.stored && !from.stored->versions().empty() ? std::ranges::max(from.stored->versions()) : 0);
  std::vector<candidate> candidates;
  for (const member& shard : shards_) {
    const proto::Member& host = hosts[candidates.size()];
    proto::Service::Place& place = *service.add_places();
    *place.mutable_shard() = address_of(home(), shard.actor);
    place.set_rank(host.rank());
    candidates.push_back({shard.node, place_of(host)});
  }
  const placement holders = first_placement(service, candidates);
  write_placement(service, holders, holders);

  std::vector<message<proto::Stage>> requests(shards_.size());
  const piece_map planned{service};
  for (int piece = 0; piece < planned.dense_pieces() && !from.stored && from.served.empty(); ++piece) {
    for (auto [parameter, end] = planned.parameters(piece); parameter < end; ++parameter) {
      const range whole = planned.contents().elements(parameter);
      const range part = whole.within(planned.elements(piece));
      for (const int shard : service.placement(piece).holders()) {
        if (part.size() > 0) {
          requests[shard].arrays.push_back(array_sharing::lend(part.of(from.values[parameter], whole)));
        }
      }
    }
  }
  std::vector<future<void>> staged;
  for (message<proto::Stage>& request : requests) {
    *request.body.mutable_service() = service;
    request.body.set_term(term);
    request.body.set_served(from.served);
    request.body.set_shard(static_cast<int>(staged.size()));
    if (from.stored) {
      *request.body.mutable_stored() = *from.stored;
    }
    staged.push_back(call_async(home(), shards_[staged.size()].actor, std::move(request)));
  }
  message<proto::Commit> commit{{}, from.state};
  commit.body.set_service(service.generation().service());
  const auto self = shared_from_this();
  future<void> committed = when_all(std::move(staged)).then([self, commit] {
    return call_async(self->home(), self->shards_.front().actor, commit);
  });
  return committed.then([self, commit, service] {
    for (const member& shard : self->members().subspan(1)) {
      troupe::send(self->home(), shard.actor, commit);
    }
    self->adopt({service, commit.arrays});
  });
}

future<void> shard_set::describe(bool wait) {
  message<proto::Describe> request;
  request.body.set_wait(wait);
  return call_async(home(), shards_.front().actor, request)
      .waiting_for("the parameters to be initialised")
      .then([self = shared_from_this()](message<proto::Service> described) {
        self->adopt(std::move(described));
      });
}

future<std::vector<proto::Saved>> shard_set::save(std::span<const proto::Save> orders) {
  std::vector<future<std::optional<reply>>> ended;
  for (const int shard : owners_) {
    message<proto::Exchange> request;
    *request.body.mutable_generation() = service_.body.generation();
    request.body.set_shard(shard);
    request.body.set_trainer(trainer_);
    *request.body.mutable_save() = orders[ended.size()];
    ended.push_back(call_async(home(), shards_[shard].actor, request).then_result([](reply outcome) {
      return std::optional{std::move(outcome)};
    }));
  }
  return when_all(std::move(ended)).then_result([](const auto& replies) {
    std::vector<proto::Saved> saved;
    std::ranges::transform(replies.value(), std::back_inserter(saved),
                           [](const auto& one) { return one->value().body.saved(); });
    return saved;
  });
}

}  // namespace troupe
