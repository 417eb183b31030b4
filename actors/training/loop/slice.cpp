#include <troupe/actors/training/loop/training_state.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

void slice::check_open() const {
  if (reported_) {
    fail(errc::invalid_state, "slice {} has been reported already", index());
  }
}

const array& slice::buffer() {
  check_open();
  if (!buffer_) {
    buffer_ = owner_->gradients_.take_buffer();
    if (zeroes_) {
      owner_->given().carrier.zero(buffer_->writable());
    }
  }
  return *buffer_;
}

std::span<float> slice::gradients() {
  if (owner_->terms_ || owner_->given().layout.rounds_sums()) {
    refuse("with sharded weights or bfloat16 gradients, ask for each parameter's gradient by name");
  }
  return buffer().writable().values<float>();
}

bool slice::is_sharded() const {
  return owner_->terms_.has_value();
}

array_view slice::gradient(std::string_view parameter) {
  return gradient_of(parameter).writable();
}

array slice::gradient_of(std::string_view parameter) {
  const catalog& layout = owner_->given().layout;
  // Loops ask in order, and a search among many names misses the cache three times.
  const bool is_next = last_asked_ + 1 < layout.parameters() && layout.name(last_asked_ + 1) == parameter;
  last_asked_ = is_next ? last_asked_ + 1 : layout.parameter_named(parameter);
  check_open();
  return owner_->terms_ ? owner_->terms_->gradient(index(), last_asked_, zeroes_)
                        : layout.part(buffer(), last_asked_);
}

void slice::add_rows(const std::string& table, key_span keys, const array_view& gradients) {
  check_open();
  push_builder& push = owner_->gradients_;
  push.check_gradient(index(), table, push.adder_at(index()).add_gradients(table, keys, gradients).values);
}

void slice::take_rows(const std::string& table, key_span keys, array gradients) {
  check_open();
  push_builder& push = owner_->gradients_;
  push.check_gradient(index(), table,
                      push.adder_at(index()).take_gradients(table, keys, std::move(gradients)).values);
}

void slice::load_rows(const std::string& table, key_span keys, const array_view& values) {
  check_open();
  owner_->gradients_.adder_at(index()).load(table, keys, values);
}

void slice::remove_rows(const std::string& table, key_span keys) {
  check_open();
  owner_->gradients_.adder_at(index()).remove(table, keys);
}

const std::string& slice::position() const {
  return owner_->step_.position(static_cast<int>(index()));
}

void slice::move_to(std::string position) {
  check_open();
  owner_->check_may_send("a slice's position", position.size(), owner_->progress().slices);
  owner_->gradients_.move_to(index(), std::move(position));
}

void slice::overwrite(std::string_view parameter, const array_view& values) {
  check_open();
  if (!owner_->is_sync() || owner_->has_own_optimizer() || owner_->terms_) {
    refuse("weights can be overwritten only under sync, and where both the shards and the loop hold them");
  }
  owner_->gradients_.overwrite(owner_->given().layout.parameter_named(parameter), values);
}

void slice::skip_zeroing() {
  check_open();
  zeroes_ = false;
}

void slice::omit(std::string_view parameter) {
  check_open();
  omitted_.insert(owner_->given().layout.parameter_named(parameter));
}

void slice::done(std::string_view parameter) {
  check_open();
  const int number = owner_->given().layout.parameter_named(parameter);
  if (owner_->terms_) {
    owner_->terms_->finish(index(), number);
  } else if (leaves_early()) {
    owner_->send_early(index(), buffer(), number);
  }
}

void slice::done(std::string_view parameter, const array_view& gradient) {
  check_open();
  const catalog& layout = owner_->given().layout;
  const int number = layout.parameter_named(parameter);
  if (const array_spec wanted{layout.gradient_type(number), layout.spec(number).shape};
      gradient.spec() != wanted) {
    refuse("the gradient of '{}' must be {}, not {}", parameter, to_string(wanted),
           to_string(gradient.spec()));
  }
  if (owner_->terms_) {
    owner_->terms_->finish(index(), number, gradient);
  } else {
    owner_->given().carrier.copy(gradient, this->gradient(parameter));
    done(parameter);
  }
}

bool slice::leaves_early() const {
  return owner_->early_pieces_ && !reported_ &&
         (owner_->terms_ || (!owner_->gradients_.has_overwrites() && owner_->unreported_slices_ == 1));
}

void slice::report(double loss_sum, std::optional<double> weight) {
  if (weight) {
    check_weight(fmt::format("slice {}", index()), *weight);
  }
  check_open();
  if (owner_->terms_) {
    owner_->terms_->finish(index());
  }
  owner_->gradients_.report(
      index(), {buffer(), loss_sum, weight.value_or(static_cast<double>(samples().size()))}, omitted_);
  buffer_.reset();
  reported_ = true;
  --owner_->unreported_slices_;
  owner_->announce_slice();
}

bool slice_range::iterator::operator==(const iterator& other) const {
  if ((ends_ == nullptr) == (other.ends_ == nullptr)) {
    return at_ == other.at_;
  }
  const auto& [position, end] = ends_ == nullptr ? std::pair{at_, other} : std::pair{other.at_, *this};
  return position >= end.at_ && !end.ends_->has_slice_at(position);
}

slice_range training_step::slices() {
  owner_->announce_slice();
  return {slices_, *owner_};
}

const std::string& training_step::shared() const {
  return owner_->sharing_;
}

std::span<const float> training_step::weights() const {
  return owner_->weights();
}

array_view training_step::weight(std::string_view parameter) const {
  return owner_->weight(parameter);
}

const step_sums& training_step::sums() const {
  return owner_->sums();
}

array_view training_step::sum(std::string_view parameter) const {
  return owner_->given().layout.part(sums().gradients, parameter).writable();
}

const std::string& training_step::position(int slice) const {
  static const std::string start;
  const auto found = owner_->positions_.find(slice);
  return found != owner_->positions_.end() ? found->second : start;
}

void training_step::share(std::string bytes) {
  owner_->share(std::move(bytes));
}

void training_step::adjust(group_settings changes) {
  owner_->adjust(std::move(changes));
}

}  // namespace troupe
