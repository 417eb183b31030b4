// How a client starts a service, or turns a read-only one to another checkpoint.

#include <troupe/actors/parameters/client/client_session.hpp>
#include <troupe/actors/parameters/client/served_model.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

future<bool> parameter_client::session::stand() {
  message<proto::Elect> request;
  *request.body.mutable_client() = connection_->id();
  return call_async(home(), shards_->members().front().actor, request)
      .waiting_for("the client that initialises the parameters to call finish_init")
      .then_result([self = shared_from_this(), generation = shards_->generation()](const auto& elected) {
        if (!elected) {  // Only a service that is initialised outlives its first shard.
          return self->connection_->recover(elected.failure(), generation).then([] { return false; });
        }
        const std::int64_t term = elected.value().body.term();
        if (term > 0) {
          self->draft_.emplace(term, catalog_builder{self->devices_.operators(), {}, std::nullopt});
        }
        return ready_future<bool>(term > 0);
      });
}

parameter_client::session::draft& parameter_client::session::drafting() {
  if (!draft_) {
    fail(errc::invalid_state, "{}",
         shards_->is_described() ? "the parameters are initialised already"
                                 : "only a client whose begin_init has returned true may initialise");
  }
  return *draft_;
}

void parameter_client::session::add(const std::string& name, const array_view& values,
                                    const std::optional<optimizer_options>& optimizer) {
  draft& own = drafting();
  array copy = copier_.copy_of(values);
  own.builder.add(name, values.spec(), optimizer);
  own.values.emplace(name, std::move(copy));
}

std::vector<proto::Member> parameter_client::session::hosts() const {
  std::vector<proto::Member> all;
  std::ranges::transform(connection_->greetings(), std::back_inserter(all), &proto::Attached::member);
  return all;
}

future<void> parameter_client::session::install(const service_options& options) {
  const draft& own = drafting();
  proto::Service service;
  const bool are_linked = std::ranges::all_of(connection_->greetings(), [&](const proto::Attached& shard) {
    return shard.head() != 0 && shard.head() == connection_->greetings().front().head();
  });
  if (options.copies.value_or(1) < 1) {
    refuse("the option 'copies' must be at least 1, not {}", *options.copies);
  }
  if (options.copies.value_or(1) > 1 && !are_linked) {
    refuse("{} copies need shards that are all members of one job, and linked to each other",
           *options.copies);
  }
  service.set_copies(options.copies.value_or(are_linked ? 2 : 1));
  service.set_has_controller(service.copies() > 1 && connection_->greetings().size() > 1);
  service.set_device(options.shard_device);
  service.mutable_trainer_ranks()->Add(trainer_ranks_.begin(), trainer_ranks_.end());
  *service.mutable_catalog() = own.builder.finish(options.consistency, options.clip_norm, options.non_finite);

  service_options given = options;
  given.checkpoints = settled(options.checkpoints, home().disk());
  const std::filesystem::path folder = given.checkpoints.folder;
  const bool has_nothing = service.catalog().parameters().empty() && service.catalog().tables().empty();
  const auto look = [&files = home().disk(), folder] { return is_only_for_reading(files, folder); };
  future<bool> is_served = folder.empty() || has_nothing ? ready_future<bool>(!folder.empty())
                                                         : home().offload(look, offload_start::at_once);
  const auto self = shared_from_this();
  return is_served
      .then([self, service, given](bool only_reads) {
        return only_reads ? self->install_served(service, given.checkpoints.folder)
                          : self->install_own(service, given);
      })
      .then_result([self](const result<void>& outcome) {
        if (!outcome) {
          self->writer_.reset();
          throw outcome.failure().during("initialising the parameters");
        }
        self->draft_.reset();
      });
}

future<void> parameter_client::session::install_own(proto::Service service, const service_options& options) {
  const draft& own = drafting();
  proto::Catalog& wire = *service.mutable_catalog();
  // Parameters that one operator can update come together.
  std::stable_sort(wire.mutable_parameters()->pointer_begin(), wire.mutable_parameters()->pointer_end(),
                   [](const auto* left, const auto* right) {
                     return std::pair{left->spec().type(), left->optimizer()} <
                            std::pair{right->spec().type(), right->optimizer()};
                   });
  std::vector<array> values;
  for (const proto::Catalog::Parameter& entry : wire.parameters()) {
    values.push_back(own.values.at(entry.name()));
  }

  const auto self = shared_from_this();
  const auto install = [self, service, term = own.term](const shard_set::source& from) mutable {
    const manifest* found = self->writer_ ? self->writer_->found() : nullptr;
    service.set_first_step(found != nullptr ? found->step : 0);
    if (self->writer_) {
      *service.mutable_folder() = self->writer_->claim();
    }
    return self->shards_->install(service, self->hosts(), term, from);
  };
  writer_ = options.checkpoints.folder.empty()
                ? nullptr
                : std::make_shared<checkpoint_writer>(home(), options.checkpoints);
  future<shard_set::source> from =
      !writer_ ? ready_future<shard_set::source>(shard_set::source{.values = values})
               : writer_->open().then([self, wire, values, opened = writer_] {
                   return opened->check_seen_by(self->shards_->members()).then([opened, wire, values] {
                     opened->expect(wire, 0, {});
                     return opened->resume(values);
                   });
                 });
  return from.then(install);
}

future<void> parameter_client::session::install_served(proto::Service service,
                                                       const std::filesystem::path& source) {
  service.set_copies(1);
  service.set_has_controller(false);
  service.set_served(source);
  return home()
      .offload([&files = home().disk(), source,
                operators = devices_.operators()] { return open_served(files, source, operators); },
               offload_start::at_once)
      .then([self = shared_from_this(), service](const served_model& found) mutable {
        check_has_all(found, service.catalog());
        *service.mutable_catalog() = found.contents;
        service.set_first_step(found.step);
        return self->shards_->install(service, self->hosts(), self->drafting().term,
                                      {.served = found.place, .state = {found.state}});
      });
}

future<std::int64_t> parameter_client::session::refresh() {
  const proto::Service& service = shards_->service().body;
  if (service.served().empty()) {
    fail(errc::invalid_state, "only a read-only service can be refreshed");
  }
  const std::int64_t step = refreshed_to_.value_or(service.first_step());
  const auto look = [&files = home().disk(), source = service.served(), step,
                     operators = devices_.operators()] {
    return has_newer(files, source, step) ? std::optional{open_served(files, source, operators)}
                                          : std::nullopt;
  };
  return home()
      .offload(look, offload_start::at_once)
      .then([self = shared_from_this(), step](const std::optional<served_model>& found) {
        if (!found || found->step <= step) {
          return ready_future<std::int64_t>(step);
        }
        shard_set& shards = *self->shards_;
        if (found->contents.SerializeAsString() != shards.contents().wire().SerializeAsString()) {
          refuse("{} has other parameters or tables than those that are served", found->place.string());
        }
        message<proto::Reload> order{{}, {found->state}};
        *order.body.mutable_generation() = shards.service().body.generation();
        order.body.set_checkpoint(found->place);
        order.body.set_step(found->step);
        std::vector<future<void>> loaded;
        for (const shard_set::member& shard : shards.members()) {
          loaded.push_back(call_async(self->home(), shard.actor, order));
        }
        return when_all(std::move(loaded)).then([self, now = found->step] {
          return *(self->refreshed_to_ = now);
        });
      });
}

}  // namespace troupe
