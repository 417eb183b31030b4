// The counts of messages and bytes on which docs/scaling.md rests.

#include <troupe/actors/training/training.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/job_log.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/testing/boost_fixture.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace troupe::test {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t piece_weights = 1024;
constexpr std::int64_t piece_bytes = 4 * piece_weights;

/// A job with one slice and one piece for each trainer.
struct counted_job {
  std::int64_t nodes;
  int copies = 2;
  bool own_optimizer = false;
  bool pushes_early = false;
  std::optional<int> victim;  ///< It crashes between two steps, in a run that has a folder.
};

/// Runs a job, and counts the traffic of its surviving ranks in each phase.
class census {
public:
  enum class phase : std::uint8_t {
    joining,
    barrier,
    start,      ///< Of the run, up to its first step.
    step,       ///< An ordinary one.
    recovery,   ///< From the crash until the trainers could go on, and lost pieces have been copied again.
    aftermath,  ///< The next steps, until the run is ordinary again.
    later_step
  };
  static constexpr std::int64_t aftermath_steps = 4;

  struct traffic {
    std::int64_t sent_messages = 0;
    std::int64_t sent_bytes = 0;
    std::int64_t received_bytes = 0;
    std::int64_t messages_from_head = 0;
    std::int64_t bytes_from_head = 0;  ///< Without the frames' headers.
  };

  explicit census(const counted_job& given) : given_{given} {
    testing::cluster job{{.nodes = static_cast<int>(given.nodes), .failure_timeout = testing::forever}};
    if (given.victim) {
      job.at(end_of(phase::step) + (2 * pause), [&] { job.crash(*given.victim); });
    }
    job.run([this](node& home) { train(home); });
  }

  [[nodiscard]] std::int64_t total(phase when, std::int64_t traffic::* count) const {
    std::int64_t sum = 0;
    for (const auto& [rank, own] : by_phase_.at(when)) {
      sum += own.*count;
    }
    return sum;
  }

  [[nodiscard]] std::int64_t busiest(phase when, std::int64_t traffic::* count) const {
    std::int64_t most = 0;
    for (const auto& [rank, own] : by_phase_.at(when)) {
      most = std::max(most, own.*count);
    }
    return most;
  }

  /// Of the newest record in the job's log, after the recovery.
  [[nodiscard]] std::int64_t record_bytes() const { return record_bytes_; }

private:
  /// All phases together are too short for a trainer to report its pace.
  static constexpr duration phase_length = 60ms;
  /// No rank starts a phase before all have counted the last one.
  static constexpr duration pause = 2ms;
  static constexpr const char* folder = "saved";

  static duration end_of(phase when) { return (static_cast<int>(when) + 1) * phase_length; }

  void train(node& home) {
    watch_deliveries(home);
    end(home, phase::joining);
    home.barrier();
    end(home, phase::barrier);
    const std::vector<float> zeros(piece_weights * given_.nodes);
    training run{home, {{"w", zeros}}, options()};
    while (training_step* step = run.next()) {
      if (step->index() == 0) {
        end(home, phase::start);
      } else if (step->index() == 1) {
        end(home, phase::step);
        end(home, phase::recovery);
        record_bytes_ = static_cast<std::int64_t>(read_newest(home.disk(), folder).record.ByteSizeLong());
      } else if (step->index() == 1 + aftermath_steps) {
        end(home, phase::aftermath);
      } else if (step->index() == 2 + aftermath_steps) {
        end(home, phase::later_step);
      }
      for (slice& part : step->slices()) {
        if (given_.pushes_early) {
          part.done("w");
        }
        part.report(0);
      }
    }
  }

  [[nodiscard]] training_options options() const {
    return {.samples = (3 + aftermath_steps) * given_.nodes,
            .batch = given_.nodes,
            .own_optimizer = given_.own_optimizer,
            .checkpoints = {.folder = given_.victim ? folder : ""},
            .save_state = [] { return std::string{}; },
            .load_state = [](std::string_view) {},
            .copies = given_.copies};
  }

