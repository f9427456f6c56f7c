#pragma once

#include "kernels/step/step.h"
#include "plan/beams.h"

namespace tokenmill {

// The uploaded plan's beams, and what the device remembers of them from step to step.
struct BeamMemory {
  StepMemory step{};
  Beam* beams = nullptr;  // [slots]

  TM_PORTABLE int group_count() const { return step.header().beam_group_count; }
  TM_PORTABLE int beam_count() const { return step.header().beam_count; }
  TM_PORTABLE const BeamGroup& group(int index) const {
    return reinterpret_cast<const BeamGroup*>(step.uploaded + step.header().beam_groups)[index];
  }
  TM_PORTABLE const PlannedBeam& planned(int index) const {
    return reinterpret_cast<const PlannedBeam*>(step.uploaded + step.header().beams)[index];
  }
  // As the step finds it.
  TM_PORTABLE const Beam& beam(const BeamGroup& of, int number) const {
    const PlannedBeam& entry = planned(of.first_beam + number);
    return of.given != 0 ? entry.given : beams[entry.slot];
  }
  TM_PORTABLE BeamRecord* records(const BeamGroup& of) const {
    return reinterpret_cast<BeamRecord*>(step.results + step.header().records + of.record);
  }
};

// Before `PrepareStep`: gives each beam's slot its newest token, and a beam that continues another
// slot's that slot's state. Those are the pages from where the two parted, and any fixed state.
struct ForkBeams {
  static constexpr const char* kName = "fork_beams";
  BeamMemory memory{};
  int beams = 0;  // in the plan
  std::byte* pool = nullptr;
  int page_tokens = 0;
  int kind_count = 0;
  StateKind kinds[kMaxStateKinds] = {};

  // `copy(to, from, bytes)` takes pages, which are aligned to `kStateAlignment`. Of the threads
  // that share a beam, one `moves_slot`.
  template <class Copy>
  TM_PORTABLE void fork(int index, bool moves_slot, const Copy& copy) const {
    const BeamGroup& group = memory.group(memory.planned(index).group);
    if (group.spans < group.beams) return;
    const int number = index - group.first_beam;
    const Beam& beam = memory.beam(group, number);
    const int parent = beam.choice.parent;
    if (moves_slot) {
      Slot& slot = memory.step.slots[memory.planned(index).slot];
      if (number > 0) {
        slot.settings = memory.step.slots[memory.planned(group.first_beam).slot].settings;
      }
      slot.position = group.position;
      slot.newest = beam.choice.token;
      slot.done = parent < 0 ? 1 : 0;
      slot.draft_count = 0;
    }
    if (parent < 0 || parent == number) return;
    for (int kind = 0; kind < kind_count; ++kind) {
      const StateKind& of = kinds[kind];
      int from = beam.parted > group.shared ? beam.parted : group.shared;
      if (of.window > 0 && from <= group.position - of.window)
        from = group.position - of.window + 1;
      if (of.paged && from >= group.position) continue;
      const int last = of.paged ? (group.position - 1) / page_tokens : 0;
      for (int block = of.paged ? from / page_tokens : 0; block <= last; ++block) {
        copy(page(group.first_span + number, kind, block),
             page(group.first_span + parent, kind, block), of.page_bytes);
      }
    }
  }

  TM_PORTABLE std::byte* page(int span, int kind, int block) const {
    const StepMemory& step = memory.step;
    const int entry = step.header().tables[kind] + step.planned(span).table[kind] + block;
    return pool + std::int64_t{static_cast<std::uint32_t>(step.uploaded[entry])} * kStateAlignment;
  }
};

void run_cpu(const ForkBeams& op, ThreadPool& pool);
void run_cuda(const ForkBeams& op, CudaStream& stream);

}  // namespace tokenmill
