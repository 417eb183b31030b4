#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/settings/schedulers.hpp>
#include <troupe/runtime/settings/secret.hpp>

#include <tests/support/checks.hpp>

#include <chrono>

namespace troupe::test {
namespace {

job_settings program_under(const named_values& variables, const node_options& options = {}) {
  return read_settings(variables, options);
}

named_values with(named_values variables, named_values changes) {
  changes.merge(variables);
  return changes;
}

named_values slurm_step() {
  return {{"SLURM_PROCID", "5"},
          {"SLURM_STEP_NUM_TASKS", "8"},
          {"SLURM_LOCALID", "1"},
          {"SLURM_JOB_ID", "77"},
          {"SLURM_STEP_ID", "0"},
          {"SLURM_STEP_TASKS_PER_NODE", "4(x2)"},
          {"SLURM_STEP_NODELIST", "gpu[03-04]"}};
}

BOOST_AUTO_TEST_SUITE(settings_test)

BOOST_AUTO_TEST_CASE(a_flag_or_an_option_overrides_its_variable) {
  using namespace std::chrono_literals;
  const named_values variables{
      {"TROUPE_FAILURE_TIMEOUT", "3"}, {"TROUPE_PORTS", "7-9"}, {"TROUPE_TOKEN", "a\n"}};
  const job_settings command = read_settings(variables, named_values{{"--failure-timeout", "0.5"}});
  BOOST_TEST((command.failure_timeout == 500ms && command.ports.first == 7 && command.ports.last == 9));
  BOOST_TEST(command.secret == "a");
  const job_settings program = program_under(variables, {.token = "b", .ports = "5", .failure_timeout = 2s});
  BOOST_TEST((program.failure_timeout == 2s && program.ports.first == 5 && program.ports.last == 5));
  BOOST_TEST(program.secret == "b");
}

BOOST_AUTO_TEST_CASE(lanes_get_more_threads_only_where_there_are_processors_for_them) {
  for (const auto& [processors, threads] : {std::pair{1, 1}, {3, 1}, {4, 2}, {12, 6}, {96, 8}}) {
    BOOST_TEST(program_under({}).lane_threads_with(processors) == threads);
  }
  BOOST_TEST(program_under({{"TROUPE_LANE_THREADS", "4"}}).lane_threads_with(2) == 4);
}

BOOST_AUTO_TEST_CASE(an_unknown_or_bad_setting_is_named) {
  CHECK_THROWS("TROUPE_TSL is unknown; did you mean 'TROUPE_TLS'?", program_under({{"TROUPE_TSL", "x"}}));
  CHECK_THROWS("TROUPE_PORT is unknown", program_under({{"TROUPE_PORT", "7000"}}));
  CHECK_THROWS("TROUPE_CONNECT_TIMEOUT: '5s' is not a number of seconds",
               program_under({{"TROUPE_CONNECT_TIMEOUT", "5s"}}));
  CHECK_THROWS("ports: '0-4' is not", program_under({}, {.ports = "0-4"}));
  CHECK_THROWS("lane_threads: '0' is not a number of threads from 1 to 8",
               program_under({}, {.lane_threads = 0}));
  CHECK_THROWS("TROUPE_LANE_THREADS: '9' is not", program_under({{"TROUPE_LANE_THREADS", "9"}}));
  CHECK_THROWS("given twice", program_under({{"TROUPE_TOKEN", "a"}, {"TROUPE_TOKEN_FILE", "b"}}));
  CHECK_THROWS("the secret is empty", trim_secret("\xEF\xBB\xBF \r\n"));
}

BOOST_AUTO_TEST_CASE(what_kubernetes_says_of_a_service_named_troupe_is_no_setting) {
  BOOST_TEST(program_under({{"TROUPE_PORT", "tcp://10.0.0.1:7000"},
                            {"TROUPE_PORT_7000_TCP_ADDR", "10.0.0.1"},
                            {"TROUPE_HEAD_SERVICE_HOST", "10.0.0.1"}})
                 .head);
}

BOOST_AUTO_TEST_CASE(half_a_set_of_variables_is_an_error_and_not_a_job_of_one) {
  CHECK_THROWS("TROUPE_SIZE is not set", program_under({{"TROUPE_RANK", "0"}}));
  CHECK_THROWS("TROUPE_SIZE is not set", program_under({{"JOB_COMPLETION_INDEX", "1"}}));
  CHECK_THROWS("TROUPE_ADDRESS is set, but", program_under({{"TROUPE_ADDRESS", "a:1"}}));
  CHECK_THROWS("TROUPE_RANK is '1x'", program_under({{"TROUPE_RANK", "1x"}, {"TROUPE_SIZE", "2"}}));
  CHECK_THROWS("not below TROUPE_SIZE", program_under({{"TROUPE_RANK", "2"}, {"TROUPE_SIZE", "2"}}));
  CHECK_THROWS("nothing says where rank 0 runs",
               program_under({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}}));
}

BOOST_AUTO_TEST_CASE(a_slurm_step_meets_on_its_first_host_at_a_port_of_its_own) {
  const job_settings job = program_under(slurm_step());
  BOOST_TEST((job.rank == 5 && job.size == 8 && job.local_rank == 1 && !job.head && !job.holds_head));
  BOOST_TEST(host_of(job.address) == "gpu03");
  const job_settings first = program_under(with(slurm_step(), {{"SLURM_PROCID", "0"}}));
  BOOST_TEST((first.holds_head && first.address == job.address && first.id == job.id));
  const job_settings next = program_under(with(slurm_step(), {{"SLURM_STEP_ID", "1"}}));
  BOOST_TEST((next.address != job.address && next.id != job.id));
  BOOST_TEST(host_of(program_under(with(slurm_step(), {{"SLURM_STEP_TASKS_PER_NODE", "8"}})).address) ==
             "127.0.0.1");
}

BOOST_AUTO_TEST_CASE(a_batch_script_or_a_step_of_one_is_a_job_of_one) {
  BOOST_TEST(program_under({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}).size == 1);
  const job_settings alone =
      program_under(with(slurm_step(), {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}}));
  BOOST_TEST((alone.head && alone.address.empty()));
}

BOOST_AUTO_TEST_CASE(the_innermost_launcher_counts) {
  const named_values torchrun =
      with(slurm_step(),
           {{"RANK", "2"}, {"WORLD_SIZE", "3"}, {"MASTER_ADDR", "fd00::1"}, {"MASTER_PORT", "29500"}});
  const job_settings job = program_under(torchrun);
  BOOST_TEST((job.rank == 2 && job.size == 3 && host_of(job.address) == "[fd00::1]"));
  BOOST_TEST(port_of(job.address) != "29500");
  const job_settings ours =
      program_under(with(torchrun, {{"TROUPE_RANK", "0"}, {"TROUPE_SIZE", "9"}, {"TROUPE_JOIN", "a:1"}}));
  BOOST_TEST((ours.size == 9 && ours.address == "a:1" && !ours.holds_head));
}

BOOST_AUTO_TEST_CASE(slurms_host_lists) {
  for (const auto& [list, first] : named_values{{"a", "a"},
                                                {"a,b[1-2]", "a"},
                                                {"n[007-010,3],m", "n007"},
                                                {"n[3,5]", "n3"},
                                                {"r[1-2]-n[04-05].ib,x", "r1-n04.ib"},
                                                {"n[1", "n1"}}) {
    BOOST_TEST(first_host(list) == first);
  }
}

BOOST_AUTO_TEST_CASE(the_lane_caf_is_tcp) {
  BOOST_TEST((read_settings({}, named_values{{"--lane", "caf"}}).lane == lane_choice::tcp));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
