#include "case.hpp"

#include <algorithm>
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
      {"ce_z_softcap_bias", {.z_weight = 1e-4F, .transform = {.softcap = 30.0F}}},
      {"ce_smooth", {.label_smoothing = 0.1F}},
      {"ce_entropy", {.entropy_weight = -0.01F}},
      {"ce_z_kl", {.z_weight = 1e-4F, .divergence = Divergence::forward_kl}},
      {"ce_kl_t2", {.divergence = Divergence::forward_kl, .distillation_temperature = 2}},
      {"soft_ce", {.divergence = Divergence::cross_entropy}},
      {"forward_kl", {.divergence = Divergence::forward_kl}},
      {"reverse_kl", {.divergence = Divergence::reverse_kl}},
      {"jsd", {.divergence = Divergence::jsd}},
      {"tvd", {.divergence = Divergence::tvd}},
      {"ce_among", {}},
      {"score", {}},
      {"top_k", {}},
  };
  return all;
}

const std::map<std::string, Type> types{{"f32", Type::float32},
                                        {"tf32", Type::float32},
                                        {"bf16", Type::bfloat16},
                                        {"f16", Type::float16}};

const std::string& choice(const std::string& key, const std::string& text, bool known) {
  if (!known) throw std::invalid_argument("--" + key + " has no value '" + text + "'");
  return text;
}

const std::string& one_of(const std::string& key, const std::string& text,
                          std::initializer_list<std::string_view> known) {
  return choice(key, text, std::find(known.begin(), known.end(), text) != known.end());
}

struct Standard {
  const char* settings;  ///< "key=value key=value ..."
  double target = 0;
};

const std::vector<Standard> host_cases{
    {"", 1.5},
    {"type=bf16"},
    {"type=f16"},
    {"verb=forward"},
    {"loss=ce_z_smooth"},
    {"loss=ce_softcap", 2},
    {"loss=forward_kl", 1.7},
    {"loss=reverse_kl", 1.7},
    {"loss=jsd", 3},
    {"loss=tvd"},
    {"loss=forward_kl type=bf16"},
    {"loss=jsd type=bf16"},
    {"loss=forward_kl top=64"},
    {"loss=top_k top=64 verb=forward"},
    {"schedule=portable"},
    {"rows=65536 vocab=1024"},
    {"rows=1024 vocab=32000 hidden=1024", 1.15},
    {"rows=1024 vocab=32000 hidden=1024 type=bf16"},
};

