// A PyTorch tensor as an array. It is read through its Python methods, so nothing of PyTorch is
// linked.
#pragma once

#include <nanobind/nanobind.h>

#include "kloss/array.hpp"

namespace kloss::python {

/// The array of `rank`, for which the tensor's leading dimensions count as one. Its type is one of
/// the library's. If it has more than two dimensions, or more than `rank`, it is contiguous.
Output array_of(nanobind::handle tensor, int rank, Memory memory);

/// Whether `array_of` can take the tensor, and the library can read it, as it is: contiguous, on
/// `device`, aligned, not lazily negated, and with all of its memory. `types` is a set of bits.
bool is_usual(nanobind::handle tensor, nanobind::handle device, unsigned types);

bool is_contiguous(nanobind::handle tensor);

}  // namespace kloss::python
