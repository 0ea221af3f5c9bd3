"""The one process that hands out work and writes the ledger."""
