// The logic beneath several hosts, the status and the timeline.

#include <troupe/actors/training/loop/step_meter.hpp>
#include <troupe/runtime/membership/host_list.hpp>
#include <troupe/runtime/watch/diagnosis.hpp>
#include <troupe/runtime/watch/timeline.hpp>

#include <tests/support/checks.hpp>

#include <chrono>
#include <map>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

struct three_hosts {
  void come(std::uint64_t node, const std::string& name, int ranks) {
    proto::Reserve request;
    request.mutable_launcher()->set_node(node);
    request.mutable_launcher()->set_host(name);
    request.set_ranks(ranks);
    request.set_trainers(ranks);
    request.set_meeting_point(name);
    list.reserve(
        request, [this, name](const result<proto::Reserved>& given) { answers[name] = given.value(); },
        [this](int dealt) { size = dealt; });
  }

  static proto::Member head() {
    proto::Member first;
    first.set_node(1);
    return first;
  }

  host_list list{3, 0, head()};
  std::map<std::string, proto::Reserved> answers;
  int size = -1;
};

void add_trainer(proto::JobStatus& job, const step_meter& meter, time_point now) {
  proto::NodeStatus& node = *job.add_nodes();
  node.mutable_member()->set_rank(job.nodes_size() - 1);
  node.set_answered(true);
  meter.describe(node, now);
}

BOOST_AUTO_TEST_SUITE(deployment_test)

BOOST_FIXTURE_TEST_CASE(ranks_follow_names_and_not_arrivals, three_hosts) {
  come(2, "gone", 9);
  come(3, "b", 2);
  std::ignore = list.remove(2);
  come(1, "z", 0);
  BOOST_TEST(answers.empty());
  come(4, "a", 3);
  BOOST_TEST((size == 5 && answers["a"].first() == 0 && answers["b"].first() == 3));
  BOOST_TEST((answers["z"].trainers() == 5 && answers["b"].meeting_point() == "a"));
  come(5, "late", 2);
  BOOST_TEST((size == 5 && answers["late"].first() == 5 && !answers.contains("gone")));
  BOOST_TEST((list.remove(3).end == 5 && !list.hand_over(4)));
}

BOOST_AUTO_TEST_CASE(a_join_that_outlasts_its_process_does_not_keep_out_the_replacement) {
  roster members{1, 1};
  const auto joins = [&](std::int64_t pid) {
    proto::Join request;
    request.set_size(1);
    request.mutable_member()->set_node(pid);
    request.mutable_member()->set_pid(pid);
    bool accepted = false;
    members.join(request, [&](const result<proto::Roster>& answer) { accepted = static_cast<bool>(answer); });
    return accepted;
  };
  for (const std::int64_t pid : {10, 11}) {  // Before the job has formed, and after.
    proto::Departure exit;
    exit.set_reporter(1);
    exit.mutable_member()->set_pid(pid);
    members.depart(exit);
    BOOST_TEST(!joins(pid));
  }
  BOOST_TEST(joins(12));
}

BOOST_AUTO_TEST_CASE(the_quickest_reading_sets_the_clock_until_it_is_old) {
  const time_point start{100s};
  clock_estimate clock;
  clock.take(start, start + 1ms, start + 8ms);
  BOOST_TEST((clock.offset() == 0s));
  clock.take(start + 1s, start + 6s + 50us, start + 1s + 100us);
  BOOST_TEST((clock.offset() == 5s));
  clock.take(start + 2s, start + 7s + 9ms, start + 2s + 10ms);
  BOOST_TEST((clock.offset() == 5s));
  clock.take(start + 100s, start + 105s + 9ms, start + 100s + 10ms);
  BOOST_TEST((clock.offset() == 5s + 4ms));
}

BOOST_AUTO_TEST_CASE(a_trainer_waits_only_for_those_beyond_its_lead) {
  const time_point start{};
  for (const auto& [lead, awaited] : {std::pair{0, std::vector{1, 2}}, std::pair{2, std::vector{2}}}) {
    proto::JobStatus job;
    for (const int steps : {7, 6, 5}) {
      step_meter meter{lead, start};
      meter.resumed({.steps = steps, .total_steps = 9}, start + (steps * 100ms));
      if (steps == 7) {
        meter.pushed(30, 1, start + 800ms);
      }
      add_trainer(job, meter, start + 1s);
    }
    diagnose(job);
    BOOST_TEST(std::ranges::equal(job.nodes(0).waits_for(), awaited));
    BOOST_TEST((job.nodes(0).waits_in() == "step 7" && job.nodes(1).waits_in().empty()));
    BOOST_TEST((job.step() == 5 && job.slowest_rank() == 2 && job.samples_per_second() == 30));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