  void watch_deliveries(node& home) {
    const node_lock lock{home};
    auto& observer = environment_of(home).observer;
    observer = [&own = open_[home.rank()], trace = observer](const delivery& arrived) {
      trace(arrived);
      if (arrived.sender_rank == testing::launcher) {
        ++own.messages_from_head;
        own.bytes_from_head +=
            arrived.body != nullptr ? static_cast<std::int64_t>(arrived.body->ByteSizeLong()) : 0;
      }
    };
  }

  void end(node& home, phase ended) {
    const duration rest = time_point{end_of(ended)} - home.now();
    BOOST_TEST((rest > duration{}), "a phase has outlasted its time");
    home.sleep(rest);
    if (home.rank() != given_.victim) {
      const node_access core{home};
      traffic own = std::exchange(open_[home.rank()], {});
      lane_traffic all;
      for (const auto& [name, lane] : core->links().traffic()) {
        all.sent_messages += lane.sent_messages;
        all.sent_bytes += lane.sent_bytes;
        all.received_bytes += lane.received_bytes;
      }
      const lane_traffic before = std::exchange(counted_[home.rank()], all);
      own.sent_messages = static_cast<std::int64_t>(all.sent_messages - before.sent_messages);
      own.sent_bytes = static_cast<std::int64_t>(all.sent_bytes - before.sent_bytes);
      own.received_bytes = static_cast<std::int64_t>(all.received_bytes - before.received_bytes);
      by_phase_[ended][home.rank()] = own;
    }
    home.sleep(pause);
  }

  counted_job given_;
  // The innermost keys are ranks.
  std::map<int, traffic> open_;  // Of the phase under way.
  std::map<int, lane_traffic> counted_;
  std::map<phase, std::map<int, traffic>> by_phase_;
  std::int64_t record_bytes_ = 0;
};

using phase = census::phase;
constexpr auto sent_messages = &census::traffic::sent_messages;
constexpr auto sent_bytes = &census::traffic::sent_bytes;
constexpr auto messages_from_head = &census::traffic::messages_from_head;
constexpr auto bytes_from_head = &census::traffic::bytes_from_head;

/// The page gives the term that grows fastest, and leaves out a rest.
boost::test_tools::assertion_result is_about(std::int64_t count, std::int64_t term, std::int64_t most_rest) {
  boost::test_tools::assertion_result outcome{count >= term && count <= term + most_rest};
  outcome.message() << count << " is not from " << term << " to " << term + most_rest;
  return outcome;
}

std::int64_t default_step_messages(std::int64_t nodes) {
  return (4 * nodes * (nodes - 1)) + (2 * nodes);
}

/// Every kind of step moves the bytes of an allreduce.
void check_step(const counted_job& job, const census& counts, std::int64_t messages) {
  constexpr std::int64_t most_header = 128;
  const std::int64_t node_bytes = 2 * (job.nodes - 1) * piece_bytes;
  BOOST_TEST(counts.total(phase::step, sent_messages) == messages);
  BOOST_TEST(counts.total(phase::step, messages_from_head) == 0);
  BOOST_TEST(is_about(counts.total(phase::step, sent_bytes), job.nodes * node_bytes, messages * most_header));
  BOOST_TEST(
      is_about(counts.busiest(phase::step, sent_bytes), node_bytes, messages / job.nodes * most_header));
}

BOOST_FIXTURE_TEST_SUITE(scale_test, testing::boost_fixture)

BOOST_AUTO_TEST_CASE(joining_a_barrier_the_start_of_a_run_and_a_step_cost_what_the_model_says) {
  for (const std::int64_t n : {2, 5, 8, 32}) {
    BOOST_TEST_INFO_SCOPE(n << " nodes");
    const counted_job job{.nodes = n};
    const census counts{job};
    BOOST_TEST(counts.total(phase::joining, sent_messages) == 2 * n);
    BOOST_TEST(is_about(counts.total(phase::joining, &census::traffic::received_bytes), 35 * n * n, 100 * n));
    BOOST_TEST(counts.total(phase::barrier, sent_messages) == n);
    BOOST_TEST(counts.total(phase::start, sent_messages) == (3 * n * n) + (8 * n) - 3);
    check_step(job, counts, default_step_messages(n));
  }
}

