#include <troupe/actors/collectives/transport/card_flows.hpp>
#include <troupe/runtime/loop/environment.hpp>

namespace troupe {
namespace {

// Positions in a rank's loan.
constexpr int lent_input = 0;
constexpr int lent_output = 1;

}  // namespace

std::shared_ptr<card_flows> card_flows::lend(node& home, setup given) {
  auto made = std::make_shared<card_flows>(home, std::move(given));
  const setup& own = made->setup_;
  own.links->lend(own.ticket, {own.input, own.output}, [&home, weak = std::weak_ptr{made}] {
    // In a later turn, so that the borrower's answer has left before this rank may leave the job.
    environment_of(home).after({}, [weak] {
      if (const auto self = weak.lock()) {
        --self->unserved_;
        self->setup_.on_change();
      }
    });
  });
  return made;
}

const array& card_flows::make_output(array_spec spec) {
  return setup_.output = array_copier{home_}.allocate(setup_.card, std::move(spec));
}

future<void> card_flows::move(int peer, int array, std::int64_t first, const troupe::array& own,
                              bool writes) {
  return setup_.links->move(setup_.mesh, setup_.nodes.at(peer), setup_.ticket, {{array, first, own}}, writes);
}

/// Unlike `when_all` it outlasts a failure, since the others may still be using the caller's memory.
future<void> card_flows::all_of(std::vector<future<void>> parts) const {
  const auto first_failure = std::make_shared<result<void>>();
  for (future<void>& part : parts) {
    part = part.then_result([first_failure](const result<void>& outcome) {
      *first_failure = *first_failure ? outcome : *first_failure;
    });
  }
  return when_all(std::move(parts)).then([first_failure] { first_failure->value(); });
}

future<void> card_flows::reduce(const signature& call, const flow& whole) {
  const auto ranks = static_cast<int>(setup_.nodes.size());
  const array_spec spec{call.type, {whole.count}};
  const bool keeps = whole.receiver == flow::everyone || whole.receiver == setup_.position;
  gpu_reduction work{.op = call.op, .type = call.type, .divisor = ranks};
  work.outputs = {keeps ? setup_.output.part(whole.target_first, whole.count)
                        : setup_.links->take_room(setup_.card, spec)};
  for (int rank = 0; rank < ranks; ++rank) {
    work.terms.push_back(rank == setup_.position ? setup_.input.part(whole.source_first, whole.count)
                                                 : setup_.links->take_room(setup_.card, spec));
  }
  std::vector<future<void>> reads;
  for (int turn = 1; turn < ranks; ++turn) {  // So that not all start with the same.
    const int rank = (setup_.position + turn) % ranks;
    reads.push_back(move(rank, lent_input, whole.source_first, work.terms[rank], false));
  }
  const auto self = shared_from_this();
  return all_of(std::move(reads))
      .then([self, work] {
        const auto reducer = std::make_shared<gpu_reducer>(array_copier{self->home_}, self->setup_.card);
        reducer->start(work);
        return reducer->idle().then([reducer] {});
      })
      .then([self, whole, ranks, total = work.outputs.front()] {
        std::vector<future<void>> writes;
        for (int turn = 1; turn < ranks; ++turn) {
          if (const int rank = (self->setup_.position + turn) % ranks;
              whole.receiver == flow::everyone || whole.receiver == rank) {
            writes.push_back(self->move(rank, lent_output, whole.target_first, total, true));
          }
        }
        return self->all_of(std::move(writes));
      });
}

future<void> card_flows::reduce_in_batches(const signature& call, flow rest, std::int64_t batch) {
  flow first = rest;
  first.count = std::min(batch, rest.count);
  rest.count -= first.count;
  rest.source_first += first.count;
  rest.target_first += first.count;
  return reduce(call, first).then([self = shared_from_this(), call, rest, batch] {
    return rest.count > 0 ? self->reduce_in_batches(call, rest, batch) : ready_future();
  });
}

void card_flows::add(const signature& call, const flow& whole, bool is_in_place, std::int64_t batch_bytes) {
  const int self = setup_.position;
  const bool receives = whole.receiver == flow::everyone || whole.receiver == self;
  if (whole.origin == flow::everyone) {
    constexpr std::int64_t grain = 64;  // So that each batch is aligned like the first.
    const std::int64_t batch =
        ((batch_bytes / std::ssize(setup_.nodes) / size_of(call.type) / grain) + 1) * grain;
    if (whole.owner == self) {
      watch(future_from([&] { return reduce_in_batches(call, whole, batch); }));
    } else {
      unserved_ += (receives ? 2 : 1) * (((whole.count - 1) / batch) + 1);
    }
    return;
  }
  if (whole.origin != self) {
    if (receives) {
      watch(move(whole.origin, lent_input, whole.source_first,
                 setup_.output.part(whole.target_first, whole.count), false));
    }
    return;
  }
  unserved_ += whole.receiver == flow::everyone ? std::ssize(setup_.nodes) - 1 : (receives ? 0 : 1);
  if (receives && !is_in_place) {
    array_copier{home_}.copy(setup_.input.part(whole.source_first, whole.count),
                             setup_.output.part(whole.target_first, whole.count).writable());
  }
}

void card_flows::watch(future<void> work) {
  ++running_;
  work.on_ready([self = shared_from_this()](const result<void>& outcome) {
    self->outcome_ = self->outcome_ ? outcome : self->outcome_;
    if (--self->running_ == 0) {
      std::ranges::for_each(std::exchange(self->awaiting_idle_, {}),
                            [](const promise<>& one) { one.complete(); });
    }
    self->setup_.on_change();
  });
}

bool card_flows::is_done() const {
  outcome_.value();
  return running_ == 0 && unserved_ == 0;
}

future<void> card_flows::close() {
  std::vector<future<void>> left;
  left.push_back(setup_.links->end_loan(setup_.ticket));
  if (running_ > 0) {
    left.push_back(awaiting_idle_.emplace_back(home_).get_future());
  }
  return when_all(std::move(left));
}

}  // namespace troupe