const std::vector<Standard> device_cases{
    {"vocab=32000", 1.06},
    {"vocab=50257", 1.08},
    {"", 1.04},
    {"vocab=262144", 1.03},
    {"rows=512", 1.2},
    {"loss=ce_z_smooth", 1.12},
    {"loss=ce_softcap", 1.15},
    {"verb=forward", 1.15},
    {"vocab=16032 transport=self", 1.08},
    {"vocab=64128 transport=self", 1.1},
    {"loss=forward_kl", 1.1},
    {"loss=reverse_kl", 1.1},
    {"loss=ce_z_kl", 1.3},
    {"loss=jsd", 1.35},
    {"loss=tvd", 1.25},
    {"loss=ce_kl_t2", 1.3},
    {"loss=forward_kl top=8"},
    {"loss=forward_kl top=64", 1.15},
    {"loss=forward_kl top=1024"},
    {"loss=jsd top=64"},
    {"loss=top_k top=64 verb=forward"},
    {"verb=split"},
    {"schedule=portable"},
    {"type=f16"},
    {"type=f32"},
    {"rows=128 launch=graph"},
    {"vocab=1024"},
    {"rows=131072 vocab=1024"},
    {"hidden=4096", 1.04},
    {"hidden=2048", 1.04},
    {"hidden=1024 vocab=151936", 1.06},
    {"hidden=2560 vocab=151936 rows=32768", 1.07},
    {"hidden=4096 budget=307", 1.12},
    {"hidden=4096 loss=ce_z_softcap_bias", 1.08},
    {"hidden=4096 loss=ce_smooth", 1.08},
    {"hidden=4096 vocab=50257", 1.08},
    {"hidden=4096 vocab=16032 transport=self", 1.08},
    {"hidden=4096 vocab=32064 transport=self"},
    {"hidden=4096 vocab=64128 transport=self"},
    {"hidden=4096 head=frozen budget=307", 1.08},
    {"hidden=4096 verb=forward budget=64", 1.05},
    {"hidden=4096 verb=split", 1.38},
    {"hidden=4096 verb=split budget=307"},
    {"hidden=4096 verb=keep", 1.06},
    {"hidden=4096 verb=keep loss=ce_entropy", 1.12},
    {"hidden=4096 verb=keep kept=4096", 1.22},
    {"hidden=2048 dropped=60", 0.45},
    {"hidden=4096 rows=2048 dropped=60", 0.5},
    {"hidden=4096 dropped=60 loss=forward_kl"},
    {"hidden=2048 dropped=60 schedule=portable"},
    {"hidden=2048 verb=policy idle=50", 0.75},
    {"hidden=4096 rows=2048 verb=policy idle=50", 0.8},
    {"hidden=4096 loss=ce_among top=64 ids=uniform", 0.12},
    {"hidden=1024 vocab=151936 loss=ce_among top=64 ids=uniform", 0.12},
    {"hidden=4096 loss=ce_among top=64"},
    {"hidden=4096 loss=ce_among top=1024"},
    {"hidden=4096 loss=ce_among top=1024 ids=ragged"},
    {"hidden=4096 loss=ce_among top=4096"},
    {"hidden=4096 loss=ce_among top=4096 ids=ragged"},
    {"hidden=4096 type=f16", 1.2},
    {"hidden=4096 type=tf32", 1.15},
    {"hidden=4096 verb=policy"},
    {"hidden=1024 vocab=151936 verb=policy", 1.1},
    {"hidden=4096 schedule=portable", 1.07},
    {"hidden=2048 schedule=portable", 1.12},
    {"hidden=1024 vocab=151936 schedule=portable", 1.25},
    {"hidden=2560 vocab=151936 rows=32768 schedule=portable", 1.11},
    {"hidden=4096 verb=policy schedule=portable", 1.1},
    {"hidden=1024 vocab=151936 verb=policy schedule=portable", 1.3},
    {"hidden=4096 loss=forward_kl", 1.1},
    {"hidden=1024 teacher=4096 vocab=151936 loss=forward_kl", 1.18},
    {"hidden=4096 loss=reverse_kl", 1.13},
    {"hidden=4096 loss=ce_kl_t2"},
    {"hidden=4096 loss=tvd", 1.13},
    {"hidden=4096 loss=jsd", 1.13},
    {"hidden=1024 teacher=4096 vocab=151936 loss=jsd", 1.27},
    {"hidden=4096 loss=jsd logits=rounded"},
    {"hidden=4096 loss=forward_kl top=8"},
    {"hidden=4096 loss=forward_kl top=64", 1.07},
    {"hidden=4096 loss=forward_kl top=1024"},
    {"hidden=4096 loss=score verb=keep top=64"},
    {"hidden=4096 loss=top_k verb=forward top=8"},
    {"hidden=4096 loss=top_k verb=forward top=64", 1.25},
    {"hidden=4096 loss=top_k verb=forward top=1024"},
    {"hidden=4096 rows=1024"},
    {"hidden=4096 rows=65536"},
};

const std::vector<Standard> sharded_host_cases{
    {""}, {"loss=forward_kl"}, {"loss=jsd"}, {"rows=1024 vocab=32000 hidden=1024"}};

const std::vector<Standard> sharded_device_cases{
    {""}, {"loss=forward_kl"}, {"loss=jsd"}, {"hidden=4096"}, {"hidden=4096 loss=jsd"}};

Case with(Case base, const Standard& standard) {
  std::istringstream words(standard.settings);
  for (std::string word; words >> word;) {
    base.set(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
  }
  base.target = standard.target;
  return base;
}

}  // namespace

std::int64_t count(const std::string& key, const std::string& text, std::int64_t least,
                   std::int64_t most) {
  std::int64_t value = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < least || value > most) {
    throw std::invalid_argument("--" + key + " is '" + text + "'; it must be an integer from " +
                                std::to_string(least) + " to " + std::to_string(most));
  }
  return value;
}

