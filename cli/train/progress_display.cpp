#include <troupe/cli/output.hpp>
#include <troupe/cli/train/progress_display.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/membership/member.hpp>

#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace troupe::cli {
namespace {

using json = nlohmann::ordered_json;

const char* role_of(const proto::RunEvent::Seat& seat) {
  return seat.trains() ? "trainer" : "shard";
}

std::string joining(const proto::RunEvent::Seat& seat) {
  return fmt::format("{} has joined as a {}", to_string(seat.member()), role_of(seat));
}

class json_display final : public progress_display {
public:
  explicit json_display(writer write) : write_{std::move(write)} {}

  void start(const job_outline& job, const proto::RunEvent& event) override {
    json nodes = json::array();
    for (const proto::RunEvent::Seat& seat : event.seats()) {
      nodes.push_back(
          {{"rank", seat.member().rank()}, {"role", role_of(seat)}, {"pid", seat.member().pid()}});
    }
    std::ranges::sort(nodes.get_ref<json::array_t&>(), {},
                      [](const json& entry) { return entry.at("rank").get<int>(); });
    is_sync_ = job.is_sync;
    print({{"event", event.is_inherited() ? "head" : "start"},
           {"address", job.address},
           {"step", event.step()},
           {"slices", event.slices()},
           {"nodes", nodes}});
  }

  void epoch(const proto::TrainReport& report) override {
    print({{"event", "epoch"},
           {"epoch", report.epoch()},
           {"step", report.step()},
           {"loss", report.loss()},
           {"test_accuracy", report.test_accuracy()},
           {"seconds", report.seconds()}});
  }

  void resumed(const proto::RunEvent& event) override {
    print({{"event", "resumed"},
           {"step", event.step()},
           {"trainers", event.trainers()},
           {"from", !event.from_checkpoint() ? "memory"
                    : event.step() > 0       ? "checkpoint"
                                             : "start"},
           {"steps_redone", event.redone()},
           {"same_bits", is_sync_}});
  }

  void joined(const proto::RunEvent::Seat& seat) override {
    print({{"event", "joined"},
           {"rank", seat.member().rank()},
           {"reason", joining(seat)},
           {"role", role_of(seat)},
           {"pid", seat.member().pid()}});
  }

  void waiting(const job_outline& job, int trainers) override {
    print({{"event", "waiting"}, {"trainers", trainers}, {"address", job.address}});
  }

  void checkpoint(const proto::SavedCheckpoint& saved) override {
    print({{"event", "checkpoint"}, {"step", saved.step()}, {"path", saved.folder()}});
  }

  void lost(int rank, const std::string& reason, bool has_left) override {
    print({{"event", "lost"}, {"rank", rank}, {"reason", reason}, {"left", has_left}});
  }

  void done(const proto::TrainReport& report) override {
    print({{"event", "done"},
           {"step", report.step()},
           {"test_accuracy", report.test_accuracy()},
           {"weights_sha256", report.weights_sha256()}});
  }

  void failed(const std::string& reason) override { print({{"event", "failed"}, {"reason", reason}}); }

private:
  void print(const json& event) const {
    write_(event.dump(-1, ' ', false, json::error_handler_t::replace) + "\n");
  }

  writer write_;
  bool is_sync_ = true;
};

class text_display final : public progress_display {
public:
  text_display(writer write, bool with_bar) : write_{std::move(write)}, with_bar_{with_bar} {}

  void pause() override { write_(std::exchange(bar_shown_, false) ? erase_line : ""); }

  void start(const job_outline& job, const proto::RunEvent& event) override {
    epochs_ = job.epochs;
    is_sync_ = job.is_sync;
    const std::int64_t shards = event.seats_size() - event.trainers();
    line(fmt::format("training {} on {} from {}: {}{}, {}", counted(job.weights, "weight"),
                     counted(job.samples, "sample"), job.data, counted(event.trainers(), "trainer"),
                     shards > 0 ? ", " + counted(shards, "shard") : "", counted(event.slices(), "slice")));
    line("to look at it: troupe status " + job.address + job.access_flags);
    first_step_ = event.step();
    if (first_step_ > 0 && !event.is_inherited()) {
      line(fmt::format("resuming after step {} of {}", first_step_, event.total_steps()));
    }
  }

