"""Find the number that has a given SHA-256 digest. The first finder cancels the rest."""

import argparse
from hashlib import sha256

import fsdispatch

LIMIT = 10**9
PIECE = 10**5


def digest_of(number: int) -> str:
    return sha256(b"%d" % number).hexdigest()


def search(digest: str, starts: range, found: fsdispatch.Sender[int]) -> None:
    for number in range(starts[0], starts[0] + PIECE):
        if digest_of(number) == digest:
            found.deliver(number)
            return
    if starts[1:]:
        fsdispatch.spawn(search, digest, starts[1:], found)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("farm", nargs="?", help="a farm's folder; default: this machine alone")
parser.add_argument("--secret", type=int, default=2_718_281, help="the number to hide")
parser.add_argument("--racers", type=int, default=8)
options = parser.parse_args()

with fsdispatch.Executor(options.farm) as pool:
    answer = pool.promise()
    pieces = range(0, LIMIT, PIECE)
    for racer in range(options.racers):
        share = pieces[racer :: options.racers]
        pool.submit(search, digest_of(options.secret), share, answer.sender)
    print(f"found {answer.result()}")
