#include <troupe/actors/parameters/shard/sum_protocol.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

#include <ranges>

namespace troupe {

sum_protocol::sum_protocol(piece_holder& holder, step_protocol& tables, const proto::Resume& order,
                           std::span<const int> owned)
    : holder_{holder}, tables_{tables} {
  table_.resume(order.steps(), order.service().trainers(), owned, false);
}

held_request sum_protocol::share_with_tables(held_request whole) {
  using reply = result<message<proto::Exchanged>>;
  struct halves {
    std::optional<reply> sums;
    std::optional<reply> rows;
  };
  const auto take_half = [both = std::make_shared<halves>(), send = std::move(whole.reply)](
                             std::optional<reply> halves::* half, reply answer) {
    (*both).*half = std::move(answer);
    if (both->sums && both->rows) {
      if (*both->sums && *both->rows) {
        *both->sums->value().body.mutable_vote() = both->rows->value().body.vote();
      }
      send(std::move(*both->rows ? *both->sums : *both->rows));
    }
  };
  const auto rows =
      std::make_shared<exchange>(exchange{.body = whole.content->body, .rows = whole.content->rows});
  rows->body.clear_pull();
  rows->body.mutable_push()->clear_pieces();
  tables_.take(held_request{rows, std::bind_front(take_half, &halves::rows)});
  return {std::move(whole.content), std::bind_front(take_half, &halves::sums)};
}

void sum_protocol::take(held_request arrived) {
  exchange& request = *arrived.content;
  if (!request.body.has_push()) {
    if (!request.body.pull().spans().empty()) {
      refuse("the loop of this run has its own optimizer, so its shards hold only tables");
    }
    tables_.take(std::move(arrived));
    return;
  }
  const proto::Push& push = request.body.push();
  table_.check_number(push.number());
  if (push.stage() != proto::Push::EARLY && holder_.layout().buckets() > 0) {
    arrived = share_with_tables(std::move(arrived));
  }
  if (!request.can_take_in_place()) {
    request.body.mutable_pull()->set_in_place(false);
    request.targets.assign(request.pulled.size(), {});
  }
  std::ranges::for_each(push.pieces(), [&](int piece) { table_.push(piece, 1 + push.other_trainers()); });
  if (push.stage() == proto::Push::EARLY) {
    early_.push_back(std::move(arrived));
  } else if (push.stage() == proto::Push::CLOSING) {
    table_.close();
    closings_.emplace(request.body.trainer(), std::move(arrived));
  } else {
    table_.seal();
    seals_.push_back(std::move(arrived));
  }
}

bool sum_protocol::advance() {
  if (const std::vector<int> complete = table_.take_complete(); !complete.empty()) {
    sum(complete);
  } else if (table_.is_prepared() && !closings_.empty()) {
    answer_closings();
  } else if (table_.is_sealed() && !seals_.empty()) {
    table_.next();
    std::ranges::for_each(std::exchange(seals_, {}),
                          [](const held_request& seal) { seal.reply(message<proto::Exchanged>{}); });
  } else {
    return tables_.advance();
  }
  return true;
}

std::vector<array> sum_protocol::targets_for(const range& elements, std::span<exchange* const> requests) {
  std::vector<array> targets;
  std::optional<array> common;
  for (exchange* request : requests) {
    const std::size_t position = cut_with(request->pulled, elements);
    const range& whole = request->pulled[position].elements;
    array& target = request->targets[position];
    if (target.size() == 0 && whole.size() == elements.size() && common) {
      target = *common;
      continue;
    }
    if (target.size() == 0) {
      target = buffers_.take({holder_.layout().contents().gradient_type(0), {whole.size()}});
      common = whole.size() == elements.size() ? target : common;
    }
    targets.push_back(elements.of(target, whole));
  }
  return targets;
}

void sum_protocol::sum(const std::vector<int>& pieces) {
  shard_work work = holder_.start_work();
  std::vector<std::pair<range, array>> searches;
  for (const int piece : pieces) {
    stretch all{.elements = holder_.layout().elements(piece)};
    std::vector<exchange*> requests;
    const auto add_if_it_has_piece = [&](const held_request& request) {
      if (request.content->has_piece(piece)) {
        requests.push_back(request.content.get());
      }
    };
    std::ranges::for_each(early_, add_if_it_has_piece);
    std::ranges::for_each(closings_ | std::views::values, add_if_it_has_piece);
    add_terms(all, std::vector<const exchange*>{requests.begin(), requests.end()});
    if (all.elements.size() > 0) {
      const std::vector<array> targets = targets_for(all.elements, requests);
      work.sum(all, targets.front(), std::span{targets}.subspan(1));
      if (holder_.layout().contents().on_non_finite() != non_finite::ignore) {  // While it is in the cache.
        searches.emplace_back(all.elements, work.find_non_finite(targets.front()));
      }
    }
  }
  holder_.submit(std::move(work), [this, pieces, searches] {
    for (const auto& [elements, position] : searches) {
      if (const std::int64_t found = elements.first + position.values<std::int64_t>()[0];
          found < elements.end) {
        non_finite_.insert(holder_.layout().contents().parameter_at(found));
      }
    }
    for (const int piece : pieces) {
      table_.hold(piece);
      table_.acknowledge(piece);
    }
    std::erase_if(early_, [this](const held_request& request) {
      const bool is_summed = table_.has_sums(request.content->body.push().pieces());
      if (is_summed) {
        request.reply(request.content->answer());
      }
      return is_summed;
    });
  });
}

void sum_protocol::answer_closings() {
  proto::Record record = summarise(closings_);
  judge(record, {}, holder_.layout().contents());
  for (const auto& [trainer, request] : std::exchange(closings_, {})) {
    if (record.has_failure()) {
      request.reply(from_proto(record.failure()));
      continue;
    }
    message<proto::Exchanged> made = request.content->answer();
    tell_record(record, request.content->body, made.body);
    made.body.mutable_non_finite()->Add(non_finite_.begin(), non_finite_.end());
    request.reply(std::move(made));
  }
  non_finite_.clear();
}

void sum_protocol::dismiss(const error& cause) {
  for (std::vector<held_request>* open : {&early_, &seals_}) {
    std::ranges::for_each(std::exchange(*open, {}), [&](const held_request& one) { one.reply(cause); });
  }
  std::ranges::for_each(std::exchange(closings_, {}), [&](const auto& entry) { entry.second.reply(cause); });
  tables_.dismiss(cause);
}

}  // namespace troupe
