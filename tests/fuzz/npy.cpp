#include "npy.hpp"

#include <cstdlib>

#include "support.hpp"

/// What is read must also come back from a file that moeq writes.
void moeq::fuzz::read_input(std::string_view input) {
    const std::filesystem::path path = put("x.npy", input);
    cli::Array array = cli::read_npy(path);
    const Matrix rows = array.matrix();
    cli::write_npy(path, array);
    const cli::Array again = cli::read_npy(path);
    if (rows.rows * rows.cols * size_of(rows.dtype) != std::ssize(array.data)) std::abort();
    if (again.shape != array.shape || again.data != array.data) std::abort();
}
