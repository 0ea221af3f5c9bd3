"""Runs fsdispatch and its peers side by side, checks their answers, and prints the ratios."""

import argparse
import importlib
import os
import subprocess
import sys

GROUPS = {
    "peers": "commands and Python calls, against GNU parallel, HyperQueue, Ray and dask",
    "arrays": "large values and small calls, against Ray, loky and multiprocessing.Pool",
    "limits": "a million lines, an idle slave, and start-up",
    "shares": "tiny tasks over NFS and SMB, against task-queue, huey and dirq",
    "scale": "200 real slaves, 2,000 simulated ones, and the speed-up plot",
    "wide": "every other command and call, on small and large inputs",
}
INSIDE = "FSDISPATCH_BENCHMARK_NAMESPACE"


def main() -> None:
    listing = "\n".join(f"  {name:8}{text}" for name, text in GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=f"{__doc__}\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="default: all")
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose names hold this")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()}")
    if INSIDE not in os.environ:
        # Some peers listen on ports and look for a route out. Here there is only loopback.
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        inner = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"])
        command = ["unshare", "--net", *user, *inner, "-m", "benchmarks", *sys.argv[1:]]
        # Installed packages, the peers among them, come compiled. A checkout must be too.
        env = {**os.environ, INSIDE: "1", "PATH": path, "PYTHONDONTWRITEBYTECODE": ""}
        sys.exit(subprocess.call(command, env=env))
    for group in options.groups or GROUPS:
        print(f"\n## {group}: {GROUPS[group]}\n", flush=True)
        importlib.import_module(f"benchmarks.{group}").main(options)


main()
