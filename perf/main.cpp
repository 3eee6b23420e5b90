// Times kloss against a floor that is measured in the same run.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <iostream>
#include <sstream>

#include "table_reporter.hpp"
#include "workload.hpp"

namespace kloss::perf {
namespace {

struct Flags {
  bool host = false;
  int samples = 21;
  std::vector<std::pair<std::string, std::string>> settings;
};

void print_help() {
  std::cout << "usage: kloss_perf [--host] [--samples=N] [case flags] [--benchmark_... flags]\n"
               "With no case flag it times the standard cases. Each flag takes a list, such as\n"
               "--vocab=32000,128256, and every combination is timed.\n"
            << Case::help
            << "  --host       use the host's execution space, even if Kokkos has a device\n"
               "  --samples=   timings for each case; their median is reported (21)\n"
               "  --benchmark_out=FILE  also writes Google Benchmark's JSON\n";
}

Flags read_flags(int argc, char** argv) {
  Flags flags;
  for (const std::string word : std::vector(argv + 1, argv + argc)) {
    const std::size_t equals = word.find('=');
    if (word == "--host") {
      flags.host = true;
    } else if (!word.starts_with("--") || equals == std::string::npos) {
      throw std::invalid_argument("'" + word + "' is not of the form --flag=value");
    } else if (word.starts_with("--samples=")) {
      flags.samples = static_cast<int>(count("samples", word.substr(equals + 1)));
    } else {
      flags.settings.emplace_back(word.substr(2, equals - 2), word.substr(equals + 1));
    }
  }
  return flags;
}

std::vector<Case> chosen_cases(const Flags& flags, Memory memory) {
  if (flags.settings.empty()) return standard_cases(memory);
  std::vector<Case> cases{default_case(memory)};
  for (const auto& [key, list] : flags.settings) {
    std::vector<Case> product;
    for (const Case& each : cases) {
      std::istringstream values(list + ",");
      for (std::string value; std::getline(values, value, ',');) {
        product.emplace_back(each).set(key, value);
      }
    }
    cases = product;
  }
  return cases;
}

double median_ms(std::vector<Sample> samples, double Sample::*part) {
  const auto middle = samples.begin() + static_cast<std::ptrdiff_t>(samples.size() / 2);
  std::nth_element(samples.begin(), middle, samples.end(),
                   [&](const Sample& a, const Sample& b) { return a.*part < b.*part; });
  return 1e3 * ((*middle).*part);
}

void measure(benchmark::State& state, const Machine& machine, const Case& shape) {
  Workload workload(machine, shape);
  workload.verify();
  workload.sample();
  std::vector<Sample> samples;
  for ([[maybe_unused]] auto iteration : state) {
    state.SetIterationTime(samples.emplace_back(workload.sample()).call);
  }
  auto& counters = state.counters;
  counters["time_ms"] = median_ms(samples, &Sample::call);
  counters["floor_ms"] = median_ms(samples, &Sample::floor);
  counters["ratio"] = counters["time_ms"] / counters["floor_ms"];
  counters["extra_MiB"] = static_cast<double>(workload.extra_bytes()) / (1 << 20);
}

int run(const Machine& machine, const Flags& flags) {
  int failures = 0;
  for (const Case& shape : chosen_cases(flags, machine.memory())) {
    const auto guarded = [&, shape](benchmark::State& state) {
      try {
        measure(state, machine, shape);
      } catch (const std::exception& error) {
        std::cerr << shape.name() << ": " << error.what() << '\n';
        state.SkipWithError(error.what());
        ++failures;
      }
    };
    benchmark::RegisterBenchmark(shape.name().c_str(), guarded)
        ->UseManualTime()
        ->Iterations(flags.samples)
        ->Unit(benchmark::kMillisecond);
  }
  const std::string backend = machine.context({}).description();
  benchmark::AddCustomContext("backend", backend);
  benchmark::AddCustomContext("kokkos", kokkos_configuration());
  std::cout << backend << "; " << kokkos_configuration() << '\n';
  TableReporter table;
  benchmark::RunSpecifiedBenchmarks(&table);
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace kloss::perf

int main(int argc, char** argv) {
  using namespace kloss::perf;
  try {
    benchmark::Initialize(&argc, argv, print_help);
    const Flags flags = read_flags(argc, argv);
    return with_machine(flags.host, [&](const Machine& machine) { return run(machine, flags); });
  } catch (const std::exception& error) {
    std::cerr << "kloss_perf: " << error.what() << ". See --help.\n";
    return 2;
  }
}
