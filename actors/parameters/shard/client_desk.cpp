#include <troupe/actors/parameters/shard/client_desk.hpp>
#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/membership/services.hpp>
#include <troupe/runtime/node/job_view.hpp>

namespace troupe {
namespace {

election::client id_of(const proto::ClientId& wire) {
  return {wire.node(), wire.number()};
}

}  // namespace

proto::Attached client_desk::attach(const proto::Attach& request, shard_engine* engine) {
  const int trainer = request.trainer();
  proto::Attached attached;
  const job_view& job = job_view::of(self_);
  *attached.mutable_member() = job.self();
  attached.set_head(self_.node().options().topology == topology::star ? 0 : job.head());
  if (trainer >= 0 && engine != nullptr) {
    check_trainers(engine->service(), request.trainers());
  }
  table_.attach(id_of(request.client()), {trainer, request.trainers()});
  watch(request.client().node());
  if (trainer >= 0 && engine != nullptr) {
    attached.set_next_number(engine->rounds().admit(trainer));
    const auto [number, id] =
        std::max(engine->records().last_push(trainer), engine->rounds().newest_waiting(trainer));
    attached.set_last_number(number);
    attached.set_last_id(id);
  }
  return attached;
}

void client_desk::watch(std::uint64_t node) {
  if (watched_.insert(node).second) {
    watch_node(self_, node, [this, node](const error& /*cause*/) {
      watched_.erase(node);
      for (const election::client& client : table_.lose(node)) {
        election_.withdraw(client);
      }
      pass_on_departures();
    });
  }
}

void client_desk::detach(const proto::Detach& notice) {
  table_.detach(id_of(notice.client()), notice.stays(), notice.last_number());
  if (!notice.stays()) {
    election_.withdraw(id_of(notice.client()));
  }
  pass_on_departures();
}

void client_desk::elect(const proto::Elect& request, const deferred<proto::Elected>& call) {
  election_.stand(id_of(request.client()), [call](std::int64_t term) {
    message<proto::Elected> elected;
    elected.body.set_term(term);
    call.reply(elected);
  });
}

void client_desk::open(shard_engine& engine) {
  const proto::Service& service = engine.service();
  election_.close();
  engine_ = &engine;
  trainers_ = service.trainers();
  table_.settle(service.trainers());
  // So that nobody waits for a trainer whose node ends before it has come.
  for (int trainer = 0; trainer < service.trainer_ranks_size(); ++trainer) {
    const result<std::uint64_t> node = job_view::of(self_).node_of_rank(service.trainer_ranks(trainer));
    table_.expect({trainer, service.trainers()}, node ? node.value() : 0);
    if (node) {
      watch(node.value());
    }
  }
  std::ignore = table_.lose(0);
  pass_on_departures();
}

void client_desk::resume(const proto::Resume& order, shard_engine& engine, bool is_new) {
  trainers_ = order.service().trainers();
  for (const proto::Seat& known : order.seats()) {
    engine.records().note_push(known.trainer(), {known.left_at(), known.last_id()});
    if (is_new) {
      table_.adopt(known, *trainers_);
    }
    if (is_new && known.node() != 0) {
      watch(known.node());
    }
  }
  for (int trainer = 0; trainer < *trainers_; ++trainer) {
    if (const proto::Seat own = table_.seat(trainer); own.has_left()) {
      engine.rounds().leave(trainer, own.is_lost() ? std::nullopt : std::optional{own.last_number()});
    }
  }
  engine_ = &engine;
  pass_on_departures();
}

void client_desk::describe(proto::Holdings& holdings, const record_log& records) const {
  for (int trainer = 0; trainer < trainers_.value_or(0); ++trainer) {
    proto::Seat& added = *holdings.add_seats() = table_.seat(trainer);
    added.set_last_number(records.last_push(trainer).first);
    added.set_last_id(records.last_push(trainer).second);
  }
  holdings.set_has_guests(std::ranges::any_of(table_.clients(), [this](const auto& client) {
    return data_plane::of(self_).guest_links().contains(client.first.first);
  }));
}

void client_desk::give_up() {
  has_given_up_ = true;
  pass_on_departures();
}

void client_desk::pass_on_departures() {
  if (trainers_) {
    for (const auto& [who, last_number] : table_.take_departures()) {
      if (engine_ != nullptr) {
        engine_->rounds().leave(who.trainer, last_number);
      }
    }
    if (engine_ != nullptr) {
      engine_->advance();
    }
  }
  if (table_.clients().empty() &&
      (has_given_up_ || (trainers_ ? table_.all_absent(*trainers_) : table_.all_departed()))) {
    on_deserted_();
  }
}

}  // namespace troupe
