"""Print the table of docs/formats.md from the list of formats in a build of the moeq command."""

import argparse
import json
import subprocess

DEVICES = {"cpu": "CPU", "cuda": "CUDA", "metal": "Metal"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moeq", help="the command")
    formats = json.loads(subprocess.check_output([parser.parse_args().moeq, "info", "--json"]))["formats"]

    header = ["Name", "GGUF type", "Bits for each weight", "Columns are a multiple of", "`quantize`", *DEVICES.values()]
    rows = [header, ["---"] * len(header)]
    for format in formats:
        abilities = [format["quantize"], *(format["devices"][device] for device in DEVICES)]
        rows.append(
            [
                f"`{format['name']}`",
                "" if format["gguf_type"] is None else str(format["gguf_type"]),
                f"{round(format['bits_per_weight'], 2):g}",
                str(format["block_cols"]),
                *("yes" if able else "no" for able in abilities),
            ]
        )
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
