#include <cstring>

#include "api/c/c_request.hpp"
#include "api/engine.hpp"
#include "api/standalone.hpp"
#include "kloss/kloss.hpp"

#ifdef KLOSS_HAS_MPI
#include "kloss/mpi.hpp"
#endif
#ifdef KLOSS_HAS_NCCL
#include "kloss/nccl.hpp"
#endif

struct kloss_context {
  kloss::Memory memory;
  std::unique_ptr<kloss::Communicator> communicator;
  std::shared_ptr<kloss::Context> context;
  std::string description;
};

namespace {

using namespace kloss::detail;

static_assert(KLOSS_BOOL - KLOSS_FLOAT32 == static_cast<int>(kloss::Type::boolean));
static_assert(KLOSS_TVD == static_cast<int>(kloss::Divergence::tvd));
static_assert(KLOSS_MEAN == static_cast<int>(kloss::Reduction::mean));
static_assert(KLOSS_TAIL_RENORMALIZE == static_cast<int>(kloss::Tail::renormalize));
static_assert(KLOSS_TERM_COUNT == sizeof term_names / sizeof(char*));
static_assert(KLOSS_SAVED_WIDTH == kloss::saved_width);

/// An array, so that reporting a failed allocation needs no allocation.
thread_local char last_error[1024];

kloss_status fail(kloss_status status, const char* message) {
  std::strncpy(last_error, message, sizeof last_error - 1);
  return status;
}

template <class Action>
kloss_status guarded(Action action) noexcept {
  try {
    action();
    return KLOSS_SUCCESS;
  } catch (const std::invalid_argument& error) {
    return fail(KLOSS_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return fail(KLOSS_FAILURE, error.what());
  } catch (...) {
    return fail(KLOSS_FAILURE, "kloss: an unknown exception");
  }
}

/// Calls `action` with the C++ context.
template <class Action>
kloss_status guarded(const char* verb, kloss_context* context, Action action) noexcept {
  return guarded([&] {
    if (context == nullptr) refuse(verb, "the context is null");
    action(*context->context);
  });
}

kloss_status run(kloss_context* context, Verb verb, const kloss_source* logits,
                 const kloss_targets* targets, const kloss_objective* objective,
                 const kloss_outputs* outputs, const float* saved, const kloss_upstream* upstream,
                 const kloss_gradient* gradient) {
  const char* const name = name_of(verb);
  const auto translate = [&](Request& request) {
    CRequest c{.logits = complete(name, "logits", logits, KLOSS_SOURCE_INIT),
               .targets = complete(name, "targets", targets, KLOSS_TARGETS_INIT),
               .objective = complete(name, "objective", objective, KLOSS_OBJECTIVE_INIT),
               .outputs = complete(name, "outputs", outputs, KLOSS_OUTPUTS_INIT),
               .upstream = complete(name, "upstream", upstream, KLOSS_UPSTREAM_INIT),
               .gradient = complete(name, "gradient", gradient, KLOSS_GRADIENT_INIT)};
    c.teacher = complete(name, "targets.teacher", c.targets.teacher, KLOSS_SOURCE_INIT);
    if (saved != nullptr || (c.logits.rows == 0 && verb != Verb::forward_backward))
      c.saved = {const_cast<float*>(saved), KLOSS_FLOAT32};
    const Sizes sizes{c.logits.rows,
                      c.logits.width,
                      c.logits.features,
                      c.teacher.rows,
                      c.teacher.width,
                      c.teacher.features,
                      c.targets.class_count,
                      c.targets.id_count,
                      c.outputs.top_count,
                      c.targets.among_count,
                      c.logits.kept_rows != 0 ? c.logits.kept_rows : c.logits.rows};
    FromC visit{name, context->memory, sizes};
    FieldTable(request, visit, c).walk();
  };
  return guarded(name, context,
                 [&](kloss::Context& inner) { Engine::of(inner).run(verb, translate); });
}

std::unique_ptr<kloss::Communicator> communicator_of(const kloss_context_options& options) {
  const bool mpi = options.mpi_comm != nullptr;
  const bool nccl = options.nccl_comm != nullptr;
  if (mpi && nccl) refuse("Context", "options has both mpi_comm and nccl_comm");
#ifdef KLOSS_HAS_MPI
  if (mpi)
    return std::make_unique<kloss::MpiCommunicator>(
        *static_cast<const MPI_Comm*>(options.mpi_comm));
#endif
#ifdef KLOSS_HAS_NCCL
  if (nccl)
    return std::make_unique<kloss::NcclCommunicator>(static_cast<ncclComm_t>(options.nccl_comm));
#endif
  if (mpi || nccl) refuse("Context", "this library was built without ", mpi ? "MPI" : "NCCL");
  if (options.shard_start != 0 || options.shard_width != 0 || options.check_calls != 0) {
    refuse("Context", "a shard needs options.mpi_comm or options.nccl_comm");
  }
  return nullptr;
}

}  // namespace

int kloss_version() { return kloss::version(); }

const char* kloss_last_error() { return last_error; }

kloss_status kloss_context_create(const kloss_context_options* options, kloss_context** context) {
  return guarded([&] {
    if (context == nullptr) refuse("Context", "the place for the context is null");
    *context = nullptr;
    const kloss_context_options c =
        complete("Context", "options", options, KLOSS_CONTEXT_OPTIONS_INIT);
    if (c.memory != KLOSS_HOST && c.memory != KLOSS_DEVICE) {
      refuse("Context", "options.memory is ", c.memory, "; it must be KLOSS_HOST or KLOSS_DEVICE");
    }
    if (c.memory == KLOSS_HOST && c.stream != nullptr)
      refuse("Context", "options.stream needs KLOSS_DEVICE");
    auto made = std::make_unique<kloss_context>();
    made->memory = c.memory == KLOSS_HOST ? kloss::Memory::host : kloss::Memory::device;
    made->communicator = communicator_of(c);
    kloss::ContextOptions settings;
    if (c.portable_schedule != 0) settings.schedule = kloss::Schedule::portable;
    if (c.workspace_budget != 0) settings.workspace_budget = c.workspace_budget;
    if (made->communicator) {
      settings.shard = {made->communicator.get(), c.shard_start, c.shard_width, c.check_calls != 0};
    }
    made->context = make_standalone_context(made->memory, c.stream, settings);
    made->description = made->context->description();
    *context = made.release();
  });
}

void kloss_context_destroy(kloss_context* context) { delete context; }

kloss_status kloss_context_check(kloss_context* context) {
  return guarded("Context::check", context, [](kloss::Context& inner) { inner.check(); });
}

const char* kloss_context_description(const kloss_context* context) {
  return context == nullptr ? "" : context->description.c_str();
}

kloss_status kloss_workspace_bytes(kloss_context* context, kloss_status (*calls)(void*), void* data,
                                   size_t* bytes) {
  kloss_status of_calls = KLOSS_SUCCESS;
  const kloss_status status = guarded("workspace_bytes", context, [&](kloss::Context& inner) {
    if (calls == nullptr || bytes == nullptr) refuse("workspace_bytes", "calls or bytes is null");
    *bytes = inner.workspace_bytes([&] { of_calls = calls(data); });
  });
  return status != KLOSS_SUCCESS ? status : of_calls;
}

kloss_status kloss_use_workspace(kloss_context* context, void* memory, size_t bytes) {
  return guarded("use_workspace", context,
                 [&](kloss::Context& inner) { inner.use_workspace(memory, bytes); });
}

kloss_status kloss_forward_backward(kloss_context* context, const kloss_source* logits,
                                    const kloss_targets* targets, const kloss_objective* objective,
                                    const kloss_outputs* outputs, const kloss_gradient* gradient,
                                    const kloss_upstream* upstream) {
  return run(context, Verb::forward_backward, logits, targets, objective, outputs, nullptr,
             upstream, gradient);
}

kloss_status kloss_forward(kloss_context* context, const kloss_source* logits,
                           const kloss_targets* targets, const kloss_objective* objective,
                           const kloss_outputs* outputs, float* saved) {
  return run(context, Verb::forward, logits, targets, objective, outputs, saved, nullptr, nullptr);
}

kloss_status kloss_backward(kloss_context* context, const kloss_source* logits,
                            const kloss_targets* targets, const kloss_objective* objective,
                            const float* saved, const kloss_upstream* upstream,
                            const kloss_gradient* gradient) {
  return run(context, Verb::backward, logits, targets, objective, nullptr, saved, upstream,
             gradient);
}

kloss_status kloss_rescale(kloss_context* context, kloss_output gradient, int64_t rows,
                           int64_t columns, kloss_factor factor) {
  return guarded("rescale", context, [&](kloss::Context& inner) {
    const FromC convert{"rescale", context->memory, {.rows = rows, .width = columns}};
    kloss::Output values;
    kloss::Factor scalar;
    convert(ArrayField{{{}, "gradient"}, {}, {2, {{&Sizes::rows}, {&Sizes::width}}}}, values,
            gradient);
    convert(ArrayField{{{}, "factor"}}, scalar.array, factor.array);
    convert(OptionField{{{}, "factor"}}, scalar.number, factor);
    kloss::rescale(inner, values, scalar);
  });
}
