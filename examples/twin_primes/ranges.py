"""Print up to 100 lines "LOW HIGH" that together cover the numbers below LIMIT."""

import argparse

RANGES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limit", type=int)
    limit = parser.parse_args().limit
    if limit < 1:
        parser.error("the limit must be 1 or more")
    step = (limit + RANGES - 1) // RANGES
    for low in range(0, limit, step):
        print(low, min(low + step, limit))


if __name__ == "__main__":
    main()
