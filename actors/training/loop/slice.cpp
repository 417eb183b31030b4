#include <troupe/actors/training/loop/training_state.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

void slice::check_open() const {
  if (reported_) {
    fail(errc::invalid_state, "slice {} has been reported already", index());
  }
}

const array& slice::buffer(bool zeroed) {
  check_open();
  if (!buffer_) {
    buffer_ = owner_->gradients_.take_buffer();
    if (zeroed) {
      owner_->given().carrier.zero(buffer_->writable());
    }
  }
  return *buffer_;
}

std::span<float> slice::gradients() {
  return buffer(true).writable().values<float>();
}

array_view slice::gradient(std::string_view parameter) {
  const catalog& layout = owner_->given().layout;
  // Loops ask in order, and a search among many names misses the cache three times.
  const bool is_next = last_asked_ + 1 < layout.parameters() && layout.name(last_asked_ + 1) == parameter;
  last_asked_ = is_next ? last_asked_ + 1 : layout.parameter_named(parameter);
  return layout.part(buffer(true), last_asked_).writable();
}

void slice::add_rows(const std::string& table, key_span keys, const array_view& gradients) {
  check_open();
  push_builder& push = owner_->gradients_;
  push.check_rows(index(), table, push.adder_at(index()).add_gradients(table, keys, gradients));
}

void slice::take_rows(const std::string& table, key_span keys, array gradients) {
  check_open();
  push_builder& push = owner_->gradients_;
  push.check_rows(index(), table, push.adder_at(index()).take_gradients(table, keys, std::move(gradients)));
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
  if (!owner_->is_sync() || owner_->has_own_optimizer()) {
    refuse("weights can be overwritten only under sync, and where the shards hold them");
  }
  owner_->gradients_.overwrite(owner_->given().layout.parameter_named(parameter), values);
}

void slice::skip_zeroing() {
  buffer(false);
}

void slice::omit(std::string_view parameter) {
  check_open();
  omitted_.insert(owner_->given().layout.parameter_named(parameter));
}

void slice::done(std::string_view parameter) {
  check_open();
  if (const int number = owner_->given().layout.parameter_named(parameter); leaves_early()) {
    owner_->send_early(index(), buffer(true), number);
  }
}

bool slice::leaves_early() const {
  return owner_->far_pieces_ && !owner_->gradients_.has_overwrites() && !reported_ &&
         owner_->unreported_slices_ == 1;
}

void slice::report(double loss_sum, std::optional<double> weight) {
  if (weight) {
    check_weight(fmt::format("slice {}", index()), *weight);
  }
  owner_->gradients_.report(
      index(), {buffer(true), loss_sum, weight.value_or(static_cast<double>(samples().size()))}, omitted_);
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
  return owner_->weights().values<float>();
}

array_view training_step::weight(std::string_view parameter) const {
  return owner_->given().layout.part(owner_->weights(), parameter);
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
