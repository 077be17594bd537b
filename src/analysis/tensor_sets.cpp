// Files of the inputs or results of several runs.
#include <nlohmann/json.hpp>

#include "burnish/compare.h"
#include "burnish/tensor_file.h"
#include "core/fail.h"
#include "core/file.h"
#include "core/npy.h"
#include "core/text.h"

namespace burnish {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kRunPrefix = "run ";

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  unsigned held = 0;
  unsigned bits = 0;
  for (const char c : text.substr(0, text.find('='))) {
    const size_t digit = kDigits.find(c);
    if (digit == std::string_view::npos) fail("an array is not in base64; save the file again");
    held = held << 6U | static_cast<unsigned>(digit);
    if ((bits += 6) >= 8) bytes += static_cast<char>(held >> (bits -= 8));
  }
  return bytes;
}

/// Polygraphy holds each array as a .npy file in base64, and wraps those of results once more.
std::map<std::string, Tensor> polygraphy_arrays(const Json& run) {
  std::map<std::string, Tensor> tensors;
  for (const auto& entry : run.items()) {
    const Json& array =
        entry.value().contains("values") ? entry.value().at("values") : entry.value();
    tensors[entry.key()] = with_location(fmt::format("array \"{}\"", entry.key()), [&] {
      const std::string bytes = from_base64(array.at("array").get_ref<const std::string&>());
      if (!bytes.starts_with(kNpyMagic))
        fail("it is not a NumPy array; save it again with a later Polygraphy");
      return parse_npy(bytes);
    });
  }
  return tensors;
}

TensorSets read_polygraphy(const std::string& text) {
  TensorSets sets;
  try {
    const Json json = Json::parse(text);
    if (json.is_array()) {
      for (const Json& run : json) sets.push_back(polygraphy_arrays(run));
    } else {
      // The last runner is the one that Polygraphy takes for the reference.
      const Json& runners = json.at("lst");
      for (const Json& run : runners.at(runners.size() - 1).at(1))
        sets.push_back(polygraphy_arrays(run.at("outputs")));
    }
  } catch (const Json::exception& error) {
    fail("it is neither a .npz file nor Polygraphy's JSON; save it with numpy.savez ({})",
         error.what());
  }
  if (sets.empty()) fail("it holds no run; save it again");
  return sets;
}

}  // namespace

TensorSets load_tensor_sets(const std::filesystem::path& path) {
  if (const MappedFile file(path); !file.bytes().starts_with("PK"))
    return with_location(path.string(), [&] { return read_polygraphy(decode_text(file.bytes())); });
  std::map<std::string, Tensor> all = load_tensors(path);
  TensorSets sets;
  while (true) {
    const std::string prefix = fmt::format("{}{}/", kRunPrefix, sets.size());
    auto entry = all.lower_bound(prefix);
    if (entry == all.end() || !entry->first.starts_with(prefix)) break;
    for (sets.emplace_back(); entry != all.end() && entry->first.starts_with(prefix);
         entry = all.erase(entry))
      sets.back()[entry->first.substr(prefix.size())] = entry->second;
  }
  if (sets.empty()) return {all};
  if (!all.empty())
    fail("{}: array \"{}\" belongs to no run; save the file again", path.string(),
         all.begin()->first);
  return sets;
}

void save_tensor_sets(const std::filesystem::path& path, const TensorSets& sets) {
  if (sets.size() == 1) return save_tensors(path, sets.front());
  std::map<std::string, Tensor> all;
  for (size_t run = 0; run < sets.size(); ++run) {
    for (const auto& [name, tensor] : sets[run])
      all[fmt::format("{}{}/{}", kRunPrefix, run, name)] = tensor;
  }
  save_tensors(path, all);
}

}  // namespace burnish
