// A linear layer's logits, and the gradients that flow back through it.
#pragma once

#include "kloss/reference.hpp"
#include "row.hpp"

namespace kloss::reference {

inline Matrix logits_of(const Linear& layer) {
  Matrix logits(layer.hidden.rows, layer.weight.rows);
  for (std::size_t row = 0; row < logits.rows; ++row) {
    for (std::size_t j = 0; j < logits.columns; ++j) {
      double sum = layer.bias.empty() ? 0 : layer.bias[j];
      for (std::size_t k = 0; k < layer.hidden.columns; ++k) {
        sum += layer.hidden(row, k) * layer.weight(j, k);
      }
      logits(row, j) = layer.round_logits ? round_to(layer.format, sum) : sum;
    }
  }
  return logits;
}

/// Adds the part of one `row` that has a gradient. `least_error` is what any element of the logits'
/// gradient may be off by, however small it is. If its terms may be `rounded_apart`, the
/// epsilon is of their summed magnitudes, and not of their sum. Only the columns that are `needed`
/// must enter the sums.
inline void add_layer_gradients(const Linear& layer, std::size_t row,
                                const std::vector<bool>& needed, double least_error,
                                bool rounded_apart, Result& result) {
  // The layer's operands take one epsilon. Each part of the weight's gradient but the last is
  // rounded by half of one.
  const auto epsilon = [](Format format) {
    return format == Format::float32 ? 0 : unit_in_last_place(format, 1);
  };
  for (std::size_t j = 0; j < needed.size(); ++j) {
    Value gradient = result.gradient(row, j);
    const double size =
        rounded_apart ? gradient.tolerance / gradient_relative : std::abs(gradient.exact);
    gradient.tolerance += epsilon(layer.format) * size + least_error;
    Value for_weight = gradient;
    for_weight.tolerance += (layer.weight_gradient_parts - 1) *
                            epsilon(layer.weight_gradient_format) / 2 * std::abs(gradient.exact);
    result.bias_gradient[j] += gradient;
    const auto times = [&](double operand, const Value& factor) {
      if (std::isfinite(operand)) return operand * factor;
      if (!needed[j]) return Value{.may_be_nan = true};
      Value product = operand * factor;
      product.may_be_nan = std::abs(factor.exact) <= least_error;  // it may be rounded to 0
      return product;
    };
    for (std::size_t k = 0; k < layer.hidden.columns; ++k) {
      result.hidden_gradient(row, k) += times(layer.weight(j, k), gradient);
      result.weight_gradient(j, k) += times(layer.hidden(row, k), for_weight);
    }
  }
}

}  // namespace kloss::reference
