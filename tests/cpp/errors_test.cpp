#include "support/errors.hpp"

#include "helpers.hpp"

namespace moeq::test {
namespace {

class Errors : public testing::Test {
  protected:
    Rng rng_{1};
    Problem problem_{"q4_0", {4, 32, 64}, 3, 2, rng_};
    const Weights& up_ = problem_.layer.up;
    const Weights& down_ = problem_.layer.down;
};

TEST_F(Errors, OfWeights) {
    const auto with = [&](auto change) {
        Weights weights = up_;
        change(weights);
        weights.validate();
    };
    const float scale = 1;
    EXPECT_INVALID(Format{"q4_z"}, "unknown format 'q4_z'; choose from f32, f16");
    EXPECT_INVALID(with([](Weights& w) { w.shape.cols = 48; }), "q4_0 needs a multiple of 32 columns, not 48");
    EXPECT_INVALID(with([](Weights& w) { w.shape.rows = 31; }), "data has 4608 bytes");
    EXPECT_INVALID(with([](Weights& w) { w.shape.rows = -1; }), "shape (4, -1, 64)");
    EXPECT_INVALID(with([](Weights& w) { w.shape.experts = 0; }), "shape (0, 32, 64)");
    EXPECT_INVALID(with([](Weights& w) { w.shape = {1 << 20, 1 << 24, 1 << 24}; }), "too large");
    EXPECT_INVALID(with([](Weights& w) { w.expert_stride = 100; }), "expert_stride is 100");
    EXPECT_INVALID(with([](Weights& w) { w.expert_stride = INT64_MAX; }), "expert_stride");
    EXPECT_INVALID(with([](Weights& w) { w.expert_stride = 1200; }), "needs 4752");
    EXPECT_INVALID(with([](Weights& w) { w.expert_data = {std::exchange(w.data, {})}; }), "1 buffers");
    EXPECT_INVALID(with([&](Weights& w) { w.scales = {&scale, 1}; }), "q4_0 takes no scales");
    EXPECT_INVALID(with([](Weights& w) { w.zero_points = {reinterpret_cast<const uint8_t*>(w.data.data()), 1}; }),
                   "zero_points");

    Weights fp8 = repeated("fp8_block", {2, 129, 64}, {0});
    EXPECT_INVALID(fp8.validate(), "needs (2, 2, 1)");
    fp8.block = {1, 48};
    EXPECT_INVALID(fp8.validate(), "block is 1 x 48");
    EXPECT_INVALID(with([](Weights& w) { w.layout = Layout::awq; }), "AWQ layout is for int4");
    EXPECT_INVALID(with([](Weights& w) { w.row_stride = 35; }), "row_stride is 35");
    EXPECT_INVALID(with([](Weights& w) { w.row_stride = 37; }), "data has 4608 bytes");
    EXPECT_INVALID(with([&](Weights& w) { w.expert_scales = {&scale, 1}; }), "expert_scales has 1");

    EXPECT_INVALID(with([](Weights& w) { w.format = "uint5", w.layout = Layout::columns; }), "layout must be rows");
    Weights int4 = repeated("int4", {1, 1, 8}, {0});
    const Ids groups(8, 1);
    int4.scales = {&scale, 1};
    int4.group_index = groups;
    EXPECT_INVALID(int4.validate(), "group_index has 1, and there are 1 groups");
}

TEST_F(Errors, OfBuildingOperators) {
    Weights cut = up_;
    cut.data = cut.data.first(10);
    const Floats bias(5);
    EXPECT_INVALID(Experts(cut, up_, down_), "gate: data has 10 bytes");
    EXPECT_INVALID(Experts(down_, up_, down_), "gate has shape (4, 64, 32)");
    EXPECT_INVALID(Experts(up_, up_, up_), "down has shape (4, 32, 64), and must have (4, 64, 32)");
    EXPECT_INVALID(Experts(up_, up_, down_, {.up_bias = bias}), "up_bias has 5");
    EXPECT_INVALID(Experts(up_, up_, down_, {.activation = {.up_limit = -1}}), "limits");
    EXPECT_INVALID(Activation::named("swish"), "activation 'swish'");
    EXPECT_INVALID(LinearGroup(std::vector<Operand>{up_}), "weights[0] has shape");
    EXPECT_INVALID(Context({.threads = -1}), "threads");
    EXPECT_INVALID(Context({.isa = "sse9"}), "isa 'sse9'");
    EXPECT_INVALID(Context({.device = "tpu"}), "device 'tpu'");
    if (devices().size() == 1) {
        EXPECT_ERROR(Context({.device = "cuda:1"}), Status::unsupported, "cuda:1");
    }
    EXPECT_INVALID(Context({.device = "cuda:one"}), "number of a GPU");
    EXPECT_INVALID(Context({.vram_budget = 1}), "vram_budget");
    EXPECT_INVALID(Context({.partitions = 2000}), "partitions");
    EXPECT_INVALID(Linear(up_, {.precision = static_cast<Precision>(99)}), "precision 99");
}

TEST_F(Errors, OfCallsLeaveTheOutputAlone) {
    const Experts experts = problem_.build({});
    Floats out(problem_.x.size(), 7);
    const Matrix x = rows_of(problem_.x, 64);
    const Matrix ids = rows_of(problem_.ids, 2);
    const Matrix weights = rows_of(problem_.weights, 2);
    const Matrix y = rows_of(out, 64);
    EXPECT_INVALID(experts(rows_of(problem_.x, 32), ids, weights, y), "x has 32 columns");
    EXPECT_INVALID(experts({nullptr, DType::f32, 3, 64}, ids, weights, y), "x is null");
    EXPECT_INVALID(experts({x.data, DType::f32, 3, 64, 63}, ids, weights, y), "x has a stride of 63");
    EXPECT_INVALID(experts({x.data, DType::i32, 3, 64}, ids, weights, y), "x must be f32");
    EXPECT_INVALID(experts(x, weights, weights, y), "ids must be int32");
    EXPECT_INVALID(experts(x, ids.slice(0, 2), weights, y), "ids has 2 rows");
    EXPECT_INVALID(experts(x, ids, {weights.data, DType::f32, 3, 1}, y), "weights has 1 columns");
    EXPECT_INVALID(experts(x, ids, weights, y.slice(0, 2)), "out has 2 rows");
    EXPECT_INVALID(experts(x, ids, weights, y, {.stream = out.data()}), "stream");
    EXPECT_INVALID(experts(y.slice(0, 2), ids.slice(0, 2), weights.slice(0, 2), y.slice(1, 2)), "out overlaps");
    EXPECT_INVALID(Linear{up_}(x, y), "ids are needed");
    problem_.ids[5] = -2;
    EXPECT_INVALID(experts(x, ids, weights, y), "ids[2, 1] is -2");
    const std::vector<int64_t> wraps_to_zero(6, int64_t{1} << 32);
    EXPECT_INVALID(experts(x, rows_of(wraps_to_zero, 2), weights, y), "is 4294967296");
    EXPECT_THAT(out, testing::Each(7));
}

TEST(Printable, EscapesWhatATerminalWouldObey) {
    EXPECT_EQ(printable("modèle 模型 🙂"), "modèle 模型 🙂");
    EXPECT_EQ(printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
    EXPECT_EQ(printable("\xc2\x9b \xff \xe0\x80\x80 \xe6"), "\\xc2\\x9b \\xff \\xe0\\x80\\x80 \\xe6");
}

}  // namespace
}  // namespace moeq::test
