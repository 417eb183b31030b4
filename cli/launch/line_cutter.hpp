#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

namespace troupe::cli {

/// Cuts a process's output into lines. A line that is redrawn with carriage returns comes out in each of its
/// states, without waiting for its end.
class line_cutter {
public:
  /// A longer line is passed on in pieces.
  static constexpr std::size_t max_line = std::size_t{1} << 20;

  /// Calls `emit(text, is_redrawn)`.
  template <class Emit>
  void add(std::string_view bytes, const Emit& emit) {
    for (const char byte : bytes) {
      if (byte != '\n' && text_.ends_with('\r')) {
        redraw(emit);
        text_.clear();
        is_redrawn_ = true;
      }
      if (byte != '\n') {
        text_ += byte;
        is_shown_ = is_shown_ && byte == '\r';
      }
      if (byte == '\n' || text_.size() == max_line) {
        end_line(emit);
      }
    }
    if (is_redrawn_ || text_.ends_with('\r')) {
      redraw(emit);
    }
  }

  /// At the end of the output.
  template <class Emit>
  void finish(const Emit& emit) {
    if (!text_.empty()) {
      end_line(emit);
    }
  }

private:
  template <class Emit>
  void end_line(const Emit& emit) {
    emit(std::exchange(text_, {}), false);
    is_redrawn_ = is_shown_ = false;
  }

  template <class Emit>
  void redraw(const Emit& emit) {
    if (std::string state = text_.substr(0, text_.find('\r'));
        !state.empty() && !std::exchange(is_shown_, true)) {
      emit(std::move(state), true);
    }
  }

  std::string text_;  // Since the last newline or carriage return. It may end in one of the latter.
  bool is_redrawn_ = false;
  bool is_shown_ = false;
};

}  // namespace troupe::cli
