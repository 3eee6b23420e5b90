#include "api/linear_check.hpp"

#include <algorithm>

namespace kloss::detail {
namespace {

/// A BLAS wants a pitch of at least a row's length, even if there is one row.
Matrix operand(Checker& checker, const Argument& argument, Types types) {
  Matrix matrix = checker.matrix(argument, types);
  const auto [rows, columns] = argument.array.extent;
  if (rows > 1 && matrix.pitch < columns) {
    checker.refuse(argument.name, " has a row stride of ", matrix.pitch, "; it must be at least ",
                   columns);
  }
  if (rows < 2) matrix.pitch = columns;
  return matrix;
}

/// Calls `use` with the types that a bias or a gradient of `type` may have.
template <class Use>
auto with_types_for(Type type, Use use) {
  return type == Type::float32 ? use(float_type) : use(Types{type, Type::float32});
}

/// A vector with one element for each row of the weight, as any number of equal rows.
Matrix like_bias(Checker& checker, const Argument& argument, const Input& weight) {
  const Vector vector = with_types_for(weight.type, [&](Types types) {
    return checker.adjacent_vector(argument, types,
                                   {weight.extent[0], "one for each row of the weight"});
  });
  return {vector.data, 0, vector.type};
}

std::optional<Sink> sink(Checker& checker, const std::string& name, const Destination& destination,
                         const Input& input) {
  if (!destination.array) return std::nullopt;
  const Argument argument("gradient." + name, destination.array);
  const Matrix matrix =
      with_types_for(input.type, [&](Types types) { return operand(checker, argument, types); });
  const std::string source = "as logits." + name + " does";
  for (const int axis : {0, 1})
    checker.expect_extent(argument, axis, {input.extent.at(axis), source});
  return Sink{matrix, destination.accumulate};
}

}  // namespace

LinearSource check_linear(Checker& checker, const std::string& name, const Linear& linear) {
  const Argument hidden(name + ".hidden", linear.hidden);
  const Argument weight(name + ".weight", linear.weight);
  LinearSource source{.hidden = operand(checker, hidden, logit_types)};
  const Type type = source.hidden.type;
  source.weight = operand(checker, weight, {type});
  source.features = linear.hidden.extent[1];
  if (source.features < 1 || source.features > most_columns) {
    checker.refuse(hidden.name, " has ", source.features, " columns; it must have from 1 to ",
                   most_columns);
  }
  checker.expect_extent(weight, 1,
                        {source.features, "as the hidden states do: it is [vocabulary, hidden]"});
  source.logit_type = linear.round_logits ? type : Type::float32;
  if (linear.bias) source.bias = like_bias(checker, {name + ".bias", linear.bias}, linear.weight);
  return source;
}

void check_linear_gradient(Checker& checker, const Linear& linear, const LinearGradient& gradient,
                           LinearCall& call) {
  call.hidden_gradient = sink(checker, "hidden", gradient.hidden, linear.hidden);
  call.weight_gradient = sink(checker, "weight", gradient.weight, linear.weight);
  call.partial_hidden = gradient.partial_hidden;
  if (!gradient.bias.array) return;
  if (!linear.bias) checker.refuse("gradient.bias needs logits.bias");
  call.bias_gradient = {like_bias(checker, {"gradient.bias", gradient.bias.array}, linear.weight),
                        gradient.bias.accumulate};
}

}  // namespace kloss::detail
