// The shards' initialisation and checkpoints. shard_transfer.cpp has the pushes and pulls.

#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/actors/parameters/shard/shard_work.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/device_name.hpp>
#include <troupe/runtime/links/data_plane.hpp>

namespace troupe {

shard_set::shard_set(node& home, std::vector<member> shards, int trainer, int trainers)
    : home_{home.share()},
      copier_{home},
      shards_{std::move(shards)},
      trainer_{trainer},
      trainers_{trainers} {}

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
    local_gpu_.emplace(local ? copier_.place_of_device(name, shard_work::operator_types(*contents_))
                             : std::nullopt);
  }
  return *local_gpu_;
}

bool shard_set::is_within_reach(const member& shard, const array_view& memory) {
  return !memory.on_gpu() ||
         (shard.node == home_->id() && local_gpu() && copier_.place_of(memory) == local_gpu());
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
array shard_set::beyond_recall(array piece) const {
  const auto lent = std::ranges::find_if(
      borrowed_, [&](const segment_loan& one) { return one.home->holds(piece.bytes()); });
  if (lent == borrowed_.end()) {
    return piece;
  }
  const std::shared_ptr<const mapping> second = lent->home->second_mapping();
  std::byte* place = second->bytes().data() + (piece.bytes().data() - lent->home->bytes().data());
  return array_sharing::lend(array::adopt({place, piece.spec(), {.read_only = true}}, second));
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
  if (body.generation() > 0) {
    if (body.generation() > service_.body.generation()) {
      check_trainers(body, trainer_ >= 0 ? trainers_ : body.trainers());
      move_to(std::move(described), trainer_);
    }
    return;
  }
  if (service_.body.generation() > 0) {
    return;
  }
  if (body.shards() != std::ssize(shards_)) {
    refuse("the service has {} shards, and this client lists {}", body.shards(), shards_.size());
  }
  if (trainer_ >= 0) {
    check_trainers(body, trainers_);
  }
  if (!contents_) {
    contents_ = std::make_shared<const catalog>(body.catalog());
    held_ = contents_->split(body.shards());
    service_ = std::move(described);
  }
}

void shard_set::move_to(message<proto::Service> next, int trainer) {
  shards_.clear();
  for (const proto::Service::Place& place : next.body.places()) {
    shards_.push_back({handle_at<shard_actor>(home(), place.shard()), place.shard().node(),
                       fmt::format("rank {}", place.rank())});
  }
  trainer_ = trainer;
  trainers_ = next.body.trainers();
  contents_ = contents_ ? contents_ : std::make_shared<const catalog>(next.body.catalog());
  held_ = contents_->split(next.body.shards());
  service_ = std::move(next);
  local_gpu_.reset();
}

future<void> shard_set::follow(std::uint64_t stale_service) {
  if (service_.body.id() != stale_service) {
    return ready_future();
  }
  message<proto::Describe> request;
  request.body.set_stale(stale_service);
  const promise<> done{*home_};
  const auto silent = std::make_shared<std::size_t>(shards_.size());
  for (const member& shard : std::vector{shards_}) {
    call_async(home(), shard.actor, request)
        .on_ready([self = shared_from_this(), done, silent](result<message<proto::Service>> described) {
          if (described) {
            done.complete(detail::attempt([&] { self->adopt(std::move(described).value()); }));
          } else if (--*silent == 0) {
            done.complete(described.failure());
          }
        });
  }
  return done.get_future();
}

future<std::int64_t> shard_set::capture(proto::Capture request) {
  request.set_service(service_.body.id());
  std::vector<future<message<proto::Captured>>> copied;
  copied.reserve(shards_.size());
  for (const member& shard : shards_) {
    *request.mutable_backup() = service_.body.places(static_cast<int>(copied.size())).backup();
    copied.push_back(call_async(home(), shard.actor, message<proto::Capture>{request}, no_time_limit));
  }
  return when_all(std::move(copied)).then_result([](const auto& all) {
    return all.value().front().body.version();
  });
}

future<void> shard_set::install(proto::Service service, std::int64_t term, const std::string& device,
                                const source& from) {
  service.set_id(home_->random_number());
  service.set_shards(static_cast<int>(shards_.size()));
  service.set_trainers(trainers_);
  service.set_device(device);
  service.set_version(from.versions.empty() ? 0 : std::ranges::max(from.versions));
  for (const member& shard : service.snapshot_nanoseconds() > 0 ? members() : std::span<const member>{}) {
    *service.add_places()->mutable_shard() = address_of(home(), shard.actor);
  }
  const catalog planned{service.catalog()};
  std::vector<future<void>> staged;
  for (const range& held : planned.split(service.shards())) {
    message<proto::Stage> request;
    *request.body.mutable_service() = service;
    request.body.set_term(term);
    request.body.set_shard(static_cast<int>(staged.size()));
    request.body.mutable_files()->Add(from.files.begin(), from.files.end());
    request.body.mutable_versions()->Add(from.versions.begin(), from.versions.end());
    for (int parameter = 0; parameter < std::ssize(from.values); ++parameter) {
      if (const range piece = planned.elements(parameter).within(held); piece.size() > 0) {
        request.arrays.push_back(
            array_sharing::lend(piece.of(from.values[parameter], planned.elements(parameter))));
      }
    }
    staged.push_back(call_async(home(), shards_[staged.size()].actor, std::move(request)));
  }
  message<proto::Commit> commit{{}, from.state};
  commit.body.set_service(service.id());
  const auto self = shared_from_this();
  future<void> committed = when_all(std::move(staged)).then([self, commit] {
    return call_async(self->home(), self->shards_.front().actor, commit);
  });
  return committed.then_result([self, commit, service](const result<void>& outcome) {
    outcome.value();
    for (const member& shard : self->members().subspan(1)) {
      troupe::send(self->home(), shard.actor, message<proto::Commit>{commit.body});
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

future<std::vector<proto::Saved>> shard_set::save(std::span<const std::filesystem::path> files,
                                                  std::int64_t after_push) {
  using reply = result<message<proto::Saved>>;
  std::vector<future<std::optional<reply>>> ended;
  for (const member& shard : shards_) {
    message<proto::Save> request;
    request.body.set_service(service_.body.id());
    request.body.set_file(files[ended.size()].string());
    request.body.set_trainer(std::max(trainer_, 0));
    request.body.set_after_push(after_push);
    ended.push_back(call_async(home(), shard.actor, request).then_result([](reply outcome) {
      return std::optional{std::move(outcome)};
    }));
  }
  return when_all(std::move(ended)).then_result([](const auto& replies) {
    std::vector<proto::Saved> saved;
    std::ranges::transform(replies.value(), std::back_inserter(saved),
                           [](const auto& one) { return one->value().body; });
    return saved;
  });
}

}  // namespace troupe
