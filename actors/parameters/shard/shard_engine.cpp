#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/parameters/shard/shard_engine.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

future<std::shared_ptr<shard_engine>> shard_engine::start(actor_context& self, const origin& from) {
  const device_manager devices{self};
  const auto values = std::make_shared<shard_values<row_store>>();
  future<void> filled =
      self.node().offload([values, load = from.load] { *values = load(); }, offload_start::at_once);
  const std::string name = shard_device_on(self.node().id(), from.service);
  future<device> opened = filled.then([devices, layout = from.layout, name] {
    return devices.open_async(name, shard_work::operator_types(layout->contents));
  });
  return opened.then([&self, devices, values, from, name, rank = self.node().rank()](const device& home) {
    if (!device_session::of(home).is_local()) {
      refuse("a shard's device must be on its own node, and '{}' is not on rank {}", name, rank);
    }
    shard_work work{*from.layout, devices.operators()};
    work.load(*values);
    return device_session::of(home)
        .submit(std::move(work).finish(), no_time_limit)
        .then_result([=, &self](const auto& done) {
          std::ignore = done.value();
          return std::make_shared<shard_engine>(self, devices, from, home, std::move(*values));
        });
  });
}

shard_engine::shard_engine(actor_context& self, device_manager devices, const origin& from, device opened,
                           shard_values<row_store> values)
    : self_{self},
      service_{from.service},
      layout_{from.layout},
      devices_{std::move(devices)},
      device_{std::move(opened)},
      store_{layout_,
             from.tables ? from.tables : std::make_shared<std::vector<row_store>>(std::move(values.tables)),
             std::move(values.versions)},
      rounds_{service_.trainers(), consistency_of(service_.catalog()), layout_->contents.needs_votes()} {}

void shard_engine::take(message<proto::Exchange> arrived, const deferred<proto::Exchanged>& call) {
  if (arrived.body.shard() != layout_->shard) {
    refuse("this client takes shard {} for shard {}; every client must list the shards in the same order",
           layout_->shard, arrived.body.shard());
  }
  auto content = std::make_shared<exchange>(exchange::from(std::move(arrived)));
  content->check(layout_->contents, layout_->held);
  next_meeting_ = std::max(next_meeting_, content->body.push().next_meeting());
  rounds_.add({std::move(content), [call](result<message<proto::Exchanged>> outcome) {
                 outcome ? call.reply(std::move(outcome).value()) : call.fail(outcome.failure());
               }});
  advance();
}

void shard_engine::take(const proto::AskVote& asked, const deferred<proto::Vote>& call) {
  vote_calls_.emplace_back(asked, call);
  answer_votes();
}

void shard_engine::take(const proto::Verdict& verdict) {
  rounds_.decide(verdict.trainer(), verdict.push(), verdict.votes());
  advance();
}

void shard_engine::take(const proto::Save& save, const deferred<proto::Saved>& call) {
  observe({save.trainer(), save.after_push()},
          [this, call, file = save.file()](result<shard_values<row_pages>> values) {
            values ? write(file, std::move(values).value(), call) : call.fail(values.failure());
          });
}

void shard_engine::observe(const moment& when, observer callback) {
  observers_.emplace_back(when, std::move(callback));
  advance();
}

std::int64_t shard_engine::hold(bool held) {
  held_ = held;
  advance();
  return updates_;
}

void shard_engine::halt(const error& cause, std::function<void()> done) {
  when_idle_ = [this, cause, done = std::move(done)] {
    std::ranges::for_each(rounds_.take_all(), [&](const held_request& open) { open.reply(cause); });
    std::ranges::for_each(vote_calls_, [&](const auto& open) { open.second.fail(cause); });
    std::ranges::for_each(observers_, [&](const auto& open) { open.second(cause); });
    done();
  };
  advance();
}

void shard_engine::leave(int trainer, bool lost) {
  rounds_.leave(trainer, lost);
  advance();
}

void shard_engine::advance() {
  if (when_idle_ && !busy_) {
    busy_ = true;
    self_.mailbox()(when_idle_);  // In a turn of its own, since it may destroy the engine.
  }
  // A failure here is the shard's, and no refusal of the request at hand.
  const result<void> advanced = detail::attempt([this] {
    while (!busy_) {
      if (carry_out({})) {
        continue;
      }
      const std::optional<update_round> next = rounds_.next_round();
      if (!next || held_) {
        return;
      }
      next->verdict ? static_cast<void>(carry_out(*next)) : vote(*next);
    }
  });
  if (!advanced) {
    busy_ = true;
    self_.quit(advanced);
  }
}

