#include "text.hpp"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <unordered_map>

namespace demo {
namespace {

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw std::runtime_error(path.string() +
                             (exists(path) ? " cannot be read" : " does not exist"));
  }
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  if (bytes.find('\0') != std::string::npos) {
    throw std::runtime_error(path.string() +
                             " holds NUL bytes, so it is not plain text; save it as UTF-8");
  }
  const std::string byte_order_mark = "\xef\xbb\xbf";
  return bytes.substr(bytes.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
}

/// Words end at ASCII spaces and punctuation, and each mark is a word. Other bytes are letters.
void split_words(const std::string& text, std::vector<std::string>& words) {
  bool in_word = false;
  for (const unsigned char byte : text) {
    const bool is_space = byte <= ' ';
    const bool is_letter = !is_space && std::ispunct(byte) == 0;
    if (!is_space) {
      if (!is_letter || !in_word) words.emplace_back();
      words.back() += static_cast<char>(std::tolower(byte));
    }
    in_word = is_letter;
  }
}

std::set<std::filesystem::path> files_at(const std::filesystem::path& path) {
  if (!is_directory(path)) return {path};
  std::set<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    if (entry.is_regular_file()) files.insert(canonical(entry.path()));
  }
  return files;
}

}  // namespace

Text read_text(const std::filesystem::path& path, int most_words) {
  std::vector<std::string> words;
  for (const auto& file : files_at(path)) split_words(read_file(file), words);
  if (words.empty()) throw std::runtime_error(path.string() + " is empty: it holds no words");

  std::unordered_map<std::string, int> counts;
  std::vector<std::string> distinct;
  for (const auto& word : words) {
    if (counts[word]++ == 0) distinct.push_back(word);
  }
  if (distinct.size() < 3) {
    throw std::runtime_error(path.string() +
                             " has fewer than 3 different words: too few to learn from");
  }
  std::stable_sort(distinct.begin(), distinct.end(),
                   [&](const auto& a, const auto& b) { return counts[a] > counts[b]; });

  Text text{path.string(), {}, std::min(most_words, static_cast<int>(distinct.size()))};
  std::unordered_map<std::string, int> numbers;
  for (int i = 0; i < std::ssize(distinct); ++i) numbers[distinct[i]] = std::min(i, most_words - 1);
  for (const auto& word : words) text.words.push_back(numbers[word]);
  return text;
}

}  // namespace demo
