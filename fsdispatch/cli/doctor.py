"""`fsdispatch doctor`."""

from collections import Counter

import click

from fsdispatch.cli import SOME_FAILED, options


@click.command()
@options.farm_options
def doctor(where: options.FarmArguments) -> int:
    """Test this machine against the share, and ping the slaves."""
    from fsdispatch.client.doctor import examine
    from fsdispatch.views.text import escape_controls, plural, say

    verdicts: Counter[str] = Counter()
    for verdict, subject, text, remedy in examine(where.flags, where.key_file):
        verdicts[verdict] += 1
        print(f"{verdict:<8} {subject:<12} {escape_controls(text)}", flush=True)
        if remedy:
            print(f"{'':<21} {escape_controls(remedy)}", flush=True)
    counts = [plural(verdicts[kind], kind) for kind in ("problem", "warning") if verdicts[kind]]
    say(f"Found {' and '.join(counts)}." if counts else "All is well.")
    return SOME_FAILED if verdicts["problem"] else 0