  void checkpoint(const proto::SavedCheckpoint& saved) override { line("saved " + saved.folder()); }
  void lost(int /*rank*/, const std::string& reason, bool /*has_left*/) override { line(reason); }
  void joined(const proto::RunEvent::Seat& seat) override { line(joining(seat)); }

  void waiting(const job_outline& job, int trainers) override {
    line(fmt::format("waiting for more trainers than {}; to add one: troupe train --join {}{}", trainers,
                     job.address, job.access_flags));
  }

  void resumed(const proto::RunEvent& event) override {
    line(fmt::format(
        "going on after step {} with {}{}{}", event.step(), counted(event.trainers(), "trainer"),
        event.from_checkpoint() && event.step() > 0 ? ", from the checkpoint" : "",
        event.redone() == 0
            ? ""
            : fmt::format("; {} {}", counted(event.redone(), "step"),
                          is_sync_ ? "to redo" : "of pushes lost, whose samples are trained again")));
  }

  void progress(const proto::TrainReport& report) override {
    if (!with_bar_) {
      return;
    }
    const double share = static_cast<double>(report.step()) / static_cast<double>(report.total_steps());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started_;
    const auto steps_left = static_cast<double>(report.total_steps() - report.step());
    const auto steps_taken = static_cast<double>(std::max<std::int64_t>(report.step() - first_step_, 1));
    const auto left =
        static_cast<std::int64_t>(std::ceil(std::min(elapsed.count() * steps_left / steps_taken, 1e9)));
    const std::string before = fmt::format("epoch {}/{} ", report.epoch(), epochs_);
    const std::string after =
        fmt::format(" {:3.0f}%  loss {:.4f}  {:.0f} samples/s  {}:{:02} left", 100 * share, report.loss(),
                    report.samples() / report.seconds(), left / 60, left % 60);
    winsize size{};
    const int columns =
        (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80) - 1;
    const int cells = std::clamp(columns - static_cast<int>(before.size() + after.size()) - 2, 0, 40);
    const std::string filled(static_cast<std::size_t>(share * cells), '#');
    write_(erase_line + fmt::format("{}[{:-<{}}]{}", before, filled, cells, after).substr(0, columns));
    bar_shown_ = true;
  }

  void epoch(const proto::TrainReport& report) override {
    line(fmt::format("epoch {}/{}  loss {:.4f}  test accuracy {:.2f}%  {:.2f} s  {:.0f} samples/s",
                     report.epoch(), epochs_, report.loss(), 100 * report.test_accuracy(), report.seconds(),
                     report.samples() / report.seconds()));
  }

  void done(const proto::TrainReport& report) override {
    line(fmt::format("done after {}: test accuracy {:.2f}%, weights_sha256 {}",
                     counted(report.step(), "step"), 100 * report.test_accuracy(), report.weights_sha256()));
  }

private:
  static constexpr const char* erase_line = "\r\x1b[K";

  void line(const std::string& text) {
    write_((std::exchange(bar_shown_, false) ? erase_line : "") + printable(text) + "\n");
  }

  writer write_;
  bool with_bar_;
  bool is_sync_ = true;
  bool bar_shown_ = false;
  std::int64_t epochs_ = 0;
  std::int64_t first_step_ = 0;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

}  // namespace

std::unique_ptr<progress_display> progress_display::make(bool json, writer write) {
  if (json) {
    return std::make_unique<json_display>(std::move(write));
  }
  return std::make_unique<text_display>(std::move(write), isatty(STDOUT_FILENO) == 1);
}

}  // namespace troupe::cli
