// NCCL's C interface is declared here as nccl.h has it, so that building Troupe needs no NCCL.

#include <troupe/kernels/cuda/nccl_library.hpp>
#include <troupe/kernels/cuda/shared_library.hpp>

#include <array>
#include <bit>
#include <chrono>
#include <thread>

namespace troupe::gpu {
namespace {

constexpr int success = 0;
constexpr int in_progress = 7;
constexpr int type_uint8 = 1;

/// Earlier ones keep a group's job in the variables of the thread that has started it.
constexpr int oldest_version = 22700;

struct id_bytes {
  std::array<char, 128> internal;
};

/// `ncclConfig_t` as it was in 2.14. NCCL gives later fields their defaults, by the size and the version.
struct config {
  std::size_t size = sizeof(config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
};

struct nccl_functions {
  shared_library library{"libnccl.so.2"};
  int (*get_version)(int*) = library.find<int(int*)>("ncclGetVersion");
  const char* (*explain)(int) = library.find<const char*(int)>("ncclGetErrorString");
  const char* (*last_error)(void*) = library.find<const char*(void*)>("ncclGetLastError");
  int (*get_unique_id)(id_bytes*) = library.find<int(id_bytes*)>("ncclGetUniqueId");
  int (*init_rank)(void**, int, id_bytes, int, config*) =
      library.find<int(void**, int, id_bytes, int, config*)>("ncclCommInitRankConfig");
  int (*async_error)(void*, int*) = library.find<int(void*, int*)>("ncclCommGetAsyncError");
  int (*group_start)() = library.find<int()>("ncclGroupStart");
  int (*group_end)() = library.find<int()>("ncclGroupEnd");
  int (*send)(const void*, std::size_t, int, int, void*,
              void*) = library.find<int(const void*, std::size_t, int, int, void*, void*)>("ncclSend");
  int (*receive)(void*, std::size_t, int, int, void*,
                 void*) = library.find<int(void*, std::size_t, int, int, void*, void*)>("ncclRecv");
  int (*abort)(void*) = library.find<int(void*)>("ncclCommAbort");
};

const nccl_functions& functions() {
  static const nccl_functions loaded;
  return loaded;
}

/// Returns whether the call has taken effect.
bool check(int status, std::string_view call) {
  if (status != success && status != in_progress) {
    fail(errc::system, "{}: {}: {}", call, functions().explain(status), functions().last_error(nullptr));
  }
  return status == success;
}

class nccl_library final : public nccl {
public:
  explicit nccl_library(std::function<void(const std::function<void()>&)> on_card)
      : on_card_{std::move(on_card)} {
    int version = 0;
    check(functions().get_version(&version), "ncclGetVersion");
    if (version < oldest_version) {
      fail(errc::not_found, "this NCCL has the version code {}, and Troupe needs 2.27 or later", version);
    }
  }

  [[nodiscard]] std::string unique_id() override {
    id_bytes made{};
    on_card_([&] { check(functions().get_unique_id(&made), "ncclGetUniqueId"); });
    return {made.internal.begin(), made.internal.end()};
  }

  [[nodiscard]] handle init_rank(const std::string& id, int rank, int ranks) override {
    id_bytes given{};
    id.copy(given.internal.data(), given.internal.size());
    config settings;
    handle made = nullptr;
    try {
      on_card_([&] {
        check(functions().init_rank(&made, ranks, given, rank, &settings), "ncclCommInitRankConfig");
      });
    } catch (const error&) {
      abort(made);  // It takes null too.
      throw;
    }
    return made;
  }

  [[nodiscard]] bool is_settled(handle communicator) override {
    int status = success;
    check(functions().async_error(communicator, &status), "ncclCommGetAsyncError");
    return check(status, "NCCL");
  }

  void group_start() override { check(functions().group_start(), "ncclGroupStart"); }

  void group_end() override {
    polling_since_ = std::chrono::steady_clock::now();
    on_card_([] { check(functions().group_end(), "ncclGroupEnd"); });
  }

  void send(handle communicator, std::span<const std::byte> memory, int peer, stream_id stream) override {
    on_card_([&] {
      check(functions().send(memory.data(), memory.size(), type_uint8, peer, communicator,
                             std::bit_cast<void*>(stream)),
            "ncclSend");
    });
  }

  void receive(handle communicator, std::span<std::byte> memory, int peer, stream_id stream) override {
    on_card_([&] {
      check(functions().receive(memory.data(), memory.size(), type_uint8, peer, communicator,
                                std::bit_cast<void*>(stream)),
            "ncclRecv");
    });
  }

  void abort(handle communicator) noexcept override {
    try {
      on_card_([&] { functions().abort(communicator); });
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): a broken context runs no kernel.
    }
  }

  void pause() override {
    using namespace std::chrono_literals;
    std::chrono::steady_clock::now() - polling_since_ < 200us ? std::this_thread::yield()
                                                              : std::this_thread::sleep_for(20us);
  }

private:
  std::function<void(const std::function<void()>&)> on_card_;
  std::chrono::steady_clock::time_point polling_since_;
};

}  // namespace

std::unique_ptr<nccl> load_nccl_library(std::function<void(const std::function<void()>&)> on_card) {
  return std::make_unique<nccl_library>(std::move(on_card));
}

}  // namespace troupe::gpu
