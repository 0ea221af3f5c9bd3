"""The real master, slave and client on a seeded clock and a share that misbehaves.

    cd tests; python -m simulation --seeds 1-10000     # many runs
    cd tests; python -m simulation --seeds 42 --trace  # one again, with its faults and ledger

world     machines, processes and threads, taking turns on one clock
share     the file server, and each machine's mount of it
disk      what the code under test sees of that
wiring    puts these in place of the real clock, threads, locks and slots
crew      plays the slots, and notes what each attempt really did
users     submit, resume, cancel and retry jobs, and use a tuple space
scenario  one run: a storm of faults, then calm until all work has ended
history   checks the ledger, record by record
audit     checks results, files, promises and tuples against what really happened
"""
