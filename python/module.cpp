// kloss._core. It sees tensors as addresses, so it links nothing of PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "api/compact_form.hpp"
#include "api/engine.hpp"
#include "api/standalone.hpp"
#include "backend/build_facts.hpp"
#include "comm/disagreement.hpp"
#include "error_reports.hpp"
#include "group_communicator.hpp"
#include "linear/gemm/blas_gemm.hpp"
#include "request.hpp"
#include "sweep/host/rows.hpp"
#include "tensor.hpp"
#include "terms/transform.hpp"

namespace kloss::python {
namespace {

namespace nb = nanobind;

void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

bool producer_serves(int type, std::int64_t features) {
  return detail::producer_serves(static_cast<Type>(type), features);
}

nb::dict build_info() {
  const detail::BuildFacts& facts = detail::build_facts;
  nb::dict info;
  const auto add = [&](const char* name, const std::string& text) {
    info[name] = text.empty() ? nb::none() : nb::cast(text);
  };
  add("version", facts.version);
  add("compiler", facts.compiler);
  add("kokkos", facts.kokkos);
  add("back_ends", facts.back_ends);
  add("architecture", facts.architecture);
  add("cuda", facts.cuda);
  add("cutlass", facts.cutlass);
  add("blas", detail::host_blas());
  add("host_instructions", detail::best_host_rows(Type::float32).instructions);
  return info;
}

/// Each Refusal then reaches Python as `type(marked message)`.
void raise_refusals_as(nb::object type) {
  nb::register_exception_translator(
      [](const std::exception_ptr& error, void* python_type) {
        try {
          std::rethrow_exception(error);
        } catch (const detail::Refusal& refusal) {
          PyErr_SetString(static_cast<PyObject*>(python_type), refusal.marked().c_str());
        }
      },
      type.release().ptr());
}

/// See BindingHooks::deferred_weight.
struct Deferral {
  std::size_t most_bytes;
  detail::DeferredWeight weight{};
};

class BoundContext {
 public:
  /// A negative `device` is the host. Here and below, `threads` is the number of host threads.
  BoundContext(int device, std::uintptr_t stream, std::optional<std::size_t> budget, int threads,
               const nb::object& ranks)
      : device_(device), memory_(device < 0 ? Memory::host : Memory::device) {
    ContextOptions options{.workspace_budget = budget};
    if (!ranks.is_none()) {
      options.shard = {
          &communicator_.emplace(ranks, device), nb::cast<std::int64_t>(ranks.attr("start")),
          nb::cast<std::int64_t>(ranks.attr("width")), nb::cast<bool>(ranks.attr("check_calls"))};
    }
    {
      const nb::gil_scoped_release others;
      const detail::HostThreads host(threads);
      context_ = detail::make_standalone_context(memory_, pointer(stream), options);
    }
    if (memory_ == Memory::device)
      detail::keeping_cuda_contexts([&] { ErrorReports::all().add(engine().report()); });
  }

  /// Returns false, having done nothing, if a tensor needs converting; see Arguments::device.
  /// `function` is None except for token_loss. `allocate(bytes)` returns the address of the
  /// workspace. `peers` is None, or the ranks that have other rows. `deferral` may be null.
  bool run(int verb, const nb::dict& tensors, const nb::dict& results, const nb::dict& options,
           nb::handle device, std::optional<std::size_t> budget, int threads, nb::handle function,
           nb::handle allocate, const nb::object& peers, std::size_t held_bytes,
           Deferral* deferral) const {
    std::optional<detail::Request> given;
    // A mistake is thrown inside the engine, so that with `check_calls` it reaches all ranks.
    std::exception_ptr mistake;
    try {
      given =
          request_of(static_cast<detail::Verb>(verb), memory_, {tensors, results, options, device});
      if (!given) return false;
    } catch (const std::invalid_argument&) {
      mistake = std::current_exception();
    }
    const auto translate = [&](detail::Request& request) {
      if (!given) std::rethrow_exception(mistake);
      request = *given;
      if (!function.is_none()) request.function = token_function(function, memory_);
    };
    detail::BindingHooks hooks{[&](std::size_t bytes) {
      const nb::gil_scoped_acquire python;
      return PyLong_AsVoidPtr(allocate(bytes).ptr());
    }};
    hooks.held_bytes = held_bytes;
    if (deferral != nullptr) {
      hooks.deferred_weight = &deferral->weight;
      hooks.most_deferred_bytes = deferral->most_bytes;
    }
    std::optional<GroupCommunicator> with_peers;
    if (!peers.is_none()) {
      hooks.peers = &with_peers.emplace(peers, device_);
      hooks.replicas = nb::cast<int>(peers.attr("replicas"));
    }
    // As in Engine::run, a collective call is queued before it throws an earlier call's error.
    const bool has_earlier_error = ErrorReports::all().has_error();
    if (has_earlier_error && !communicator_ && !with_peers) ErrorReports::all().throw_errors();
    {
      const nb::gil_scoped_release others;
      const detail::HostThreads host(threads);
      engine().set_budget(budget);
      engine().run(static_cast<detail::Verb>(verb), translate, hooks);
    }
    if (has_earlier_error) ErrorReports::all().throw_errors();
    return true;
  }

