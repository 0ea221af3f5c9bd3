"""What runs behind an `Executor`, in the process that makes the calls.

`client` puts each call in the `outbox`, after the snapshot of `own_modules` that it needs. The
session's thread follows the ledger, and has `collector` settle the futures of calls that end.
"""
