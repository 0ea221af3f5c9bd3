"""Runs many seeds, and names those that fail."""

import gc
import sys
import time
import traceback
from collections import Counter

import click

from fsdispatch.core.records import TermBegan
from fsdispatch.share.codec import encode_text
from fsdispatch.share.ledger import LedgerReader
from simulation.scenario import Scenario


def story(scenario):
    """The faults and the ledger, in the order of the true clock."""
    lines, machines = list(scenario.world.trace), {m.name: m for m in scenario.machines}
    for record in LedgerReader(scenario.farm).read():
        if isinstance(record, TermBegan):
            machine = machines[record.host]
        lines.append((machine.true_time(record.time), f"    {encode_text(record).decode()}"))
    return [f"{when:8.3f} {text}" for when, text in sorted(lines, key=lambda line: line[0])]


@click.command()
@click.option("--seeds", default="1-200", help="One seed, or a range such as 1-10000.")
@click.option("--trace", is_flag=True, help="Print each run's faults and ledger.")
def main(seeds, trace):
    first, _, last = seeds.partition("-")
    totals, began = Counter(), time.monotonic()
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in range(int(first), int(last or first) + 1):
        scenario, failure = Scenario(seed), ""
        try:
            scenario.run()
        except Exception:
            failure = traceback.format_exc()
        if trace:
            print(*story(scenario), failure, sep="\n")
        if failure:
            print(f"seed {seed}: {failure.splitlines()[-1]}", flush=True)
        totals.update(scenario.world.counts, seeds=1, failed=bool(failure))
        totals["simulated seconds"] += round(scenario.world.now)
    for name, number in sorted(totals.items()):
        print(f"{number:10,d} {name}")
    print(f"{time.monotonic() - began:10,.0f} seconds, {time.process_time():,.0f} of them CPU")
    sys.exit(totals["failed"] > 0)


if __name__ == "__main__":
    main()
