#pragma once

#include <cstring>

#include "kernels/moe/route_log.h"
#include "kernels/step/step.h"

namespace tokenmill {

// Copies routed experts from the log to the records of the spans that ask for them.
struct ReportRoutes {
  static constexpr const char* kName = "report_routes";
  StepMemory memory{};
  Batch batch{};
  RouteLog log{};

  static Cost cost() { return {}; }

  // One of `workers` equal shares of one span's words.
  TM_PORTABLE void copy_share(int index, int worker, int workers) const {
    if (index >= memory.header().span_count) return;
    const Span& planned = memory.planned(index);
    const BatchSpan& span = memory.spans[index];
    if (planned.route_backlog < 0 || span.tokens == 0) return;
    std::int32_t* record =
        memory.results + memory.header().records + planned.route_record(memory.vocab);
    const int first = span.start - planned.route_backlog;
    const int words = log.words();
    for (int i = worker; i < (planned.route_backlog + span.tokens) * words; i += workers) {
      memcpy(record + i, log.entry(batch, span, first + i / words) + i % words * 2,
             sizeof(*record));
    }
  }
};

void run_cpu(const ReportRoutes& op, ThreadPool& pool);
void run_cuda(const ReportRoutes& op, CudaStream& stream);

}  // namespace tokenmill
