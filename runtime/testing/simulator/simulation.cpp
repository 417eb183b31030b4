#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/testing/simulator/simulation.hpp>

#include <algorithm>
#include <charconv>
#include <cstdlib>

namespace troupe::testing {
namespace {

constexpr duration longest_disk_access = std::chrono::microseconds{500};
constexpr std::int64_t first_pid = 1000;
constexpr std::size_t max_waits_shown = 8;

}  // namespace

std::optional<std::uint64_t> seed_from_environment() {
  const char* value = std::getenv("TROUPE_SEED");  // NOLINT(concurrency-mt-unsafe): Troupe sets no variable.
  const std::string_view text = value != nullptr ? value : "";
  if (text.empty()) {
    return std::nullopt;
  }
  std::uint64_t seed = 0;
  const auto [end, mistake] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (mistake != std::errc{} || end != text.data() + text.size()) {
    refuse("TROUPE_SEED is '{}', which is not a whole number of 64 bits", text);
  }
  return seed;
}

simulation::simulation(std::optional<std::uint64_t> chosen_seed, duration step_time, std::int64_t max_events)
    : seed{chosen_seed ? *chosen_seed : seed_from_environment().value_or(1)},
      world{seed, step_time},
      events_left_{max_events} {}

std::shared_ptr<virtual_process> simulation::start_process(int rank, std::optional<std::int64_t> pid) {
  const auto& added = processes_.emplace_back(std::make_shared<virtual_process>(
      shared_from_this(), rank, pid.value_or(first_pid + std::ssize(processes_))));
  world.add(added->state());
  return added;
}

void simulation::count_step() {
  if (--events_left_ < 0) {
    throw failure{"the simulation has used up max_events, and is still busy" + who_waits() + report()};
  }
}

void simulation::run_until(const std::function<bool()>& done) {
  while (!done()) {
    if (!world.advance()) {
      throw failure{"deadlock: nothing but deadlines is left" + who_waits() + report()};
    }
    count_step();
  }
}

std::string simulation::who_waits() const {
  std::string text;
  for (const auto& process : processes_) {
    if (process->halted() || process->rank() < 0 || process->state().parent != nullptr) {
      continue;
    }
    std::vector<std::string> waits = process->list_waits ? process->list_waits() : std::vector<std::string>{};
    if (waits.size() > max_waits_shown) {
      waits[max_waits_shown - 1] = fmt::format("{} more answers", waits.size() - max_waits_shown + 1);
      waits.resize(max_waits_shown);
    }
    if (process->state().freezes > 0) {
      text += fmt::format("\n  rank {} is frozen", process->rank());
    } else if (waits.empty()) {
      text += fmt::format("\n  rank {} has no call unanswered: it serves, or waits for an end or a loss",
                          process->rank());
    }
    for (const std::string& wait : waits) {
      text += fmt::format("\n  rank {} waits for {}", process->rank(), wait);
    }
  }
  return text;
}

std::string simulation::report() const {
  return fmt::format("\nthe last messages:{}\nTROUPE_SEED={} replays this run", trace.tail(), seed);
}

void simulation::shut_down() {
  std::ranges::for_each(processes_, &virtual_process::halt);
  world.wind_down();
  processes_.clear();
}

virtual_process::virtual_process(std::shared_ptr<simulation> home, int rank, std::int64_t pid)
    : home_{std::move(home)}, rank_{rank}, pid_{pid}, disk_{home_->files, [this] { use_disk(); }} {
  disk_.cache_names(home_->name_cache);
  observer = [this](const delivery& arrived) {
    if (!halted()) {
      home_->trace.add(now(), rank_, arrived);
    }
  };
}

void virtual_process::halt() {
  if (!std::exchange(state_.halted, true)) {
    home_->network.close_all(state_);
    home_->world.remove(state_);
  }
  std::ranges::for_each(siblings_, &virtual_process::halt);
}

void virtual_process::tear_files() {
  home_->files.tear(disk_);
  std::ranges::for_each(siblings_, &virtual_process::tear_files);
}

std::shared_ptr<environment> virtual_process::make_sibling() {
  if (halted()) {
    throw process_halted{};
  }
  const auto& added = siblings_.emplace_back(home_->start_process(rank_, pid_));
  added->state_.parent = &state_;
  return added;
}

void virtual_process::random_bytes(std::span<std::byte> target) {
  std::ranges::generate(target, [this] { return static_cast<std::byte>(home_->world.random_number()); });
}

std::unique_ptr<listener> virtual_process::listen(const std::string& /*address*/,
                                                  listener::accept_function accept) {
  return home_->network.listen({&state_, rank_}, std::move(accept));
}

std::unique_ptr<stream> virtual_process::connect(const std::string& address) {
  return home_->network.connect({&state_, rank_}, address);
}

void virtual_process::offload(std::function<void()> work, std::function<void()> done) {
  ++offloaded_;
  // Also if the thread never starts, or whoever waits would never be freed.
  const std::shared_ptr<void> finally{nullptr, [this, done = std::move(done)](void*) {
                                        const detail::loop_guard guard{this};
                                        done();
                                        --offloaded_;
                                      }};
  home_->world.start_thread(state_, [work = std::move(work), finally] { work(); });
}

std::shared_ptr<void> virtual_process::every(duration interval, std::function<void()> work) {
  const auto kept = std::make_shared<std::function<void()>>(std::move(work));
  tick(interval, kept);
  return kept;
}

void virtual_process::tick(duration interval, const std::weak_ptr<std::function<void()>>& work) {
  const auto beat = [this, interval, work] {
    if (const auto alive = work.lock()) {
      (*alive)();
      tick(interval, work);
    }
  };
  after(interval, beat, event_loop::timer_kind::backstop);
}

std::shared_ptr<void> virtual_process::defer_termination(std::function<void()> on_request) {
  // The deferral may go before a posted task runs, and with it whatever `on_request` refers to.
  const auto owned = std::make_shared<std::function<void()>>(std::move(on_request));
  const auto tell = [weak = std::weak_ptr{owned}] {
    if (const auto alive = weak.lock()) {
      (*alive)();
    }
  };
  if (terminate_) {
    loop().post(tell);
  }
  const auto entry = deferrals_.insert(deferrals_.end(), tell);
  return {nullptr, [this, entry, owned](void*) {
            deferrals_.erase(entry);
            terminate_if_free();
          }};
}

void virtual_process::request_termination(std::function<void()> end) {
  terminate_ = std::move(end);
  loop().post([this] {
    std::ranges::for_each(std::list{deferrals_}, [](const auto& tell) { tell(); });
    terminate_if_free();
  });
}

void virtual_process::terminate_if_free() {
  if (terminate_ && deferrals_.empty() && !halted()) {
    home_->world.at(now(), terminate_);
  }
}

void virtual_process::stop() {
  if (!halted()) {
    wait_until([this] { return offloaded_ == 0; });
  } else if (offloaded_ > 0 && home_->world.is_on_thread_of(state_)) {
    home_->world.suspend_until([] { return true; });  // The other threads unwind meanwhile.
  }
}

void virtual_process::wait_until(const std::function<bool()>& done) {
  const bool unwinding = std::uncaught_exceptions() > 0;
  if (unwinding && on_unwinding) {
    on_unwinding();
  }
  if (!halted() && home_->world.on_thread()) {
    home_->world.suspend_until(done);
  } else if (!halted()) {
    home_->run_until(done);
  }
  if (halted() && !unwinding) {
    throw process_halted{};
  }
}

/// On a thread an access takes time, so that a crash can come between two of them.
void virtual_process::use_disk() {
  if (home_->world.on_thread() && environment::held() == nullptr) {
    wait_at_most(home_->world.random_up_to(longest_disk_access), [] { return false; });
    while (!halted() && now() < home_->disk_outages[rank_]) {
      wait_at_most(home_->disk_outages[rank_] - now(), [] { return false; });
    }
  }
  if (halted()) {
    fail(errc::system, "the process has crashed");
  }
}

}  // namespace troupe::testing
