// A recipe's lines are "key NAME VALUE" and "TYPE NAME SIZE...", with the fastest size first.

#include <algorithm>
#include <cctype>

#include "checkpoint/gguf_types.hpp"
#include "support.hpp"
#include "support/arithmetic.hpp"

namespace moeq::fuzz {
namespace {

template <class T>
std::string bytes_of(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string sized(const std::string& text) { return bytes_of<uint64_t>(text.size()) + text; }

std::string typed(const std::string& word) {
    constexpr uint32_t kF32 = 6, kString = 8, kI64 = 11;
    if (std::isalpha(static_cast<uint8_t>(word[0])) != 0) return bytes_of(kString) + sized(word);
    if (word.find('.') == word.npos) return bytes_of(kI64) + bytes_of(number(word));
    return bytes_of(kF32) + bytes_of(std::strtof(word.c_str(), nullptr));
}

std::string cook(std::string_view recipe) {
    std::string keys, tensors;
    uint64_t key_count = 0, tensor_count = 0, offset = 0;
    for (const auto& words : lines_of(recipe)) {
        if (words.size() < 3) continue;
        if (words[0] == "key") {
            keys += sized(words[1]) + typed(words[2]);
            ++key_count;
        }
        const auto type = std::ranges::find(gguf::types(), words[0], &gguf::Type::name);
        std::vector<int64_t> sizes(words.size() - 2);
        std::transform(words.begin() + 2, words.end(), sizes.begin(), number);
        if (type == gguf::types().end() || small_product(sizes) < 0) continue;
        tensors += sized(words[1]) + bytes_of<uint32_t>(sizes.size());
        for (const int64_t size : sizes) tensors += bytes_of(size);
        tensors += bytes_of(type->id) + bytes_of(offset);
        offset += round_up(small_product(sizes) / type->block_cols * type->block_bytes, 32);
        ++tensor_count;
    }
    std::string file = "GGUF" + bytes_of<uint32_t>(3) + bytes_of(tensor_count) + bytes_of(key_count) + keys + tensors;
    file.resize(round_up(file.size(), 32));
    return file + filler(recipe, offset);
}

}  // namespace

void read_input(std::string_view input) {
    // Named as a shard, so that a file with split keys gets past that check.
    use_checkpoint(put("m-00001-of-00002.gguf", input.starts_with('#') ? cook(input) : std::string(input)));
}

}  // namespace moeq::fuzz
