#include "builder/flat.h"
#include "builder/sections.h"

namespace burnish::builder {

std::string encode_tuning(const Tuning& tuning) {
  FlatBufferBuilder out;
  const auto records = encode_each(out, tuning.records, [&](const auto& entry) {
    const Record& record = entry.second;
    const auto problem = out.CreateString(entry.first);
    const auto device = out.CreateSharedString(record.device);
    const auto tactic = out.CreateSharedString(record.tactic);
    const auto outline = out.CreateSharedString(record.outline);
    return schema::CreateRecord(out, problem, device, tactic, record.microseconds,
                                encode_search(out, record.search), outline);
  });
  const auto code = encode_each(out, tuning.code, [&](const auto& entry) {
    const auto key = out.CreateString(entry.first);
    return schema::CreateCode(out, key, out.CreateString(*entry.second));
  });
  const auto software = encode_each(out, tuning.software, [&](const auto& entry) {
    const auto device = out.CreateSharedString(entry.first);
    return schema::CreateSoftware(out, device, encode_pairs(out, entry.second));
  });
  return finish(out, schema::CreateTuning(out, records, code, software));
}

Tuning decode_tuning(std::string_view bytes) {
  const auto& stored = verified<schema::Tuning>(bytes);
  Tuning tuning;
  for (const schema::Record* record : *stored.records()) {
    tuning.records[record->problem()->str()] = {
        record->device()->str(), record->tactic()->str(), record->microseconds(),
        decode_search(*record->search()), flatbuffers::GetString(record->outline())};
  }
  for (const schema::Code* code : *stored.code()) {
    tuning.code[code->key()->str()] = std::make_shared<const std::string>(code->bytes()->str());
  }
  if (stored.software() == nullptr) return tuning;
  for (const schema::Software* each : *stored.software())
    tuning.software[each->device()->str()] = decode_pairs(*each->versions());
  return tuning;
}

}  // namespace burnish::builder
