// An epilogue GEMM in plain loops, so that the host can test everything around the GPU's.
#pragma once

#include "linear/epilogue/tile_terms.hpp"

namespace kloss::test {

class PlainEpilogue final : public detail::EpilogueGemm {
 public:
  const char* name() const override { return "plain loops"; }

  void run(const detail::EpilogueProduct& product) const override {
    if (product.state != nullptr && !product.state->out_of_range) return;
    for (int row = 0; row < product.block.rows; ++row) {
      for (int tile = 0; tile * detail::epilogue_tile_columns < product.block.columns; ++tile)
        run(product, row, tile);
    }
  }

 private:
  using Lanes = detail::Pack<float, 8>;
  static constexpr int count = detail::epilogue_tile_columns / Lanes::width;

  static float logit(const detail::EpilogueProduct& product, int row, int column) {
    if (column >= product.block.columns) return -detail::infinity;
    const detail::LayerBlock& layer = product.layer;
    float sum = 0;
    for (int k = 0; k < layer.features; ++k)
      sum += element(layer.hidden, row, k) * element(layer.weight, column, k);
    if (layer.bias.data != nullptr) sum += element(layer.bias, 0, column);
    return product.round_logits ? static_cast<float>(bfloat16(sum)) : sum;
  }

  static void run(const detail::EpilogueProduct& product, int row, int tile) {
    const detail::Block& block = product.block;
    const int first = tile * detail::epilogue_tile_columns;
    detail::Chunk<Lanes> chunks[count];
    for (int i = 0; i < count; ++i) {
      const int column = first + i * Lanes::width;
      chunks[i] = {Lanes::of([&](int lane) { return logit(product, row, column + lane); }), 0,
                   block.first_column + column, 0, block.columns - column};
    }
    const int columns = std::min(count * Lanes::width, block.columns - first);
    const auto value = [&](int j) {
      return chunks[j / Lanes::width].student.part[j % Lanes::width];
    };
    const int label = block.tasks[row].label.column;
    if (product.pass.kind == detail::Pass::gradient) {
      tile_gradient(product, block, row, tile, label, true, chunks);
    } else {
      const float reference = product.references != nullptr ? product.references[row] : 0;
      for (int j = 0; j < columns; ++j) product.logits.row(row).set_float(first + j, value(j));
      tile_statistics<false, true>(
          product, block, row, tile, label, reference, detail::TileEntry::find(block, row, tile),
          true, chunks, [](int /*column*/) { return true; }, [](auto, auto&) {});
    }
    for (int j = 0; product.stores() && j < columns; ++j)
      *reinterpret_cast<bfloat16*>(block.gradient.at(row, first + j)) = bfloat16(value(j));
  }
};

}  // namespace kloss::test
