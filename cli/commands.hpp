#pragma once

// The subcommands of `troupe`. Each returns its exit status, and throws `usage_error` if the user's input is
// at fault and `troupe::error` if anything else is.

#include <troupe/kernels/layers.hpp>
#include <troupe/messages/error.hpp>
#include <troupe/runtime/settings/settings.hpp>
#include <troupe/runtime/time.hpp>

#include <chrono>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace troupe::cli {

inline constexpr int status_done = 0;
inline constexpr int status_failed = 1;
inline constexpr int status_bad_input = 2;
inline constexpr int status_head_silent = 3;  ///< Only from a worker to its launcher.

class usage_error : public error {
public:
  explicit usage_error(const error& cause) : error{cause} {}
};

/// Calls `work`, and blames the user's input for its errors.
template <class Work>
decltype(auto) checking_input(const Work& work) {
  try {
    return work();
  } catch (const error& failure) {
    throw usage_error{failure};
  }
}

/// The same, for only those errors that an argument has caused.
template <class Work>
auto blaming_flags(const Work& work) {
  try {
    return work();
  } catch (const error& failure) {
    if (failure.code() == errc::invalid_argument) {
      throw usage_error{failure};
    }
    throw;
  }
}

/// Every operator that the command knows.
[[nodiscard]] inline operator_registry all_operators() {
  operator_registry operators = operator_registry::built_in();
  add_layers(operators);
  return operators;
}

/// What `train` and `run` have in common.
struct launch_flags {
  std::string listen;
  std::string join;
  int hosts = 0;  ///< 0 if it was not given.
  int max_restarts = 0;
  named_values settings;  ///< By flag.
};

struct train_flags {
  int trainers = 1;
  int shards = 0;
  std::int64_t slices = 0;
  std::int64_t batch = 128;
  std::int64_t epochs = 10;
  std::string optimizer = "adam";
  double rate = 0.001;
  std::uint64_t seed = 0;
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string model;
  std::string device;
  std::string shard_device;
  std::string save;
  std::string consistency = "sync";
  std::string checkpoint;
  std::int64_t checkpoint_every = 0;
  std::string start_from;
  bool with_optimizer_state = false;
  int min_trainers = 0;
  int copies = 2;
  launch_flags launch;
  bool json = false;
  std::set<std::string> given;  ///< The names of those that are not defaults.
};

struct run_flags {
  int processes = 1;
  launch_flags launch;
  bool fail_fast = false;
  std::vector<std::string> command;
};

struct status_flags {
  std::string address;
  bool watch = false;
  bool json = false;
  named_values settings;
};

struct certs_flags {
  std::string folder;
  std::vector<std::string> names;
  int days = 365;
};

int train(const train_flags& flags);

/// What each process that `train` starts does.
int work(std::span<const std::string> arguments);

int run(const run_flags& flags);
int show_status(const status_flags& flags);
int make_certificates(const certs_flags& flags);
int list_devices(bool json);

/// `folder` is one checkpoint, or holds several.
int inspect_checkpoints(const std::string& folder, bool json);
int export_checkpoint(const std::string& folder, const std::string& file);

/// All operators in brief, or one in full, or all in full as the page docs/operators.md.
int list_operators(const std::string& name, bool markdown);

}  // namespace troupe::cli
