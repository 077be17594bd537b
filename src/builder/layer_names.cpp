#include "builder/layer_names.h"

#include <algorithm>
#include <unordered_map>

#include "core/fail.h"

namespace burnish::builder {

void name_layers(runtime::Variant& variant, const ir::SourceNames& names) {
  std::unordered_map<std::string, int> uses;
  for (runtime::Segment& segment : variant.segments) {
    for (const kernel::Step& step : segment.program.steps) {
      std::string name;
      for (const std::uint32_t source : step.sources)
        name += (name.empty() ? "" : " + ") + names[source];
      // A name ends up in terminals and in logs that are read by line.
      std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
      if (name.empty()) name = "an output";
      if (step.problem.is_reformat()) name.insert(0, kReformatPrefix);
      for (const std::string plain = name; uses[name]++ > 0;)
        name = fmt::format("{} #{}", plain, name == plain ? uses[plain] : ++uses[plain]);
      segment.names.push_back(std::move(name));
    }
  }
}

}  // namespace burnish::builder
