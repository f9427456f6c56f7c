#include "cache/block_key.h"

namespace tokenmill {

std::vector<SegmentKey> BlockKey::segments() const {
  std::vector<SegmentKey> own(segments_.begin(), segments_.end());
  for (SegmentKey& segment : own) segment.position -= origin_;
  return own;
}

BlockKey BlockKey::subspan(int begin, int count) const {
  const auto from = [&](int position) {
    return std::ranges::lower_bound(segments_, origin_ + position, {}, &SegmentKey::position);
  };
  BlockKey part(tokens_.subspan(begin, count), {from(begin), from(begin + count)});
  part.origin_ = origin_ + begin;
  return part;
}

BlockKey::Comparison BlockKey::compare(const BlockKey& other) const {
  const auto [mine, theirs] = std::ranges::mismatch(tokens_, other.tokens_);
  const auto shared = static_cast<int>(mine - tokens_.begin());
  const auto position = [shared](const BlockKey& key, std::size_t index) {
    if (index >= key.segments_.size()) return shared;
    return std::min(key.segments_[index].position - key.origin_, shared);
  };
  // Under equal tokens, a position without a segment comes first.
  for (std::size_t index = 0;; ++index) {
    const int own = position(*this, index);
    const int others = position(other, index);
    if (own != others) return {std::min(own, others), others <=> own};
    if (own == shared) break;
    const std::strong_ordering order = segments_[index].digest <=> other.segments_[index].digest;
    if (std::is_neq(order)) return {own, order};
  }
  if (shared == size() || shared == other.size()) return {shared, size() <=> other.size()};
  return {shared, *mine <=> *theirs};
}

}  // namespace tokenmill
