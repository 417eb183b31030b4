#include <troupe/actors/collectives/algorithms/elements.hpp>
#include <troupe/actors/collectives/algorithms/pipeline.hpp>
#include <troupe/actors/collectives/transport/gpu_batches.hpp>
#include <troupe/actors/collectives/transport/gpu_staging.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/os/segment.hpp>

#include <algorithm>
#include <bit>

namespace troupe {
namespace {

/// The same at every position.
std::int64_t chunk_bytes(const participants& members, const signature& call) {
  using enum collective;
  const std::int64_t ranks = members.size();
  const bool all_pairs = call.kind == reduce_scatter || call.kind == all_to_all || call.kind == all_to_allv;
  const std::int64_t most_inlets = ranks * (members.is_star() && all_pairs ? ranks : 3);
  const auto affordable =
      static_cast<std::uint64_t>(pipeline::inlet_budget / (pipeline::window * most_inlets));
  return std::min(members.chunk_limit(), static_cast<std::int64_t>(std::bit_floor(affordable)));
}

std::byte* room_in(std::vector<std::byte>& scratch, std::int64_t bytes) {
  scratch.resize(std::max<std::size_t>(scratch.size(), bytes));
  return scratch.data();
}

bool is_peer(const call_port& port, const flow_stage::inlet& in) {
  return in.from != port.self() && in.from != flow_stage::from_gpu;
}

}  // namespace

std::int64_t pipeline::width(bool partial) const {
  return size_of(partial ? cpu::partial_type(call_.type) : call_.type);
}

void pipeline::begin(const participants& members, const signature& call, const array_view* input,
                     std::int64_t input_first, const array_view* output, gpu_staging* staging) {
  call_ = call;
  input_ = input;
  input_first_ = input_first;
  output_ = output;
  staging_ = staging;
  chunk_size_ = std::max<std::int64_t>(1, chunk_bytes(members, call) / width(call.reduces()));
  ranks_ = members.size();
  flows_ = 0;
  stages_.clear();
  queue_.clear();
  congested_.clear();
}

void pipeline::add(const call_port& port, const flow& whole) {
  const std::size_t known = stages_.size();
  add_stages(port.members, port.self(), flows_++, whole, stages_);
  for (std::size_t index = known; index < stages_.size(); ++index) {
    stages_[index].delivers = stages_[index].delivers && output_ != nullptr;
    if (stages_[index].tree && staging_ != nullptr && staging_->reduces_on_gpu()) {
      reduce_on_gpu(port, index);
    }
    flow_stage& added = stages_[index];
    added.chunks = ((whole.count - 1) / chunk_size_) + 1;
    ++unfinished_;
    enqueue(added);
  }
}

void pipeline::reduce_on_gpu(const call_port& port, std::size_t index) {
  flow_stage& feeder = stages_[index];
  feeder.gpu = std::make_shared<gpu_batches>(*staging_, gpu_buffers_, call_, feeder, port.self(),
                                             port.members.size(), chunk_size_);
  flow_stage drain{.number = feeder.number,
                   .whole = feeder.whole,
                   .inlets = std::vector<flow_stage::inlet>(1),
                   .outlets = std::exchange(feeder.outlets, {}),
                   .delivers = std::exchange(feeder.delivers, false) && !feeder.gpu->delivers(),
                   .partial = feeder.partial,
                   .gpu = feeder.gpu};
  drain.inlets.front().from = flow_stage::from_gpu;
  stages_.insert(stages_.begin() + static_cast<std::ptrdiff_t>(index) + 1, std::move(drain));
}

void pipeline::put_aside(const flow_stage& at) {
  congested_.push_back(&at - stages_.data());
  stages_[congested_.back()].queued = true;
}

void pipeline::enqueue(flow_stage& next) {
  if (!std::exchange(next.queued, true)) {
    queue_.push_back(&next - stages_.data());
  }
}

void pipeline::take(const call_port& port, parcel received) {
  const note head = note_of(received);
  ++progress_;
  for (flow_stage& at : std::ranges::equal_range(stages_, head.flow, {}, &flow_stage::number)) {
    if (head.what != note::kind::receipt) {
      if (const auto in = std::ranges::find(at.inlets, head.sender, &flow_stage::inlet::from);
          in != at.inlets.end()) {
        in->waiting.push_back(std::move(received));
        enqueue(at);
        return;
      }
    } else if (const auto out = std::ranges::find(at.outlets, head.sender, &flow_stage::outlet::to);
               out != at.outlets.end()) {
      settle_loans(port, at, *out, payload_as<std::int64_t>(received));
      return;
    }
  }
  fail(errc::invalid_state, "position {} sent a part of flow {}, which does not come from there", head.sender,
       head.flow);
}

std::byte* pipeline::landing_for(const note& head, std::size_t size) const {
  for (const flow_stage& at : std::ranges::equal_range(stages_, head.flow, {}, &flow_stage::number)) {
    const flow_stage::inlet& in = at.inlets.front();
    if (head.what == note::kind::chunk && in.from == head.sender && !at.tree && at.delivers &&
        output_->contiguous()) {
      const std::int64_t first = (at.passed + std::ssize(in.waiting)) * chunk_size_;
      const bool fits = std::cmp_equal(size, std::min(chunk_size_, at.whole.count - first) * width(false));
      return fits ? element_at(*output_, at.whole.target_first + first) : nullptr;
    }
  }
  return nullptr;
}

void pipeline::settle_loans(const call_port& port, flow_stage& at, flow_stage::outlet& out,
                            std::int64_t used) {
  out.used = std::max(out.used, used);
  for (; !out.loans.empty() && out.loans.front().chunk < used; --unfinished_) {
    port.transport.release(out.loans.front().lent.slot);
    out.loans.erase(out.loans.begin());
  }
  enqueue(at);
}

void pipeline::abandon() {
  const std::vector<flow_stage> abandoned = std::exchange(stages_, {});
  *this = {};
  for (const flow_stage& at : abandoned) {
    if (at.round_trip) {
      for (const auto& [chunk, lent] : at.outlets.front().loans) {
        if (lent.slot == chunk_transport::no_slot) {
          lent.home->recall(lent.bytes);
        }
      }
    }
  }
}

/// Memory is taken back by the page, so the chunk's pages must hold nothing but this call's output.
bool pipeline::may_be_overwritten(std::span<const std::byte> chunk) const {
  const std::span pages = pages_of(chunk);
  return pages.data() >= output_->data() &&
         pages.data() + pages.size() <= output_->data() + output_->size_bytes();
}

void pipeline::retry() {
  for (const std::size_t index : std::exchange(congested_, {})) {
    stages_[index].queued = false;
    enqueue(stages_[index]);
  }
}

bool pipeline::advance(const call_port& port) {
  while (!queue_.empty()) {  // A chunk of each in turn, so that all peers have work.
    flow_stage& at = stages_[queue_.front()];
    queue_.pop_front();
    at.queued = false;
    if (can_pass(port, at) && pass(port, at)) {
      enqueue(at);
    }
  }
  return unfinished_ == 0;
}

bool pipeline::can_pass(const call_port& port, const flow_stage& at) {
  const auto dry = [&](const flow_stage::inlet& in) { return is_peer(port, in) && in.waiting.empty(); };
  const auto full = [&](const flow_stage::outlet& out) { return at.passed - out.used >= window; };
  const auto congested = [&](const flow_stage::outlet& out) {
    return port.transport.is_congested(port.members.peer_at(out.to));
  };
  if (at.passed == at.chunks || std::ranges::any_of(at.inlets, dry) ||
      std::ranges::any_of(at.outlets, full) || (at.feeds_gpu() && !at.gpu->has_room())) {
    return false;
  }
  if (std::ranges::any_of(at.outlets, congested) || (at.drains_gpu() && !at.gpu->has_result())) {
    put_aside(at);
    return false;
  }
  return true;
}

// A lender that has given up stops the stage for good. The coordinator then gives the cause.
bool pipeline::pass(const call_port& port, flow_stage& at) {
  const std::int64_t first = at.passed * chunk_size_;
  const std::int64_t count = std::min(chunk_size_, at.whole.count - first);
  if (!collect(port, at, first, count)) {
    return false;
  }
  if (at.feeds_gpu()) {
    return feed_gpu(port, at, first, count);
  }
  const std::byte* chunk = at.tree ? combine(at, first, count) : terms_.front();
  bool lasting = !at.tree && at.inlets.front().from == port.self() && input_->contiguous();
  if (at.delivers) {
    unpack(chunk, *output_, at.whole.target_first + first, count);
    if (output_->contiguous() && !lasting) {
      chunk = element_at(*output_, at.whole.target_first + first);
      lasting = true;
    }
  }
  if (!at.tree && !lasting && !seals_.empty() &&
      !at.outlets.empty()) {  // Only what has been checked goes on.
    copy_bytes(room_in(combined_, count * width(false)), chunk, count * width(false));
    chunk = combined_.data();
  }
  if (!seals_hold()) {
    return false;
  }
  if (at.delivers && staging_ != nullptr) {
    staging_->output_is_final(at.whole.target_first + first, count);
  }
  hand_on(port, at, {chunk, static_cast<std::size_t>(count * width(at.partial))}, lasting);
  if (at.drains_gpu()) {
    at.gpu->drop_result_chunk();
    enqueue(*std::prev(&at));
  }
  count_passed(port, at);
  return true;
}

bool pipeline::feed_gpu(const call_port& port, flow_stage& at, std::int64_t first, std::int64_t count) {
  at.gpu->gather(terms_, count);
  if (!seals_hold()) {
    return false;
  }
  if (at.partial) {  // The total may come back to this place in the mirror, which no download may then reach.
    staging_->need_input(at.whole.source_first + first, count);
  }
  at.gpu->start_if_full();
  written_to_.clear();  // The result comes too late to be written over the loans.
  count_passed(port, at);
  return true;
}

void pipeline::count_passed(const call_port& port, flow_stage& at) {
  unfinished_ -= ++at.passed == at.chunks ? 1 : 0;
  ++progress_;
  send_receipts(port, at);
}

bool pipeline::seals_hold() const {
  std::atomic_thread_fence(std::memory_order_acquire);
  return std::ranges::all_of(seals_, [](const std::atomic<bool>* seal) { return seal->load(); });
}

bool pipeline::collect(const call_port& port, flow_stage& at, std::int64_t first, std::int64_t count) {
  terms_.clear();
  partial_terms_.clear();
  seals_.clear();
  write_backs_.clear();
  written_to_.clear();
  for (const flow_stage::inlet& in : at.inlets) {
    const std::int64_t bytes = count * width(in.partial);
    partial_terms_.push_back(in.partial ? 1 : 0);
    if (at.gpu && !is_peer(port, in)) {
      terms_.push_back(at.drains_gpu() ? at.gpu->result_chunk() : nullptr);
    } else if (in.from == port.self()) {
      const std::int64_t start = input_first_ + at.whole.source_first + first;
      if (staging_ != nullptr) {
        staging_->need_input(start, count);
      }
      if (!input_->contiguous()) {
        pack(*input_, start, count, room_in(packed_, bytes));
      }
      terms_.push_back(input_->contiguous() ? element_at(*input_, start) : packed_.data());
    } else if (const parcel& next = in.waiting.front();
               note_of(next).what == note::kind::chunk && payload_of(next).empty()) {
      terms_.push_back(element_at(*output_, at.whole.target_first + first));  // It has landed there.
    } else if (note_of(next).what == note::kind::chunk) {
      if (std::ssize(payload_of(next)) != bytes) {
        fail(errc::invalid_state, "a chunk has {} bytes in place of {}", payload_of(next).size(), bytes);
      }
      terms_.push_back(payload_of(next).data());
    } else if (note_of(next).what == note::kind::returned) {
      terms_.push_back(std::prev(&at)->outlets.front().loans.at(0).lent.bytes.data());
    } else if (const auto lent =
                   port.transport.borrow(port.members.peer_at(in.from), payload_as<loan>(next), bytes)) {
      terms_.push_back(lent->data);
      seals_.push_back(lent->seal);
      if (payload_as<loan>(next).writable != 0) {
        write_backs_.push_back(lent->data);
        written_to_.push_back(in.from);
      }
    } else {
      return false;
    }
  }
  return true;
}

const std::byte* pipeline::combine(const flow_stage& at, std::int64_t first, std::int64_t count) {
  std::byte* total = at.delivers && output_->contiguous()
                         ? element_at(*output_, at.whole.target_first + first)
                         : room_in(combined_, count * width(at.partial));
  cpu::reduce({.op = call_.op,
               .type = call_.type,
               .tree = *at.tree,
               .inputs = terms_,
               .output = total,
               .partial_inputs = partial_terms_,
               .partial_output = at.partial,
               .leaves = ranks_,
               .copies = write_backs_},
              0, count);
  return total;
}

void pipeline::hand_on(const call_port& port, flow_stage& at, std::span<const std::byte> chunk,
                       bool lasting) {
  const note head = port.marked(note::kind::chunk, at.number);
  std::optional<chunk_transport::place> shared;
  for (flow_stage::outlet& out : at.outlets) {
    const int peer = port.members.peer_at(out.to);
    if (std::ranges::binary_search(written_to_, out.to)) {
      port.transport.send(peer, port.marked(note::kind::returned, at.number), {});
      out.used = at.passed + 1;  // It holds nothing of ours, and its own window sets the pace.
      continue;
    }
    const bool near = port.transport.shares_memory(peer);
    if (near && !shared) {
      shared = port.transport.share(chunk, lasting && (!at.round_trip || may_be_overwritten(chunk)));
      if (shared) {
        shared->writable = at.round_trip;
      }
    }
    if (near && shared && port.transport.lend(peer, head, *shared)) {
      out.loans.push_back({at.passed, *shared});
      ++unfinished_;
    } else {
      port.transport.send(peer, head, chunk);
    }
  }
  if (shared) {
    port.transport.release(shared->slot);
  }
}

// A loan gets one unless it was returned. Other chunks get one for each half window, and only if the sender
// has need of it.
void pipeline::send_receipts(const call_port& port, flow_stage& at) {
  const bool due = at.passed % (window / 2) == 0 && at.passed + (window / 2) < at.chunks;
  for (flow_stage::inlet& in : at.inlets) {
    if (is_peer(port, in)) {
      const note::kind what = note_of(in.waiting.front()).what;
      if (what == note::kind::returned) {
        flow_stage& outward = *std::prev(&at);
        settle_loans(port, outward, outward.outlets.front(), at.passed);
      } else if ((due || what == note::kind::loan) && !std::ranges::binary_search(written_to_, in.from)) {
        port.transport.send(port.members.peer_at(in.from), port.marked(note::kind::receipt, at.number),
                            bytes_of_one(at.passed));
      }
      in.waiting.erase(in.waiting.begin());
    }
  }
}

}  // namespace troupe
