#include "text.hpp"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <iterator>
#include <optional>
#include <set>
#include <stdexcept>
#include <string_view>
#include <unordered_map>

namespace demo {
namespace {

using namespace std::string_view_literals;

char32_t byte_at(std::string_view bytes, std::size_t index) {
  return static_cast<unsigned char>(bytes[index]);
}

std::optional<std::u32string> decode_utf8(std::string_view bytes) {
  std::u32string text;
  for (std::size_t i = 0; i < bytes.size();) {
    char32_t code = byte_at(bytes, i++);
    if ((code >= 0x80 && code < 0xc2) || code > 0xf4) return std::nullopt;
    int more = code < 0x80 ? 0 : code < 0xe0 ? 1 : code < 0xf0 ? 2 : 3;
    if (more > 0) code &= 0x3f >> more;
    for (; more > 0 && i < bytes.size(); --more) {
      if ((byte_at(bytes, i) & 0xc0) != 0x80) return std::nullopt;
      code = (code << 6) | (byte_at(bytes, i++) & 0x3f);
    }
    text += code;
  }
  return text;
}

/// UTF-16 or UTF-32.
std::u32string decode_wide(std::string_view bytes, std::size_t width, bool big_endian) {
  std::u32string text;
  for (std::size_t i = 0; i + width <= bytes.size(); i += width) {
    char32_t code = 0;
    for (std::size_t k = 0; k < width; ++k) {
      code = (code << 8) | byte_at(bytes, i + (big_endian ? k : width - 1 - k));
    }
    if ((code >> 10) == 0x37 && !text.empty() && (text.back() >> 10) == 0x36) {
      text.back() = 0x10000 + ((text.back() & 0x3ff) << 10) + (code & 0x3ff);
    } else {
      text += code;
    }
  }
  return text;
}

std::u32string decode(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe\0\0"sv)) return decode_wide(bytes, 4, false);
  if (bytes.starts_with("\0\0\xfe\xff"sv)) return decode_wide(bytes, 4, true);
  if (bytes.starts_with("\xff\xfe")) return decode_wide(bytes, 2, false);
  if (bytes.starts_with("\xfe\xff")) return decode_wide(bytes, 2, true);
  // Any one-byte code page still has its words between the same spaces.
  const std::optional<std::u32string> text = decode_utf8(bytes);
  return text ? *text : decode_wide(bytes, 1, false);
}

std::u32string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw std::runtime_error(path.string() +
                             (exists(path) ? " cannot be read" : " does not exist"));
  }
  std::u32string text = decode(std::string(std::istreambuf_iterator<char>(file), {}));
  if (text.find(U'\0') != std::u32string::npos) {
    throw std::runtime_error(path.string() +
                             " holds NUL bytes, so it is not plain text; save it as UTF-8");
  }
  return text;
}

bool within(char32_t code, char32_t first, char32_t last) { return code >= first && code <= last; }

/// With the byte-order mark.
bool is_space(char32_t code) {
  return code <= ' ' || code == 0x85 || code == 0xa0 || within(code, 0x2000, 0x200b) ||
         within(code, 0x2028, 0x202f) || code == 0x3000 || code == 0xfeff;
}

/// Punctuation, and the scripts that put no space between words: Thai, Lao, Tibetan, Burmese,
/// Khmer, Chinese and Japanese.
bool stands_alone(char32_t code) {
  if (code < 0x80) return std::isalnum(static_cast<int>(code)) == 0;
  return within(code, 0xe00, 0x109f) || within(code, 0x1780, 0x17ff) ||
         within(code, 0x2010, 0x205e) || within(code, 0x2e80, 0x9fff) ||
         within(code, 0xff00, 0xffef) || code >= 0x1f000;
}

void split_words(const std::u32string& text, std::vector<std::u32string>& words) {
  bool in_word = false;
  for (const char32_t code : text) {
    const bool letter = !is_space(code) && !stands_alone(code);
    if (!is_space(code)) {
      if (!letter || !in_word) words.emplace_back();
      words.back() += within(code, 'A', 'Z') ? code + ('a' - 'A') : code;
    }
    in_word = letter;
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
  std::vector<std::u32string> words;
  for (const auto& file : files_at(path)) split_words(read_file(file), words);
  if (words.empty()) throw std::runtime_error(path.string() + " is empty: it holds no words");

  std::unordered_map<std::u32string, int> counts;
  std::vector<std::u32string> distinct;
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
  std::unordered_map<std::u32string, int> numbers;
  for (int i = 0; i < std::ssize(distinct); ++i) numbers[distinct[i]] = std::min(i, most_words - 1);
  for (const auto& word : words) text.words.push_back(numbers[word]);
  return text;
}

}  // namespace demo
