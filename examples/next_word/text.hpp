// From a text file to word numbers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace demo {

struct Text {
  std::string source;
  std::vector<std::int32_t> words;  ///< the commonest word is 0; rare words share the last number
  int vocab_size = 0;
};

/// Reads a file, or every file of a directory. Throws std::runtime_error if it holds no usable
/// text.
Text read_text(const std::filesystem::path& path, int most_words);

}  // namespace demo
