#include <troupe/actors/devices/cards/card_loans.hpp>
#include <troupe/actors/parameters/placement/routes.hpp>
#include <troupe/actors/parameters/shard/relay.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

using owner_actor = actor<takes<proto::Exchange, proto::Exchanged>, takes<proto::Relayed>>;

/// The spans of the largest subtrees that the pushes' partials fill, by first slice.
std::map<std::int64_t, std::int64_t> whole_subtrees(push_list pushes) {
  std::map<std::int64_t, std::int64_t> spans;
  const auto take = [&](sum_tree::subtree wanted) {
    const auto found = spans.find(wanted.first);
    return found != spans.end() && found->second == wanted.span && spans.erase(wanted.first) > 0;
  };
  for (const exchange* push : pushes) {
    for (const proto::Push::Partial& partial : push->body.push().partials()) {
      const sum_tree::subtree reached = sum_tree::climb(
          {partial.position(), std::max<std::int64_t>(partial.span(), 1)}, push->body.push().slices(), take);
      spans.emplace(reached.first, reached.span);
    }
  }
  return spans;
}

}  // namespace

relay::relay(actor_context& self, piece_holder& holder, const proto::Service& service,
             std::function<void()> on_change)
    : self_{self},
      holder_{holder},
      service_{service},
      on_change_{std::make_shared<std::function<void()>>(std::move(on_change))},
      buffers_{buffer_pool::max_buffers + holder.layout().dense_pieces()} {
  if (const proto::Service::Host* host = shared_host_of(self.node().id(), service)) {
    trainers_ = host->trainers();
  }
}

array_spec relay::spec_of(const proto::Pull& pull, const cut& part) const {
  const catalog& contents = holder_.layout().contents();
  const int first = pull.spans(part.span).first();
  return {contents.wire().returns_sums() ? contents.gradient_type(first) : contents.spec(first).type,
          {part.elements.size()}};
}

const proto::ActorAddress& relay::owner_of(int piece) const {
  return service_.places(service_.placement(piece).holders(0)).shard();
}

array relay::room(array_spec spec) {
  return holder_.is_meshed() ? holder_.spare_room(std::move(spec)) : buffers_.take(std::move(spec));
}

void relay::take(held_request arrived) {
  exchange& request = *arrived.content;
  const auto& pieces = request.body.has_push() ? request.body.push().pieces() : request.body.pull().pieces();
  if (trainers_ < 2 || pieces.empty()) {
    refuse("this shard has nothing to relay");
  }
  if (request.body.has_pull() && !request.can_take_in_place()) {
    request.body.mutable_pull()->set_in_place(false);
    request.targets.clear();
    std::ranges::transform(request.pulled, std::back_inserter(request.targets), [&](const cut& part) {
      return buffers_.take(spec_of(request.body.pull(), part));
    });
  }
  open_.push_back(std::make_shared<open_request>(open_request{std::move(arrived), pieces.size()}));
  for (const int piece : pieces) {
    gathering& some = incomplete_.try_emplace(piece, gathering{piece}).first->second;
    some.requests.push_back(open_.back());
    if (std::ssize(some.requests) == trainers_) {
      due_.emplace_back([this, all = std::move(some)] { combine(all); });
      incomplete_.erase(piece);
    }
  }
}

bool relay::advance() {
  if (due_.empty()) {
    return false;
  }
  const std::function<void()> next = std::move(due_.front());
  due_.pop_front();
  next();
  return true;
}

void relay::combine(const gathering& all) {
  const proto::Exchange& first = all.requests.front()->held.content->body;
  exchange merged;
  *merged.body.mutable_generation() = first.generation();
  merged.body.set_shard(service_.placement(all.piece).holders(0));
  merged.body.set_trainer(first.trainer());
  if (first.has_pull()) {
    proto::Pull& pull = *merged.body.mutable_pull();
    *pull.mutable_spans() = first.pull().spans();
    pull.add_pieces(all.piece);
    pull.set_after(first.pull().after());
  }
  shard_work work = holder_.start_work();
  if (first.has_push()) {
    proto::Push& push = *merged.body.mutable_push();
    push.set_stage(proto::Push::EARLY);
    push.set_number(first.push().number());
    *push.mutable_spans() = first.push().spans();
    push.add_pieces(all.piece);
    push.set_other_trainers(trainers_ - 1);
    add_gradients(all, merged, work);
  }
  holder_.submit(std::move(work), [this, all, merged = std::move(merged)] { pass_on(all, merged); });
}

