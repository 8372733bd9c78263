// Experts that stream through a cache. tests/python/test_streaming.py has whole checkpoints, and failing reads.

#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <list>
#include <numeric>
#include <thread>

#include "formats/side_scales.hpp"
#include "helpers.hpp"
#include "moeq/expert_cache.hpp"
#include "stream/arena.hpp"
#include "support/errors.hpp"

namespace moeq::test {
namespace {

namespace fs = std::filesystem;

/// Copies of weights in a file, at odd offsets. Nothing is at the addresses that their views have.
class Stored {
  public:
    Stored() { std::ofstream(path_) << "odd"; }
    Stored(const Stored&) = delete;
    ~Stored() { fs::remove(path_); }

    const fs::path& path() const { return path_; }

    Weights add(Weights weights) {
        weights.data = append(weights.data);
        // Scales for blocks of rows are copied at once, so they have to be there.
        if (weights.format.has_block_scales() && scale_block(weights).rows == 1)
            weights.scales.data = append(weights.scales.data);
        return weights;
    }
    std::vector<Weights> add(const LayerWeights& layer) {
        return {add(layer.gate.value_or(layer.up)), add(layer.up), add(layer.down)};
    }
    std::vector<PackedWeights> stream(const ExpertCache& cache, int layer, std::span<const Weights> matrices) const {
        const FileMapping whole{path_, {nowhere(), fs::file_size(path_)}};
        return cache.stream(layer, matrices, {&whole, 1});
    }

  private:
    static const std::byte* nowhere() { return reinterpret_cast<const std::byte*>(64); }  // NOLINT(*-int-to-ptr)

    std::span<const std::byte> append(std::span<const std::byte> bytes) {
        const size_t offset = fs::file_size(path_);
        std::ofstream(path_, std::ios::app).write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
        return {nowhere() + offset, bytes.size()};
    }

    static inline int count_ = 0;
    fs::path path_ = fs::path(testing::TempDir()) / concat("moeq-stream-", getpid(), "-", ++count_);
};

Experts experts_of(const std::vector<PackedWeights>& parts, const Problem& problem, const Options& options = {}) {
    return {parts[0], parts[1], parts[2], problem.layer.experts, options};
}

/// What the cache takes for each expert of these.
int64_t block_bytes(const Stored& file, std::span<const Weights> matrices) {
    const ExpertCache cache(1);
    const auto held = file.stream(cache, 0, matrices);
    return cache.stats().streamed_bytes / matrices[0].shape.experts;
}

class Streaming : public OnEveryPath {
  protected:
    /// From the file, then as they were read, then packed.
    static void expect_the_same_bits(const Problem& problem, const Options& options, int64_t experts_held) {
        Stored file;
        const std::vector<Weights> matrices = file.add(problem.layer);
        const ExpertCache cache(experts_held * block_bytes(file, matrices));
        const Experts streamed = experts_of(file.stream(cache, 0, matrices), problem, options);
        const std::vector<uint32_t> want = bits_of(problem.solve(options));
        for (int call = 0; call < 3; ++call)
            ASSERT_EQ(bits_of(run(streamed, problem.x, problem.ids, problem.weights)), want) << "call " << call;
    }
};
MOEQ_ON_EVERY_PATH(Streaming);

TEST_P(Streaming, EveryFormatGivesTheBitsOfTheResidentLayer) {
    for (const Format format : formats()) {
        for (const int64_t tokens : {1, 17}) {
            SCOPED_TRACE(concat(format.name(), ", ", tokens, " tokens"));
            expect_the_same_bits(Problem(format, format, "q8_0", {3, 32, 256}, tokens, 2, rng_), {context()}, 4);
        }
    }
}

TEST_P(Streaming, TheBitsDependOnNoBudget) {
    const Floats biases = gaussian(int64_t{9} * 72, rng_);
    for (const int64_t tokens : {1, 3, 40}) {
        Problem problem("f16", "int4", "mxfp4_hf", {9, 64, 72}, tokens, 5, rng_);
        problem.layer.experts.down_bias = biases;
        problem.layer.experts.weight_before_expert = tokens == 3;
        problem.ids[1] = -1;
        problem.ids[2] = problem.ids[3];
        for (const int64_t held : {1, 2, 5, 10}) {
            SCOPED_TRACE(concat(tokens, " tokens, ", held, " experts"));
            expect_the_same_bits(problem, {context(), held == 2 ? Precision::f32 : Precision::automatic}, held);
        }
    }
}

/// Layers of the same weights in one cache.
class Cached : public testing::Test {
  protected:
    static constexpr int kLayers = 4, kExperts = 32, kTopK = 4;

