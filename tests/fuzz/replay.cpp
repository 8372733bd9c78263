// Runs a fuzzer once on each file of a folder. Those named valid-* must be accepted.

#include <fstream>
#include <iostream>
#include <iterator>

#include "support.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is how it fails
    int count = 0;
    for (const auto& entry : std::filesystem::directory_iterator(argv[argc - 1])) {
        std::cerr << entry.path().filename() << '\n';
        std::ifstream file(entry.path(), std::ios::binary);
        const std::string input(std::istreambuf_iterator<char>(file), {});
        if (entry.path().filename().native().starts_with("valid-")) moeq::fuzz::read_input(input);
        LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
        ++count;
    }
    return count > 0 ? 0 : 1;
}
