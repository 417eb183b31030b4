// What `troupe.start` needs of C++: the job's head, and the tie of a rank to the process that has forked it.

#include <troupe/assembly/start_node.hpp>
#include <troupe/python/native/bindings.hpp>
#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/os/processors.hpp>
#include <troupe/runtime/settings/secret.hpp>
#include <troupe/runtime/settings/settings.hpp>

#include <sys/prctl.h>

#include <csignal>

namespace troupe::python {
namespace {

struct local_head {
  named_values flags;
  node head;
};

using held_head = held<local_head>;

held_head start_head(int size, const std::map<std::string, std::string>& given) {
  note_join();
  return held_head{without_gil([&] {
    named_values flags{given.begin(), given.end()};
    const auto home = make_os_environment();
    job_settings job = read_settings(process_variables(), flags);
    job.address = "127.0.0.1:0";
    job.rank = launcher_rank;
    job.size = size;
    job.id = fmt::format("{:016x}", home->random_number());
    job.label = "the process that has called troupe.start";
    ensure_local_secret(job, *home);
    return std::make_shared<local_head>(std::move(flags), start_node(home, std::move(job)));
  })};
}

}  // namespace

void bind_local_job(nb::module_& module) {
  module.def("start_head", start_head);
  nb::class_<held_head>(module, "Head")
      .def("variables",
           [](const held_head& self, int rank) {
             return self.use([rank](local_head& own) {
               job_settings job = job_view::of(own.head).settings();
               job.local_rank = job.rank = rank;
               return variables_for(job, own.flags);
             });
           })
      .def("report_exit",
           [](const held_head& self, int rank, std::int64_t pid, const std::string& how) {
             self.use([&](local_head& own) { report_exit(own.head, rank, pid, how); });
           })
      .def("close", &held_head::close);
  module.def("share_of_processors",
             [](int processes) { return own_processors().share(processes, processes); });
  module.def("die_with_parent", [] { prctl(PR_SET_PDEATHSIG, SIGKILL); });
}

}  // namespace troupe::python
