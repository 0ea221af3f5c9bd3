"""Writes random genes, and paired reads for each sample of samples.csv that has none yet."""

import csv
import gzip
import random
from pathlib import Path

GENES, GENE_LENGTH, PAIRS, READ_LENGTH, ERROR_RATE = 5, 3000, 1000, 100, 0.01
COMPLEMENT = str.maketrans("ACGT", "TGCA")


def read_of(fragment: str, number: int, chance: random.Random) -> str:
    bases = (
        b if chance.random() > ERROR_RATE else chance.choice("ACGT") for b in fragment[:READ_LENGTH]
    )
    return f"@pair{number}\n{''.join(bases)}\n+\n{'I' * READ_LENGTH}\n"


def write_reads(row: dict[str, str], genes: list[str]) -> None:
    levels = random.Random(row["condition"]).choices(range(1, 20), k=GENES)
    chance = random.Random(row["sample"])
    with gzip.open(row["r1"], "wt") as first, gzip.open(row["r2"], "wt") as second:
        for number, gene in enumerate(chance.choices(genes, levels, k=PAIRS)):
            length = chance.randint(250, 350)
            start = chance.randrange(GENE_LENGTH - length)
            fragment = gene[start : start + length]
            first.write(read_of(fragment, number, chance))
            second.write(read_of(fragment.translate(COMPLEMENT)[::-1], number, chance))


def main() -> None:
    genes = ["".join(random.Random(n).choices("ACGT", k=GENE_LENGTH)) for n in range(GENES)]
    reference = Path("data/genes.fa")
    if not reference.exists():
        reference.parent.mkdir(exist_ok=True)
        reference.write_text("".join(f">gene{n}\n{gene}\n" for n, gene in enumerate(genes, 1)))
    with open("samples.csv", newline="") as sheet:
        for row in csv.DictReader(sheet):
            if not Path(row["r2"]).exists():
                write_reads(row, genes)


if __name__ == "__main__":
    main()
