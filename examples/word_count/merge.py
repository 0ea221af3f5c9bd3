"""merge.py FILE...: add up the output of `uniq -c`, and print the commonest words first."""

import fileinput
from collections import Counter

totals = Counter()
with fileinput.input() as lines:
    for line in lines:
        times, word = line.split()
        totals[word] += int(times)
for word, times in sorted(totals.items(), key=lambda pair: (-pair[1], pair[0])):
    print(times, word)
