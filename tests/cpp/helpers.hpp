#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "moeq/moeq.hpp"
#include "validation/reference.hpp"
#include "validation/synthetic.hpp"

namespace moeq::test {

using validation::gaussian;
using validation::random_weights;
using validation::relative_l2;
using validation::Rng;
using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;

/// Whether the tests run under qemu-user.
#ifdef MOEQ_CROSS_BUILT
inline constexpr bool kCrossBuilt = true;
#else
inline constexpr bool kCrossBuilt = false;
#endif

/// qemu-user takes about 20 ns for a multiply-add of floats, so there the largest problems have fewer tokens.
constexpr int64_t unless_cross_built(int64_t size, int64_t smaller) { return kCrossBuilt ? smaller : size; }

/// The CPU paths that this machine has or, in a GPU's tests, its kinds. Each program has its own paths.cpp.
std::vector<std::string> paths();

/// Runs a suite on each.
class OnEveryPath : public testing::TestWithParam<std::string> {
  protected:
    /// Its scratch is full of NaN.
    static Context context(int threads = 2);
    /// Every precision, kernel family and way of holding the weights.
    static std::vector<Options> every_setting(int threads = 2);
    static bool on_cpu() { return context().device() == std::string("cpu"); }

    Rng rng_{1};
};

#define MOEQ_ON_EVERY_PATH(Suite) \
    INSTANTIATE_TEST_SUITE_P(Path, Suite, testing::ValuesIn(paths()), [](const auto& path) { return path.param; })

/// For SCOPED_TRACE.
std::string describe(const Options& options);

/// Expects `call` to throw an Error with this status and this in its message.
#define EXPECT_ERROR(call, expected_status, text)                                      \
    EXPECT_THAT([&] { call; }, testing::Throws<Error>(testing::AllOf(                  \
                                   testing::Property(&Error::status, expected_status), \
                                   testing::Property(&std::exception::what, testing::HasSubstr(text)))))
#define EXPECT_INVALID(call, text) EXPECT_ERROR(call, Status::invalid_argument, text)

/// The elements as rows of `cols`.
template <class Vector>
auto rows_of(Vector& values, int64_t cols) {
    constexpr bool kConst = std::is_const_v<Vector>;
    return std::conditional_t<kConst, ConstMatrix, Matrix>(values.data(), std::ssize(values) / cols, cols);
}

inline Floats nans(int64_t count) { return Floats(count, std::nanf("")); }  // NOLINT(*-braced-init-list)

inline std::vector<double> doubles(std::span<const float> values) { return {values.begin(), values.end()}; }

/// The bits, so that NaN equals itself and 0 differs from -0.
std::vector<uint32_t> bits_of(std::span<const float> values);

/// Outputs start as NaN.
Floats run(const Linear& linear, const Floats& x);
Floats run(const Experts& experts, const Floats& x, const Ids& ids, const Floats& weights);

/// The error of a product against a reference that rounds as `explain` says that the kernel does.
double error_rounded_alike(const Weights& weights, const Options& options, const Floats& x);

/// Weights that repeat these bytes, and own them.
Weights repeated(Format format, const Shape& shape, const std::vector<uint8_t>& pattern);
Weights f32_weights(const Shape& shape, const Floats& values);

/// A layer of random weights, and random tokens and routing for it.
struct Problem {
    LayerWeights layer;
    Floats x;
    Ids ids;
    Floats weights;

    /// `shape` is that of gate and up.
    Problem(Format gate, Format up, Format down, const Shape& shape, int64_t tokens, int top_k, Rng& rng);
    Problem(Format format, const Shape& shape, int64_t tokens, int top_k, Rng& rng)
        : Problem(format, format, format, shape, tokens, top_k, rng) {}

    Experts build(const Options& options) const { return {layer.gate, layer.up, layer.down, layer.experts, options}; }
    Floats solve(const Options& options) const { return run(build(options), x, ids, weights); }
    std::vector<double> reference() const { return validation::reference_experts(layer, x, ids, doubles(weights)); }
};

/// A copy of some bytes that ends where memory does.
class Guarded {
  public:
    explicit Guarded(std::span<const std::byte> bytes);

    std::span<std::byte> bytes() const { return bytes_; }
    float* floats() const { return reinterpret_cast<float*>(bytes_.data()); }
    /// The same weights, in guarded memory that they own.
    static Weights copy_of(Weights weights);

  private:
    std::shared_ptr<void> mapping_;
    std::span<std::byte> bytes_;
};

}  // namespace moeq::test
