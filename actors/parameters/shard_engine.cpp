#include <troupe/actors/checkpoints/shard_file.hpp>
#include <troupe/actors/parameters/shard_engine.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/messages/failure.hpp>

namespace troupe {

future<std::shared_ptr<shard_engine>> shard_engine::start(actor_context& self,
                                                          const message<proto::Stage>& staged) {
  using detail::future_access;
  const device_manager devices{self};
  const proto::Stage& body = staged.body;
  const auto layout = std::make_shared<const shard_layout>(body.service(), body.shard(), devices.operators());
  const auto values = std::make_shared<shard_values<row_store>>();
  future<void> filled = self.node().offload([layout, values, staged, &files = self.node().disk()] {
    *values = staged.body.files().empty() ? shard_store::first_values(*layout, staged.arrays)
                                          : read_shard(files, *layout, staged.body);
  });
  future<device> opened =
      future_access::chain(std::move(filled), [devices, layout, name = body.service().device()] {
        return devices.open_async(name, shard_work::operator_types(layout->contents));
      });
  return future_access::chain(
      std::move(opened), [&self, devices, layout, values, service = body.service()](const device& home) {
        shard_work work{*layout, devices.operators()};
        work.load(*values);
        return future_access::transform(
            device_session::of(home).submit(std::move(work).finish(), detail::patience::unlimited),
            [=, &self](const auto& done) {
              std::ignore = done.value();
              return std::make_shared<shard_engine>(self, devices, service, layout, home, std::move(*values));
            });
      });
}

shard_engine::shard_engine(actor_context& self, device_manager devices, proto::Service service,
                           std::shared_ptr<const shard_layout> layout, device opened,
                           shard_values<row_store> values)
    : self_{self},
      service_{std::move(service)},
      layout_{std::move(layout)},
      devices_{std::move(devices)},
      device_{std::move(opened)},
      store_{layout_, std::move(values)},
      rounds_{service_.trainers(), consistency::parse(service_.catalog().consistency()),
              layout_->contents.needs_votes()} {}

void shard_engine::take(message<proto::Exchange> arrived, const deferred<proto::Exchanged>& call) {
  if (arrived.body.shard() != layout_->shard) {
    refuse("this client takes shard {} for shard {}; every client must list the shards in the same order",
           layout_->shard, arrived.body.shard());
  }
  auto content = std::make_shared<exchange>(exchange::from(std::move(arrived)));
  content->check(layout_->contents, layout_->held);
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
  saves_.emplace_back(save, call);
  advance();
}

void shard_engine::leave(int trainer, bool lost) {
  rounds_.leave(trainer, lost);
  advance();
}

void shard_engine::advance() {
  // A failure here is the shard's, and no refusal of the request at hand.
  const result<void> advanced = detail::attempt([this] {
    while (!busy_) {
      if (carry_out({})) {
        continue;
      }
      const std::optional<update_round> next = rounds_.next_round();
      if (!next) {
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

void shard_engine::submit(shard_work work, std::function<void(std::span<const array>)> done) {
  if (work.empty()) {
    done({});
    return;
  }
  busy_ = true;
  device_session::of(device_)
      .submit(std::move(work).finish(), detail::patience::unlimited)
      .then(self_, [this, done = std::move(done)](const message<proto::DeviceDone>& results) {
        busy_ = false;
        done(results.arrays);
        advance();
      });
}

void shard_engine::vote(const update_round& pushed) {
  shard_work work{*layout_, devices_.operators()};
  std::function<proto::Vote()> count = store_.vote(pushed, work);
  submit(std::move(work), [this, pushed, count = std::move(count)](std::span<const array>) {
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
  std::vector<request> answered = rounds_.take_answerable();
  std::vector<armed_save> saves = take_due_saves(answered);
  if (decided.pushes.empty() && answered.empty() && saves.empty()) {
    return false;
  }

  std::vector<exchange*> readers;
  for (const request& next : answered) {
    if (next.outcome && next.content->body.has_pull()) {
      readers.push_back(next.content.get());
    }
  }
  shard_work work{*layout_, devices_.operators()};
  std::function<void()> finish = store_.apply(decided, outcome, readers, work);
  if (!saves.empty()) {
    work.read_everything();
  }
  submit(std::move(work), [this, finish = std::move(finish), answered = std::move(answered),
                           saves = std::move(saves)](std::span<const array> variables) {
    finish();
    for (const request& next : answered) {
      if (!next.outcome) {
        next.reply(next.outcome.failure());
        continue;
      }
      message<proto::Exchanged> made = store_.answer(*next.content);
      *made.body.mutable_outcome() = next.outcome.value();
      next.reply(std::move(made));
    }
    std::ranges::for_each(saves, [&](const armed_save& save) { write(save, variables); });
  });
  return true;
}

std::vector<shard_engine::armed_save> shard_engine::take_due_saves(std::span<const request> answered) {
  std::vector<armed_save> due;
  std::erase_if(saves_, [&](const armed_save& armed) {
    const auto& [save, call] = armed;
    if (save.after_push() < 0 ? !rounds_.all_have_left()
                              : rounds_.last_answered(save.trainer()) < save.after_push()) {
      return false;
    }
    const auto failed = std::ranges::find_if(answered, [trainer = save.trainer()](const request& next) {
      return !next.outcome && next.content->body.trainer() == trainer;
    });
    failed != answered.end() ? call.fail(failed->outcome.failure()) : due.push_back(armed);
    return true;
  });
  return due;
}

void shard_engine::write(const armed_save& save, std::span<const array> variables) {
  std::int64_t most_pushes = 0;
  for (int trainer = 0; trainer < service_.trainers(); ++trainer) {
    most_pushes = std::max(most_pushes, rounds_.pushes(trainer));
  }
  self_.node()
      .offload([&files = self_.node().disk(), file = save.first.file(), layout = layout_,
                values = store_.snapshot(variables)] { return write_shard(files, file, *layout, values); })
      .then(
          self_,
          [call = save.second, most_pushes](proto::Saved saved) {
            saved.set_most_pushes(most_pushes);
            call.reply({std::move(saved)});
          },
          [call = save.second](const error& failure) { call.fail(failure); });
}

}  // namespace troupe
