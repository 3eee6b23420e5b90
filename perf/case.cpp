#include "case.hpp"

#include <charconv>
#include <map>
#include <sstream>
#include <stdexcept>

namespace kloss::perf {
namespace {

const std::map<std::string, Objective>& objectives() {
  static const std::map<std::string, Objective> all{
      {"ce", {}},
      {"ce_z_smooth", {.label_smoothing = 0.1F, .z_weight = 1e-4F}},
      {"ce_softcap", {.transform = {.softcap = 30.0F}}},
      {"ce_entropy", {.entropy_weight = -0.01F}},
      {"ce_z_kl", {.z_weight = 1e-4F, .divergence = Divergence::forward_kl}},
      {"ce_kl_t2",
       {.divergence = Divergence::forward_kl,
        .divergence_temperature = 2,
        .teacher_transform = {.temperature = 2}}},
      {"soft_ce", {.divergence = Divergence::cross_entropy}},
      {"forward_kl", {.divergence = Divergence::forward_kl}},
      {"reverse_kl", {.divergence = Divergence::reverse_kl}},
      {"jsd", {.divergence = Divergence::jsd}},
  };
  return all;
}

const std::map<std::string, Type> types{
    {"f32", Type::float32}, {"bf16", Type::bfloat16}, {"f16", Type::float16}};

const std::string& choice(const std::string& key, const std::string& text, bool known) {
  if (!known) throw std::invalid_argument("--" + key + " has no value '" + text + "'");
  return text;
}

/// `settings` is "key=value key=value ...".
Case with(Case base, const std::string& settings) {
  std::istringstream words(settings);
  for (std::string word; words >> word;) {
    base.set(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
  }
  return base;
}

}  // namespace

std::int64_t count(const std::string& key, const std::string& text) {
  std::int64_t value = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < 1) {
    throw std::invalid_argument("--" + key + " is '" + text + "'; it must be a positive integer");
  }
  return value;
}

const char* const Case::help =
    "  --loss=      ce, ce_z_smooth (with log-sum-exp out), ce_softcap, ce_entropy, soft_ce,\n"
    "               forward_kl, reverse_kl, jsd, ce_z_kl, ce_kl_t2 (teacher at temperature 2)\n"
    "  --rows=      tokens\n"
    "  --vocab=     columns\n"
    "  --type=      f32, bf16, f16\n"
    "  --verb=      fused (in place), fused_out (into another buffer), forward, split (forward,\n"
    "               then backward)\n"
    "  --schedule=  auto, portable\n";

void Case::set(const std::string& key, const std::string& value) {
  if (key == "loss") {
    loss = choice(key, value, objectives().contains(value));
  } else if (key == "rows") {
    rows = count(key, value);
  } else if (key == "vocab") {
    vocab = count(key, value);
  } else if (key == "type") {
    type = choice(key, value, types.contains(value));
  } else if (key == "verb") {
    verb =
        choice(key, value,
               value == "fused" || value == "fused_out" || value == "forward" || value == "split");
  } else if (key == "schedule") {
    schedule = choice(key, value, value == "auto" || value == "portable");
  } else {
    throw std::invalid_argument("there is no flag --" + key);
  }
}

std::string Case::name() const {
  std::string text = loss + "/" + verb + "/" + type + "/" + std::to_string(rows) + "x";
  text += std::to_string(vocab);
  if (schedule != "auto") text += "/" + schedule;
  return text;
}

Objective Case::objective() const { return objectives().at(loss); }
Type Case::element() const { return types.at(type); }
bool Case::has_labels() const { return loss.starts_with("ce"); }

Case default_case(Memory memory) {
  return with({}, memory == Memory::host ? "rows=512 vocab=128256 type=f32"
                                         : "rows=8192 vocab=128256 type=bf16");
}

std::vector<Case> standard_cases(Memory memory) {
  std::vector<std::string> list;
  if (memory == Memory::host) {
    list = {"",
            "type=bf16",
            "type=f16",
            "verb=fused_out",
            "verb=forward",
            "loss=ce_z_smooth",
            "loss=ce_softcap",
            "loss=forward_kl",
            "loss=reverse_kl",
            "loss=jsd",
            "loss=forward_kl type=bf16",
            "loss=jsd type=bf16",
            "rows=65536 vocab=1024"};
  } else {
    list = {"vocab=32000",
            "vocab=50257",
            "",
            "vocab=262144",
            "loss=ce_z_smooth",
            "loss=ce_softcap",
            "verb=forward",
            "loss=forward_kl",
            "loss=reverse_kl",
            "loss=ce_z_kl",
            "loss=ce_kl_t2",
            "loss=jsd",
            "verb=fused_out",
            "verb=split",
            "schedule=portable",
            "type=f16",
            "type=f32",
            "rows=128",
            "vocab=1024",
            "rows=131072 vocab=1024"};
  }
  std::vector<Case> cases;
  cases.reserve(list.size());
  for (const std::string& settings : list) cases.push_back(with(default_case(memory), settings));
  return cases;
}

}  // namespace kloss::perf
