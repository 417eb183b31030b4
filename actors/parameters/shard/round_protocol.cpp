#include <troupe/actors/parameters/shard/round_protocol.hpp>

#include <limits>

namespace troupe {
namespace {

std::vector<std::int64_t> least_ledger(piece_holder& holder, int streams) {
  std::vector<std::int64_t> least(streams,
                                  holder.owned().empty() ? 0 : std::numeric_limits<std::int64_t>::max());
  for (const int piece : holder.owned()) {
    std::ranges::transform(least, holder.store().pieces().at(piece).ledger, least.begin(), std::ranges::min);
  }
  return least;
}

}  // namespace

round_protocol::round_protocol(piece_holder& holder, replicator& followers, const proto::Service& service)
    : holder_{holder},
      followers_{followers},
      rounds_{service.trainers(), consistency_of(service.catalog()), holder.layout().contents().needs_votes(),
              least_ledger(holder, service.streams())} {}

void round_protocol::take(const proto::AskVote& asked, const deferred<proto::Vote>& call) {
  vote_calls_.emplace_back(asked, call);
  answer_votes();
}

bool round_protocol::advance() {
  if (awaits_followers_) {
    return false;
  }
  if (std::vector<held_request> due = rounds_.take_answerable(); !due.empty()) {
    holder_.serve({}, {}, std::move(due), [](const piece_holder::answers& send) { send(); });
    return true;
  }
  const std::optional<update_round> next = rounds_.next_round();
  if (next) {
    next->verdict ? carry_out(*next) : vote(*next);
  }
  return next.has_value();
}

void round_protocol::dismiss(const error& cause) {
  for (const std::vector<held_request>& open : {std::exchange(unconfirmed_, {}), rounds_.take_all()}) {
    std::ranges::for_each(open, [&](const held_request& one) { one.reply(cause); });
  }
  std::ranges::for_each(std::exchange(vote_calls_, {}), [&](const auto& open) { open.second.fail(cause); });
}

std::vector<piece_update> round_protocol::plan(const proto::Record& record, const update_round& pushed,
                                               bool only_lacking) const {
  const shard_layout& layout = holder_.layout();
  std::vector<int> pieces = holder_.owned();
  std::erase_if(pieces,
                [&](int piece) { return only_lacking && holder_.store().has_applied(piece, record); });
  std::vector<piece_update> updates;
  for (const int piece : pieces) {
    if (record.has_failure() || (record.outcome().skipped() && layout.is_dense(piece))) {
      updates.push_back({{piece}});
    } else if (layout.is_dense(piece)) {
      updates.push_back(
          plan_piece(layout, piece, holder_.store().pieces().at(piece).versions, record, pushed.pushes));
    }
    if (layout.is_dense(piece)) {
      updates.back().overwrites = overwrites_in(layout.elements(piece), pushed.pushes);
    }
  }
  if (!record.has_failure() && layout.buckets() > 0) {
    std::ranges::move(plan_buckets(layout, followers_.group_buckets(pieces), pushed.pushes),
                      std::back_inserter(updates));
  }
  return updates;
}

void round_protocol::vote(const update_round& pushed) {
  holder_.vote(plan(summarise(pushed.pushes), pushed, false), pushed.pushes.front()->body.trainer(),
               [this, pushed](const proto::Vote& own) {
                 rounds_.vote(pushed, own);
                 answer_votes();
               });
}

void round_protocol::answer_votes() {
  std::erase_if(vote_calls_, [this](const auto& entry) {
    const auto& [asked, call] = entry;
    std::optional<proto::Vote> own = rounds_.vote_on(asked.trainer(), asked.number());
    // Some pieces have applied it, so the others must get the same verdict.
    if (const proto::Record* known = holder_.records().find(asked.stream(), asked.number());
        own && known != nullptr) {
      own = known->verdict();
      own->set_is_verdict(true);
    }
    if (own) {
      call.reply({*own});
    }
    return own.has_value();
  });
}

void round_protocol::carry_out(const update_round& decided) {
  proto::Record record = summarise(decided.pushes);
  judge(record, decided.verdict.value(), holder_.layout().contents());
  std::vector<piece_update> updates = plan(record, decided, true);
  holder_.store().release(decided.pushes.front()->body.trainer());
  holder_.records().add(record);
  rounds_.finish(decided);

  shard_work sums = holder_.start_work();
  for (piece_update& update : updates) {
    if (!followers_.followers(update.pieces.front()).empty()) {
      awaits_followers_ = true;
      std::ranges::for_each(update.stretches, [&](stretch& part) { holder_.sum(part, sums); });
    }
  }
  if (!awaits_followers_) {
    holder_.serve(record, updates, rounds_.take_answerable(),
                  [](const piece_holder::answers& send) { send(); });
    return;
  }
  unconfirmed_ = rounds_.take_answerable();
  holder_.submit(std::move(sums), [this, record = std::move(record), updates = std::move(updates)] {
    struct progress {
      piece_holder::answers send;
      int missing = 2;
    };
    const auto both = std::make_shared<progress>();
    const auto count_down = [this, both] {
      if (--both->missing == 0) {
        unconfirmed_.clear();
        awaits_followers_ = false;
        both->send();
      }
    };
    followers_.forward(updates, &record, count_down);
    holder_.serve(record, updates, unconfirmed_, [both, count_down](piece_holder::answers send) {
      both->send = std::move(send);
      count_down();
    });
  });
}

}  // namespace troupe
