// A small next-word model: the two words before it are embedded and added, and a head maps that
// hidden state to the vocabulary.
#pragma once

#include <Kokkos_Core.hpp>
#include <cmath>
#include <kloss/kloss.hpp>
#include <random>

#include "text.hpp"

namespace demo {

using Matrix = Kokkos::View<float**, Kokkos::LayoutRight>;
using Words = Kokkos::View<std::int32_t*>;

inline constexpr int batch_size = 256;

/// Random places in the text: the word there, and the two before it.
class Batch {
 public:
  Words labels{"labels", batch_size};
  Words last{"last", batch_size};
  Words second_last{"second_last", batch_size};

  void draw(const Text& text) {
    std::vector<std::size_t> starts(batch_size);
    for (auto& start : starts) start = random_() % (text.words.size() - 2);
    int offset = 0;
    for (const Words& words : {second_last, last, labels}) {
      const auto host = Kokkos::create_mirror_view(words);
      for (int i = 0; i < batch_size; ++i) host(i) = text.words[starts[i] + offset];
      Kokkos::deep_copy(words, host);
      ++offset;
    }
  }

 private:
  std::mt19937_64 random_{1};
};

/// The starting value of an element, which does not depend on the rank that holds it.
inline float initial_value(std::int64_t index, unsigned seed) {
  const std::uint64_t bits = (index + seed * 1000003) * 0x9e3779b97f4a7c15;
  return static_cast<float>((bits ^ (bits >> 31)) * 0xbf58476d1ce4e5b9 % 2001) * 2e-4F - 0.2F;
}

/// Rows of a matrix, from `first_row`, that learn by Adagrad.
struct Parameter {
  Matrix value;
  Matrix gradient;
  Matrix squares;

  Parameter(std::int64_t first_row, std::int64_t rows, int columns, unsigned seed)
      : value("value", rows, columns),
        gradient("gradient", rows, columns),
        squares("squares", rows, columns) {
    const auto host = Kokkos::create_mirror_view(value);
    for (std::int64_t i = 0; i < rows * columns; ++i) {
      host.data()[i] = initial_value(first_row * columns + i, seed);
    }
    Kokkos::deep_copy(value, host);
  }

  /// Leaves the gradient at 0.
  void step() const {
    float* const values = value.data();
    float* const gradients = gradient.data();
    float* const sums = squares.data();
    Kokkos::parallel_for(
        "demo::adagrad", value.size(), KOKKOS_LAMBDA(std::size_t i) {
          sums[i] += gradients[i] * gradients[i];
          values[i] -= 0.15F * gradients[i] / sqrtf(sums[i] + 1e-8F);
          gradients[i] = 0;
        });
  }
};

struct Model {
  int vocab_size;
  Parameter embedding;  ///< one table for each of the two words
  Parameter head;
  Matrix hidden;
  Matrix hidden_gradient;

  /// The head holds only the words of `share`.
  Model(int words, int width, const kloss::Shard& share)
      : vocab_size(words),
        embedding(0, 2 * words, width, 1),
        head(share.start, share.width, width, 2),
        hidden("hidden", batch_size, width),
        hidden_gradient("hidden_gradient", batch_size, width) {}

  kloss::Linear logits() const { return {hidden, head.value}; }
  kloss::LinearGradient gradient() const { return {hidden_gradient, head.gradient}; }

  void embed(const Batch& batch) const {
    const auto table = embedding.value;
    const auto state = hidden;
    const Words last = batch.last;
    const Words second_last = batch.second_last;
    const int second_table = vocab_size;
    Kokkos::parallel_for(
        "demo::embed", batch_size, KOKKOS_LAMBDA(int row) {
          for (std::size_t k = 0; k < state.extent(1); ++k) {
            state(row, k) = table(last(row), k) + table(second_table + second_last(row), k);
          }
        });
  }

  void learn(const Batch& batch) const {
    const auto table = embedding.gradient;
    const auto state = hidden_gradient;
    const Words last = batch.last;
    const Words second_last = batch.second_last;
    const int second_table = vocab_size;
    // One thread for each column, because a word may come up twice in a batch.
    Kokkos::parallel_for(
        "demo::embedding_gradient", state.extent(1), KOKKOS_LAMBDA(int k) {
          for (int row = 0; row < batch_size; ++row) {
            table(last(row), k) += state(row, k);
            table(second_table + second_last(row), k) += state(row, k);
          }
        });
    embedding.step();
    head.step();
  }
};

}  // namespace demo