void shard_engine::submit(shard_work work, std::function<void()> done) {
  if (work.empty()) {
    done();
    return;
  }
  busy_ = true;
  device_session::of(device_)
      .submit(std::move(work).finish(), no_time_limit)
      .then(self_, [this, done = std::move(done)](const message<proto::DeviceDone>&) {
        busy_ = false;
        done();
        advance();
      });
}

void shard_engine::vote(const update_round& pushed) {
  shard_work work{*layout_, devices_.operators()};
  std::function<proto::Vote()> count = store_.vote(pushed, work);
  submit(std::move(work), [this, pushed, count = std::move(count)] {
    rounds_.vote(pushed, count());
    answer_votes();
  });
}

void shard_engine::answer_votes() {
  std::erase_if(vote_calls_, [this](const auto& entry) {
    const std::optional<proto::Vote> own = rounds_.vote_on(entry.first.trainer(), entry.first.push());
    if (own) {
      entry.second.reply({*own});
    }
    return own.has_value();
  });
}

bool shard_engine::carry_out(const update_round& decided) {
  const result<proto::Outcome> outcome =
      decided.pushes.empty() ? proto::Outcome{} : judge(decided, layout_->contents);
  rounds_.finish(decided, outcome);
  updates_ += decided.pushes.empty() ? 0 : 1;
  std::vector<held_request> answered = rounds_.take_answerable();
  std::vector<observer> due = take_due_observers(answered);
  if (decided.pushes.empty() && answered.empty() && due.empty()) {
    return false;
  }

  std::vector<exchange*> readers;
  for (const held_request& next : answered) {
    if (next.outcome && next.content->body.has_pull()) {
      readers.push_back(next.content.get());
    }
  }
  shard_work work{*layout_, devices_.operators()};
  std::function<void()> finish = store_.apply(decided, outcome, readers, work);
  std::vector<array> variables = due.empty() ? std::vector<array>{} : work.read_everything(copies_);
  if (!due.empty() && service_.places().empty()) {  // It takes no snapshots, and checkpoints are far apart.
    copies_.clear();
  }
  submit(std::move(work), [this, finish = std::move(finish), answered = std::move(answered),
                           due = std::move(due), variables = std::move(variables),
                           shared =
                               decided.pushes.empty() ? "" : decided.pushes.front()->body.push().shared()] {
    finish();
    for (const held_request& next : answered) {
      if (!next.outcome) {
        next.reply(next.outcome.failure());
        continue;
      }
      message<proto::Exchanged> made = store_.answer(*next.content);
      *made.body.mutable_outcome() = next.outcome.value();
      made.body.set_next_meeting(next_meeting_);
      made.body.set_shared(shared);
      next.reply(std::move(made));
    }
    std::ranges::for_each(due, [&](const observer& callback) { callback(store_.dense_values(variables)); });
  });
  return true;
}

std::vector<shard_engine::observer> shard_engine::take_due_observers(std::span<const held_request> answered) {
  std::vector<observer> due;
  std::erase_if(observers_, [&](const std::pair<moment, observer>& armed) {
    const auto& [when, callback] = armed;
    if (updates_ < when.after_updates ||
        (when.after_push < 0 ? !rounds_.all_have_left()
                             : rounds_.last_answered(when.trainer) < when.after_push)) {
      return false;
    }
    const auto failed = std::ranges::find_if(answered, [trainer = when.trainer](const held_request& next) {
      return !next.outcome && next.content->body.trainer() == trainer;
    });
    failed != answered.end() && when.after_push != 0 ? callback(failed->outcome.failure())
                                                     : due.push_back(callback);
    return true;
  });
  return due;
}

void shard_engine::write(const std::string& file, shard_values<row_pages> values,
                         const deferred<proto::Saved>& call) {
  std::int64_t most_pushes = 0;
  for (int trainer = 0; trainer < service_.trainers(); ++trainer) {
    most_pushes = std::max(most_pushes, rounds_.pushes(trainer));
  }
  std::ranges::transform(*tables(), std::back_inserter(values.tables), &row_store::rows);
  self_.node()
      .offload([&files = self_.node().disk(), file, layout = layout_,
                values = std::move(values)] { return write_shard(files, file, *layout, values); },
               offload_start::at_once)
      .then(
          self_,
          [call, most_pushes](proto::Saved saved) {
            saved.set_most_pushes(most_pushes);
            call.reply({std::move(saved)});
          },
          [call](const error& failure) { call.fail(failure); });
}

}  // namespace troupe
