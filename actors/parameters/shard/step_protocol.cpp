#include <troupe/actors/parameters/shard/step_protocol.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

void end_loan(array& part) {
  part = array_sharing::is_lent(part) ? array::copy_of(part) : part;
}

/// For *sums are owned*: the sum of a single push's rows is that push's own array, as are new weights.
void end_loans(piece_update& update) {
  for (table_update& rows : update.tables) {
    end_loan(rows.sums.keys);
    end_loan(rows.sums.values);
    for (row_batch& edit : rows.edits) {
      end_loan(edit.keys);
      end_loan(edit.values);
    }
  }
  std::ranges::for_each(update.overwrites, [](auto& entry) { end_loan(entry.second); });
}

}  // namespace

void step_protocol::take(held_request arrived) {
  const proto::Exchange& body = arrived.content->body;
  const proto::Push& push = body.push();
  if (body.pull().after() > table_.steps()) {
    table_.check_number(body.pull().after());
    next_readers_.push_back(std::move(arrived));
    return;
  }
  if (!body.has_push() || push.number() <= table_.steps()) {
    readers_.push_back(std::move(arrived));
    return;
  }
  table_.check_number(push.number());
  if (push.stage() == proto::Push::WHOLE) {
    refuse("a whole push has come to a shard that commits steps");
  }
  if (push.stage() == proto::Push::TERM) {
    terms_.push_back(std::move(arrived));
    return;
  }
  std::ranges::for_each(push.pieces(), [&](int piece) { table_.push(piece, 1 + push.other_trainers()); });
  if (push.stage() == proto::Push::EARLY) {
    early_.push_back(std::move(arrived));
  } else if (push.stage() == proto::Push::CLOSING) {
    for (const int piece : holder_.owned()) {
      if (!holder_.layout().is_dense(piece)) {
        table_.push(piece);
      }
    }
    table_.close();
    closings_.emplace(body.trainer(), std::move(arrived));
  } else {
    table_.seal();
    relayed_pulls_ += push.relayed_pulls();
    seals_.emplace(body.trainer(), std::move(arrived));
  }
}

void step_protocol::take(const proto::Relayed& receipt) {
  relayed_pulls_ -= receipt.pulls();
  if (relayed_pulls_ == 0) {
    answer_seals();
  }
}

void step_protocol::answer_seals() {
  std::ranges::for_each(std::exchange(seal_answers_, {}), [](const auto& send) { send(); });
}

void step_protocol::take(std::vector<piece_update> sums) {
  for (piece_update& update : sums) {
    end_loans(update);
    for (stretch& part : update.stretches) {
      if (!part.gradients.empty() && array_sharing::is_lent(part.gradients.front())) {
        part.gradients = {holder_.copy_of_sum(part.elements, part.gradients.front())};
      }
    }
    std::ranges::for_each(update.pieces, [this](int piece) { table_.hold(piece); });
    sums_.insert_or_assign(update.pieces.front(), update);
  }
}

bool step_protocol::advance() {
  if (!readers_.empty()) {
    holder_.serve({}, {}, std::exchange(readers_, {}), [](const piece_holder::answers& send) { send(); });
    return true;
  }
  if (table_.is_closed() && !record_ && !closings_.empty()) {
    record_ = summarise(closings_);
  }
  if (const std::vector<int> complete = table_.take_complete(); !complete.empty()) {
    sum(complete);
  } else if (!terms_.empty()) {
    held_request oldest = std::move(terms_.front());
    terms_.pop_front();
    add_term(std::move(oldest));
  } else if (table_.is_prepared() && !closings_.empty() && !vote_ &&
             holder_.layout().contents().needs_votes()) {
    holder_.vote(plan(record_.value()), 0, [this](proto::Vote own) { vote_ = std::move(own); });
  } else if (table_.is_prepared() && !closings_.empty()) {
    answer_closings();
  } else if (table_.is_sealed() && !seals_.empty()) {
    apply();
  } else {
    return false;
  }
  return true;
}

void step_protocol::add_term(held_request term) {
  if (term_sums_.completes(*term.content)) {
    table_.complete(term.content->body.push().pieces(0));
    early_.push_back(std::move(term));
    return;
  }
  shard_work work = holder_.start_work();
  term_sums_.add(*term.content, holder_, work);
  holder_.submit(std::move(work), [term = std::move(term)] { term.reply(message<proto::Exchanged>{}); });
}

void step_protocol::sum(const std::vector<int>& pieces) {
  const shard_layout& layout = holder_.layout();
  const auto pushes_with = [this](std::optional<int> piece) {
    std::vector<const exchange*> pushes;
    for (const held_request& request : early_) {
      if (piece && request.content->has_piece(*piece)) {
        pushes.push_back(request.content.get());
      }
    }
    for (const auto& [trainer, request] : closings_) {
      if (!piece || request.content->has_piece(*piece)) {
        pushes.push_back(request.content.get());
      }
    }
    return pushes;
  };
  shard_work work = holder_.start_work();
  std::vector<piece_update> made =
      plan_buckets(layout, followers_->group_buckets(pieces), pushes_with(std::nullopt));
  for (const int piece : pieces) {
    if (layout.is_dense(piece)) {
      stretch all{layout.parameters(piece).first, layout.parameters(piece).second, layout.elements(piece)};
      const std::vector<const exchange*> pushes = pushes_with(piece);
      add_terms(all, pushes);
      term_sums_.hand_over(piece, all);
      holder_.sum(all, work);
      made.push_back({{piece}, {std::move(all)}, {}, overwrites_in(layout.elements(piece), pushes)});
    }
  }
  std::ranges::for_each(made, end_loans);
  holder_.submit(std::move(work), [this, pieces, made = std::move(made)] {
    std::ranges::for_each(pieces, [this](int piece) { table_.hold(piece); });
    std::ranges::for_each(
        made, [this](const piece_update& one) { sums_.insert_or_assign(one.pieces.front(), one); });
    followers_->forward(made, nullptr, [this, pieces] {
      std::ranges::for_each(pieces, [this](int piece) { table_.acknowledge(piece); });
    });
    std::erase_if(early_, [this](const held_request& request) {
      const bool is_summed = table_.has_sums(request.content->body.push().pieces());
      if (is_summed) {
        request.reply(message<proto::Exchanged>{});
      }
      return is_summed;
    });
  });
}