  std::string description() const { return context_->description(); }

  void start_blas() const { engine().gemm().start(); }

  void share_error(const nb::object& ranks, const std::string& error) const {
    GroupCommunicator communicator(ranks, device_);
    const nb::gil_scoped_release others;
    detail::Agreement(engine().backend(), &communicator).share_error(error);
  }

  /// `device` and the result are as for `run`.
  bool rescale(const nb::list& gradients, nb::handle factor, nb::handle device, int threads) const {
    if (!device.is_none()) {
      if (!is_readable(factor, device, detail::float_type.bits)) return false;
      for (const nb::handle gradient : gradients) {
        if (!is_readable(gradient, device, detail::logit_types.bits)) return false;
      }
    }
    ErrorReports::all().throw_errors();
    const detail::HostThreads host(threads);
    // A scalar is a vector of one element.
    const Input number = array_of(factor, 1, memory_);
    for (const nb::handle gradient : gradients)
      engine().rescale(array_of(gradient, 2, memory_), number);
    return true;
  }

  /// Both tensors are plain and contiguous, and `factor` is one float32.
  void finish_weight(const Deferral& deferral, std::uintptr_t workspace, nb::handle gradient,
                     nb::handle factor, int threads) const {
    const detail::HostThreads host(threads);
    engine().finish_weight(deferral.weight, pointer(workspace), array_of(gradient, 2, memory_),
                           Input(array_of(factor, 0, memory_)));
  }

  void refuse_if_mixed(std::uintptr_t flag, int threads) const {
    const detail::HostThreads host(threads);
    engine().refuse_if_mixed(static_cast<const bool*>(pointer(flag)));
  }

 private:
  detail::Engine& engine() const { return detail::Engine::of(*context_); }

  int device_;
  Memory memory_;
  std::optional<GroupCommunicator> communicator_;
  std::shared_ptr<Context> context_;
};

}  // namespace
}  // namespace kloss::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace nb = nanobind;
  using kloss::python::BoundContext;
  using kloss::python::Deferral;

  // Contexts that a CUDA graph has captured are kept until the process ends.
  nb::set_leak_warnings(false);
  module.attr("MOST_IDS") = kloss::most_ids;
  module.attr("MOST_AMONG") = kloss::most_among;
  module.attr("DEFAULT_BUDGET") = kloss::detail::device_budget;
  module.attr("MOST_COLUMNS") = kloss::detail::most_columns;
  module.attr("MOST_ROWS") = kloss::detail::most_rows;
  module.attr("LEAST_SCALE") = kloss::detail::least_scale;
  module.attr("MOST_SCALE") = kloss::detail::most_scale;
  module.attr("OTHER_SIZES") = kloss::detail::other_sizes();
  module.def("build_info", kloss::python::build_info);
  module.def("raise_refusals_as", kloss::python::raise_refusals_as);
  module.def("producer_serves", kloss::python::producer_serves);
  module.def("capture_of", [](std::uintptr_t stream) {
    return kloss::detail::capture_of(kloss::python::pointer(stream));
  });
  module.def("offer_sgemm", [](std::uintptr_t function) {
    kloss::detail::offer_sgemm(kloss::python::pointer(function));
  });
  module.def("secondary_context", kloss::detail::secondary_context);
  module.def("make_stream",
             [] { return reinterpret_cast<std::uintptr_t>(kloss::detail::make_stream()); });
  module.def("raise_errors", [] { kloss::python::ErrorReports::all().throw_errors(); });
  kloss::python::export_table(module);
  nb::class_<Deferral>(module, "Deferral")
      .def(nb::init<std::size_t>())
      .def_prop_ro("is_deferred",
                   [](const Deferral& of) { return of.weight.workspace != nullptr; });
  nb::class_<BoundContext>(module, "Context")
      .def(nb::init<int, std::uintptr_t, std::optional<std::size_t>, int, nb::object>(),
           nb::arg("device"), nb::arg("stream"), nb::arg("budget").none(), nb::arg("threads"),
           nb::arg("ranks").none())
      .def("run", &BoundContext::run, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg().none())
      .def("finish_weight", &BoundContext::finish_weight)
      .def("description", &BoundContext::description)
      .def("start_blas", &BoundContext::start_blas)
      .def("share_error", &BoundContext::share_error)
      .def("rescale", &BoundContext::rescale, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("refuse_if_mixed", &BoundContext::refuse_if_mixed);
}
