#include <troupe/kernels/gpu/communicator.hpp>
#include <troupe/messages/arrays/writable_bytes.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe::gpu {

communicator::communicator(std::shared_ptr<driver> card, const std::string& id, int rank, int ranks)
    : card_{std::move(card)}, calls_{card_->load_nccl()}, stream_{card_->make_stream()} {
  try {
    handle_ = calls_->init_rank(id, rank, ranks);
  } catch (const error&) {
    card_->destroy(stream_);
    throw;
  }
}

communicator::~communicator() {
  abort();  // To destroy it in the orderly way would wait for the other ranks.
  card_->destroy(stream_);
}

void communicator::abort() noexcept {
  if (handle_ != nullptr) {
    calls_->abort(std::exchange(handle_, nullptr));
    card_->settle(stream_);
  }
}

template <class Work>
auto communicator::or_abort(const Work& work) {
  if (handle_ == nullptr) {
    fail(errc::invalid_state, "the communicator has been aborted");
  }
  try {
    return work();
  } catch (...) {
    abort();
    throw;
  }
}

bool communicator::is_formed() {
  return or_abort([this] { return calls_->is_settled(handle_); });
}

void communicator::transfer(int peer, bool sends, std::span<const array> arrays,
                            const std::function<void()>& check) {
  or_abort([&] {
    calls_->group_start();
    try {
      for (const array& memory : arrays) {
        sends ? calls_->send(handle_, memory.bytes(), peer, stream_)
              : calls_->receive(handle_, writable_bytes(memory.writable()), peer, stream_);
      }
    } catch (const error&) {
      calls_->group_end();  // The group is the thread's, and would take in its later calls.
      throw;
    }
    calls_->group_end();
    // An event that came before the kernels were in the stream would pass them.
    for (event end;
         !calls_->is_settled(handle_) || !card_->is_done(end ? end : end = card_->record(stream_));) {
      check();
      calls_->pause();
    }
  });
}

}  // namespace troupe::gpu
