#include <troupe/actors/training/trainer/step_sender.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/links/data_plane.hpp>

#include <cmath>

namespace troupe {

void step_sender::turn_to(const proto::Service& service, int trainer, std::int64_t safe_steps) {
  shards_->move_to({service}, trainer);
  is_halted_ = false;
  safe_steps_ = safe_steps;
  pushed_early_.clear();
  verdict_.reset();
  if (summing_step_ <= safe_steps) {
    summing_into_.reset();
  }
  summed_ = safe_steps;
}

bool step_sender::take_discard(std::int64_t number) {
  const std::optional<array> memory = std::exchange(summing_into_, std::nullopt);
  if (memory && !array_view{*memory}.on_gpu()) {  // A shard that was frozen may yet write there.
    data_plane::of(self_).segments().renew_if_retired(memory->bytes());
  }
  return memory.has_value() || (shards_->contents().wire().shards_weights() && number > safe_steps_);
}

void step_sender::halt() {
  is_halted_ = true;
  ++halts_;
  abandoned_ += std::exchange(under_way_, 0);
}

void step_sender::send(exchange request, const on_answer& done, const otherwise& rest) {
  // A lost shard may have been left with some of this memory, which is then not lent until it is renewed.
  // That has to wait while the loop writes gradients.
  const bool is_loop_waiting = !comes_early(request.body.push());
  for (const std::vector<array>* lent : {&request.gradients, &request.targets}) {
    for (const array& memory : *lent) {
      if (is_loop_waiting && !array_view{memory}.on_gpu()) {
        data_plane::of(self_).segments().renew_if_retired(memory.bytes());
      }
    }
  }
  ++under_way_;
  future_from([&] {
    return shards_->send(std::move(request));
  }).then_result(self_, [this, done, rest, halts = halts_](const shard_set::reply& answer) {
    if (halts == halts_ && !answer && answer.failure().code() == errc::lost_peer) {
      halt();  // The director will do the same.
    }
    if (halts != halts_) {
      --abandoned_;
      rest.on_interrupted();
      on_change_();
      return;
    }
    --under_way_;
    answer ? done(answer.value()) : rest.on_failure(answer.failure());
  });
}

void step_sender::push_early(exchange request, const std::function<void()>& on_end) {
  const proto::Push& push = request.body.push();
  if (push.number() <= safe_steps_) {
    on_end();
    return;
  }
  pushed_early_.insert(push.pieces().begin(), push.pieces().end());
  request.is_common = true;
  ++early_under_way_;
  const auto end = [this, on_end] {
    on_end();
    if (--early_under_way_ == 0 && after_early_) {
      std::exchange(after_early_, nullptr)();
    }
  };
  const auto fail_later = [this, end](const error& cause) {
    early_failure_ = cause;
    end();
  };
  send_for_sums(std::move(request), [end](const auto&) { end(); }, {end, fail_later});
}

void step_sender::close(exchange request, const on_answer& done, const otherwise& rest) {
  proto::Push& push = *request.body.mutable_push();
  push.set_stage(proto::Push::CLOSING);
  push.clear_settings();
  push.mutable_pieces()->Assign(pushed_early_.begin(), pushed_early_.end());
  pushed_early_.clear();
  request.is_common = push.number() > safe_steps_;
  if (push.number() <= safe_steps_) {
    push.clear_partials();
    push.clear_rows();
    push.clear_overwritten();
    request.overwrites.clear();
    request.gradients.clear();
    request.rows.clear();
  }
  const auto conclude = [this, done, rest, halts = halts_](const message<proto::Exchanged>& answer) {
    if (halts != halts_) {
      rest.on_interrupted();
      return;
    }
    verdict_ = answer.body.vote();
    early_failure_ ? rest.on_failure(*early_failure_) : done(answer);
  };
  // An owner answers the early pushes first, but its answer to a relay has further to go.
  send_for_sums(
      std::move(request),
      [this, conclude](const message<proto::Exchanged>& answer) {
        if (early_under_way_ == 0) {
          conclude(answer);
        } else {
          after_early_ = [conclude, answer] { conclude(answer); };
        }
      },
      rest);
}

void step_sender::fetch_sums(exchange request, const on_answer& done, const otherwise& rest) {
  const std::int64_t number = request.body.push().number();
  if (number <= safe_steps_) {
    done(last_sums_);
    return;
  }
  proto::Push record;  // For the tables.
  record.set_stage(proto::Push::SEAL);
  record.set_number(number);
  record.add_streams(0);
  *record.mutable_settings() = request.body.push().settings();
  const auto seal = [this, record, done, rest](const message<proto::Exchanged>& sums) {
    summed_ = record.number();
    last_sums_ = {sums.body};
    exchange notice;
    *notice.body.mutable_push() = record;
    proto::Vote& verdict = *notice.body.mutable_push()->mutable_verdict() = sums.body.vote();
    if (!sums.body.non_finite().empty() || !std::isfinite(sums.body.outcome().loss())) {
      *verdict.mutable_objection() = to_proto(error{errc::not_finite, "the sums are not finite"});
    }
    send(
        std::move(notice),
        [this, done](const auto&) {
          summing_into_.reset();
          done(last_sums_);
        },
        rest);
  };
  close(std::move(request), seal, rest);
}

void step_sender::apply(exchange request, const on_answer& done, const otherwise& rest) {
  if (!shards_->service().body.commits_steps()) {
    pull_weights(std::move(request), done, rest);
    return;
  }
  const proto::Push& push = request.body.push();
  exchange seal;
  // Of a step that an earlier generation began, some trainers may have the weights already.
  seal.is_common = push.number() > safe_steps_;
  proto::Push& record = *seal.body.mutable_push();
  record.set_stage(proto::Push::SEAL);
  record.set_number(push.number());
  *record.mutable_streams() = push.streams();
  *record.mutable_settings() = push.settings();
  // Bytes that no closing push has taken. If the sums were kept, this one's are not looked at.
  if (push.has_shared() && (verdict_ || push.number() <= safe_steps_)) {
    record.set_shared(push.shared());
  }
  const auto finish = [this, seal = std::move(seal), done, rest](const auto&...) mutable {
    *seal.body.mutable_push()->mutable_verdict() = std::exchange(verdict_, std::nullopt).value();
    pull_weights(std::move(seal), done, rest);
  };
  on_answer go_on = finish;
  verdict_ ? go_on({}) : close(std::move(request), go_on, rest);
}

void step_sender::pull_weights(exchange request, const on_answer& done, const otherwise& rest) {
  const bool has_nothing_to_ask = !request.body.has_push() && shards_->contents().wire().shards_weights();
  returns_sums() || has_nothing_to_ask ? done({}) : pull(std::move(request), weights_, done, rest);
}

void step_sender::send_for_sums(exchange request, const on_answer& done, const otherwise& rest) {
  weight_spans sums;
  if (returns_sums() && shards_->contents().parameters() > 0) {
    sums.spans.emplace_back().set_end(shards_->contents().parameters());
    sums.arrays = request.targets;
    summing_into_ = request.targets.at(0);
    summing_step_ = request.body.push().number();
  }
  pull(std::move(request), sums, done, rest);
}

void step_sender::pull(exchange request, const weight_spans& into, const on_answer& done,
                       const otherwise& rest) {
  if (!array_view{into.memory}.on_gpu()) {
    data_plane::of(self_).segments().renew_if_retired(into.memory.bytes());
  }
  request.targets = into.arrays;
  if (!into.spans.empty()) {
    request.body.mutable_pull()->mutable_spans()->Add(into.spans.begin(), into.spans.end());
    request.body.mutable_pull()->set_in_place(true);
  }
  send(
      std::move(request),
      [targets = into.arrays, done](const message<proto::Exchanged>& answer) {
        for (std::size_t i = 0; i < targets.size(); ++i) {
          if (const array& arrived = answer.arrays.at(i);
              arrived.bytes().data() != targets[i].bytes().data()) {
            array_view{arrived}.copy_to(targets[i].writable());
          }
        }
        done(answer);
      },
      rest);
}

}  // namespace troupe
