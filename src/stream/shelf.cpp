#include "stream/shelf.hpp"

#include <algorithm>

#include "formats/side_scales.hpp"
#include "support/errors.hpp"

namespace moeq::stream {

Shelf::Shelf(std::span<const Weights> matrices, const FindExtent& find, const cpu::Device& device)
    : reads_(matrices[0].shape.experts) {
    for (const Weights& weights : matrices) {
        require(weights.shape.experts == experts(), "matrices that stream together must have the same experts");
        Matrix& matrix = matrices_.emplace_back();
        matrix.lent.resize(experts());
        matrix.as_read.resize(experts());
        matrix.bank = Bank::on_loan(weights, device.packer(kernel_format(weights)), device, matrix.lent.data());
        const int64_t panels = matrix.bank.panels();
        matrix.packed = {block_bytes_, block_bytes_ + panels * matrix.bank.panel_bytes};
        block_bytes_ = round_up(matrix.packed.scales + panels * matrix.bank.scales.moved_panel_bytes(), kSector);
    }
    for (int64_t expert = 0; expert < experts(); ++expert) plan_reads(matrices, find, expert);
    for (Matrix& matrix : matrices_) {
        const auto stays = [](const Offsets& offsets) { return offsets.scales < 0; };
        if (matrix.bank.scales.moved_panel_bytes() == 0 || std::ranges::none_of(matrix.as_read, stays))
            matrix.bank.owner = {};
    }
}

/// Parts that touch are read as one. Gate and up may even have their rows in turns.
void Shelf::plan_reads(std::span<const Weights> matrices, const FindExtent& find, int64_t expert) {
    std::vector<std::pair<Extent, int64_t*>> parts;
    for (size_t i = 0; i < matrices.size(); ++i) {
        Offsets& offsets = matrices_[i].as_read[expert];
        if (!parts.emplace_back(find(matrices[i].expert(expert)), &offsets.data).first.file) {
            fail(Status::unsupported, "these experts cannot be streamed, since no file holds them as ",
                 matrices[i].format.name());
        }
        if (matrices_[i].bank.scales.moved_panel_bytes() == 0) continue;
        if (Extent scales = find(ScaleGrid(matrices[i]).expert(expert)); scales.file)
            parts.emplace_back(std::move(scales), &offsets.scales);
    }
    std::ranges::sort(parts, {}, [](const auto& part) { return std::pair(part.first.file.get(), part.first.offset); });

    std::vector<Extent>& reads = reads_[expert];
    int64_t before = 0;
    for (const auto& [part, offset] : parts) {
        if (reads.empty() || part.file != reads.back().file || part.offset > reads.back().offset + reads.back().bytes) {
            before += reads.empty() ? 0 : reads.back().bytes;
            reads.push_back({part.file, part.offset / kSector * kSector, 0});
        }
        Extent& read = reads.back();
        read.bytes = std::max(read.bytes, round_up(part.offset + part.bytes, kSector) - read.offset);
        *offset = before + part.offset - read.offset;
    }
    block_bytes_ = std::max(block_bytes_, before + reads.back().bytes);
}

void Shelf::read(int64_t expert, uint8_t* block, Reader& reader, Ticket& ticket) {
    for (Matrix& matrix : matrices_) {
        const Offsets& offsets = matrix.as_read[expert];
        matrix.lent[expert] = {block + offsets.data, offsets.scales >= 0 ? block + offsets.scales : nullptr, false};
    }
    for (const Extent& part : reads_[expert]) {
        reader.start(*part.file, part.offset, part.bytes, block, ticket);
        block += part.bytes;
    }
}

void Shelf::pack(int64_t expert, uint8_t* block, const Workers& workers) {
    const int threads = workers.active_threads();
    workers.run(threads, [&](int worker) {
        for (const Matrix& matrix : matrices_) {
            const Bank& bank = matrix.bank;
            const Interval own = Interval{0, bank.panels()}.share(worker, threads);
            for (int64_t index = own.first; index < own.end; ++index) {
                const panels::Panel panel = bank.panel(expert, index);
                bank.packer->panel(panel, block + matrix.packed.data + index * bank.panel_bytes);
                if (matrix.lent[expert].scales != nullptr)
                    bank.scales.pack_moved(panel, index, block + matrix.packed.scales);
            }
        }
    });
    for (Matrix& matrix : matrices_) {
        Bank::Lent& lent = matrix.lent[expert];
        lent = {block + matrix.packed.data, lent.scales != nullptr ? block + matrix.packed.scales : nullptr, true};
    }
}

}  // namespace moeq::stream