/// It copies even what it cannot add, since a halt gives the trainers theirs back while the owner may
/// still read.
void relay::add_gradients(const gathering& all, exchange& merged, shard_work& work) {
  std::vector<const exchange*> pushes;
  std::ranges::transform(all.requests, std::back_inserter(pushes),
                         [](const auto& request) { return request->held.content.get(); });
  stretch terms{.elements = holder_.layout().elements(all.piece)};
  add_terms(terms, pushes);
  std::size_t next = 0;
  for (const auto& [first, span] : whole_subtrees(pushes)) {
    stretch subtree{.elements = terms.elements};
    for (; next < terms.positions.size() && terms.positions[next] < first + span; ++next) {
      subtree.positions.push_back(terms.positions[next]);
      subtree.gradients.push_back(terms.gradients[next]);
    }
    const array_spec& spec = subtree.gradients.at(0).spec();
    const array sum = merged.gradients.empty() ? holder_.room_for_sum(terms.elements, spec.type) : room(spec);
    work.sum(subtree, sum);
    merged.gradients.push_back(array_sharing::lend(sum));
    merged.body.mutable_push()->add_partials()->set_position(first);
  }
  for (const auto& [elements, values] : overwrites_in(terms.elements, pushes)) {
    proto::Elements& added = *merged.body.mutable_push()->add_overwritten();
    added.set_first(elements.first);
    added.set_end(elements.end);
    merged.overwrites.push_back(array::copy_of(values));
  }
}

void relay::pass_on(const gathering& all, exchange merged) {
  const std::vector<cut> cuts = holder_.layout().cuts(merged.body.pull().spans(), std::array{all.piece});
  if (holder_.is_meshed() && !cuts.empty()) {  // So that they come from card to card.
    merged.body.mutable_pull()->set_in_place(true);
    std::ranges::transform(cuts, std::back_inserter(merged.targets), [&](const cut& part) {
      return array_sharing::lend(room(spec_of(merged.body.pull(), part)));
    });
  }
  const auto take_answer = [this, all, cuts, targets = merged.targets, alive = std::weak_ptr{on_change_}](
                               const result<message<proto::Exchanged>>& answer) {
    const auto on_change = alive.lock();
    if (!on_change) {
      return;
    }
    if (answer) {
      const std::vector<array>& values = answer.value().arrays.empty() ? targets : answer.value().arrays;
      due_.emplace_back([this, all, cuts, values] { hand_out(all, cuts, values); });
    } else {
      std::ranges::for_each(all.requests, [&](const auto& request) { request->failure = answer.failure(); });
      due_.emplace_back([this, all] { hand_out(all, {}, {}); });
    }
    (*on_change)();
  };
  const proto::ActorAddress& owner = owner_of(all.piece);
  const target_positions targets = merged.packed_targets();
  future_from([&] {
    return call_lending_cards(self_.node(), handle_at<owner_actor>(self_, owner), owner.node(),
                              std::move(merged).pack(), targets);
  }).then_result(self_, take_answer);
}

void relay::hand_out(const gathering& all, std::span<const cut> cuts, std::vector<array> values) {
  shard_work work = holder_.start_work();
  for (std::size_t i = 0; i < cuts.size(); ++i) {
    const range& elements = cuts[i].elements;
    for (const auto& request : all.requests) {
      const exchange& reader = *request->held.content;
      const std::size_t position = cut_with(reader.pulled, elements);
      work.copy(values.at(i), elements.of(reader.targets[position], reader.pulled[position].elements));
    }
  }
  holder_.submit(std::move(work), [this, all, kept = std::move(values)] {
    for (const auto& request : all.requests) {
      if (--request->missing == 0) {
        std::erase(open_, request);
        request->failure ? request->held.reply(*request->failure)
                         : request->held.reply(request->held.content->answer());
      }
    }
    if (!kept.empty() && all.requests.front()->held.content->body.pull().after() > 0) {
      message<proto::Relayed> receipt;
      *receipt.body.mutable_generation() = service_.generation();
      receipt.body.set_pulls(trainers_);
      send(self_, handle_at<owner_actor>(self_, owner_of(all.piece)), std::move(receipt));
    }
  });
}

void relay::dismiss(const error& cause) {
  on_change_.reset();
  incomplete_.clear();
  due_.clear();
  std::ranges::for_each(std::exchange(open_, {}), [&](const auto& request) { request->held.reply(cause); });
}

}  // namespace troupe
