#pragma once

#include <troupe/cli/data/dataset.hpp>
#include <troupe/cli/launch/launcher.hpp>

#include <filesystem>
#include <string>
#include <vector>

namespace troupe::cli {

/// Starts this host's processes of `troupe train`: the trainers, and then those that hold only shards. `work`
/// takes the arguments after the first.
inline void start_workers(launcher& job, const train_flags& flags, const dataset& data) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  child_command trainer{.program = self, .arguments = {self, "worker", flags.device}};
  for (const table* shared :
       {&data.train.features, &data.train.labels, &data.test.features, &data.test.labels}) {
    trainer.inherited.push_back(shared->file.get());
    trainer.arguments.push_back(std::to_string(shared->file.get()));
  }
  for (int started = 0; started < flags.trainers + flags.shards; ++started) {
    job.start(started < flags.trainers ? trainer
                                       : child_command{.program = self, .arguments = {self, "worker"}});
  }
}

}  // namespace troupe::cli
