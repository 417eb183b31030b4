// The runtime's and the shards' plain logic, without any actor.

#include <troupe/actors/collectives/coordinator/pending_group.hpp>
#include <troupe/actors/parameters/shard/round_table.hpp>
#include <troupe/runtime/membership/name_book.hpp>
#include <troupe/runtime/messaging/backlog.hpp>

#include <tests/support/checks.hpp>

namespace troupe::test {
namespace {

using trainer_list = std::vector<int>;

void push_to(round_table& table, int trainer, std::int64_t number, std::optional<int> lead = {}) {
  const auto content = std::make_shared<exchange>();
  content->body.set_trainer(trainer);
  proto::Push& push = *content->body.mutable_push();
  push.set_number(number);
  push.add_streams(lead ? trainer : 0);
  if (lead) {
    push.set_lead(*lead);
  }
  table.add({content, nullptr});
}

/// Finishes the next round, and gives its trainers.
trainer_list apply_round(round_table& table) {
  trainer_list trainers;
  if (const std::optional<update_round> next = table.next_round()) {
    for (const exchange* push : next->pushes) {
      trainers.push_back(push->body.trainer());
    }
    table.finish(*next);
  }
  return trainers;
}

trainer_list answered(round_table& table) {
  trainer_list trainers;
  for (const held_request& request : table.take_answerable()) {
    trainers.push_back(request.content->body.trainer());
  }
  return trainers;
}

proto::Publish name_entry(std::uint64_t owner, std::uint64_t actor) {
  proto::Publish entry;
  entry.set_name("name");
  entry.set_owner(owner);
  entry.mutable_address()->set_node(1);
  entry.mutable_address()->set_actor(actor);
  return entry;
}

/// What `book` answers, now or later: the actor's number, "ended", or the error.
std::shared_ptr<std::string> look_up_in(name_book& book, std::uint64_t stale = 0,
                                        std::optional<int> rank = {}) {
  proto::Lookup request;
  request.set_name("name");
  *request.mutable_stale() = name_entry(0, stale).address();
  if (rank) {
    request.set_rank(*rank);
  }
  auto reply = std::make_shared<std::string>("waiting");
  book.look_up(request, [reply](const result<proto::Publish>& entry) {
    *reply = !entry                      ? entry.failure().what()
             : entry.value().has_ended() ? "ended"
                                         : std::to_string(entry.value().address().actor());
  });
  return reply;
}

BOOST_AUTO_TEST_SUITE(bookkeeping_test)

BOOST_AUTO_TEST_CASE(a_synchronous_round_has_every_trainer_that_has_not_left_in_order) {
  round_table table{3, consistency::sync(), false, {0}};
  push_to(table, 2, 1);
  push_to(table, 0, 1);
  BOOST_TEST(apply_round(table).empty());
  BOOST_TEST(answered(table).empty());
  table.leave(1, 0);
  BOOST_TEST(apply_round(table) == (trainer_list{0, 2}));
  BOOST_TEST(answered(table) == (trainer_list{0, 2}));
  CHECK_THROWS("trainer 1 has left", push_to(table, 1, 2));
  CHECK_THROWS("no trainer 3 among 3", push_to(table, 3, 1));
}

BOOST_AUTO_TEST_CASE(a_push_that_the_pieces_have_applied_makes_no_round) {
  round_table table{2, consistency::sync(), false, {90}};
  push_to(table, 0, 90);
  BOOST_TEST(apply_round(table).empty());
  BOOST_TEST(answered(table) == trainer_list{0});
}

BOOST_AUTO_TEST_CASE(a_replacement_joins_at_the_round_that_the_furthest_shard_names) {
  round_table behind{2, consistency::sync(), false, {4}};
  round_table ahead{2, consistency::sync(), false, {5}};
  for (round_table* table : {&behind, &ahead}) {
    table->leave(1, std::nullopt);
  }
  const std::int64_t number = std::max(behind.admit(1), ahead.admit(1));
  push_to(behind, 0, 5);
  BOOST_TEST(apply_round(behind).empty());
  push_to(behind, 1, number);
  BOOST_TEST(apply_round(behind) == trainer_list{0});
  BOOST_TEST(answered(behind) == trainer_list{0});
  push_to(behind, 0, 6);
  BOOST_TEST(apply_round(behind) == (trainer_list{0, 1}));
}

BOOST_AUTO_TEST_CASE(no_answered_trainer_is_further_ahead_than_its_lag_and_the_slowest_never_waits) {
  CHECK_PROPERTY([](const std::vector<std::uint8_t>& turns) {
    const int lag = *rc::gen::inRange(1, 4);
    round_table table{3, consistency::stale(lag), false, {0, 0, 0}};
    std::array<std::int64_t, 3> pushed{};
    std::array<std::int64_t, 3> answers{};
    for (const std::uint8_t turn : turns) {
      if (const int trainer = turn % 3; answers.at(trainer) == pushed.at(trainer)) {
        push_to(table, trainer, ++pushed.at(trainer), lag);
        RC_ASSERT(apply_round(table) == trainer_list{trainer});
        std::ranges::for_each(answered(table), [&](int one) { ++answers.at(one); });
      }
      for (int trainer = 0; trainer < 3; ++trainer) {
        const bool is_too_far = pushed.at(trainer) - std::ranges::min(pushed) > lag;
        RC_ASSERT(answers.at(trainer) == pushed.at(trainer) - (is_too_far ? 1 : 0));
      }
    }
  });
}

BOOST_AUTO_TEST_CASE(a_lookup_waits_for_an_actor_other_than_the_stale_one) {
  name_book book;
  const auto early = look_up_in(book);
  BOOST_TEST(*early == "waiting");
  book.publish(name_entry(7, 10)).value();
  BOOST_TEST(*early == "10");
  CHECK_THROWS("is taken", book.publish(name_entry(8, 11)).value());

  const auto successor = look_up_in(book, 10);
  BOOST_TEST(*successor == "waiting");
  book.publish(name_entry(7, 12)).value();
  BOOST_TEST(*successor == "12");

  book.actor_ended(name_entry(7, 10), {});
  BOOST_TEST(*look_up_in(book) == "12");
  book.actor_ended(name_entry(7, 12), {});
  BOOST_TEST(*look_up_in(book) == "ended");
  book.publish(name_entry(8, 11)).value();
}

BOOST_AUTO_TEST_CASE(a_lost_member_ends_its_names_unless_they_outlive_it) {
  proto::Member member;
  member.set_node(7);
  member.set_rank(3);
  for (const bool outlives : {false, true}) {
    name_book book;
    proto::Publish entry = name_entry(7, 10);
    entry.set_outlives_owner(outlives);
    book.publish(entry).value();
    const auto only_from_it = look_up_in(book, 10, 3);
    book.owner_gone(member, {errc::lost_peer, "it is lost"});
    BOOST_TEST(*only_from_it == "it is lost");
    BOOST_TEST(*look_up_in(book) == (outlives ? "10" : "ended"));
  }
}

BOOST_AUTO_TEST_CASE(a_backlog_stretches_by_doubling_up_to_its_most) {
  const backlog::amount limits{.calls = 100, .bytes = 10};
  backlog held;
  held.add(9);
  BOOST_TEST(!held.is_full(limits));
  held.add(1);
  for (std::size_t factor = 1; factor <= backlog::max_stretch; factor *= 2) {
    BOOST_TEST(held.is_full(limits));
    BOOST_TEST(!held.overflows(limits));
    BOOST_TEST(held.stretch() == (factor < backlog::max_stretch));
    BOOST_TEST(held.is_full(limits) == (factor == backlog::max_stretch));
    held.add(10 * factor);
  }
  BOOST_TEST(held.overflows(limits));

  const std::size_t most = std::numeric_limits<std::size_t>::max();
  BOOST_TEST(!held.is_full({most, most}));
}

BOOST_AUTO_TEST_CASE(a_group_forms_of_those_who_came_in_order_of_position) {
  pending_group forming{{4, 2, 4, 9}};
  std::vector<int> told;
  for (const int position : {2, 0}) {
    forming.add(position, {},
                [&told, position](const result<proto::GroupFormed>&) { told.push_back(position); });
  }
  BOOST_TEST(forming.missing_ranks() == (trainer_list{2, 9}));
  forming.stop_awaiting(1);
  BOOST_TEST(!forming.is_complete());
  forming.remove(3);
  BOOST_TEST(forming.is_complete());
  BOOST_TEST(forming.formed().participants_size() == 2);
  forming.dismiss(forming.formed());
  BOOST_TEST(told == (trainer_list{0, 2}));
  BOOST_TEST(!forming.is_complete());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
