#include "tensor.hpp"

#include <vector>

#include "simd/storage.hpp"

namespace kloss::python {
namespace {

namespace nb = nanobind;

/// Never freed, like the module.
struct Names {
  static nb::handle of(const char* name) { return PyUnicode_InternFromString(name); }

  nb::handle data_ptr = of("data_ptr");
  nb::handle device = of("device");
  nb::handle dtype = of("dtype");
  nb::handle is_contiguous = of("is_contiguous");
  nb::handle is_neg = of("is_neg");
  nb::handle nbytes = of("nbytes");
  nb::handle shape = of("shape");
  nb::handle storage_offset = of("storage_offset");
  nb::handle stride = of("stride");
  nb::handle untyped_storage = of("untyped_storage");
};

const Names& names() {
  static const Names all;
  return all;
}

/// Not an enumerator if the library has no such type.
Type type_of(nb::handle tensor) {
  static std::vector<nb::handle> dtypes;
  while (const char* const name = detail::name_of(static_cast<Type>(dtypes.size())))
    dtypes.push_back(nb::getattr(nb::module_::import_("torch"), name).release());
  const nb::object dtype = tensor.attr(names().dtype);
  std::size_t number = 0;
  while (number < dtypes.size() && !dtypes[number].is(dtype)) ++number;
  return static_cast<Type>(number);
}

std::int64_t integer(nb::handle value) { return nb::cast<std::int64_t>(value); }

}  // namespace

bool is_contiguous(nb::handle tensor) { return tensor.attr(names().is_contiguous)().is(Py_True); }

Output array_of(nb::handle tensor, int rank, Memory memory) {
  Output array{PyLong_AsVoidPtr(tensor.attr(names().data_ptr)().ptr()),
               type_of(tensor),
               memory,
               rank,
               {1, 1},
               {1, 1}};
  const auto shape = nb::borrow<nb::tuple>(tensor.attr(names().shape));
  const auto dimensions = static_cast<int>(shape.size());
  // A wrong rank is passed on, so that the library refuses it by name.
  if (rank == 0 || (rank == 2 && dimensions == 0)) array.rank = dimensions;
  const int leading = dimensions - (array.rank == 2 ? 1 : 0);
  for (int axis = 0; axis < leading; ++axis) array.extent[0] *= integer(shape[axis]);
  if (array.rank == 2) array.stride[0] = array.extent[1] = integer(shape[leading]);
  if (leading == 1 && !is_contiguous(tensor)) {
    const auto strides = nb::borrow<nb::tuple>(tensor.attr(names().stride)());
    for (int axis = 0; axis < dimensions; ++axis) array.stride.at(axis) = integer(strides[axis]);
  }
  return array;
}

bool is_readable(nb::handle tensor, nb::handle device, unsigned types) try {
  const Type type = type_of(tensor);
  if ((types >> static_cast<int>(type) & 1) == 0 || !is_contiguous(tensor) ||
      tensor.attr(names().is_neg)().is(Py_True) || !device.equal(tensor.attr(names().device))) {
    return false;
  }
  const std::int64_t size = detail::size_of(type);
  const std::int64_t address = integer(tensor.attr(names().data_ptr)());
  const std::int64_t end =
      integer(tensor.attr(names().storage_offset)()) * size + integer(tensor.attr(names().nbytes));
  return address != 0 && address % size == 0 &&
         end <= integer(tensor.attr(names().untyped_storage)().attr(names().nbytes)());
} catch (const nb::python_error&) {
  // The tensor has no memory of its own.
  return false;
}

}  // namespace kloss::python
