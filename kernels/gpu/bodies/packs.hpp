#pragma once

// What the kernels' bodies are made of. A body is a function of a block and a thread, and shares nothing with
// other threads. So the host can run a grid as two plain loops, and tests do.

#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/kernels/arithmetic/host_device.hpp>
#include <troupe/kernels/gpu/launch.hpp>

#include <algorithm>
#include <type_traits>

namespace troupe::gpu {

template <class T>
inline constexpr int pack_size = pack_bytes / sizeof(T);

template <class T, int Size>
struct alignas(sizeof(T) * Size < pack_bytes ? sizeof(T) * Size : pack_bytes) pack {
  std::array<T, Size> at;
};

/// The unit in which a pack is moved. nvcc splits the copy of a struct of narrow elements, but not of this.
template <class Pack>
using word_for = std::conditional_t<alignof(Pack) == pack_bytes, pack<std::uint32_t, 4>, Pack>;

template <class Pack>
using words_of = std::array<word_for<Pack>, sizeof(Pack) / sizeof(word_for<Pack>)>;

/// nvcc cannot tell this of an address that came from a table.
TROUPE_HOST_DEVICE void assume_global([[maybe_unused]] const std::byte* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
}

template <class T, int Size>
TROUPE_HOST_DEVICE pack<T, Size> load(const std::byte* values, std::int64_t position) {
  using words = words_of<pack<T, Size>>;
  assume_global(values);
  const words loaded = *reinterpret_cast<const words*>(values + (position * std::int64_t{sizeof(T)}));
  return std::bit_cast<pack<T, Size>>(loaded);
}

template <class T, int Size>
TROUPE_HOST_DEVICE void store(const pack<T, Size>& value, std::byte* values, std::int64_t position) {
  using words = words_of<pack<T, Size>>;
  assume_global(values);
  *reinterpret_cast<words*>(values + (position * std::int64_t{sizeof(T)})) = std::bit_cast<words>(value);
}

template <class To, class From, int Size>
TROUPE_HOST_DEVICE pack<To, Size> convert_pack(const pack<From, Size>& value) {
  pack<To, Size> converted;
  TROUPE_UNROLL
  for (int i = 0; i < Size; ++i) {
    converted.at[i] = convert<To>(value.at[i]);
  }
  return converted;
}

/// Calls `body.work<Size>(position, extras...)` for each of this thread's packs in a tile, and `work<1>` for
/// each of its single elements. Neighbouring threads have neighbouring addresses.
template <int Size, class Body, class... Extras>
TROUPE_HOST_DEVICE void sweep_tile(const Body& body, extent elements, std::int64_t tile, int thread,
                                   const Extras&... extras) {
  constexpr std::int64_t tile_packs = std::int64_t{packs_per_thread} * block_threads;
  const std::int64_t packs = (elements.count - elements.head) / Size;
  const std::int64_t last_pack = packs < (tile + 1) * tile_packs ? packs : (tile + 1) * tile_packs;
  TROUPE_NO_UNROLL
  for (std::int64_t i = (tile * tile_packs) + thread; i < last_pack; i += block_threads) {
    body.template work<Size>(elements.head + (i * Size), extras...);
  }

  constexpr std::int64_t tile_size = tile_packs * Size;
  const std::int64_t singles = elements.count - (packs * Size);
  const std::int64_t last_single = singles < (tile + 1) * tile_size ? singles : (tile + 1) * tile_size;
  TROUPE_NO_UNROLL
  for (std::int64_t i = (tile * tile_size) + thread; i < last_single; i += block_threads) {
    body.template work<1>(i < elements.head ? i : i + (packs * Size), extras...);
  }
}

template <class Job>
TROUPE_HOST_DEVICE const Job& job_of_tile(const Job* jobs, std::int64_t count, std::int64_t tile) {
  while (count > 1) {
    const std::int64_t half = count / 2;
    jobs += jobs[half].first_tile <= tile ? half : 0;
    count -= half;
  }
  return *jobs;
}

/// Combines one pack of each leaf in the tree's order. All loads are under way before the first is needed.
template <class T, int Size, class Combine>
TROUPE_HOST_DEVICE pack<widened<T>, Size> combine_leaves(const tree_leaves& leaves, std::int64_t position,
                                                         const Combine& combine) {
  std::array<pack<T, Size>, tree_slots> loaded{};
  TROUPE_UNROLL
  for (int slot = 0; slot < tree_slots; ++slot) {
    if (slot == 0 || leaves[slot] != nullptr) {
      loaded[slot] = load<T, Size>(leaves[slot], position);
    }
  }
  std::array<pack<widened<T>, Size>, tree_slots> partials;
  TROUPE_UNROLL
  for (int slot = 0; slot < tree_slots; ++slot) {
    partials[slot] = convert_pack<widened<T>>(loaded[slot]);
    TROUPE_UNROLL
    for (int width = 1; width < tree_slots; width *= 2) {  // Each subtree that ends at this slot.
      if (const int right = slot + 1 - width; (slot + 1) % (2 * width) == 0 && leaves[right] != nullptr) {
        combine(partials[right - width], partials[right]);
      }
    }
  }
  return partials[0];
}

}  // namespace troupe::gpu
