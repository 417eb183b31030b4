#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace troupe::cpu {

/// While it lives, the thread rounds to nearest even, keeps subnormals and does not trap. A library built
/// with -ffast-math may have changed all three.
class ieee_mode {
public:
  ieee_mode(const ieee_mode&) = delete;
  ieee_mode& operator=(const ieee_mode&) = delete;

#if defined(__x86_64__)
  ieee_mode() noexcept {
    if (differs()) {
      _mm_setcsr(standard);
    }
  }

  ~ieee_mode() {
    if (differs()) {
      _mm_setcsr(saved_);
    }
  }

private:
  static constexpr unsigned standard = 0x1F80;
  static constexpr unsigned status_flags = 0x3F;

  [[nodiscard]] bool differs() const noexcept { return (saved_ & ~status_flags) != standard; }

  unsigned saved_ = _mm_getcsr();
#else
  ieee_mode() noexcept {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }

  ~ieee_mode() { std::fesetenv(&saved_); }

private:
  std::fenv_t saved_{};
#endif
};

}  // namespace troupe::cpu
