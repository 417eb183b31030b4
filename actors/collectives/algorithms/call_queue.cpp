#include <troupe/actors/collectives/algorithms/call_queue.hpp>
#include <troupe/actors/collectives/algorithms/elements.hpp>
#include <troupe/actors/collectives/transport/card_flows.hpp>
#include <troupe/actors/collectives/transport/gpu_staging.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/runtime/loop/future_state.hpp>

#include <fmt/format.h>

#include <algorithm>

namespace troupe {

call_port call_queue::port(chunk_transport& transport) const {
  return {transport,
          members_,
          {.sequence = sequence_, .queue = id_, .sender = static_cast<std::uint16_t>(position_)}};
}

std::string call_queue::describe(const signature& call) const {
  const std::span pair = members_.members();
  return call.kind != collective::transfer
             ? to_string(call)
             : fmt::format("{} from rank {} to rank {}", to_string(call), pair[0].job_rank, pair[1].job_rank);
}

void call_queue::take(chunk_transport& transport, parcel received) {
  const std::uint64_t sequence = note_of(received).sequence;
  if (sequence == sequence_ && phase_ == phase::flowing) {
    pipeline_.take(port(transport), std::move(received));
  } else if (sequence >= sequence_) {  // Else it is a receipt that was not needed.
    inbox_.push_back(std::move(received));
  }
}

request* call_queue::advance(chunk_transport& transport) {
  const bool is_hub = position_ == members_.hub();
  while (is_hub || !queue_.empty()) {
    request* own = is_hub ? nullptr : queue_.front();
    std::optional<result<void>> outcome = step(port(transport), own);
    if (!outcome) {
      break;
    }
    ++sequence_;
    phase_ = phase::idle;
    if (!is_hub) {
      queue_.pop_front();
      own->outcome = *outcome ? *outcome : outcome->failure().during(describe(own->call));
      return own;
    }
  }
  return nullptr;
}

std::optional<result<void>> call_queue::step(const call_port& way, request* own) {
  if (own != nullptr && end_ && sequence_ >= end_->first) {
    return end_->second;
  }
  if (phase_ == phase::idle) {
    if (own != nullptr && own->staging != nullptr && !own->staging->is_ready()) {
      return std::nullopt;
    }
    signatures_.begin(way, own);
    phase_ = phase::comparing;
  }
  if (phase_ == phase::comparing) {
    if (!signatures_.advance(way, inbox_)) {
      return std::nullopt;
    }
    const summary& total = signatures_.total();
    if (!total.agreed || total.call.refused) {
      return own != nullptr && own->refusal ? *own->refusal : disagreement();
    }
    if (total.call.kind == collective::barrier || (total.call.reduces() && !total.payload.empty())) {
      if (own != nullptr && own->output != nullptr) {
        deliver_reduced(*own);
      }
      return result<void>{};
    }
    total.on_cards ? start_on_cards(*own) : start_flows(way, own);
  }
  const bool is_done =
      phase_ == phase::on_cards ? own->staging->use_cards().is_done() : pipeline_.advance(way);
  return is_done ? std::optional{result<void>{}} : std::nullopt;
}

error call_queue::disagreement() const {
  const summary& total = signatures_.total();
  std::vector<signature> calls(members_.size(), total.call);
  if (!total.agreed) {
    std::memcpy(calls.data(), total.payload.data(), calls.size() * sizeof(signature));
  }
  std::vector<int> job_ranks;
  std::ranges::transform(members_.members(), std::back_inserter(job_ranks), &participants::member::job_rank);
  return {errc::invalid_argument, describe_disagreement(calls, job_ranks)};
}

void call_queue::deliver_reduced(request& own) {
  const signature& call = own.call;
  const element_type wide = cpu::partial_type(call.type);
  const std::int64_t first = call.kind == collective::reduce_scatter ? position_ * call.count : 0;
  const std::byte* total = &signatures_.total().payload[first * size_of(wide)];
  if (wide == call.type && call.op != reduce_op::average) {
    unpack(total, *own.output, 0, call.count);
    return;
  }
  const std::uint8_t partial = 1;
  std::vector<std::byte> finished(call.count * size_of(call.type));
  cpu::reduce({.op = call.op,
               .type = call.type,
               .tree = sum_tree{1},
               .inputs = {&total, 1},
               .output = finished.data(),
               .partial_inputs = {&partial, 1},
               .leaves = members_.members().size()},
              0, call.count);
  unpack(finished.data(), *own.output, 0, call.count);
}

void call_queue::read_records() {
  const summary& total = signatures_.total();
  const int ranks = members_.size();
  const std::size_t declared = total.call.declared_lengths(ranks);
  lengths_.resize(ranks * declared);
  ridden_.assign(ranks, nullptr);
  const std::byte* next = total.payload.data();
  for (int position = 0; position < ranks && !total.call.reduces(); ++position) {
    const std::span lengths = std::span{lengths_}.subspan(position * declared, declared);
    std::copy_n(next, lengths.size_bytes(), std::as_writable_bytes(lengths).begin());
    next += lengths.size_bytes();
    if (const std::int64_t count = input_count(total.call, ranks, position, lengths);
        rides(total.call, members_, count)) {
      ridden_[position] = next;
      next += count * size_of(total.call.type);
    }
  }
}

array_spec call_queue::note_offsets(request& own) const {
  const std::size_t declared = own.lengths.size();
  own.offsets = {0};
  for (std::size_t row = 0; row < lengths_.size(); row += declared) {
    own.offsets.push_back(own.offsets.back() + lengths_[row + (declared == 1 ? 0 : position_)]);
  }
  return {own.call.type, {own.offsets.back()}};
}

void call_queue::start_on_cards(request& own) {
  read_records();
  card_flows& cards = own.staging->use_cards();
  if (!own.lengths.empty()) {
    own.received = cards.make_output(note_offsets(own));
  }
  const std::int64_t batch_bytes = 512 * members_.chunk_limit();  // 64 MiB on one host.
  list_flows(own.call, members_, lengths_,
             [&](const flow& whole) { cards.add(own.call, whole, own.staging->is_in_place(), batch_bytes); });
  phase_ = phase::on_cards;
}

void call_queue::start_flows(const call_port& way, request* own) {
  const signature& call = signatures_.total().call;
  read_records();
  if (own == nullptr) {
    pipeline_.begin(members_, call, nullptr, 0, nullptr);
  } else {
    if (!own->lengths.empty()) {
      if (array_spec spec = note_offsets(*own); !own->received || own->received->spec() != spec) {
        own->received = array::allocate(std::move(spec));
      }
      own->output = &own->received->writable();
    }
    pipeline_.begin(members_, call, own->input, gathers_in_place(*own) ? position_ * call.count : 0,
                    own->output, own->staging);
  }
  const array_view* output = own != nullptr ? own->output : nullptr;
  const auto start = [&](const flow& whole) {
    const std::byte* input = whole.origin == flow::everyone ? nullptr : ridden_[whole.origin];
    if (input == nullptr) {
      pipeline_.add(way, whole);
    } else if (output != nullptr && (whole.receiver == flow::everyone || whole.receiver == position_)) {
      unpack(input + (whole.source_first * size_of(call.type)), *output, whole.target_first, whole.count);
    }
  };
  list_flows(call, members_, lengths_, std::cref(start));

  phase_ = phase::flowing;
  const auto later = [&](const parcel& early) { return note_of(early).sequence > sequence_; };
  const auto due = std::ranges::stable_partition(inbox_, later);
  for (parcel& early : due) {
    pipeline_.take(way, std::move(early));
  }
  inbox_.erase(due.begin(), due.end());
}

void call_queue::end_after(std::uint64_t completed, const error& cause) {
  if (!end_ || completed < end_->first) {
    end_.emplace(completed, cause);
  }
}

std::deque<request*> call_queue::abandon(const error& cause) {
  const result<void> safe = detail::attempt([&] { pipeline_.abandon(); });
  for (request* call : queue_) {
    const error whole = safe ? cause : safe.failure().during(cause.what());
    const std::string activity = describe(call->call);
    call->outcome = std::string_view{whole.what()}.find(activity) == std::string_view::npos
                        ? whole.during(activity)
                        : whole;
  }
  inbox_.clear();
  return std::exchange(queue_, {});
}

}  // namespace troupe
