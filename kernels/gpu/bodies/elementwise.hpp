#pragma once

// Casts, scaling, filling and the finite check.

#include <troupe/kernels/gpu/bodies/packs.hpp>

namespace troupe::gpu {

/// A base for a body that goes once over `given.elements`, in packs of `Size`.
template <class Body, class Launch, int Size>
struct sweeping {  // NOLINT(bugprone-crtp-constructor-accessibility): an aggregate.
  Launch given;

  [[nodiscard]] std::int64_t blocks() const { return given.elements.tiles(Size); }

  TROUPE_HOST_DEVICE void operator()(std::int64_t tile, int thread) const {
    sweep_tile<Size>(static_cast<const Body&>(*this), given.elements, tile, thread);
  }
};

template <class To, class From>
struct cast_body : sweeping<cast_body<To, From>, cast_launch, std::max(pack_size<To>, pack_size<From>)> {
  template <int Size>
  TROUPE_HOST_DEVICE void work(std::int64_t position) const {
    store(convert_pack<To>(load<From, Size>(this->given.source, position)), this->given.target, position);
  }
};

/// The rare casts, neither from nor to float32, share one kernel that takes single elements.
struct any_cast_body {
  cast_launch given;

  [[nodiscard]] std::int64_t blocks() const { return given.elements.tiles(1); }

  TROUPE_HOST_DEVICE void operator()(std::int64_t tile, int thread) const {
    sweep_tile<1>(*this, {given.elements.count, 0}, tile, thread);
  }

  template <int Size>
  TROUPE_HOST_DEVICE void work(std::int64_t position) const {
    visit(given.from, [&]<class From>(From) {
      const pack<From, 1> value = load<From, 1>(given.source, position);
      visit(given.to, [&]<class To>(To) { store(convert_pack<To>(value), given.target, position); });
    });
  }
};

template <class T>
struct scale_body : sweeping<scale_body<T>, scale_launch, pack_size<T>> {
  template <int Size>
  TROUPE_HOST_DEVICE void work(std::int64_t position) const {
    auto values = convert_pack<widened<T>>(load<T, Size>(this->given.source, position));
    TROUPE_UNROLL
    for (int i = 0; i < Size; ++i) {
      values.at[i] *= static_cast<widened<T>>(this->given.factor);
    }
    store(convert_pack<T>(values), this->given.target, position);
  }
};

template <class Bits>
struct fill_body : sweeping<fill_body<Bits>, fill_launch, pack_size<Bits>> {
  template <int Size>
  TROUPE_HOST_DEVICE void work(std::int64_t position) const {
    pack<Bits, Size> values;
    TROUPE_UNROLL
    for (int i = 0; i < Size; ++i) {
      values.at[i] = static_cast<Bits>(this->given.bits);
    }
    store(values, this->given.target, position);
  }
};

TROUPE_HOST_DEVICE void lower(std::int64_t* least, std::int64_t value) {
  if (value < *least) {  // Spares the atomic where all elements are bad.
#ifdef __CUDA_ARCH__
    atomicMin(reinterpret_cast<long long*>(least), value);
#else
    *least = value;
#endif
  }
}

template <class T>
struct find_non_finite_body : sweeping<find_non_finite_body<T>, find_non_finite_launch, pack_size<T>> {
  template <int Size>
  TROUPE_HOST_DEVICE void work(std::int64_t position) const {
    const auto values = convert_pack<widened<T>>(load<T, Size>(this->given.values, position));
    int first = Size;
    TROUPE_UNROLL
    for (int i = Size - 1; i >= 0; --i) {
      first = std::isfinite(values.at[i]) ? first : i;
    }
    if (first < Size) {
      lower(this->given.first, position + first);
    }
  }
};

}  // namespace troupe::gpu
