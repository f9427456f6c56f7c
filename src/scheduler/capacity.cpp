#include "scheduler/capacity.h"

#include <algorithm>

namespace tokenmill {

Claim Capacity::claim_of(const Sequence& sequence) const {
  const Claim claim = cache_.claim(sequence.slot);
  return sequence.status == Sequence::Status::kRunning ? claim : Claim{.own = claim.own};
}

std::int64_t Capacity::need_of(const Claim& claim) const {
  return claim.soon + claim.rounds * cache_.round_cost() * claim.sequences;
}

void Capacity::project(const Claim& claim) {
  const std::size_t last = guarantee_ ? claim.rounds : 0;
  if (last >= rounds_.size()) rounds_.resize(last + 1);
  rounds_[last].sequences += claim.sequences;
  rounds_[last].soon += claim.soon;
  rounds_[last].own += claim.own;
}

bool Capacity::peak_fits() const {
  Round staying;
  for (const Round& round : rounds_) {
    staying.sequences += round.sequences;
    staying.soon += round.soon;
  }
  std::int64_t room = cache_.store().available();
  std::int64_t growth = 0;
  for (const Round& round : rounds_) {
    if (staying.soon + staying.sequences * growth > room) return false;
    staying.sequences -= round.sequences;
    staying.soon -= round.soon;
    room += round.own;
    growth += cache_.round_cost();
  }
  return true;
}

bool Capacity::admit(int slot) {
  // A page that has become shared is one that its first holder no longer gives back.
  if (projected_sharings_ != cache_.store().sharings()) {
    projected_sharings_ = cache_.store().sharings();
    rounds_.clear();
    for (const Sequence* sequence : holders_) project(claim_of(*sequence));
  }
  const Claim claim = cache_.claim(slot);
  project(claim);
  if (!peak_fits()) {
    projected_sharings_ = -1;
    return false;
  }
  turns_.clear();
  return true;
}

void Capacity::order() {
  turns_.clear();
  for (const Sequence* sequence : holders_) {
    const Claim claim = claim_of(*sequence);
    turns_.push_back({need_of(claim), claim.own});
  }
  std::ranges::sort(turns_, {}, &Turn::need);
  available_when_ordered_ = cache_.store().available();
  std::int64_t room = available_when_ordered_;
  std::int64_t spare = room;
  for (Turn& turn : turns_) {
    turn.room = room;
    turn.spare = spare;
    spare = std::min(spare, room - turn.need);
    room += turn.own;
  }
}

// If this sequence can finish after taking pages, it gives them back, and the others are no worse
// off than before. So only those that must finish ahead of it matter.
std::int64_t Capacity::allowance(const Sequence& sequence) {
  projected_sharings_ = -1;  // it is about to take pages
  const std::int64_t available = cache_.store().available();
  if (!guarantee_) return available;
  const std::int64_t need = need_of(claim_of(sequence));
  if (need <= available) return available;
  if (turns_.empty()) order();
  for (;; order()) {
    const std::int64_t taken = available_when_ordered_ - available;
    const auto turn = std::ranges::lower_bound(turns_, need, {}, &Turn::need);
    if (turn == turns_.end()) return 0;
    // Pages taken since the ordering may have cost it that turn.
    if (taken > 0 && turn->room - taken < need) continue;
    return std::max<std::int64_t>(turn->spare - taken, 0);
  }
}

}  // namespace tokenmill