void step_protocol::answer_closings() {
  for (const auto& [trainer, request] : std::exchange(closings_, {})) {
    message<proto::Exchanged> made;
    *made.body.mutable_vote() = vote_.value_or(proto::Vote{});
    made.body.set_shared(request.content->body.shard() == 0 ? record_.value().shared() : "");
    request.reply(std::move(made));
  }
}

std::vector<piece_update> step_protocol::plan(const proto::Record& record) const {
  const shard_layout& layout = holder_.layout();
  std::vector<piece_update> updates;
  for (const auto& [piece, sum] : sums_) {
    if (record.has_failure() || (record.outcome().skipped() && layout.is_dense(piece))) {
      updates.push_back({sum.pieces});
    } else if (layout.is_dense(piece)) {
      const std::vector<array>& total = sum.stretches.front().gradients;
      updates.push_back(plan_piece(layout, piece, holder_.store().pieces().at(piece).versions, record,
                                   total.empty() ? array{} : total.front()));
    } else {
      updates.push_back(sum);
    }
    updates.back().overwrites = sum.overwrites;
  }
  return updates;
}

void step_protocol::apply() {
  proto::Record record = std::exchange(record_, std::nullopt).value();
  const proto::Push& first = seals_.begin()->second.content->body.push();
  *record.mutable_settings() = first.settings();
  if (first.has_shared()) {
    record.set_shared(first.shared());
  }
  judge(record, first.verdict(), holder_.layout().contents());
  holder_.records().add(record);
  holder_.store().release(0);
  const std::vector<piece_update> updates = plan(record);
  std::vector<held_request> sealers = std::exchange(next_readers_, {});
  for (auto& [trainer, seal] : std::exchange(seals_, {})) {
    if (relayed_pulls_ > 0) {
      seal.reply = [this, reply = std::move(seal.reply)](result<message<proto::Exchanged>> answer) {
        seal_answers_.emplace_back([reply, answer = std::move(answer)] { reply(answer); });
      };
    }
    sealers.push_back(std::move(seal));
  }
  table_.next();
  vote_.reset();
  sums_.clear();
  holder_.serve(record, updates, std::move(sealers), [](const piece_holder::answers& send) { send(); });
}

void step_protocol::dismiss(const error& cause) {
  relayed_pulls_ = 0;
  answer_seals();
  std::ranges::for_each(std::exchange(terms_, {}), [&](const held_request& one) { one.reply(cause); });
  term_sums_.clear();
  for (const std::vector<held_request>& open :
       {std::exchange(readers_, {}), std::exchange(next_readers_, {}), std::exchange(early_, {})}) {
    std::ranges::for_each(open, [&](const held_request& one) { one.reply(cause); });
  }
  for (const std::map<int, held_request>& open : {std::exchange(closings_, {}), std::exchange(seals_, {})}) {
    std::ranges::for_each(open, [&](const auto& entry) { entry.second.reply(cause); });
  }
}

void step_protocol::describe(proto::Holdings& holdings) const {
  for (proto::Holdings::Piece& held : *holdings.mutable_pieces()) {
    held.set_has_sums(table_.has_sum(held.piece()));
  }
  if (record_) {
    *holdings.mutable_open() = *record_;
  }
}

void step_protocol::catch_up(std::int64_t steps, std::function<void()> done) {
  // Pieces that have been dropped leave their sums behind.
  std::map<int, piece_update> all = std::exchange(sums_, {});
  for (auto& [first, sum] : all) {
    if (std::erase_if(sum.pieces, [this](int piece) { return !holder_.store().pieces().contains(piece); }) >
        0) {
      for (table_update& rows : sum.tables) {
        rows = rows.where(holder_.layout().keys_of(sum.pieces));
      }
    }
    if (!sum.pieces.empty()) {
      sums_.emplace(sum.pieces.front(), sum);
    }
  }
  if (table_.steps() == steps || sums_.empty()) {
    done();
    return;
  }
  const proto::Record* record = holder_.records().find(0, steps);
  if (record == nullptr) {
    fail(errc::invalid_state, "a shard has to finish step {}, and no survivor has its record", steps - 1);
  }
  const std::vector<piece_update> updates = plan(*record);
  sums_.clear();
  holder_.serve(*record, updates, {}, [done = std::move(done)](const piece_holder::answers&) { done(); });
}

void step_protocol::resume(const proto::Resume& order, replicator& followers) {
  followers_ = &followers;
  table_.resume(order.steps(), order.service().trainers(), holder_.owned(), order.has_kept());
  record_ = order.has_kept() ? std::optional{order.kept()} : std::nullopt;
  vote_.reset();
  if (!order.has_kept()) {
    sums_.clear();
  }
}

}  // namespace troupe
