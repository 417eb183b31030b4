#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>

namespace troupe {

/// What kind of thing went wrong. The numbers travel between nodes.
enum class errc : std::uint8_t {
  invalid_argument = 1,  ///< The caller's input is at fault.
  not_found = 2,         ///< No such device, operator, variable or actor.
  invalid_state = 3,     ///< The call is not allowed now, or not from here.
  out_of_memory = 4,     ///< Memory or a bounded queue is full.
  lost_peer = 5,         ///< The node or actor that had to answer is gone.
  timed_out = 6,
  cancelled = 7,
  not_finite = 8,  ///< A loss or gradient holds an infinity or a NaN.
  system = 9,      ///< The operating system refused.
  exception = 10,  ///< User code threw something that is not a troupe::error.
};

/// The one exception type of Troupe. Its text reads from the outermost activity to the first cause.
class error : public std::runtime_error {
public:
  error(errc code, const std::string& text) : std::runtime_error{text}, code_{code} {}

  [[nodiscard]] errc code() const noexcept { return code_; }

  /// The same error, with `activity` put in front of its text.
  [[nodiscard]] error during(const std::string& activity) const { return {code_, activity + ": " + what()}; }

  /// Turns any exception into an error that keeps its text.
  [[nodiscard]] static error from(const std::exception_ptr& thrown = std::current_exception()) {
    try {
      std::rethrow_exception(thrown);
    } catch (const error& failure) {
      return failure;
    } catch (const std::bad_alloc&) {
      return {errc::out_of_memory, "out of memory"};
    } catch (const std::exception& failure) {
      return {errc::exception, failure.what()};
    } catch (...) {
      return {errc::exception, "an exception that is not a std::exception"};
    }
  }

private:
  errc code_;
};

/// A value, or the error that stands in its place.
template <class T>
class [[nodiscard]] result {
public:
  result(T value) : state_{std::in_place_index<0>, std::move(value)} {}
  result(error failure) : state_{std::in_place_index<1>, std::move(failure)} {}

  explicit operator bool() const noexcept { return state_.index() == 0; }

  /// Throws the error if there is no value.
  [[nodiscard]] const T& value() const& {
    if (!*this) {
      throw error{failure()};
    }
    return std::get<0>(state_);
  }
  T& value() & { return const_cast<T&>(std::as_const(*this).value()); }
  T value() && { return std::move(value()); }

  [[nodiscard]] const error& failure() const { return std::get<1>(state_); }

private:
  std::variant<T, error> state_;
};

template <>
class [[nodiscard]] result<void> {
public:
  result() = default;
  result(error failure) : state_{std::move(failure)} {}

  explicit operator bool() const noexcept { return state_.index() == 0; }

  void value() const {
    if (!*this) {
      throw error{failure()};
    }
  }

  [[nodiscard]] const error& failure() const { return std::get<1>(state_); }

private:
  std::variant<std::monostate, error> state_;
};

}  // namespace troupe
