// What the FlatBuffers sections of engine.fbs share.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "builder/container.h"
#include "engine_generated.h"

namespace burnish::builder {

using flatbuffers::FlatBufferBuilder;
using flatbuffers::Offset;

/// A vector of what `encode` makes of each item.
template <class Items, class Encode>
auto encode_each(FlatBufferBuilder& out, const Items& items, const Encode& encode) {
  std::vector<decltype(encode(*items.begin()))> encoded;
  encoded.reserve(items.size());
  for (const auto& item : items) encoded.push_back(encode(item));
  return out.CreateVector(encoded);
}

template <class T>
std::vector<T> numbers(const flatbuffers::Vector<T>* stored) {
  // The verifier lets 8-byte elements lie at any multiple of four.
  std::vector<T> values(stored->size());
  if (!values.empty()) std::memcpy(values.data(), stored->Data(), values.size() * sizeof(T));
  return values;
}

inline std::vector<std::string> strings(
    const flatbuffers::Vector<Offset<flatbuffers::String>>* stored) {
  std::vector<std::string> texts;
  for (const flatbuffers::String* text : *stored) texts.push_back(text->str());
  return texts;
}

template <class Root>
std::string finish(FlatBufferBuilder& out, Offset<Root> root) {
  out.Finish(root);
  return {reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize()};
}

template <class Root>
const Root& verified(std::string_view bytes) {
  // Each level of bodies takes two.
  constexpr flatbuffers::uoffset_t kDeepest = 256;
  if (bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE) fail_damaged("its metadata is too large");
  // A table takes at least four bytes, so this limit never refuses a true file.
  const auto most_tables = static_cast<flatbuffers::uoffset_t>(bytes.size());
  flatbuffers::Verifier verifier(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size(),
                                 kDeepest, most_tables);
  if (!verifier.VerifyBuffer<Root>(nullptr)) fail_damaged("its metadata is malformed");
  return *flatbuffers::GetRoot<Root>(bytes.data());
}

// Offsets are made one statement at a time: the order of arguments would vary with the compiler.
inline Offset<schema::Pair> encode_pair(FlatBufferBuilder& out, const std::string& name,
                                        const std::string& value) {
  const auto first = out.CreateSharedString(name);
  return schema::CreatePair(out, first, out.CreateSharedString(value));
}

inline Offset<schema::Search> encode_search(FlatBufferBuilder& out,
                                            const backend::SearchOptions& search) {
  return schema::CreateSearch(out, search.level, search.workspace_limit,
                              out.CreateVectorOfStrings(search.disabled_libraries), search.streams);
}

inline backend::SearchOptions decode_search(const schema::Search& stored) {
  return {stored.level(), stored.workspace_limit(), strings(stored.disabled_libraries()),
          stored.streams()};
}

inline Facts decode_pairs(const flatbuffers::Vector<Offset<schema::Pair>>& stored) {
  Facts pairs;
  for (const schema::Pair* pair : stored)
    pairs.emplace_back(pair->name()->str(), pair->value()->str());
  return pairs;
}

inline auto encode_pairs(FlatBufferBuilder& out, const Facts& pairs) {
  return encode_each(out, pairs,
                     [&](const auto& pair) { return encode_pair(out, pair.first, pair.second); });
}

}  // namespace burnish::builder
