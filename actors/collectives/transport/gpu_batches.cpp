#include <troupe/actors/collectives/algorithms/flow_stage.hpp>
#include <troupe/actors/collectives/transport/gpu_batches.hpp>
#include <troupe/actors/collectives/transport/gpu_staging.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <algorithm>

namespace troupe {

gpu_batches::gpu_batches(gpu_staging& staging, buffer_pool& buffers, const signature& call,
                         const flow_stage& whole, int self, int ranks, std::int64_t chunk_size)
    : staging_{staging},
      buffers_{buffers},
      source_first_{whole.whole.source_first},
      target_first_{whole.whole.target_first},
      count_{whole.whole.count},
      chunk_size_{chunk_size},
      delivers_{whole.delivers && staging.has_output_on_same_gpu()},
      downloads_{!whole.outlets.empty() || (whole.delivers && !delivers_)} {
  const element_type wide = cpu::partial_type(call.type);
  const auto none_of = [&](bool partial) { return array::allocate({partial ? wide : call.type, {0}}); };
  model_ = {.op = whole.partial && call.op == reduce_op::average ? reduce_op::sum : call.op,
            .type = call.type,
            .divisor = ranks,
            .outputs = {none_of(whole.partial)}};
  for (const flow_stage::inlet& in : whole.inlets) {
    own_term_ = in.from == self ? model_.terms.size() : own_term_;
    model_.terms.push_back(none_of(in.partial));
    model_.positions.push_back(in.first_rank);
  }
  // A term is as long as one of the GPU's copies, unless there are so many that they would pass four.
  const std::int64_t bytes = staging.copy_bytes() * 4 / std::max<std::int64_t>(std::ssize(model_.terms), 4);
  batch_size_ = std::max<std::int64_t>(bytes / size_of(wide) / chunk_size, 1) * chunk_size;
}

void gpu_batches::open_batch() {
  batch& next = batches_.emplace_back(gathered_, std::min(batch_size_, count_ - gathered_), model_);
  filling_ = true;
  std::vector<array_spec> specs;
  specs.reserve(model_.terms.size() + 1);
  for (std::size_t i = 0; i < model_.terms.size(); ++i) {
    specs.push_back({model_.terms[i].type(), {i == own_term_ ? 0 : next.count}});
  }
  specs.push_back({model_.outputs.front().type(), {downloads_ ? next.count : 0}});
  next.work.terms = carve(specs, [this](array_spec all) { return buffers_.take(std::move(all)); });
  next.work.outputs.clear();
  if (delivers_) {
    next.work.outputs.push_back(staging_.output_on_gpu(target_first_ + next.first, next.count));
  }
  if (downloads_) {
    next.work.outputs.push_back(next.work.terms.back());
  }
  next.work.terms.pop_back();
  next.work.terms[own_term_] = staging_.input_on_gpu(source_first_ + next.first, next.count);
}

void gpu_batches::gather(std::span<const std::byte* const> terms, std::int64_t count) {
  if (!filling_) {
    open_batch();
  }
  const batch& open = batches_.back();
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (i != own_term_) {
      const array& term = open.work.terms[i];
      const std::int64_t width = size_of(term.type());
      copy_bytes(term.writable().writable_data() + ((gathered_ - open.first) * width), terms[i],
                 count * width);
    }
  }
  gathered_ += count;
}

void gpu_batches::start_if_full() {
  if (const batch& open = batches_.back(); gathered_ == open.first + open.count) {
    filling_ = false;
    staging_.reduce(open.work, [outcome = open.outcome](const result<void>& ended) { *outcome = ended; });
  }
}

bool gpu_batches::has_result() const {
  if (batches_.empty() || !batches_.front().outcome->has_value()) {
    return false;
  }
  batches_.front().outcome->value().value();
  return true;
}

const std::byte* gpu_batches::result_chunk() const {
  const batch& oldest = batches_.front();
  const array& total = oldest.work.outputs.back();
  return downloads_ ? &total.bytes()[(dropped_ - oldest.first) * size_of(total.type())] : nullptr;
}

void gpu_batches::drop_result_chunk() {
  dropped_ += chunk_size_;
  if (dropped_ >= batches_.front().first + batches_.front().count) {
    batches_.pop_front();
  }
}

}  // namespace troupe
