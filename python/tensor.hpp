// A PyTorch tensor as an array. It is read through its Python methods, so nothing of PyTorch is
// linked.
#pragma once

#include <nanobind/nanobind.h>

#include "kloss/array.hpp"

namespace kloss::python {

/// Views the tensor as an array of `rank`, in which its leading dimensions count as one. If it has
/// several of those, it must be contiguous. Its type must be one of the library's.
Output array_of(nanobind::handle tensor, int rank, Memory memory);

/// Whether the tensor needs no conversion: it is of one of `types`, contiguous, on
/// `device`, aligned, not lazily negated, and with all of its memory.
bool is_readable(nanobind::handle tensor, nanobind::handle device, unsigned types);

bool is_contiguous(nanobind::handle tensor);

}  // namespace kloss::python
