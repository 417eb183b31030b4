#include <troupe/cli/train/job_progress.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/membership/roster.hpp>
#include <troupe/runtime/watch/log.hpp>

#include <algorithm>

namespace troupe::cli {

void job_progress::lose(const proto::Member& member, const std::string& reason, bool has_left) {
  if (gone_.emplace(member.rank(), member.pid()).second && !done_) {
    const auto show = [this, rank = member.rank(), reason, has_left] {
      display_.lost(rank, reason, has_left);
    };
    started_ ? show() : static_cast<void>(after_start_.emplace_back(show));
  }
}

void job_progress::take(const job_notice& notice) {
  if (const auto* gone = std::get_if<proto::Departure>(&notice)) {
    last_loss_ = describe(*gone);
    lose(gone->member(), last_loss_->what(), false);
  } else if (const auto* event = std::get_if<proto::RunEvent>(&notice)) {
    take(*event);
  }
}

void job_progress::take(const proto::RunEvent& event) {
  switch (event.kind()) {
    case proto::RunEvent::STARTED:
      started_ = true;
      display_.start(outline_, event);
      std::ranges::for_each(std::exchange(after_start_, {}), [](const auto& show) { show(); });
      break;
    case proto::RunEvent::JOINED:
      display_.joined(event.seats(0));
      break;
    case proto::RunEvent::LEFT:
      lose(event.seats(0).member(), to_string(event.seats(0).member()) + " was told to end, and has left",
           true);
      break;
    case proto::RunEvent::WAITING:
      display_.waiting(outline_, event.trainers());
      break;
    case proto::RunEvent::RESUMED:
      display_.resumed(event);
      break;
    case proto::RunEvent::SAVED:
      last_save_failed_ = event.checkpoint().has_failure();
      if (!last_save_failed_) {
        display_.checkpoint(event.checkpoint());
      }
      break;
    case proto::RunEvent::ENDED:
      ended_ = true;
      failure_ = event.has_failure() ? std::optional{from_proto(event.failure())} : std::nullopt;
      break;
    default:
      break;
  }
}

void job_progress::take(const message<proto::TrainReport>& report) {
  const proto::TrainReport& body = report.body;
  if (body.kind() == proto::TrainReport::PROGRESS) {
    display_.progress(body);
  } else if (body.kind() == proto::TrainReport::EPOCH) {
    if (body.epoch() > epochs_shown_) {
      epochs_shown_ = body.epoch();
      display_.epoch(body);
    }
  } else if (body.kind() == proto::TrainReport::DONE) {
    done_ = done_ ? done_ : report;
  } else if (const error cause = from_proto(body.failure());
             started_ && !body.had_part()) {  // The run goes on without it.
    write_log(log_level::warning, body.rank(), "trainer", cause.during("it cannot take part").what());
  } else if (!started_ && cause.code() == errc::invalid_argument) {
    throw usage_error{cause};
  } else {
    throw error{cause};
  }
}

}  // namespace troupe::cli
