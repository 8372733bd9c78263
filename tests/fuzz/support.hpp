#pragma once

// Few mutations of a file leave its sizes and offsets in agreement. So an input that starts with '#' is a recipe: lines
// of words, from which a fuzzer makes a sound file. Any other input is the file itself.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace moeq::fuzz {

/// Each fuzzer defines this. It throws moeq::Error if the reader refuses the input.
void read_input(std::string_view input);

/// Writes a file in a folder that lasts as long as the process.
std::filesystem::path put(const std::string& name, std::string_view content);
/// Opens it, and reads, packs and runs whatever in it is small.
void use_checkpoint(const std::filesystem::path& path);

/// The words of each line after the first.
std::vector<std::vector<std::string>> lines_of(std::string_view recipe);
int64_t number(const std::string& word);
/// Of these sizes, or -1 if that is over what a recipe may ask for.
int64_t small_product(const std::vector<int64_t>& sizes);
/// Data that the recipe's last line decides.
std::string filler(std::string_view recipe, size_t bytes);

}  // namespace moeq::fuzz
