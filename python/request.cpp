#include "request.hpp"

#include <nanobind/stl/string.h>

#include "api/checks/checker.hpp"
#include "tensor.hpp"

namespace kloss::python {
namespace {

namespace nb = nanobind;
using namespace detail;

std::string key_of(const Name& name) { return std::string(name.owner.key).append(name.member); }

/// Calls `visit(field, value, key)` for each field, with Python strings that are interned once.
template <class Visit>
void walk_with_keys(Request& request, Visit visit) {
  static std::vector<nb::handle> keys;
  std::size_t index = 0;
  auto with_key = [&](const auto& field, auto& value, const auto&) {
    if (index == keys.size())
      keys.emplace_back(PyUnicode_InternFromString(key_of(field.name).c_str()));
    visit(field, value, keys[index++]);
  };
  FieldTable(request, with_key).walk();
}

nb::handle find(const nb::dict& given, nb::handle key) {
  return PyDict_GetItem(given.ptr(), key.ptr());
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
  auto visit =
      Overloaded{[&](const ArrayField& field, auto& array, nb::handle key) {
                   nb::handle tensor = find(arguments.tensors, key);
                   if (tensor) {
                     if (checks && !is_readable(tensor, arguments.device, field.types.bits)) return;
                   } else {
                     tensor = find(arguments.results, key);
                     if (!tensor || (checks && !is_contiguous(tensor))) return;
                   }
                   array = array_of(tensor, field.shape.rank, memory);
                   ++taken;
                 },
                 [&]<class Value>(const OptionField& field, Value& value, nb::handle key) {
                   const nb::handle given = find(arguments.options, key);
                   if (!given) return;
                   std::conditional_t<is_real<Value>, double, std::int64_t> number = 0;
                   if (!nb::try_cast(given, number))
                     checker.refuse(field.name, " does not fit in 64 bits");
                   if (is_real<Value>)
                     checker.expect_within_limits(field, static_cast<double>(number));
                   value = static_cast<Value>(number);
                 }};
  Request request = default_request(verb);
  walk_with_keys(request, visit);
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
  walk_with_keys(request, [&]<class Field, class Value>(const Field& field, const Value& value,
                                                        nb::handle key) {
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
