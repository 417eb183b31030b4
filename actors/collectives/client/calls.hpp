#pragma once

// The two ways to make a group's call: `finish` blocks, and `launch` gives a future.

#include <troupe/actors/collectives/client/group_client.hpp>
#include <troupe/actors/collectives/transport/gpu_staging.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/runtime/loop/interruption.hpp>

namespace troupe {

inline std::unique_ptr<gpu_staging> stage(const group_client& client, request& call) {
  return gpu_staging::begin(client.home(), client.rank(), static_cast<int>(client.members().size()), call);
}

template <class Result>
Result result_of(request& done) {
  if (done.staging != nullptr) {
    done.staging->finish(done);
  }
  if constexpr (std::is_same_v<Result, int>) {
    return done.partner;
  } else if constexpr (!std::is_void_v<Result>) {
    return {std::move(done.received).value(), std::move(done.offsets)};
  }
}

template <class Result = void>
Result finish(group_client& client, request call) {
  const std::unique_ptr<gpu_staging> staging = stage(client, call);
  try {
    client.carry_out(call);
  } catch (const error&) {
    if (staging) {
      const interruption never{[] { return false; }};
      std::ignore = staging->idle().get_result();
    }
    throw;
  }
  return result_of<Result>(call);
}

/// A request with the arrays that it refers to.
struct owning_request {
  /// A frozen array gives a read-only view, which is refused as an output.
  const array_view& keep(array memory) {
    arrays.at(kept) = std::move(memory);
    const array& own = arrays.at(kept);
    return keep(array_sharing::is_writable(own) ? own.writable() : array_view{own}, nullptr);
  }

  const array_view& keep(array_view memory, std::shared_ptr<const void> owner) {
    owners.at(kept) = std::move(owner);
    views.at(kept) = std::move(memory);
    return views.at(kept++);
  }

  std::array<array, 2> arrays;
  std::array<std::shared_ptr<const void>, 2> owners;
  std::array<array_view, 2> views;
  std::size_t kept = 0;
  request call;
  std::unique_ptr<gpu_staging> staging;
};

/// `make` gets the request's owner, and returns the request.
template <class Result = void, class Make>
future<Result> launch(group_client& client, const Make& make) {
  const promise<Result> ended{client.home()};
  const auto owner = std::make_shared<owning_request>();
  owner->call = make(*owner);
  owner->staging = stage(client, owner->call);
  const auto complete = [owner, ended](const auto&...) {
    ended.complete(detail::attempt([&] {
      const std::unique_ptr<gpu_staging> staging =
          std::move(owner->staging);  // Its copies end before the call does.
      owner->call.outcome->value();
      return result_of<Result>(owner->call);
    }));
  };
  owner->call.on_outcome = [owner, complete] {
    owner->staging ? owner->staging->idle().on_ready(complete) : complete();
  };
  client.submit(owner->call);
  return ended.get_future();
}

}  // namespace troupe
