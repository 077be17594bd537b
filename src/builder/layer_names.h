#pragma once

#include <string_view>

#include "runtime/module.h"

namespace burnish::builder {

constexpr std::string_view kReformatPrefix = "reformat for ";

/// Joins each step's sources with " + ". A name that is taken gets " #2", " #3" and so on.
void name_layers(runtime::Variant& variant, const ir::SourceNames& names);

}  // namespace burnish::builder
