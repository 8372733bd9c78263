#include "emulation/tensor_cores.hpp"

#include <deque>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "cuda/machine.hpp"
#include "emulation/fragments.hpp"
#include "emulation/threads.hpp"
#include "formats/scalars.hpp"

namespace moeq::emulation {
namespace {

/// [row of A or column of B][k]
using Operand = float[128][64];

const Multiply& of(void* const* all, int thread) { return *static_cast<const Multiply*>(all[thread]); }

float element(const uint32_t* words, int index, int bits) {
    const uint32_t code = words[index * bits / 32] >> (index * bits % 32);
    return bits == 16 ? bf16_to_f32(code) : (bits == 8 ? e4m3_to_f32(code) : e2m1_to_f32(static_cast<int>(code & 15)));
}

float scale(uint32_t scales, int k, int scale_cols) {
    const uint8_t code = scales >> (k / scale_cols * 8);
    return scale_cols == 32 ? e8m0_to_f32(code) : e4m3_to_f32(code & 0x7F);
}

void multiply(void* const* all, int threads, const Operand& b) {
    const Multiply& first = of(all, 0);
    const int per_word = 32 / first.bits;
    Operand a;
    for (int thread = 0; thread < threads; ++thread) {
        for (int i = 0; i < 4 * per_word; ++i) {
            const auto [row, k] = a_element(thread, i, per_word);
            a[row][k] = element(of(all, thread).a, i, first.bits);
            if (first.scale_cols != 0) a[row][k] *= scale(of(all, a_scale_lane(row)).a_scales, k, first.scale_cols);
        }
    }
    for (int thread = 0; thread < threads; ++thread) {
        for (int i = 0; i < first.columns / 2; ++i) {
            const auto [row, column] = sum_element(thread, i);
            float parts[8] = {};
            for (int k = 0; k < 8 * per_word; k += 8) {
                for (int j = 0; j < 8; ++j) parts[j] += a[row][k + j] * b[column][k + j];
            }
            float& sum = of(all, thread).sums[i];
            sum = (first.add ? sum : 0) + ((parts[0] + parts[1]) + (parts[2] + parts[3])) +
                  ((parts[4] + parts[5]) + (parts[6] + parts[7]));
        }
    }
}

uint32_t shared_word(int64_t address) {
    if (address < 0 || address + 4 > std::ssize(block.shared)) fault("a matrix instruction read past shared memory");
    return load<uint32_t>(&block.shared[address]);
}

void multiply_in_group(void* const* multiplies) {
    const Multiply& first = of(multiplies, 0);
    for (int thread = 0; thread < 128; ++thread) {
        const Multiply& other = of(multiplies, thread);
        if (other.descriptor != first.descriptor || other.columns != first.columns)
            fault("warps disagree about a wgmma");
    }
    if (first.descriptor >> 62 != 1) fault("only the 128-byte swizzle is emulated");
    const auto field = [&](int bit) { return static_cast<unsigned>(first.descriptor >> bit & 0x3FFF) * 16; };
    const int per_word = 32 / first.bits;
    Operand b;
    for (int column = 0; column < first.columns; ++column) {
        for (int word = 0; word < 8; ++word) {
            const uint32_t codes =
                shared_word(swizzle_128(field(0) + column / 8 * field(32) + column % 8 * 128 + 4 * word));
            for (int i = 0; i < per_word; ++i) b[column][word * per_word + i] = element(&codes, i, first.bits);
        }
    }
    if (!test::faults.wgmma_is_wrong) multiply(multiplies, 128, b);
}

struct Batches {
    std::vector<Multiply> open;
    std::deque<std::vector<Multiply>> committed;
};

/// By thread.
std::map<int, Batches> under_way;

}  // namespace

void load_matrices(void* const* loads) {
    const auto of_lane = [&](int lane) { return *static_cast<const MatrixLoad*>(loads[lane]); };
    for (int lane = 0; lane < 32; ++lane) {
        for (int matrix = 0; matrix < of_lane(lane).count; ++matrix) {
            const int64_t row = of_lane(8 * matrix + lane / 4).row - block.shared.data();
            if (row % 16 != 0) fault("ldmatrix with a misaligned row");
            of_lane(lane).words[matrix] = shared_word(row + lane % 4 * 4);
        }
    }
}

void multiply_in_warp(void* const* multiplies) {
    const Multiply& first = of(multiplies, 0);
    if (architecture < (first.bits == 16 ? 80 : (first.bits == 8 ? 89 : 120))) fault("this GPU has no such mma");
    const int per_word = 32 / first.bits;
    Operand b;
    for (int lane = 0; lane < 32; ++lane) {
        for (int i = 0; i < 2 * per_word; ++i) {
            const auto [column, k] = b_element(lane, i, per_word);
            b[column][k] = element(of(multiplies, lane).b, i, first.bits);
            if (first.scale_cols != 0)
                b[column][k] *= scale(of(multiplies, b_scale_lane(column)).b_scales, k, first.scale_cols);
        }
    }
    multiply(multiplies, 32, b);
}

void multiply_integers(void* const* multiplies) {
    const auto of_lane = [&](int lane) { return *static_cast<const IntegerMultiply*>(multiplies[lane]); };
    const int cols = of_lane(0).cols;
    uint8_t a[16][32] = {};
    int8_t b[8][32] = {};
    for (int lane = 0; lane < 32; ++lane) {
        for (int i = 0; i < cols / 2; ++i) {
            const auto [row, k] = a_element(lane, i, 4);
            a[row][k] = of_lane(lane).a[i / 4] >> (i % 4 * 8);
        }
        for (int i = 0; i < cols / 4; ++i) {
            const auto [column, k] = b_element(lane, i, 4);
            b[column][k] = static_cast<int8_t>(of_lane(lane).b[i / 4] >> (i % 4 * 8));
        }
    }
    for (int lane = 0; lane < 32; ++lane) {
        for (int i = 0; i < 4; ++i) {
            const auto [row, column] = sum_element(lane, i);
            of_lane(lane).sums[i] = std::inner_product(a[row], a[row] + 32, b[column], of_lane(lane).start[i]);
        }
    }
}

void start_multiply(const Multiply& multiply) { under_way[block.thread].open.push_back(multiply); }

void commit_multiplies() {
    Batches& mine = under_way[block.thread];
    mine.committed.push_back(std::exchange(mine.open, {}));
}

void wait_for_multiplies(int pending_batches) {
    for (auto& batches = under_way[block.thread].committed; std::ssize(batches) > pending_batches;
         batches.pop_front()) {
        for (Multiply& mine : batches.front()) meet(128, &mine, multiply_in_group);
    }
}

}  // namespace moeq::emulation
