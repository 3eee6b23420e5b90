// From Python's description of one call to a request.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "api/request.hpp"

namespace kloss::python {

/// Python's arguments of one call, by the keys of the table of fields. A field that they lack keeps
/// its default.
struct Arguments {
  nanobind::dict tensors;
  nanobind::dict results;  ///< allocated for this call, so they need no checks
  nanobind::dict options;
  /// The call's torch.device, or None if Python has already converted each tensor.
  nanobind::handle device;
};

/// Returns nothing if `device` is given, and a tensor is not readable on it as it is.
std::optional<detail::Request> request_of(detail::Verb verb, Memory memory,
                                          const Arguments& arguments);

/// `function(first, end)` returns a dictionary of contiguous float32 tensors, which it keeps alive:
/// each row's "loss", and its gradient by any of the terms.
TokenFunction token_function(nanobind::handle function, Memory memory);

/// Exports the table of fields as data; kloss/_core.pyi describes that.
void export_table(nanobind::module_& module);

}  // namespace kloss::python
