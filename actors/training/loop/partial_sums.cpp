#include <troupe/actors/training/loop/partial_sums.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>

#include <sys/mman.h>

#include <utility>

namespace troupe {

void partial_sums::start(std::int64_t slices) {
  slices_ = slices;
  reuse_terms();
  for (auto& [first, sum] : std::exchange(sums_, {})) {
    spare_.push_back(std::move(sum.gradients));
  }
}

void partial_sums::release_pages() {
  start(0);
  for (const array& buffer : spare_) {
    if (!array_view{buffer}.on_gpu()) {
      madvise(buffer.writable().writable_data(), buffer.bytes().size(), MADV_REMOVE);
    }
  }
}

void partial_sums::reuse_terms() {
  spare_.insert(spare_.end(), terms_.begin(), terms_.end());
  terms_.clear();
}

array partial_sums::take_buffer() {
  array buffer = spare_buffer();
  spare_.pop_back();
  return buffer;
}

const array& partial_sums::spare_buffer() {
  return spare_.empty() ? spare_.emplace_back(allocate_()) : spare_.back();
}

void partial_sums::add(std::int64_t index, partial leaf) {
  partial grown = std::move(leaf);
  const sum_tree::subtree done = sum_tree::climb({index, grown.span}, slices_, [&](sum_tree::subtree wanted) {
    const auto sibling = sums_.find(wanted.first);
    if (sibling == sums_.end() || sibling->second.span != wanted.span) {
      return false;
    }
    partial other = std::move(sums_.extract(sibling).mapped());
    add_(grown.gradients, other.gradients);  // Either order will do: addition commutes.
    terms_.push_back(std::exchange(grown.gradients, std::move(other.gradients)));
    grown.loss += other.loss;
    grown.weight += other.weight;
    return true;
  });
  grown.span = done.span;
  sums_.emplace(done.first, std::move(grown));
}

partial_sums::outlook partial_sums::look_ahead(std::int64_t index, const array& buffer) const {
  outlook made;
  partial_sums trial{
      nullptr, [&](const array& term, const array& total) { made.additions.emplace_back(term, total); }};
  trial.slices_ = slices_;
  trial.sums_ = sums_;
  trial.add(index, {buffer});
  made.sums = std::move(trial.sums_);
  return made;
}

}  // namespace troupe
