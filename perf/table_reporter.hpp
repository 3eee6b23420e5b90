#pragma once

#include <benchmark/benchmark.h>

#include <iomanip>

namespace kloss::perf {

/// One short line for each case.
class TableReporter final : public benchmark::BenchmarkReporter {
 public:
  explicit TableReporter(bool sharded) : sharded_(sharded) {}

  bool ReportContext(const Context& /*context*/) override {
    GetOutputStream() << std::left << std::setw(name_width) << "case" << std::right
                      << "   time ms  floor ms     ratio extra MiB"
                      << (sharded_ ? "  compute ms  collective ms\n" : "\n");
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    std::ostream& out = GetOutputStream();
    for (const Run& run : runs) {
      if (run.counters.empty()) continue;
      out << std::left << std::setw(name_width) << run.run_name.function_name << std::right
          << std::fixed;
      for (const char* name : {"time_ms", "floor_ms", "ratio", "extra_MiB"}) {
        out << std::setw(10) << std::setprecision(3) << run.counters.at(name).value;
      }
      if (sharded_) {
        out << std::setw(12) << run.counters.at("compute_ms").value << std::setw(15)
            << run.counters.at("collective_ms").value;
      }
      out << ' ' << run.aggregate_name << std::endl;
    }
  }

 private:
  static constexpr int name_width = 58;
  bool sharded_;
};

}  // namespace kloss::perf