const char* const Case::help =
    "  --loss=       ce, ce_z_smooth (with log-sum-exp out), ce_softcap, ce_entropy, soft_ce,\n"
    "                forward_kl, reverse_kl, jsd, tvd, ce_z_kl, ce_kl_t2 (at temperature 2),\n"
    "                ce_smooth, ce_z_softcap_bias (the bias for a linear source),\n"
    "                ce_among, score and top_k (these need --top, and the last --verb=forward)\n"
    "  --top=        ids in each row: a divergence's teacher lists them, or else they are scored\n"
    "  --ids=        zipf, uniform, or ragged (Zipf's, with lists of any length up to --top)\n"
    "  --rows=       tokens\n"
    "  --vocab=      columns, over all ranks\n"
    "  --type=       f32, bf16, f16, tf32 (float32 with TF32 allowed)\n"
    "  --verb=       fused (in place), fused_out (into another buffer), forward, split (forward,\n"
    "                then backward), keep (the same, with a linear source that keeps), policy\n"
    "                (token_loss, with the entropy and the argmax as outputs)\n"
    "  --hidden=     the hidden size of a linear student and teacher; 0 for stored logits\n"
    "  --teacher=    the teacher's hidden size, if it differs\n"
    "  --logits=     f32, or rounded to the type: what a linear source makes\n"
    "  --head=       trained, or frozen (the weight gets no gradient)\n"
    "  --budget=     MiB of workspace; 0 for the library's default\n"
    "  --dropped=    percent of the rows, which a linear source then skips\n"
    "  --idle=       percent of the rows, whose weight is 0\n"
    "  --kept=       rows that --verb=keep keeps; 0 for all\n"
    "  --transport=  none, mpi, nccl, or self (one rank's share, with no other rank)\n"
    "  --schedule=   auto, or portable, which also takes the portable producer for a linear "
    "source\n"
    "  --launch=     calls, or graph (the replay of a CUDA graph)\n";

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
    verb = one_of(key, value, {"fused", "fused_out", "forward", "split", "keep", "policy"});
  } else if (key == "hidden") {
    hidden = count(key, value, 0);
  } else if (key == "teacher") {
    teacher_hidden = count(key, value, 0);
  } else if (key == "logits") {
    logits = one_of(key, value, {"f32", "rounded"});
  } else if (key == "head") {
    head = one_of(key, value, {"trained", "frozen"});
  } else if (key == "budget") {
    budget = count(key, value, 0);
  } else if (key == "dropped") {
    dropped = count(key, value, 0, 100);
  } else if (key == "idle") {
    idle = count(key, value, 0, 100);
  } else if (key == "kept") {
    kept = count(key, value, 0);
  } else if (key == "top") {
    top = count(key, value, 0, most_among);
  } else if (key == "ids") {
    ids = one_of(key, value, {"zipf", "uniform", "ragged"});
  } else if (key == "transport") {
    transport = one_of(key, value, {"none", "self", "mpi", "nccl"});
  } else if (key == "schedule") {
    schedule = one_of(key, value, {"auto", "portable"});
  } else if (key == "launch") {
    launch = one_of(key, value, {"calls", "graph"});
  } else {
    throw std::invalid_argument("there is no flag --" + key);
  }
}

std::string Case::name() const {
  std::ostringstream text;
  text << loss << '/' << verb << '/' << type << '/' << rows << 'x' << vocab;
  if (hidden > 0) text << "/hidden=" << hidden << (logits == "rounded" ? "/rounded" : "");
  if (hidden > 0 && teacher_hidden > 0) text << "/teacher=" << teacher_hidden;
  if (top > 0) text << "/top=" << top << (ids != "zipf" ? "/" + ids : "");
  if (head != "trained") text << '/' << head;
  if (budget > 0) text << "/budget=" << budget;
  if (dropped > 0) text << "/dropped=" << dropped;
  if (idle > 0) text << "/idle=" << idle;
  if (kept > 0) text << "/kept=" << kept;
  if (transport != "none") text << '/' << transport;
  if (schedule != "auto") text << '/' << schedule;
  if (launch != "calls") text << '/' << launch;
  return text.str();
}

Objective Case::objective() const { return objectives().at(loss); }
Type Case::element() const { return types.at(type); }
bool Case::is_split() const { return verb == "split" || verb == "keep"; }
bool Case::has_labels() const { return loss.starts_with("ce"); }
bool Case::has_teacher() const { return top == 0 && objective().divergence != Divergence::none; }

Case default_case(Memory memory, int ranks) {
  const bool host = memory == Memory::host;
  Case result =
      with({}, {host ? "rows=512 vocab=128256 type=f32" : "rows=8192 vocab=128256 type=bf16"});
  if (ranks > 1) result.transport = "mpi";
#ifdef KLOSS_HAS_NCCL
  if (ranks > 1 && !host) result.transport = "nccl";
#endif
  return result;
}

std::vector<Case> standard_cases(Memory memory, int ranks) {
  const bool host = memory == Memory::host;
  const auto& list = ranks > 1 ? (host ? sharded_host_cases : sharded_device_cases)
                               : (host ? host_cases : device_cases);
  std::vector<Case> cases;
  cases.reserve(list.size());
  for (const Standard& each : list) cases.push_back(with(default_case(memory, ranks), each));
  return cases;
}

}  // namespace kloss::perf
