#include "bindings/call.h"

namespace cuda_tools {
namespace {

constexpr int64_t kLongestTensor = INT32_MAX - 2 * kMessageTile;

// `slot` is a Slot. Returns its offset in words, after checking that it lies in the buffer.
int64_t read_slot(const Call& call, nb::handle given, int64_t length, int64_t buffer_bytes,
                  int64_t noise_rows, int64_t& tiles, Coding& coding) {
  // Indexing a named tuple as a sequence takes a detour through Python.
  const auto slot = read<nb::tuple>(given, "a slot");
  require(slot.size() == 6, "a slot must have 6 fields, not ", slot.size());
  const auto codec = read<int64_t>(slot[0], "codec"), size = read<int64_t>(slot[1], "size");
  require(codec >= 0 && codec <= int64_t(Codec::float16), "there is no codec ", codec);
  require(length >= 1 && length <= kLongestTensor, "a message must have from 1 to ", kLongestTensor,
          " elements, not ", length);
  coding.codec = static_cast<Codec>(codec);
  const int64_t least = coding.sparse() || coding.codec == Codec::levels;
  const int64_t most = coding.sparse() ? length : 16 * least;
  require(size >= least && size <= most, "this code's size must be from ", least, " to ", most,
          ", not ", size);
  coding.size = static_cast<int32_t>(size);
  coding.factor = read<float>(slot[2], "factor");
  coding.length = length;
  coding.end = tiles += coding.tiles();
  coding.key = read<uint64_t>(slot[4], "key");
  if (!slot[5].is_none()) {
    const Tensor noise = call.tensor(slot[5], "noise");
    if (coding.sparse()) coding.noise = noise.array<int32_t>(noise_rows * size);
    if (!coding.sparse()) coding.noise = noise.array<float>(length);
  }
  const auto offset = read<int64_t>(slot[3], "offset");
  require(offset >= 0 && offset % 4 == 0 && offset <= buffer_bytes - 4 * coding.words(),
          "a buffer of ", buffer_bytes, " bytes has no aligned room for ", 4 * coding.words(),
          " at ", offset);
  return offset / 4;
}

uint32_t* words_of(const Tensor& buffer) {
  uint8_t* const bytes = buffer.array<uint8_t>(buffer.length());
  require(reinterpret_cast<uintptr_t>(bytes) % 4 == 0, "a buffer must be aligned to four bytes");
  return reinterpret_cast<uint32_t*>(bytes);
}

// `jobs` holds (slot, source, old residual, new residual).
void encode_messages(nb::tuple options, nb::list jobs, nb::handle out, int64_t rank,
                     nb::handle overflow) {
  const Tensor buffer(out, "the buffer");
  const Call call(options, buffer.device());
  std::vector<EncodeItem> items;
  int64_t tiles = 0;
  for (nb::handle job : jobs) {
    const Tensor source = call.tensor(nb::object(job[1]), "the source");
    EncodeItem item{};
    item.payload = words_of(buffer) +
                   read_slot(call, job[0], source.length(), buffer.length(), 1, tiles, item);
    item.key = sender_key(item.key, rank);
    item.source = source.array<float>(item.length);
    if (const nb::object residual = job[3]; !residual.is_none()) {
      item.residual = call.tensor(residual, "the residual").array<float>(item.length + 1);
      item.old_residual =
          call.tensor(nb::object(job[2]), "the old residual").array<float>(item.length + 1);
    }
    items.push_back(item);
  }
  const EncodeArguments args{{items.data(), static_cast<int64_t>(items.size())},
                             call.tensor(overflow, "overflow").array<int32_t>(1)};
  if (items.empty()) return;
  call.run([&](const Backend& backend, const Context& context) {
    backend.encode_messages(context, args);
  });
}

// `jobs` holds (slot, target), and `received` holds (buffer, weight, rank).
void decode_messages(nb::tuple options, nb::list jobs, nb::list received, float keep) {
  const Call call(options, Tensor(nb::object(received[0][0]), "a buffer").device());
  std::vector<Sender> senders;
  int64_t shortest = INT64_MAX, tiles = 0;
  for (nb::handle sender : received) {
    const Tensor buffer = call.tensor(nb::object(sender[0]), "a buffer");
    shortest = lesser(shortest, buffer.length());
    senders.push_back(
        {words_of(buffer), read<float>(sender[1], "weight"), read<int32_t>(sender[2], "rank")});
  }
  std::vector<DecodeItem> items;
  for (nb::handle job : jobs) {
    const Tensor target = call.tensor(nb::object(job[1]), "the target");
    DecodeItem item{};
    item.offset = read_slot(call, job[0], target.length(), shortest, senders.size(), tiles, item);
    item.target = target.array<float>(item.length);
    items.push_back(item);
  }
  const DecodeArguments args{{items.data(), static_cast<int64_t>(items.size())},
                             senders.data(),
                             static_cast<int32_t>(senders.size()),
                             keep};
  if (items.empty()) return;
  call.run([&](const Backend& backend, const Context& context) {
    backend.decode_messages(context, args);
  });
}

}  // namespace

void bind_messages(nb::module_& module) {
  module.def("encode_messages", encode_messages);
  module.def("decode_messages", decode_messages);
}

}  // namespace cuda_tools
