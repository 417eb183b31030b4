// Loans, and the transfers that read and write them.

#include <troupe/actors/devices/cards/card_links.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/node/job_view.hpp>

namespace troupe {
namespace {

/// A shard has one for each piece that it holds.
constexpr std::size_t most_rooms = 4096;

transfer_id id_of(const proto::CardTransfer& asked) {
  return {asked.node(), asked.number()};
}

}  // namespace

array card_links::take_room(array_copier::place where, array_spec spec) {
  const auto allocate = [copier = copier_, where](std::int64_t bytes) {
    return copier.allocate(where, {element_type::uint8, {bytes}});
  };
  buffer_pool& pool = rooms_.try_emplace(where, allocate, nullptr, most_rooms).first->second;
  result<array> room = detail::attempt([&] { return pool.take(spec); });
  return !room && room.failure().code() == errc::out_of_memory ? array::allocate(std::move(spec))
                                                               : std::move(room).value();
}

future<void> card_links::call_nccl(std::function<void()> work) {
  future<void> done = calls_.emplace_back(std::move(work), promise<>{*home_}).second.get_future();
  start_next();
  return done;
}

void card_links::start_next() {
  if (is_calling_) {
    return;
  }
  if (calls_.empty()) {
    if (const std::optional<transfer_id> next = order_.take_next()) {
      start(*next);
    }
    return;
  }
  auto [work, done] = std::move(calls_.front());
  calls_.pop_front();
  is_calling_ = true;
  home_->offload(std::move(work), offload_start::at_once)
      .on_ready([self = shared_from_this(), done = done](const result<void>& outcome) {
        done.complete(outcome);
        self->is_calling_ = false;
        self->start_next();
      });
}

void card_links::start(transfer_id id) {
  const transfer& own = transfers_.at(id);
  const mesh_state& mesh = meshes_.at(own.mesh);
  const auto peer = static_cast<int>(std::ranges::find(mesh.members, own.peer) - mesh.members.begin());
  // A lost peer is noticed sooner. This is for what only NCCL waits for, such as a user's own communicator.
  const duration limit =
      3 * std::min<duration>(job_view::of(*home_).failure_timeout(), std::chrono::hours{1});
  call_nccl([end = mesh.end, peer, sends = own.sends, memory = own.memory, clock = detail::loop_of(*home_),
             limit] {
    const auto check = [&, deadline = clock->now() + limit] {
      if (end->is_aborted || clock->halted()) {
        fail(errc::lost_peer, "the mesh has been aborted");
      }
      if (clock->now() > deadline) {
        fail(errc::timed_out, "a transfer has taken three times the failure timeout");
      }
    };
    check();
    end->link.value().transfer(peer, sends, memory, check);
  }).on_ready([self = shared_from_this(), id](const result<void>& outcome) { self->finish(id, outcome); });
}

void card_links::finish(transfer_id id, const result<void>& outcome) {
  const transfer own = std::move(transfers_.extract(id).mapped());
  if (outcome) {
    std::ranges::for_each(own.memory, [&](const array& one) {
      (own.sends ? sent_bytes_ : received_bytes_) += one.bytes().size();
    });
  } else {
    if (const auto lent = own.ticket ? loans_.find(*own.ticket) : loans_.end(); lent != loans_.end()) {
      lent->second.failed.insert(id);
    }
    abort(own.mesh, outcome.failure(), true);
  }
  std::ranges::for_each(own.waiters, [&](const promise<>& waiter) { waiter.complete(outcome); });
}

future<void> card_links::await(transfer_id id) {
  const auto found = transfers_.find(id);
  return found == transfers_.end() ? ready_future() : found->second.waiters.emplace_back(*home_).get_future();
}

void card_links::lend(std::uint64_t ticket, std::vector<array> arrays, std::function<void()> on_served) {
  loans_.insert_or_assign(ticket, loan{std::move(arrays), std::move(on_served)});
}

future<void> card_links::end_loan(std::uint64_t ticket) {
  loans_.erase(ticket);
  std::vector<future<void>> left;
  std::set<mesh_id> meshes;
  for (const auto& [id, one] : transfers_) {
    if (one.ticket == ticket) {
      left.push_back(await(id).then_result([](const result<void>&) {}));
      meshes.insert(one.mesh);
    }
  }
  std::ranges::for_each(meshes, [this](mesh_id id) {
    abort(id, {errc::lost_peer, "a call has ended in the middle of its transfer"}, true);
  });
  return when_all(std::move(left));
}

card_links::loan& card_links::loan_for(const proto::CardTransfer& asked) {
  const auto found = loans_.find(asked.ticket());
  if (found == loans_.end()) {
    fail(errc::lost_peer, "rank {} has taken its arrays back", home_->rank());
  }
  return found->second;
}

std::vector<array> card_links::parts_for(const proto::CardTransfer& asked) {
  std::vector<array> memory;
  for (const proto::CardTransfer::Part& one : asked.parts()) {
    memory.push_back(loan_for(asked).arrays.at(one.array()).part(one.first(), one.count()));
  }
  return memory;
}

message<proto::CardTurn> card_links::accept(const proto::CardTransfer& asked) {
  const mesh_state& mesh = meshes_[asked.mesh()];
  if (mesh.now != mesh_state::phase::forming && mesh.now != mesh_state::phase::ready) {
    fail(errc::lost_peer, "rank {} has aborted the mesh", home_->rank());
  }
  transfers_.emplace(id_of(asked),
                     transfer{asked.mesh(), asked.node(), !asked.writes(), parts_for(asked), asked.ticket()});
  message<proto::CardTurn> answer;
  answer.body.set_turn(order_.answer(id_of(asked), asked.turn()));
  start_next();
  return answer;
}

future<void> card_links::confirm(const proto::CardTransfer& asked) {
  return await(id_of(asked)).then([self = shared_from_this(), asked] {
    const loan& lent = self->loan_for(asked);
    if (lent.failed.contains(id_of(asked))) {
      fail(errc::lost_peer, "the transfer has failed on rank {}", self->home_->rank());
    }
    std::function{lent.on_served}();
  });
}

future<message<proto::Staged>> card_links::stage(const message<proto::StageTransfer>& asked) {
  return await(id_of(asked.body.transfer()))
      .then_result([self = shared_from_this(), asked](const result<void>&) {
        const proto::CardTransfer& wanted = asked.body.transfer();
        message<proto::Staged> answer;
        for (std::size_t next = 0; const array& memory : self->parts_for(wanted)) {
          if (wanted.writes()) {
            self->copier_.copy(asked.arrays.at(next++), memory.writable());
          } else {
            answer.arrays.push_back(self->copier_.copy_of(memory));
          }
        }
        std::function{self->loan_for(wanted).on_served}();
        return answer;
      });
}

message<proto::CardTransfer> card_links::describe(mesh_id mesh, std::uint64_t ticket,
                                                  std::span<const part> parts, bool writes) {
  message<proto::CardTransfer> asked;
  asked.body.set_node(home_->id());
  asked.body.set_number(++asked_);
  asked.body.set_mesh(mesh);
  asked.body.set_ticket(ticket);
  asked.body.set_writes(writes);
  for (const part& one : parts) {
    proto::CardTransfer::Part& added = *asked.body.add_parts();
    added.set_array(one.array);
    added.set_first(one.first);
    added.set_count(one.own.size());
  }
  return asked;
}

future<void> card_links::through_nccl(std::uint64_t lender, message<proto::CardTransfer> asked,
                                      std::span<const part> parts) {
  const transfer_id id = id_of(asked.body);
  const mesh_state& mesh = meshes_[asked.body.mesh()];
  // The lender has heard that the mesh is ready, and so it is, though this node may not have heard.
  if ((mesh.now != mesh_state::phase::forming && mesh.now != mesh_state::phase::ready) ||
      copier_.place_of(parts.front().own) != mesh.card) {
    return ready_future<void>(error{errc::lost_peer, "the mesh does not carry it"});
  }
  transfer& own =
      transfers_.emplace(id, transfer{asked.body.mesh(), lender, asked.body.writes()}).first->second;
  std::ranges::transform(parts, std::back_inserter(own.memory), &part::own);
  asked.body.set_turn(order_.propose(id));
  message<proto::EndTransfer> end;
  *end.body.mutable_transfer() = asked.body;
  future<void> moved = await(id);
  const auto self = shared_from_this();
  call_async(*home_, links_on(lender), std::move(asked), no_time_limit)
      .on_ready([self, id](const result<message<proto::CardTurn>>& answer) {
        if (answer) {
          self->order_.fix(id, answer.value().body.turn());
        } else if (self->order_.drop(id)) {
          self->finish(id, answer.failure());
        }
        self->start_next();
      });
  return moved.then(
      [self, lender, end] { return call_async(*self->home_, self->links_on(lender), end, no_time_limit); });
}

future<void> card_links::through_host(std::uint64_t lender, const proto::CardTransfer& asked,
                                      std::vector<part> parts) {
  message<proto::StageTransfer> request;
  *request.body.mutable_transfer() = asked;
  for (const part& one : asked.writes() ? std::span{parts} : std::span<part>{}) {
    request.arrays.push_back(copier_.copy_of(one.own));
  }
  return call_async(*home_, links_on(lender), std::move(request), no_time_limit)
      .then([copier = copier_, parts = std::move(parts)](const message<proto::Staged>& answer) {
        for (std::size_t i = 0; i < answer.arrays.size(); ++i) {
          copier.copy(answer.arrays[i], parts.at(i).own.writable());
        }
      });
}

future<void> card_links::move(mesh_id mesh, std::uint64_t lender, std::uint64_t ticket,
                              std::vector<part> parts, bool writes) {
  if (parts.empty()) {
    return ready_future();
  }
  const message<proto::CardTransfer> asked = describe(mesh, ticket, parts, writes);
  return through_nccl(lender, asked, parts)
      .then_result([self = shared_from_this(), lender, asked, parts](const result<void>& moved) {
        return moved ? ready_future() : self->through_host(lender, asked.body, parts);
      });
}

}  // namespace troupe
