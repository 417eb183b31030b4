#include <troupe/actors/collectives/transport/card_flows.hpp>
#include <troupe/actors/collectives/transport/gpu_staging.hpp>
#include <troupe/kernels/gpu/mirror.hpp>
#include <troupe/messages/hashing/mix.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// With no stream, since the call begins only when the view's is ready.
array as_ready_array(const array_view& view) {
  return array::adopt(
      {const_cast<std::byte*>(view.data()), view.spec(), {.read_only = view.read_only(), .on_gpu = true}},
      nullptr);
}

}  // namespace

gpu_staging::gpu_staging(node& home, int rank, int ranks, request& call) : copier_{home} {
  try {
    input_place_ = call.input != nullptr ? copier_.place_of(*call.input) : std::nullopt;
    ranks == 1 ? stay_on_card(call) : redirect(rank, call);
  } catch (const error& failure) {
    call = {.call = {.kind = call.call.kind, .refused = true},
            .refusal = failure,
            .partner = call.partner,
            .sending = call.sending};
  }
}

gpu_staging::~gpu_staging() {
  if (reducing_card_) {  // If the node has ended, its actor may have left kernels queued.
    reducing_card_->settle();
  }
}

// In a group of one every call is a copy at most. A barrier takes its place, and fails if it would have.
void gpu_staging::stay_on_card(request& call) const {
  request barrier;
  if (!call.lengths.empty()) {
    barrier.received = copier_.copy_of(*call.input, input_place_);
    barrier.offsets = {0, call.input->size()};
  } else if (call.output != nullptr && call.output->data() != call.input->data()) {
    copier_.copy(*call.input, *call.output);
  } else {
    copier_.wait_for(*call.input);
  }
  call = std::move(barrier);
}

void gpu_staging::redirect(int rank, request& call) {
  const bool in_place = call.input == call.output;
  const bool gathers = gathers_in_place(call);
  const array_copier::place output_place =
      call.output != nullptr ? copier_.place_of(*call.output) : input_place_;
  if (call.input == nullptr || input_place_ == output_place) {
    only_card_ = output_place;
  }
  if (only_card_) {
    is_in_place_ =
        in_place || (call.output == nullptr && call.lengths.empty() && call.call.only_root_gives());
    views_ = {call.input != nullptr ? as_ready_array(*call.input) : array{},
              call.output != nullptr ? as_ready_array(*call.output) : array{}};
    views_[0] = gathers ? views_[0].part(rank * call.call.count, call.call.count) : views_[0];
  }
  if (input_place_ && call.call.reduces()) {
    reducer_.emplace(copier_, *input_place_);
    reducing_card_ = copier_.driver_of(*input_place_);
    input_on_gpu_ = as_ready_array(*call.input);
    if (call.output != nullptr && copier_.place_of(*call.output) == input_place_) {
      output_on_gpu_ = as_ready_array(*call.output);
    }
  }
  if (input_place_) {
    const std::int64_t first = gathers ? rank * call.call.count : 0;
    input_ = copier_.mirror(*call.input, first, gathers ? first + call.call.count : call.input->size());
    if (gathers) {
      input_->skip(first, call.call.count);
    }
    call.input = &input_->host();
  }
  if (in_place) {
    output_ = input_;
  } else if (call.output != nullptr && copier_.place_of(*call.output)) {
    output_ = copier_.mirror(*call.output, 0, 0);
  }
  call.output = output_ ? &output_->host() : call.output;
  for (const gpu::mirror* side : {input_.get(), in_place ? nullptr : output_.get()}) {
    if (auto wait = side != nullptr ? side->wait_for_stream() : nullptr) {
      waits_.push_back(std::move(wait));
    }
  }
  call.staging = this;
}

void gpu_staging::watch_gpu(std::function<void()> resume) {
  resume_ = std::move(resume);
  if (waits_.empty()) {
    return;
  }
  waited_ = std::make_shared<std::optional<result<void>>>();
  copier_.home()
      .offload(
          [waits = std::move(waits_)] { std::ranges::for_each(waits, [](const auto& wait) { wait(); }); },
          offload_start::at_once)
      .on_ready([waited = waited_, resume = resume_](const result<void>& outcome) {
        *waited = outcome;
        resume();
      });
}

bool gpu_staging::is_ready() const {
  if (waited_ && *waited_) {
    (*waited_)->value();
  }
  return !waited_ || waited_->has_value();
}

void gpu_staging::open_mesh(std::vector<std::uint64_t> group, std::vector<std::uint64_t> participants,
                            std::uint64_t queue) {
  if (only_card_) {
    mesh_ = card_links::of(copier_.home())->open(std::move(group), *only_card_);
    participants_ = std::move(participants);
    queue_ = queue;
  }
}

bool gpu_staging::offer_cards(int position, std::uint64_t sequence) {
  const std::shared_ptr<card_links> links = card_links::if_started(copier_.home());
  if (links && links->carries(mesh_, only_card_)) {
    cards_ = card_flows::lend(copier_.home(), {links, mesh_, only_card_.value(), mix(queue_, sequence),
                                               participants_, position, views_[0], views_[1], resume_});
  }
  return cards_ != nullptr;
}

card_flows& gpu_staging::use_cards() {
  input_ = output_ = nullptr;
  return *cards_;
}

void gpu_staging::need_input(std::int64_t first, std::int64_t count) {
  if (input_) {
    input_->need(first, count);
  }
}

void gpu_staging::output_is_final(std::int64_t first, std::int64_t count) {
  if (output_) {
    output_->send(first, count);
  }
}

array gpu_staging::input_on_gpu(std::int64_t first, std::int64_t count) const {
  return input_on_gpu_.part(first, count);
}

array gpu_staging::output_on_gpu(std::int64_t first, std::int64_t count) {
  output_->skip(first, count);
  return output_on_gpu_.value().part(first, count);
}

void gpu_staging::reduce(const gpu_reduction& work, std::function<void(const result<void>&)> on_end) {
  reducer_.value().start(work, [on_end = std::move(on_end), resume = resume_](const result<void>& outcome) {
    on_end(outcome);
    resume();
  });
}

future<void> gpu_staging::idle() const {
  const node_lock lock{copier_.home()};
  future<void> reduced = reducer_ ? reducer_->idle() : ready_future();
  return cards_
             ? cards_->close().then([reduced = std::move(reduced)]() mutable { return std::move(reduced); })
             : std::move(reduced);
}

void gpu_staging::finish(request& call) {
  reducing_card_.reset();
  if (cards_) {
    const node_lock lock{copier_.home()};
    std::ignore = std::exchange(cards_, nullptr)->close();  // Nothing is under way.
  }
  if (output_) {
    output_->send_rest();
  }
  if (input_ && call.received) {
    call.received = copier_.copy_of(*call.received, input_place_);
  }
}

}  // namespace troupe