    void build(int64_t experts_held) {
        cache_ = std::make_unique<ExpertCache>(experts_held * block_);
        layers_.clear();
        for (int layer = 0; layer < kLayers; ++layer)
            layers_.push_back(experts_of(file_.stream(*cache_, layer, matrices_), problem_));
    }
    /// Through each layer. Returns the experts that were read.
    int64_t pass(const Ids& ids) {
        const int64_t before = cache_->stats().misses;
        const Floats x(problem_.x.begin(), problem_.x.begin() + std::ssize(ids) / kTopK * 64), shares(ids.size(), 1);
        const Floats want = run(resident_, x, ids, shares);
        for (const Experts& layer : layers_) EXPECT_EQ(run(layer, x, ids, shares), want);
        EXPECT_LE(cache_->stats().held_bytes, cache_->stats().budget);
        return cache_->stats().misses - before;
    }

    Rng rng_{1};
    Problem problem_{"q8_0", {kExperts, 64, 64}, 96, kTopK, rng_};
    Experts resident_ = problem_.build({});
    Stored file_;
    std::vector<Weights> matrices_ = file_.add(problem_.layer);
    int64_t block_ = block_bytes(file_, matrices_);
    std::unique_ptr<ExpertCache> cache_;
    std::vector<Experts> layers_;
};

TEST_F(Cached, ABudgetBelowOneTokensExpertsStillHits) {
    build(12);
    for (int token = 0; token < 3; ++token) pass({3, 9, 20, 21});
    EXPECT_LE(pass({3, 9, 20, 21}), kLayers * kTopK - 8);
}

TEST_F(Cached, APromptReadsEachExpertOnceAndLeavesThoseOfGeneration) {
    build(24);
    for (int token = 0; token < 4; ++token) pass({3, 9, 20, 21});
    const int64_t before = cache_->stats().bytes_read;
    std::iota(problem_.ids.begin(), problem_.ids.begin() + kExperts, 0);
    EXPECT_EQ(pass(problem_.ids), kLayers * (kExperts - kTopK));
    EXPECT_LE(cache_->stats().bytes_read - before, kLayers * (kExperts - kTopK) * block_);
    EXPECT_EQ(pass({3, 9, 20, 21}), 0);
}

TEST_F(Cached, APromptReadsAheadIntoTheNextLayerAndATokenDoesNot) {
    build(int64_t{kLayers} * kExperts);
    run(layers_[0], Floats(64), {0, 1, 2, 3}, Floats(kTopK));
    EXPECT_EQ(cache_->stats().held_bytes, kTopK * block_);
    run(layers_[0], problem_.x, problem_.ids, problem_.weights);
    EXPECT_GT(cache_->stats().held_bytes, (kExperts + kTopK) * block_);
    layers_.clear();  // with reads under way
    EXPECT_EQ(cache_->stats().held_bytes + cache_->stats().streamed_bytes, 0);
}

TEST_F(Cached, ItReadsLessThanAnLruWhenFavouritesDrift) {
    constexpr size_t kHeld = kLayers * kExperts / 4;
    build(kHeld);
    std::list<std::pair<int, int32_t>> lru;
    int64_t ours = 0, theirs = 0;
    for (int token = 0; token < 150; ++token) {
        Ids ids;
        while (ids.size() < kTopK) {
            const auto id = static_cast<int32_t>((std::geometric_distribution(0.2)(rng_) + token / 30) % kExperts);
            if (std::ranges::count(ids, id) == 0) ids.push_back(id);
        }
        ours += pass(ids);
        for (int slot = 0; slot < kLayers * kTopK; ++slot) {
            const std::pair key(slot / kTopK, ids[slot % kTopK]);
            theirs += lru.remove(key) == 0 ? 1 : 0;
            lru.push_front(key);
            if (lru.size() > kHeld) lru.pop_back();
        }
    }
    EXPECT_LT(ours, theirs);
}

TEST_F(Cached, MatricesOfManySizesMayStreamApart) {
    const Problem other("f32", "q4_0", "f16", {kExperts, 96, 64}, 96, kTopK, rng_);
    const std::vector<Weights> others = file_.add(other.layer);
    const ExpertCache cache(block_bytes(file_, others) + (16 << 10));
    std::vector<PackedWeights> apart;
    apart.reserve(others.size());
    for (const Weights& matrix : others) apart.push_back(file_.stream(cache, 1, {&matrix, 1})[0]);
    const Experts first = experts_of(file_.stream(cache, 0, matrices_), problem_), second = experts_of(apart, other);
    for (int turn = 0; turn < 3; ++turn) {
        EXPECT_EQ(run(first, problem_.x, problem_.ids, problem_.weights), problem_.solve({}));
        EXPECT_EQ(run(second, other.x, other.ids, other.weights), other.solve({}));
    }
}

TEST_F(Cached, ProductsAndExportsSeeTheSameWeights) {
    build(3);
    const PackedWeights up = file_.stream(*cache_, 0, {&matrices_[1], 1})[0];
    problem_.ids[5] = -1;
    const auto multiply = [&](const Operand& weights) {
        Floats y = nans(std::ssize(problem_.ids) * 64);
        Linear{weights}(rows_of(problem_.x, 64), rows_of(problem_.ids, kTopK), rows_of(y, 64));
        return y;
    };
    EXPECT_EQ(multiply(up), multiply(problem_.layer.up));
    std::vector<std::byte> bytes(problem_.layer.up.expert(7).size());
    for (int uses = 0; uses < 3; ++uses) {
        up.unpack(7, bytes);
        EXPECT_TRUE(std::ranges::equal(bytes, problem_.layer.up.expert(7)));
        EXPECT_TRUE(std::ranges::equal(layers_[0].export_expert(7)[0].down.data, problem_.layer.down.expert(7)));
        run(layers_[0], Floats(64), {7}, {1});
    }
}

TEST_F(Cached, ThreadsCallAndBuildAtOnce) {
    build(10);
    const Floats want = problem_.solve({});
    std::vector<std::jthread> threads;
    threads.reserve(kLayers);
    for (int layer = 0; layer < kLayers; ++layer) {
        threads.emplace_back([&, layer] {
            for (int turn = 0; turn < 4; ++turn) {
                const Experts own = experts_of(file_.stream(*cache_, layer, matrices_), problem_);
                EXPECT_EQ(run(turn % 2 == 0 ? own : layers_[layer], problem_.x, problem_.ids, problem_.weights), want);
            }
        });
    }
}

TEST_F(Cached, AChildOfForkStartsAnEmptyCache) {
    if (kCrossBuilt) GTEST_SKIP() << "qemu-user cannot start threads after a fork";
    build(10);
    const Floats want = problem_.solve({});
    std::atomic<bool> ends = false;
    const std::jthread busy([&] {
        while (!ends) run(layers_[1], problem_.x, problem_.ids, problem_.weights);
    });
    for (int turn = 0; turn < 3; ++turn) {
        pass({1, 2, 3, 4});
        const pid_t child = fork();
        if (child == 0) _exit(run(layers_[0], problem_.x, problem_.ids, problem_.weights) == want ? 0 : 1);
        int status = -1;
        waitpid(child, &status, 0);
        EXPECT_EQ(status, 0);
    }
    ends = true;
}

TEST_F(Cached, AFileThatChangesIsAnErrorThatLeavesTheOutputAlone) {
    const fs::path path = file_.path(), spare = concat(path.native(), ".spare");
    const std::pair<const char*, std::function<void()>> changes[] = {
        {"changed", [&] { std::fstream(path).seekp(5000) << "other"; }},
        {"replaced", [&] { fs::copy_file(path, spare), fs::rename(spare, path); }},
        {"cut short", [&] { fs::resize_file(path, 4096); }}};
    for (const auto& [what, change] : changes) {
        fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
        build(10);
        const Floats before = run(layers_[0], Floats(64, 1), {0}, {1});
        change();
        for (const int64_t tokens : {1, 96}) {
            Floats y(tokens * 64, 7);
            EXPECT_ERROR(layers_[0](rows_of(y, 64), rows_of(problem_.ids, kTopK).slice(0, tokens),
                                    rows_of(problem_.weights, kTopK).slice(0, tokens), rows_of(y, 64)),
                         Status::bad_file, concat(path.native(), ": was ", what));
            EXPECT_EQ(y, Floats(tokens * 64, 7));
        }
        EXPECT_EQ(run(layers_[0], Floats(64, 1), {0}, {1}), before);
    }
}

TEST_F(Cached, ADeletedFileGoesOnServing) {
    build(10);
    fs::remove(file_.path());
    EXPECT_EQ(pass({1, 2, 3, 4}), kLayers * kTopK);
}

TEST_F(Cached, NamesWhatIsWrong) {
    EXPECT_INVALID(ExpertCache(0), "ram_budget");
    const Experts cramped = experts_of(file_.stream(ExpertCache(5000), 0, matrices_), problem_);
    EXPECT_ERROR(run(cramped, Floats(64), {0}, {1}), Status::out_of_memory, "5000 bytes is too small for one expert");
    EXPECT_ERROR(file_.stream(ExpertCache(1), 0, {&problem_.layer.up, 1}), Status::unsupported, "no file holds them");
    EXPECT_ERROR(problem_.build({Context({.ram_budget = 1 << 20})}), Status::unsupported, "only a Checkpoint");
    EXPECT_INVALID(Context::shared({.ram_budget = 1}), "ram_budget");
}

TEST(Arena, HolesJoin) {
    stream::Arena arena;
    arena.grow(4 * 4096L);
    uint8_t *first = arena.take(4096), *second = arena.take(8192), *third = arena.take(4096);
    EXPECT_EQ(arena.take(4096), nullptr);
    arena.give_back(first, 4096);
    arena.give_back(third, 4096);
    EXPECT_EQ(arena.take(8192), nullptr);
    arena.give_back(second, 8192);
    EXPECT_EQ(arena.take(4 * 4096L), first);
}

/// A cache misses 0.88, 0.42 and 0.16 on recorded routing of Qwen3-30B-A3B with 6 of its 128 experts.
TEST(ExpectedMisses, FollowATrainedModelAndTheExtremes) {
    for (const auto& [held, missed] : {std::pair{0.0, 1.0}, {0.01, 0.88}, {0.1, 0.42}, {0.25, 0.16}, {1.0, 0.0}})
        EXPECT_NEAR(expected_miss_rate(held, 6.0 / 128), missed, 0.02) << held;
    EXPECT_NEAR(expected_miss_rate(0.3, 1), 0.7, 1e-3);
}

TEST(Sizes, AreReadAsPeopleWriteThem) {
    for (const char* text : {"24G", "24gb", " 24 GB\r\n", "24000M", "24000000000", "0.024T"})
        EXPECT_EQ(parse_bytes(text), 24'000'000'000) << text;
    EXPECT_EQ(parse_bytes("1.5GiB"), int64_t{3} << 29);
    for (const char* text : {"", "G", "-1G", "24X", "1,5G", "1e9", "0", "99999999T", "24G 1"})
        EXPECT_INVALID(parse_bytes(text), "size");
}

}  // namespace
}  // namespace moeq::test
