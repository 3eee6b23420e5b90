#include "request.hpp"

#include <nanobind/stl/string.h>

#include "api/checks/checker.hpp"
#include "tensor.hpp"

namespace kloss::python {
namespace {

namespace nb = nanobind;
using namespace detail;

/// Calls `visit(field, value, place)` for each field. Places count from 0.
template <class Visit>
void walk_with_places(Request& request, Visit visit) {
  std::size_t place = 0;
  auto with_place = [&](const auto& field, auto& value, const auto&) {
    visit(field, value, place++);
  };
  FieldTable(request, with_place).walk();
}

nb::str key_of(const Name& name) {
  const std::string key = std::string(name.owner.key).append(name.member);
  return nb::steal<nb::str>(PyUnicode_InternFromString(key.c_str()));
}

/// Each field's place, by its key. An array and an option may have the same key.
struct Places {
  nb::dict arrays;
  nb::dict options;
  std::size_t count = 0;

  Places() {
    Request request{Verb::forward};
    walk_with_places(request, [&]<class Field>(const Field& field, const auto&, std::size_t place) {
      (std::is_same_v<Field, ArrayField> ? arrays : options)[key_of(field.name)] = place;
      ++count;
    });
  }
};

struct Given {
  nb::handle value;
  bool is_result = false;
};

/// A call gives few of the fields, so this looks up the call's keys, and not the table's.
std::vector<Given> by_place(const Arguments& arguments) {
  static const Places& places = *new Places;  // never freed, like the module
  std::vector<Given> given(places.count);
  const auto add = [&](const nb::dict& values, const nb::dict& known, bool are_results) {
    for (const auto [key, value] : values) {
      if (PyObject* const place = PyDict_GetItem(known.ptr(), key.ptr()))
        given[PyLong_AsSize_t(place)] = {value, are_results};
    }
  };
  add(arguments.results, places.arrays, true);
  add(arguments.tensors, places.arrays, false);
  add(arguments.options, places.options, false);
  return given;
}

template <class Value>
constexpr bool is_real = std::is_floating_point_v<Value>;
template <class Value>
constexpr bool is_real<std::optional<Value>> = is_real<Value>;

template <class Enum>
nb::tuple names_of() {
  nb::list names;
  for (int i = 0; name_of(static_cast<Enum>(i)) != nullptr; ++i)
    names.append(name_of(static_cast<Enum>(i)));
  return nb::tuple(names);
}

/// Python gives a dense teacher the student's transform by default, so that counts as stated.
/// Autograd has gradients only for outputs.
Request default_request(Verb verb) {
  Request request{verb};
  request.objective.teacher_transform.stated = true;
  request.saves_all_terms = false;
  return request;
}

nb::tuple describe(const ArrayField& field) {
  static constexpr std::pair<std::int64_t Sizes::*, const char*> axes[] = {
      {&Sizes::rows, "rows"},         {&Sizes::teacher_rows, "rows"},
      {&Sizes::width, "width"},       {&Sizes::teacher_width, "teacher_width"},
      {&Sizes::features, "features"}, {&Sizes::teacher_features, "teacher_features"},
      {&Sizes::classes, "classes"},   {&Sizes::ids, "ids"},
      {&Sizes::top, "top"},           {&Sizes::among, "among"},
      {&Sizes::kept_rows, "rows"}};
  nb::list types;
  nb::list shape;
  for (auto type = Type{}; name_of(type) != nullptr; type = Type{static_cast<int>(type) + 1}) {
    if (field.types.has(type)) types.append(name_of(type));
  }
  for (const Extent& extent : field.shape.extent) {
    for (const auto& [axis, name] : axes) {
      if (axis == extent.axis) shape.append(nb::make_tuple(name, extent.plus, extent.multiple));
    }
  }
  return nb::make_tuple(types, shape, field.spacing == Spacing::packed);
}

}  // namespace

std::optional<Request> request_of(Verb verb, Memory memory, const Arguments& arguments) {
  const Checker checker(name_of(verb), memory);
  const bool checks = !arguments.device.is_none();
  std::size_t taken = 0;
  const std::vector<Given> given = by_place(arguments);
  auto visit = Overloaded{
      [&](const ArrayField& field, auto& array, std::size_t place) {
        const auto [tensor, is_result] = given[place];
        if (!tensor) return;
        if (checks && !(is_result ? is_contiguous(tensor)
                                  : is_readable(tensor, arguments.device, field.types.bits)))
          return;
        array = array_of(tensor, field.shape.rank, memory);
        ++taken;
      },
      [&]<class Value>(const OptionField& field, Value& value, std::size_t place) {
        if (!given[place].value) return;
        std::conditional_t<is_real<Value>, double, std::int64_t> number = 0;
        if (!nb::try_cast(given[place].value, number))
          checker.refuse(field.name, " does not fit in 64 bits");
        if (is_real<Value>) checker.expect_within_limits(field, static_cast<double>(number));
        value = static_cast<Value>(number);
      }};
  Request request = default_request(verb);
  walk_with_places(request, visit);
  if (checks && taken != arguments.tensors.size() + arguments.results.size()) return std::nullopt;
  return request;
}

TokenFunction token_function(nb::handle function, Memory memory) {
  return [function, memory](const RowRange& rows) {
    const nb::gil_scoped_acquire python;
    const auto given = nb::cast<nb::dict>(function(rows.first, rows.second));
    TokenLosses results;
    const auto take = [&](const char* key, Input& array) {
      if (given.contains(key)) array = array_of(given[key], 1, memory);
    };
    take("loss", results.loss);
    for_each_term(take, term_names, results.gradient);
    return results;
  };
}

void export_table(nb::module_& module) {
  nb::list terms;
  nb::list reals;
  nb::dict keys;
  nb::dict defaults;
  nb::dict arrays;
  for_each_term([&](const char* name) { terms.append(name); }, term_names);
  Request request = default_request(Verb::forward);
  request.objective.reduction = Reduction::none;
  walk_with_places(request, [&]<class Field, class Value>(const Field& field, const Value& value,
                                                          std::size_t /*place*/) {
    const nb::str key = key_of(field.name);
    // An array and its `accumulate` option have the same name in C++, and the array comes first.
    const nb::str path(std::string(field.name.owner.path).append(field.name.member).c_str());
    if (!keys.contains(path)) keys[path] = key;
    if constexpr (std::is_same_v<Field, ArrayField>) {
      arrays[key] = describe(field);
    } else {
      if (is_real<Value>) reals.append(key);
      if (const auto number = number_of(value)) defaults[key] = *number;
    }
  });
  nb::del(defaults["reduction"]);
  module.attr("TERMS") = nb::tuple(terms);
  module.attr("KEYS") = keys;
  module.attr("REAL_OPTIONS") = nb::tuple(reals);
  module.attr("DEFAULTS") = defaults;
  module.attr("ARRAYS") = arrays;
  module.attr("VERBS") = names_of<Verb>();
  module.attr("TYPES") = names_of<Type>();
  module.attr("DIVERGENCES") = names_of<Divergence>();
  module.attr("TAILS") = names_of<Tail>();
  module.attr("REDUCTIONS") = names_of<Reduction>();
}

}  // namespace kloss::python
