#include "plugin/registry.h"

#include "core/fail.h"

namespace burnish::plugin {

Implementation instantiate(const ir::Custom& op, Device /*device*/) {
  fail<UnsupportedError>("it needs the plugin operator \"{}\", which is not loaded", op.name);
}

}  // namespace burnish::plugin