BOOST_AUTO_TEST_CASE(other_kinds_of_step_have_other_messages_and_the_same_bytes) {
  const auto check = [](const counted_job& job, std::int64_t messages) {
    check_step(job, census{job}, messages);
  };
  for (const std::int64_t n : {2, 5, 16}) {
    BOOST_TEST_INFO_SCOPE(n << " nodes");
    const std::int64_t round = 2 * n * (n - 1);
    check({.nodes = n, .copies = 1}, round);
    check({.nodes = n, .own_optimizer = true}, 2 * round);
    check({.nodes = n, .pushes_early = true}, default_step_messages(n) + round);
    check({.nodes = n, .own_optimizer = true, .pushes_early = true}, 3 * round);
  }
}

BOOST_AUTO_TEST_CASE(a_lost_trainer_costs_two_generations_and_leaves_one_owner_with_two_pieces) {
  for (const std::int64_t n : {5, 8, 32}) {
    BOOST_TEST_INFO_SCOPE(n << " nodes");
    const census counts{{.nodes = n, .victim = 3}};
    const std::int64_t survivors = n - 1;
    const std::int64_t lost_copies = 2;  // The victim owned one piece, and was the replica of another.
    BOOST_TEST(counts.total(phase::recovery, messages_from_head) == 8 * survivors);
    BOOST_TEST(counts.total(phase::recovery, sent_messages) == (8 * survivors) + (2 * lost_copies));
    BOOST_TEST(is_about(counts.total(phase::recovery, bytes_from_head), 120 * n * survivors, 500 * n));
    BOOST_TEST(is_about(counts.record_bytes(), 43 * n, 150));

    BOOST_TEST(is_about(counts.total(phase::aftermath, messages_from_head), 10 * survivors, 10));
    BOOST_TEST(is_about(counts.total(phase::aftermath, bytes_from_head), 120 * n * survivors, 500 * n));
    // The owner of two pieces sends its gradients as before, and twice the weights.
    BOOST_TEST(is_about(counts.busiest(phase::later_step, sent_bytes), 3 * (n - 2) * piece_bytes, 512 * n));
  }
}

BOOST_AUTO_TEST_CASE(a_takeover_costs_one_generation_and_what_each_member_remembers) {
  for (const std::int64_t n : {2, 5, 8, 32}) {
    BOOST_TEST_INFO_SCOPE(n << " nodes");
    const census counts{{.nodes = n, .victim = testing::launcher}};
    BOOST_TEST(counts.total(phase::recovery, messages_from_head) == 8 * n);
    BOOST_TEST(counts.total(phase::recovery, sent_messages) == 12 * n);
    BOOST_TEST(is_about(counts.total(phase::recovery, bytes_from_head), 160 * n * n, 500 * n));
    BOOST_TEST(is_about(counts.total(phase::recovery, sent_bytes), 130 * n * n, 2000 * n));
    BOOST_TEST(is_about(counts.record_bytes(), 43 * n, 150));

    BOOST_TEST(is_about(counts.total(phase::aftermath, messages_from_head), 5 * n, 10));
    BOOST_TEST(counts.total(phase::later_step, sent_messages) == default_step_messages(n));
  }
}

BOOST_AUTO_TEST_CASE(with_no_run_a_loss_costs_each_survivor_a_report_and_a_notice) {
  for (const std::uint64_t n : {4U, 16U, 64U}) {
    std::uint64_t messages = 0;
    testing::cluster job{{.nodes = static_cast<int>(n), .failure_timeout = testing::forever}};
    job.at(300ms, [&] { job.crash(0); });
    job.run([&](node& home) {
      const auto sent_by = [&](duration moment) {
        home.sleep(time_point{moment} - home.now());
        const node_access core{home};
        std::uint64_t sent = 0;
        for (const auto& [lane, own] : core->links().traffic()) {
          sent += own.sent_messages;
        }
        return sent;
      };
      const std::uint64_t before = sent_by(200ms);
      const std::uint64_t after = sent_by(400ms);
      messages += after - before;
      home.sleep(1h);
    });
    BOOST_TEST(messages == 2 * (n - 1));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
