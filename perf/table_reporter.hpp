#pragma once

#include <benchmark/benchmark.h>

#include <iomanip>

namespace kloss::perf {

/// One short line for each case.
class TableReporter final : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override {
    GetOutputStream() << std::left << std::setw(name_width) << "case" << std::right
                      << "   time ms  floor ms     ratio extra MiB\n";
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
      out << ' ' << run.aggregate_name << std::endl;
    }
  }

 private:
  static constexpr int name_width = 56;
};

}  // namespace kloss::perf
