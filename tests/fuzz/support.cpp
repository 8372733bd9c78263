#include "support.hpp"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>

#include "moeq/moeq.hpp"
#include "support/errors.hpp"

namespace moeq::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSmall = 1 << 14;

struct Folder {
    fs::path path = fs::temp_directory_path() / concat("moeq-fuzz-", getpid());

    Folder() { fs::create_directories(path); }
    ~Folder() {
        std::error_code ignored;
        fs::remove_all(path, ignored);
    }
};

bool is_small(const Shape& shape) { return shape.experts * shape.rows * shape.cols <= kSmall; }

void run_layer(const Checkpoint& model, int number) {
    const LayerWeights weights = model.weights(number);
    if (!is_small(weights.up.shape)) return;
    static const Context context({.threads = 1, .isa = "portable"});
    std::vector<float> x(weights.up.shape.cols, 1);
    const Matrix token(x.data(), 1, std::ssize(x));
    const int32_t id = 0;
    for (const bool repack : {true, false})
        model.layer(number, {.context = context, .repack = repack})(token, {&id, 1, 1}, token);
}

}  // namespace

fs::path put(const std::string& name, std::string_view content) {
    static const Folder folder;
    std::ofstream(folder.path / name, std::ios::binary) << content;
    return folder.path / name;
}

void use_checkpoint(const fs::path& path) {
    const Checkpoint model(path);
    for (const std::string& name : model.tensor_names()) {
        try {
            const Weights tensor = model.tensor(name);
            std::vector<float> last_row(std::min(tensor.shape.cols, kSmall));
            tensor.dequantize(tensor.shape.experts - 1, tensor.shape.rows - 1, last_row);
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): not all are matrices
        }
    }
    for (const int number : model.moe_layers()) run_layer(model, number);
}

std::vector<std::vector<std::string>> lines_of(std::string_view recipe) {
    std::vector<std::vector<std::string>> lines;
    std::istringstream text{std::string(recipe)};
    std::string line;
    for (std::getline(text, line); std::getline(text, line);) {
        std::istringstream words(line);
        lines.emplace_back(std::istream_iterator<std::string>(words), std::istream_iterator<std::string>());
    }
    return lines;
}

int64_t number(const std::string& word) { return std::strtoll(word.c_str(), nullptr, 10); }

int64_t small_product(const std::vector<int64_t>& sizes) {
    int64_t product = 1;
    for (const int64_t size : sizes) {
        if (size < 0 || __builtin_mul_overflow(product, size, &product)) return -1;
    }
    return product <= 4 * kSmall ? product : -1;
}

std::string filler(std::string_view recipe, size_t bytes) {
    const std::string_view pattern = recipe.substr(recipe.rfind('\n') + 1);
    std::string data(pattern.empty() ? std::string(1, '\0') : pattern);
    while (data.size() < bytes) data += data;
    data.resize(bytes);
    return data;
}

}  // namespace moeq::fuzz

/// A refusal is right, as long as it is an Error, and safe to show.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    try {
        moeq::fuzz::read_input({reinterpret_cast<const char*>(data), size});
    } catch (const moeq::Error& error) {
        if (moeq::printable(error.what()) == error.what()) return 0;
        std::cerr << "a message is not escaped: " << moeq::printable(error.what()) << '\n';
        std::abort();
    }
    return 0;
}
